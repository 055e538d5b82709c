//! What a stock kubelet does: its placement, checkpoints, settings and start-up verdict. No I/O.

pub mod checkpoint;
pub mod configuration;
pub mod placement;
pub mod redact;
pub mod startup;
mod version;

pub use version::{Version, VersionError};
