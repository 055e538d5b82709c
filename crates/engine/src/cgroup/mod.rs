//! From the ledger to the cgroups that enforce it, and back.
//!
//! [`Tree`] is what the ledger calls for, [`Snapshot`] is what the kernel has, and [`steps`] is
//! the difference, in an order that the kernel accepts.

mod layout;
mod nested;
mod outside;
mod path;
mod platform;
mod pods;
mod rebuild;
mod snapshot;
mod steps;
mod tree;
mod value;

pub use layout::Layout;
pub use nested::{Nested, record_nested_cpusets};
pub use outside::{outside_cgroups, record_outside_changes, reserved_cgroups};
pub use path::{BadPath, CgroupPath};
pub use platform::{CgroupVersion, Controller, Controllers, PartitionSupport, Platform};
pub use pods::{record_pod_changes, record_pod_progress};
pub use rebuild::unknown_workloads;
pub use snapshot::{Observed, Snapshot};
pub use steps::{Action, Step, steps};
pub use tree::{Tree, TreeInputs, huge_page_sizes, levels_that_hold_the_pool};
pub use value::{Knob, PartitionState, Value, Values};
