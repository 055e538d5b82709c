//! Keeps the rest of the machine off exclusive CPUs.
//!
//! Where it is safe, a grant becomes a cpuset partition, and the kernel does that. Elsewhere the
//! host's masks are narrowed.
//!
//! Whatever says where something may run is a [`Mask`]: a unit's `AllowedCPUs`, a cpuset, an IRQ's
//! affinity. Each belongs to someone else, so the ledger has an override for it. A mask always gets
//! its original value minus the isolated CPUs, so with none isolated the same rule restores it.

mod cgroups;
mod claims;
mod init;
mod kernel;
mod mask;
mod order;
mod partitions;
mod record;
mod shortfalls;
#[cfg(test)]
mod tests;
mod threads;
mod traces;

use std::collections::{BTreeMap, BTreeSet};

use cpuherd_model::{CpuSet, Machine, Pid};
use serde::{Deserialize, Serialize};

pub use self::claims::Claims;
pub use self::mask::{
    HOUSEKEEPING_CPUSET, INIT, KTHREADD, Mask, MaskChange, ThreadId, aux_cpuset_of, is_aux_cpuset,
};
pub use self::partitions::Partitions;
pub use self::shortfalls::shortfalls;
pub use self::traces::AsFound;
use crate::cgroup::{Action, CgroupPath, CgroupVersion, Step};
use crate::{Ledger, MaskOverride};

/// How much of the machine is this node's to confine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reach {
    #[default]
    Machine,
    /// All of a container. Interrupts and kernel threads are its host's.
    Container,
    /// A cgroup root that has other processes beside it.
    Subtree,
}

/// The masks that concern a ledger, as the kernel had them at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Survey {
    pub reach: Reach,
    pub has_kubelet: bool,
    /// Those that the ledger calls for.
    pub partitions: Partitions,
    /// The CPUs of cpuherd's partitions as they are. Even one that is invalid, or is being removed,
    /// may withhold them.
    pub partitioned: CpuSet,
    /// Whether a partition leaves kernel threads on its CPUs.
    pub leaves_kernel_threads: bool,
    /// Whether a kernel thread loses the CPUs that are offline when its affinity is set.
    pub drops_offline_cpus: bool,
    /// One that is on record and is not here no longer exists.
    pub masks: BTreeMap<Mask, CpuSet>,
    /// The CPUs of each thread's cpuset.
    pub bounds: BTreeMap<ThreadId, CpuSet>,
    /// For a kernel thread that works for a NUMA node, the node's CPUs.
    pub node_cpus: BTreeMap<ThreadId, CpuSet>,
    pub origins: BTreeMap<ThreadId, AffinityOrigin>,
    /// The v2 cgroups among the masks that are not yet on record.
    pub as_found: BTreeMap<CgroupPath, AsFound>,
    /// The tasks that are in the wrong cpuset, by the one that they belong in.
    pub misplaced_tasks: BTreeMap<CgroupPath, BTreeSet<Pid>>,
}

/// Where a thread may have its affinity from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AffinityOrigin {
    /// The nearest of its own and its ancestors' main threads that is on record.
    pub parent: Option<ThreadId>,
    pub unit_affinity: Option<CpuSet>,
}

#[derive(Debug, Default)]
pub struct Steps {
    let_go: Vec<Step>,
    take: Vec<Step>,
}

impl Steps {
    /// Adds the steps of cpuherd's own cgroups, which take CPUs after the host has let go of them.
    pub fn around(self, mut own: Vec<Step>) -> Vec<Step> {
        // Any change of a unit makes systemd disable the controllers that no child enables yet.
        let last = own.iter().rposition(|step| matches!(step.action, Action::EnableControllers(_)));
        let at = last.map_or(0, |last| last + 1);
        own.splice(at..at, self.let_go);
        own.extend(self.take);
        own
    }
}

/// Decides what each mask gets, enters that in the ledger, and says how to get there.
pub fn plan(
    ledger: &mut Ledger,
    survey: &Survey,
    machine: &Machine,
    version: CgroupVersion,
) -> Steps {
    let is_idle = survey.masks.is_empty() && survey.misplaced_tasks.is_empty();
    if is_idle && ledger.overrides.found.is_empty() {
        ledger.overrides.masks.clear();
        return Steps::default();
    }
    let claims = Claims::of(ledger, survey);
    let known = std::mem::take(&mut ledger.overrides.masks);
    let usable = machine.usable_cpus();
    let may_have_partitions = version == CgroupVersion::V2 && survey.reach == Reach::Machine;
    let partitioned =
        machine.cpus_where(|cpu| may_have_partitions && cpu.online && !usable.contains(cpu.id));
    let mut plan = MaskPlanner {
        claims,
        survey,
        version,
        every_cpu: &machine.cpus_where(|_| true) - &partitioned,
        usable,
        isolated: machine.isolated_cpus(),
        partitioned,
        known: known.into_iter().map(|entry| (entry.target.clone(), entry)).collect(),
        entries: BTreeMap::new(),
        steps: Steps::default(),
    };
    plan.cgroups();
    plan.order_cgroups();
    plan.threads();
    plan.kernel();
    plan.init();
    plan.traces(&mut ledger.overrides.found);
    ledger.overrides.masks = plan.entries.into_values().collect();
    plan.steps
}

