//! The settings of a cgroup, in the form in which the kernel reads them back.

use std::collections::BTreeMap;
use std::fmt;

use cpuherd_model::{Bytes, CpuSet, Driver, Micros, NodeSet, Shares};
use serde::{Deserialize, Serialize};

use super::{CgroupVersion, Controller, Platform};

/// One setting. `Swap` sorts before `Memory` because v1 needs it raised first and lowered last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Knob {
    Cpus,
    Mems,
    /// A weight on v2, and shares on v1.
    Weight,
    Quota,
    /// Swap alone on v2, and memory plus swap on v1.
    Swap,
    Memory,
    /// What is never reclaimed.
    MemoryMin,
    /// What is reclaimed last.
    MemoryLow,
    /// Where throttling starts.
    MemoryHigh,
    OomGroup,
    Pids,
    HugePages(Bytes),
    /// The CPUs that a partition at or below the cgroup may take.
    Exclusive,
    Partition,
}

/// What `cpuset.cpus.partition` says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PartitionState {
    Member,
    Root,
    /// Without load balancing, and without the kernel's deferred work.
    Isolated,
    Invalid,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Cpus(CpuSet),
    Mems(NodeSet),
    Number(u64),
    Bandwidth {
        quota: Micros,
        period: Micros,
    },
    Partition(PartitionState),
    /// No limit.
    Max,
}

pub type Values = BTreeMap<Knob, Value>;

impl Knob {
    /// All but `HugePages`, which depends on the machine, and those of partitions.
    pub const FIXED: [Self; 11] = [
        Self::Cpus,
        Self::Mems,
        Self::Weight,
        Self::Quota,
        Self::Swap,
        Self::Memory,
        Self::MemoryMin,
        Self::MemoryLow,
        Self::MemoryHigh,
        Self::OomGroup,
        Self::Pids,
    ];

    pub fn controller(self) -> Controller {
        match self {
            Self::Cpus | Self::Mems | Self::Exclusive | Self::Partition => Controller::Cpuset,
            Self::Weight | Self::Quota => Controller::Cpu,
            Self::Swap
            | Self::Memory
            | Self::MemoryMin
            | Self::MemoryLow
            | Self::MemoryHigh
            | Self::OomGroup => Controller::Memory,
            Self::Pids => Controller::Pids,
            Self::HugePages(_) => Controller::Hugetlb,
        }
    }

    pub fn is_only_on_v2(self) -> bool {
        matches!(self, Self::OomGroup | Self::MemoryMin | Self::MemoryLow | Self::MemoryHigh)
    }

    pub fn is_of_partitions(self) -> bool {
        matches!(self, Self::Exclusive | Self::Partition)
    }

    /// What a new cgroup has.
    pub fn initial(self, version: CgroupVersion) -> Value {
        match (self, version) {
            (Self::Cpus | Self::Exclusive, _) => Value::Cpus(CpuSet::new()),
            (Self::Partition, _) => Value::Partition(PartitionState::Member),
            (Self::Mems, _) => Value::Mems(NodeSet::new()),
            (Self::Weight, CgroupVersion::V1) => Value::Number(1024),
            (Self::Weight, CgroupVersion::V2) => Value::Number(100),
            (Self::OomGroup | Self::MemoryMin | Self::MemoryLow, _) => Value::Number(0),
            _ => Value::Max,
        }
    }

    /// The name of its control file.
    pub fn file(self, version: CgroupVersion) -> String {
        let (v1, v2) = match self {
            Self::Cpus => ("cpus", "cpus"),
            Self::Mems => ("mems", "mems"),
            Self::Weight => ("shares", "weight"),
            Self::Quota => ("cfs_quota_us", "max"),
            Self::Swap => ("memsw.limit_in_bytes", "swap.max"),
            Self::Memory | Self::HugePages(_) => ("limit_in_bytes", "max"),
            Self::MemoryMin => ("", "min"),
            Self::MemoryLow => ("", "low"),
            Self::MemoryHigh => ("", "high"),
            Self::OomGroup => ("oom.group", "oom.group"),
            Self::Pids => ("max", "max"),
            Self::Exclusive => ("", "cpus.exclusive"),
            Self::Partition => ("", "cpus.partition"),
        };
        let name = if version == CgroupVersion::V1 { v1 } else { v2 };
        match self {
            Self::HugePages(Bytes(size)) if size >= 1 << 30 => {
                format!("hugetlb.{}GB.{name}", size >> 30)
            }
            Self::HugePages(Bytes(size)) if size >= 1 << 20 => {
                format!("hugetlb.{}MB.{name}", size >> 20)
            }
            Self::HugePages(Bytes(size)) => format!("hugetlb.{}KB.{name}", size >> 10),
            _ => format!("{}.{name}", self.controller()),
        }
    }
}

