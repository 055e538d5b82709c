//! Reconciliation, which keeps a live node true to its ledger: observe, decide, record, apply, read back.
//!
//! It is written against [`Host`], so the same code runs on Linux and in the simulation. The caller
//! holds the node's lock around each [`Node::handle`].

mod apply;
mod event;
mod fault;
mod foreign_pins;
mod handle;
mod host;
mod isolation;
mod local_memory;
mod node;
mod observe;
mod pods;
mod reconciliation;
mod request;
mod retries;
mod serve;
mod store;
mod unaffected;
mod units;

pub use event::{Event, LogLevel};
pub use fault::{Cause, Fault, Syscall};
pub use foreign_pins::foreign_pins;
pub use host::{CgroupConfig, Host, Presence};
pub use isolation::{Affinity, HostMasks, Isolated, Leftovers};
pub use node::{Node, RunMode, SWEEP, View};
pub use request::{
    Admit, Failure, NodeSettings, Outcome, PinRequest, Reply, Request, Resize, SettingsOffer,
};
pub use serve::no_such_workload;
pub use store::{Backup, recorded_cgroup_config, recorded_ledger, rewritten_state};
