//! What a stock kubelet does: its placement, checkpoints, settings and start-up verdict. No I/O.

pub mod configuration;
pub mod placement;
