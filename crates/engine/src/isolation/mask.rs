//! The things that say where something may run, and the changes to them.

use cpuherd_model::{CpuSet, Pid};
use serde::{Deserialize, Serialize};

use super::AsFound;
use crate::cgroup::{Action, CgroupPath, Step};

/// An *auxiliary cpuset* is a cpuset of cpuherd's for other people's processes. This one takes
/// those of the cgroup root, whose own cpuset cannot be narrowed. On v1 that is nearly all of them.
pub const HOUSEKEEPING_CPUSET: &str = "cpuherd-host";
/// systemd has no v1 cpusets, so there each pinned unit has an auxiliary cpuset too.
const UNIT_CPUSET_PREFIX: &str = "cpuherd-unit-";

pub const INIT: Pid = Pid(1);
/// The parent of every kernel thread.
pub const KTHREADD: Pid = Pid(2);

/// The paths start at the cgroup root. A mask sorts after those that it depends on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mask {
    /// A unit's `AllowedCPUs`, on v2. The unit need not be running.
    Unit(CgroupPath),
    AuxCpuset(CgroupPath),
    Cpuset(CgroupPath),
    /// The CPUs that this irqbalance may use. With none, it goes by its own settings.
    Balancer(Pid),
    /// What a new IRQ starts with.
    DefaultIrq,
    Irq(u32),
    /// The CPUs of all unbound workqueues.
    Workqueues,
    KernelThread(ThreadId),
    /// A thread's own affinity, which Linux before 6.2 erases whenever its cpuset changes.
    Thread(ThreadId),
    /// The affinity that PID 1 passes on, to processes that start from this clock tick.
    Init(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ThreadId {
    pub id: Pid,
    /// In clock ticks since boot. It tells the thread from a later one with the same id.
    pub started: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MaskChange {
    /// An auxiliary cpuset is made when it gets CPUs, and removed when it is to have none.
    Set { mask: Mask, from: CpuSet, to: CpuSet },
    /// Moves tasks to the step's cpuset, and leaves them where they are in other hierarchies.
    Move(Vec<Pid>),
    /// Sets [`Mask::Init`], also in the processes that have inherited one of its `earlier` values.
    SetInherited { since: u64, earlier: Vec<CpuSet>, to: CpuSet },
    /// The step's unit has been given a value by its owner, which no file of cpuherd's may overrule.
    RemoveDropIn,
    /// Removes cpuherd's drop-ins from cgroups that have their own CPUs again.
    ClearTraces(Vec<AsFound>),
}

/// The auxiliary cpuset of the unit that has this cgroup.
pub fn aux_cpuset_of(unit: &CgroupPath) -> CgroupPath {
    CgroupPath::ROOT.join(&[UNIT_CPUSET_PREFIX, unit.unit()].concat())
}

/// Whether a child of the cgroup root is an auxiliary cpuset.
pub fn is_aux_cpuset(name: &str) -> bool {
    name == HOUSEKEEPING_CPUSET || name.starts_with(UNIT_CPUSET_PREFIX)
}

impl Mask {
    pub fn cgroup(&self) -> Option<&CgroupPath> {
        match self {
            Self::Unit(path) | Self::AuxCpuset(path) | Self::Cpuset(path) => Some(path),
            _ => None,
        }
    }

    pub fn thread(&self) -> Option<ThreadId> {
        match *self {
            Self::Thread(thread) | Self::KernelThread(thread) => Some(thread),
            _ => None,
        }
    }

    pub fn is_init(&self) -> bool {
        matches!(self, Self::Init(_))
    }

    pub fn is_kthreadd(&self) -> bool {
        matches!(self, Self::KernelThread(thread) if thread.id == KTHREADD)
    }

    /// The kernel keeps some of these where they are, and tells only when asked to move them.
    pub(super) fn may_refuse(&self) -> bool {
        matches!(self, Self::Irq(_) | Self::KernelThread(_))
    }

    pub(super) fn set(&self, from: &CpuSet, to: &CpuSet) -> Step {
        let change = MaskChange::Set { mask: self.clone(), from: from.clone(), to: to.clone() };
        Step {
            cgroup: self.cgroup().cloned().unwrap_or_default(),
            by_systemd: matches!(self, Self::Unit(_)),
            action: Action::Isolate(change),
        }
    }
}

impl MaskChange {
    /// Whether it gives some task another cpuset, or its cpuset other CPUs.
    pub fn changes_a_cpuset(&self) -> bool {
        match self {
            Self::Set { mask, .. } => mask.cgroup().is_some(),
            Self::Move(_) => true,
            Self::SetInherited { .. } | Self::RemoveDropIn | Self::ClearTraces(_) => false,
        }
    }

    /// Whether, until it is made, a process can run on a CPU that it is to leave.
    pub fn confines_a_process(&self) -> bool {
        match self {
            Self::Set { mask, from, to } => {
                mask.cgroup().is_some()
                    && !to.is_empty()
                    && (from.is_empty() || !from.is_subset(to))
            }
            Self::Move(_) => true,
            Self::SetInherited { .. } | Self::RemoveDropIn | Self::ClearTraces(_) => false,
        }
    }
}
