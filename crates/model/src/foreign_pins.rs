//! The CPUs that others on a host have chosen for themselves, without cpuherd.

use std::fmt;

use serde::Serialize;

use crate::{CpuSet, OneLine};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ForeignPins {
    pub pins: Vec<ForeignPin>,
    /// Those of `nohz_full=`.
    pub set_aside: CpuSet,
    /// The `CPUAffinity=` of a unit that is being pinned, which cannot start outside it.
    pub own_affinity: CpuSet,
    /// The operator lets the request at hand take all of someone's CPUs.
    pub is_forced: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ForeignPin {
    pub cpus: CpuSet,
    /// A unit, a container, a cgroup or a process, as an operator would look for it.
    pub owner: String,
    pub source: PinSource,
    /// It confines the host at large, which sets the other CPUs aside.
    pub host_wide: bool,
}

/// How a pin was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum PinSource {
    #[serde(rename = "CPUAffinity")]
    CpuAffinity,
    #[serde(rename = "AllowedCPUs")]
    AllowedCpus,
    Cpuset,
    Partition,
    /// A thread's own, as `taskset` sets it.
    Affinity,
}

impl ForeignPins {
    /// The CPUs that anyone has chosen.
    pub fn cpus(&self) -> CpuSet {
        self.pins.iter().map(|pin| &pin.cpus).collect()
    }
}

impl fmt::Display for PinSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::CpuAffinity => "CPUAffinity",
            Self::AllowedCpus => "AllowedCPUs",
            Self::Cpuset => "cpuset",
            Self::Partition => "partition",
            Self::Affinity => "affinity",
        })
    }
}

/// `feed.service (CPUAffinity 2-3)`. Any user can name a process, so the owner is escaped.
impl fmt::Display for ForeignPin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({} {})", OneLine(&self.owner), self.source, self.cpus)
    }
}