impl Value {
    /// v1 shows "no limit" as a number a little under 2⁶³, which depends on the page size.
    pub fn limit(number: u64) -> Self {
        if number >= 1 << 62 { Self::Max } else { Self::Number(number) }
    }

    pub fn number(&self) -> Option<u64> {
        if let Self::Number(number) = *self { Some(number) } else { None }
    }

    pub fn cpus(&self) -> Option<&CpuSet> {
        if let Self::Cpus(cpus) = self { Some(cpus) } else { None }
    }

    pub fn mems(&self) -> Option<&NodeSet> {
        if let Self::Mems(mems) = self { Some(mems) } else { None }
    }

    /// Whether this limit is tighter than `other`.
    pub fn is_below(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Number(_) | Self::Bandwidth { .. }, Self::Max) => true,
            (Self::Number(ours), Self::Number(theirs)) => ours < theirs,
            (Self::Bandwidth { quota, period }, Self::Bandwidth { quota: of, period: per }) => {
                u128::from(quota.0) * u128::from(per.0) < u128::from(of.0) * u128::from(period.0)
            }
            _ => false,
        }
    }

    /// A quota as systemd takes it: microseconds in a second. It saves whole percents and would
    /// round down at its next reload, so this rounds up.
    pub fn per_second(quota: Micros, period: Micros) -> u64 {
        quota.0.saturating_mul(100).div_ceil(period.0.max(1)).saturating_mul(10_000)
    }
}

/// Constructors that round as the kernel does, so that a wanted value equals the one read back.
impl Platform {
    pub(super) fn weight(&self, shares: Shares) -> Value {
        Value::Number(if self.version == CgroupVersion::V1 { shares.0 } else { shares.to_weight() })
    }

    pub(super) fn pages(&self, limit: Option<Bytes>) -> Value {
        limit.map_or(Value::Max, |limit| Value::limit(limit.0 - limit.0 % self.page_size.0))
    }

    pub(super) fn tasks(&self, limit: Option<u64>) -> Value {
        limit.filter(|&limit| limit < self.pids).map_or(Value::Max, Value::Number)
    }

    /// A pod's quota, which under the systemd driver is a whole percentage of a CPU.
    pub(super) fn pod_quota(&self, quota: Micros, period: Micros) -> Value {
        let quota = match self.driver() {
            Driver::Cgroupfs => quota,
            Driver::Systemd => {
                Micros(Value::per_second(quota, period).saturating_mul(period.0) / 1_000_000)
            }
        };
        Value::Bandwidth { quota, period }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpus(cpus) => cpus.fmt(f),
            Self::Mems(mems) => mems.fmt(f),
            Self::Number(number) => number.fmt(f),
            Self::Bandwidth { quota, period } => write!(f, "{} {}", quota.0, period.0),
            Self::Partition(state) => state.fmt(f),
            Self::Max => f.write_str("max"),
        }
    }
}

impl PartitionState {
    pub fn is_valid(self) -> bool {
        matches!(self, Self::Root | Self::Isolated)
    }
}

impl fmt::Display for PartitionState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Member => "member",
            Self::Root => "root",
            Self::Isolated => "isolated",
            Self::Invalid => "invalid",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn huge_page_files_use_the_kernels_units() {
        let file = |size, version| Knob::HugePages(Bytes(size)).file(version);
        assert_eq!(file(64 << 10, CgroupVersion::V2), "hugetlb.64KB.max");
        assert_eq!(file(2 << 20, CgroupVersion::V1), "hugetlb.2MB.limit_in_bytes");
        assert_eq!(file(1 << 30, CgroupVersion::V2), "hugetlb.1GB.max");
    }

    #[test]
    fn quotas_compare_as_shares_of_a_cpu() {
        let quota =
            |quota, period| Value::Bandwidth { quota: Micros(quota), period: Micros(period) };
        assert!(quota(50_000, 100_000).is_below(&quota(10_000, 10_000)));
        assert!(!quota(10_000, 10_000).is_below(&quota(50_000, 100_000)));
        assert!(!Value::Max.is_below(&Value::Max));
    }
}
