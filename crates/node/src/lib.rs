//! The cycle that keeps a live node true to its ledger: observe, decide, record, apply, read back.
//!
//! It is written against [`Host`], so the same code runs on Linux and in the simulation. The caller
//! holds the node's lock around each [`Node::handle`].

mod apply;
mod bystanders;
mod cycle;
mod event;
mod fault;
mod foreign_pins;
mod handle;
mod host;
mod isolation;
mod node;
mod observe;
mod pods;
mod request;
mod serve;
mod store;
mod troubles;
mod units;

pub use event::{Event, Severity};
pub use fault::{Cause, Fault, Syscall};
pub use foreign_pins::foreign_pins;
pub use host::{Host, Presence, Site};
pub use isolation::{Affinity, Isolated, Neighbours};
pub use node::{Node, Stay, View};
pub use request::{Admit, Configuration, Failure, Offer, Outcome, Pin, Reply, Request, Resize};
pub use serve::no_such_workload;
pub use store::{recorded_ledger, recorded_site};
