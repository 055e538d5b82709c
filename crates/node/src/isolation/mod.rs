//! Reconciliation's part in isolation: reading other people's masks, and confirming that they yielded.

mod leftovers;
mod survey;

use std::collections::BTreeSet;

use cpuherd_engine::cgroup::{Action, CgroupPath, Step};
use cpuherd_engine::isolation::{
    AffinityOrigin, AsFound, Mask, MaskChange, Reach, ThreadId, shortfalls,
};
use cpuherd_engine::{Allocation, HostAffinities, Ledger, UnitOwner, Workload};
use cpuherd_model::{CpuSet, Isolation, Machine, NodeId, Pid, Pod};
use serde::{Deserialize, Serialize};

pub use self::leftovers::Leftovers;
pub(crate) use self::survey::survey;
use crate::reconciliation::{Observation, Reconciliation};
use crate::store::Backup;
use crate::{Fault, Host, Outcome};

/// What shares the machine with cpuherd's workloads. Changes to it go through [`Host::apply`].
pub trait HostMasks {
    fn reach(&self) -> Reach;

    /// A copy of a node has no threads and no systemd to ask, so it cannot tell of its masks.
    fn is_copy(&self) -> bool {
        false
    }

    fn has_kubelet(&self) -> bool;

    /// `false` only if what was pinned is gone for certain. See [`cpuherd_engine::PinKind`].
    fn has_unit(&self, unit: &UnitOwner) -> bool;

    /// Whether there is a way to give a cgroup of the host's CPUs of its own.
    fn can_confine(&self, _cgroup: &CgroupPath) -> bool {
        true
    }

    /// `None` if there is no such thing. A v2 cpuset that limits nothing reads as empty.
    fn read_mask(&self, mask: &Mask) -> Result<Option<CpuSet>, Fault>;

    /// Whether a unit's `AllowedCPUs` are empty. Before Linux 7.0 its cpuset may not show that.
    fn has_no_allowed_cpus(&self, _unit: &CgroupPath) -> bool {
        false
    }

    /// What is to be put back in a v2 cgroup beside `own`, its owner's value.
    fn as_found(&self, mask: &Mask, own: &CpuSet) -> Option<AsFound>;

    /// What isolation has left in these cgroups.
    fn leftovers(&self, cgroups: &[CgroupPath]) -> Leftovers;

    /// The placeholders, or CPU lists that it left in place of none, which lack a CPU that is free now.
    fn outdated_placeholders(&self) -> Vec<(CgroupPath, CpuSet)> {
        Vec::new()
    }

    /// A [`Mask::Init`] that starts now, if processes keep what they inherit from PID 1.
    fn init_mask(&self) -> Option<Mask>;

    /// The masks of interrupts and workqueues.
    fn kernel_masks(&self) -> Vec<Mask>;

    /// An irqbalance that cannot be told to keep off some CPUs.
    fn balancer_without_socket(&self) -> Option<Pid> {
        None
    }

    /// Those that may be moved. One with a single CPU is left out, unless that is in `reserved`:
    /// there it may only have inherited all that is left to `kthreadd`.
    fn kernel_threads(&self, reserved: &CpuSet) -> Vec<ThreadId>;

    /// See [`cpuherd_engine::isolation::Survey::drops_offline_cpus`].
    fn drops_offline_cpus(&self) -> bool {
        false
    }

    /// The node that a kernel thread such as `kswapd` works for.
    fn node_of_kernel_thread(&self, _thread: ThreadId) -> Option<NodeId> {
        None
    }

    /// The threads in the cgroup root, and in or below `cgroups`, that are `known` or whose affinity
    /// the kernel could get wrong once `withheld` is taken from the host.
    fn affinities(
        &self,
        cgroups: &[CgroupPath],
        known: &BTreeSet<ThreadId>,
        withheld: &CpuSet,
    ) -> Vec<Affinity>;

    /// The cpusets and threads at and below the `skipped` cgroups are not read.
    fn host_affinities(&self, skipped: &[CgroupPath]) -> HostAffinities;

    /// The tasks in a cpuset and not below it, other than kernel threads.
    fn tasks_in(&self, cpuset: &CgroupPath) -> Result<BTreeSet<Pid>, Fault>;

    /// The tasks that systemd counts as a unit's, on v1.
    fn tasks_of(&self, unit: &CgroupPath) -> Result<BTreeSet<Pid>, Fault>;

    /// A mask's file, or its name, for messages.
    fn locate_mask(&self, mask: &Mask) -> String;

    /// A few bytes that the kernel keeps with the cgroup root, and so outlive the state file.
    fn read_backup(&self) -> Option<Vec<u8>>;

    /// A kernel that has no place for them is no fault.
    fn write_backup(&mut self, note: Option<&[u8]>) -> Result<(), Fault>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Affinity {
    pub thread: ThreadId,
    pub cpus: CpuSet,
    /// What its cpuset allows.
    pub bound: CpuSet,
    pub origin: AffinityOrigin,
}

/// What holds for the workload or the unit of an outcome.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Isolated {
    pub level: Isolation,
    pub reach: Reach,
    /// All the node's idle siblings.
    pub idle_cpus: CpuSet,
}

