//! Linux under a given root.

mod affinity;
mod blocker;
mod cgroup;
mod devices;
mod evidence;
mod hotplug;
mod kernel;
mod kubelet;
mod linux;
mod masks;
pub mod noise;
mod repairs;
mod root;
pub mod signals;
mod snapshot;
mod state_dir;
mod systemd;
mod topology;

pub use affinity::AffinityMask;
pub use blocker::Blocker;
pub use cgroup::{CgroupMount, CgroupMounts, CgroupOptions, Lock, Membership, memberships};
pub use devices::{DeviceError, device_nodes};
pub use evidence::{FACTS, Given, gather, kubelet_folder, newer_files};
pub use hotplug::Hotplug;
pub use kubelet::KubeletReader;
pub use linux::{Barrier, Invocation, Linux};
pub use repairs::{RepairLock, Repairs, Undo};
pub use root::{FileError, Root};
pub use snapshot::NodeSnapshot;
pub use state_dir::StateDir;
pub use systemd::{Lookup, Service, ServiceState, Services, persistent_pins};
pub use topology::read_machine;