struct MaskPlanner<'a> {
    claims: Claims,
    survey: &'a Survey,
    version: CgroupVersion,
    /// Offline ones too, so that a CPU that comes back is the host's at once.
    every_cpu: CpuSet,
    usable: CpuSet,
    /// Those of `isolcpus=`, where nothing is put that did not ask to be there.
    isolated: CpuSet,
    /// Those of other people's cpuset partitions, which a sibling invalidates by listing one.
    partitioned: CpuSet,
    /// The record as it was, and as it is to be.
    known: BTreeMap<Mask, MaskOverride>,
    entries: BTreeMap<Mask, MaskOverride>,
    steps: Steps,
}

impl MaskPlanner<'_> {
    /// Whether two values of a mask mean the same. Some masks never show an offline CPU.
    fn is_same(&self, mask: &Mask, a: &CpuSet, b: &CpuSet) -> bool {
        let hides_offline = match mask {
            Mask::AuxCpuset(_) | Mask::Cpuset(_) => self.version == CgroupVersion::V1,
            Mask::Thread(_) | Mask::KernelThread(_) => true,
            _ => false,
        };
        a == b || (hides_offline && a & &self.usable == b & &self.usable)
    }

    /// The record of a mask, unless someone else has set it since.
    fn recognise(&self, mask: &Mask, now: &CpuSet) -> Option<MaskOverride> {
        let known = self.known.get(mask)?;
        let mut values = [&known.original, &known.wanted].into_iter().chain(&known.earlier);
        // When systemd reloads, it adds a later drop-in's CPUs to those of cpuherd's.
        let is_merged = matches!(mask, Mask::Unit(_)) && *now == &known.original | &known.wanted;
        (is_merged || values.any(|value| self.may_show_as(mask, value, now))).then(|| known.clone())
    }

    /// Whether a mask that was given `value` may read as `now`. A partition takes its CPUs from
    /// threads by itself, and gives them back when it ends.
    fn may_show_as(&self, mask: &Mask, value: &CpuSet, now: &CpuSet) -> bool {
        let with_taken = || now | &(value & &self.survey.partitioned);
        self.is_same(mask, now, value)
            || (mask.thread().is_some() && self.is_same(mask, &with_taken(), value))
    }

    /// The record of a mask whose value may be a copy of `model`'s. A copy of what cpuherd wrote
    /// stands for what the model's owner set.
    fn recognise_or_adopt(&self, mask: &Mask, now: &CpuSet, model: Option<&Mask>) -> MaskOverride {
        self.recognise(mask, now).unwrap_or_else(|| {
            let copied = model.filter(|model| self.survey.masks.get(model) == Some(now));
            // A cpuset's parent may be a new copy itself, which only this plan has entered.
            let entered = copied.filter(|model| matches!(model, Mask::Cpuset(_)));
            let original = copied
                .and_then(|model| self.recognise(model, now))
                .or_else(|| self.entries.get(entered?).cloned());
            MaskOverride::new(
                mask.clone(),
                original.map_or_else(|| now.clone(), |model| model.original),
            )
        })
    }

    /// As a v2 cpuset would have it: the part of `asked` that fits, or all the room if nothing
    /// could run on that.
    fn within(&self, asked: &CpuSet, room: &CpuSet) -> CpuSet {
        let common = asked & room;
        if common.is_disjoint(&self.usable) { room.clone() } else { common }
    }

    /// Makes `given` the mask's value from now on, and says whether it has that already.
    fn give(&self, entry: &mut MaskOverride, now: &CpuSet, given: CpuSet) -> bool {
        let has_it = self.is_same(&entry.target, now, &given);
        entry.earlier.clear();
        entry.wanted = given;
        if !has_it {
            entry.may_hold(now);
        }
        has_it
    }

    fn enter(&mut self, entry: MaskOverride) {
        self.entries.insert(entry.target.clone(), entry);
    }
}
