//! Linux under a given root.

mod devices;
mod root;
mod topology;

pub use devices::{DeviceError, device_nodes};
pub use root::{FileError, Root};
pub use topology::read_machine;