pub(crate) fn describe(host: &impl Host, cgroup: &CgroupPath, change: &MaskChange) -> String {
    match change {
        MaskChange::Set { mask, to, .. } if to.is_empty() => match mask {
            Mask::AuxCpuset(aux_cpuset) => {
                format!("remove the cpuset {aux_cpuset}, and move its tasks back")
            }
            _ => format!("lift cpuherd's limit on {}", host.locate_mask(mask)),
        },
        MaskChange::Set { mask, to, .. } => format!("set {} to {to}", host.locate_mask(mask)),
        MaskChange::Move(tasks) if tasks.len() == 1 => {
            format!("move task {} to {cgroup}", tasks[0])
        }
        MaskChange::Move(tasks) => format!("move {} tasks to {cgroup}", tasks.len()),
        MaskChange::SetInherited { to, .. } => {
            format!("set the affinity that PID 1 passes on to {to}")
        }
        MaskChange::RemoveDropIn => format!("leave {} to its own settings", cgroup.unit()),
        MaskChange::ClearTraces(_) => {
            "remove cpuherd's drop-ins, and have systemd reload if that is harmless".to_owned()
        }
    }
}

/// Whoever asks for exclusive CPUs on a plain host means it. Anywhere else, the rest of the machine
/// is someone else's to arrange.
pub(crate) fn default_isolation(host: &impl Host, ledger: &Ledger) -> Option<Isolation> {
    let is_plain_host = host.platform().has_systemd
        && ledger.kubernetes.is_none()
        && host.reach() != Reach::Subtree
        && !host.has_kubelet();
    is_plain_host.then_some(Isolation::Host)
}

/// Beside a kubelet that is all of them: a partition would take CPUs from its pods behind its back.
pub(crate) fn cpus_without_partition(
    host: &impl Host,
    ledger: &Ledger,
    machine: &Machine,
) -> CpuSet {
    let has_kubelet = ledger.kubernetes.is_some() || host.has_kubelet();
    machine.cpus_where(|_| has_kubelet)
}

/// Gives workloads that were read back from their cgroups what only the backup tells of them.
pub(crate) fn restore_from_backup(
    host: &impl Host,
    ledger: &Ledger,
    machine: &Machine,
    rebuilt: &mut [Workload],
) {
    if !rebuilt.is_empty() {
        let Backup { levels, mut adopted, .. } = Backup::read(host);
        let by_default = default_isolation(host, ledger);
        for workload in rebuilt {
            workload.request.hints.isolation = levels.get(workload.name()).copied();
            workload.request.hints.default_isolation = by_default;
            workload.owner.adopted = adopted.remove(workload.name());
            workload.owner.cpus_without_partition = cpus_without_partition(host, ledger, machine);
        }
    }
}

fn leaves_a_process(step: &Step) -> bool {
    matches!(&step.action, Action::Isolate(change) if change.confines_a_process())
        || step.builds_a_partition()
}

impl<H: Host> Reconciliation<'_, H> {
    /// Whether `pod` must not run while one of isolation's steps has not been taken. A level that
    /// nobody asked for is no reason to refuse it.
    pub fn awaits_isolation(&self, step: &Step, pod: &Pod) -> bool {
        self.ledger.named_isolation(pod) >= Some(Isolation::Host) && leaves_a_process(step)
    }

    /// Adds to an outcome how well its workload or unit is isolated, with these steps `left`.
    pub fn vouch<'s>(
        &self,
        outcome: &mut Outcome,
        Observation { survey, machine, .. }: &Observation,
        mut left: impl Iterator<Item = &'s Step>,
    ) {
        outcome.unit = outcome.unit.take().and_then(|unit| self.ledger.unit(unit.name()).cloned());
        let workload = outcome.workload.as_ref().map(|one| one as &Allocation);
        let unit = outcome.unit.as_ref().map(|one| one as &Allocation);
        let Some(allocation) = workload.or(unit) else { return };
        let (pod, cpus) = (&allocation.request, allocation.exclusive_cpus());
        if cpus.is_empty() {
            if pod.hints.isolation > Some(Isolation::Workloads) {
                outcome.warnings.push(format!(
                    "{} has no exclusive CPUs to isolate; ask for a whole number of CPUs",
                    pod.name
                ));
            }
        } else if !left.any(leaves_a_process) {
            outcome.isolated = Isolated {
                level: self.ledger.isolation_of(pod),
                reach: survey.reach,
                idle_cpus: self.ledger.idle_cpus.clone(),
            };
            outcome.warnings.extend(shortfalls((pod, &cpus), &self.ledger, survey, machine));
            let moves_irqs =
                outcome.isolated.level == Isolation::Full && survey.reach == Reach::Machine;
            if moves_irqs && let Some(pid) = self.host.balancer_without_socket() {
                outcome.warnings.push(format!(
                    "irqbalance (PID {pid}) has no socket in /run/irqbalance, so it may move \
                     interrupts back to {cpus:#}\n\
                     Stop it, or restart it with IRQBALANCE_BANNED_CPULIST={cpus}."
                ));
            }
        }
    }
}
