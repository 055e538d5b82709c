//! What a node's kernel and init system offer.

use std::collections::BTreeSet;
use std::fmt;

use cpuherd_model::{Bytes, Driver};
use serde::{Deserialize, Serialize};

use super::{Knob, Layout};

/// Where the controllers are. A hybrid node has them all on v1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CgroupVersion {
    V1,
    V2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Controller {
    Cpuset,
    Cpu,
    Memory,
    Pids,
    Hugetlb,
}

pub type Controllers = BTreeSet<Controller>;

/// Whether cpuherd may make cpuset partitions here, and what they do to kernel threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PartitionSupport {
    None,
    MovesKernelThreads,
    /// From Linux 7.0 a `root` partition does not move them.
    LeavesKernelThreads,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Platform {
    pub version: CgroupVersion,
    pub layout: Layout,
    /// Those that can be used below the cgroup root.
    pub controllers: Controllers,
    /// Whether systemd is PID 1, and so owns its units' cgroups under either driver.
    pub has_systemd: bool,
    /// The controllers whose values are asked of systemd, for its units.
    pub systemd_controllers: Controllers,
    pub partitions: PartitionSupport,
    /// Only the kernel's own root may hold processes and enable controllers as well.
    pub root_is_real: bool,
    /// Whether huge pages count towards a memory limit.
    pub charges_huge_pages: bool,
    pub page_size: Bytes,
    pub swap: Bytes,
    /// How many tasks the kernel allows in all.
    pub pids: u64,
}

impl Controller {
    pub const ALL: [Self; 5] = [Self::Cpuset, Self::Cpu, Self::Memory, Self::Pids, Self::Hugetlb];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cpuset => "cpuset",
            Self::Cpu => "cpu",
            Self::Memory => "memory",
            Self::Pids => "pids",
            Self::Hugetlb => "hugetlb",
        }
    }

    /// `has_realtime_groups` stands for `CONFIG_RT_GROUP_SCHED` on v1. Asked for the cpu controller,
    /// systemd would move every service to a cgroup of it, and none of those may run in real time.
    pub fn to_ask_of_systemd(version: CgroupVersion, has_realtime_groups: bool) -> Controllers {
        let known = Self::ALL.into_iter().filter(|one| one.is_known_to_systemd(version));
        known.filter(|&one| one != Self::Cpu || !has_realtime_groups).collect()
    }

    /// systemd knows nothing of huge pages, and leaves v1 cpusets alone.
    pub fn is_known_to_systemd(self, version: CgroupVersion) -> bool {
        !matches!((self, version), (Self::Hugetlb, _) | (Self::Cpuset, CgroupVersion::V1))
    }
}

impl fmt::Display for Controller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Platform {
    pub fn driver(&self) -> Driver {
        self.layout.driver()
    }

    pub fn supports(&self, knob: Knob) -> bool {
        self.controllers.contains(&knob.controller())
            && (!knob.is_only_on_v2() || self.version == CgroupVersion::V2)
            && (!knob.is_of_partitions() || self.partitions != PartitionSupport::None)
    }

    /// Whether a unit has a property for the knob.
    pub fn is_set_by_systemd(&self, knob: Knob) -> bool {
        self.systemd_controllers.contains(&knob.controller()) && !knob.is_of_partitions()
    }
}
