//! Would this version of the kubelet start, and if not, why?
//!
//! It judges its settings first, then the cgroups that they name, then its two checkpoints.
//! Once it runs, it admits the pods again.

mod admission;
mod cgroups;
mod checkpoints;
mod fork;
mod releases;
mod settings;
mod types;

pub use admission::{Rejection, Restart};
pub use cgroups::{cgroup_root_path, pods_path, reserved_cgroup_path};
pub use checkpoints::{CpuMisfit, MemoryMisfit, cpu_misfit, idle_nodes, memory_misfit};
pub use fork::{Fork, WORKLOAD_PINNING_FILE};
pub use releases::flag_removed_in;
pub use settings::{Objection, Topic, objections, type_objection};
