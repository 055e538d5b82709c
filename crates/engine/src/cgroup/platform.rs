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

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Platform {
    pub version: CgroupVersion,
    pub layout: Layout,
    /// Those that can be used below the cgroup root.
    pub controllers: Controllers,
    /// Whether systemd is PID 1, and so owns its units' cgroups under either driver.
    pub has_systemd: bool,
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
            && (knob != Knob::OomGroup || self.version == CgroupVersion::V2)
    }
}
