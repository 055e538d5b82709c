//! Cgroup filesystems: where they are mounted, where cpuherd's root is, and their files.

mod control;
mod cpusets;
mod folders;
mod hierarchy;
mod lock;
mod missing;
mod mounts;
mod processes;
mod site;

pub(crate) use folders::make_folder;
pub(crate) use hierarchy::{Hierarchies, Hierarchy};
pub use lock::Lock;
pub use mounts::{CgroupMount, CgroupMounts, Membership, memberships};
pub(crate) use processes::processes_in;
pub use site::SiteWishes;
pub(crate) use site::{Surroundings, choose_site};
