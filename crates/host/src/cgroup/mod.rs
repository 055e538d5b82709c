//! Cgroup filesystems: where they are mounted, where cpuherd's root is, and their files.

mod cgroup_config;
mod control;
mod cpusets;
mod folders;
mod hierarchy;
mod lock;
mod missing;
mod mounts;
mod partition;
mod processes;

pub use cgroup_config::CgroupOptions;
pub(crate) use cgroup_config::{Surroundings, choose_cgroup_config};
pub(crate) use folders::make_folder;
pub(crate) use hierarchy::{Hierarchies, Hierarchy};
pub use lock::Lock;
pub use mounts::{CgroupMount, CgroupMounts, Membership, memberships};
pub(crate) use processes::{attach, processes_in};
