//! Linux under a given root.

mod cgroup;
mod devices;
mod linux;
mod root;
mod state_dir;
mod systemd;
mod topology;

pub use cgroup::{CgroupMount, CgroupMounts, Lock, Membership, SiteWishes, memberships};
pub use devices::{DeviceError, device_nodes};
pub use linux::{Barrier, Linux};
pub use root::{FileError, Root};
pub use state_dir::StateDir;
pub use topology::read_machine;
