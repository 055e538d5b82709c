//! Keeps the rest of the machine off exclusive CPUs.
//!
//! Whatever says where something may run is a [`Mask`]: a unit's `AllowedCPUs`, a cpuset, an IRQ's
//! affinity. Each belongs to someone else, so the ledger has an override for it. A mask always gets
//! its original value minus the isolated CPUs, so with none isolated the same rule restores it.

mod cgroups;
mod claims;
mod kernel;
mod mask;
mod order;
mod record;
mod shortfalls;
#[cfg(test)]
mod tests;
mod threads;

use std::collections::{BTreeMap, BTreeSet};

use cpuherd_model::{CpuSet, Machine, Pid};
use serde::{Deserialize, Serialize};

pub use self::claims::Claims;
pub use self::mask::{
    HOUSEKEEPING_CPUSET, KTHREADD, Mask, MaskChange, ThreadId, aux_cpuset_of, is_aux_cpuset,
};
pub use self::shortfalls::shortfalls;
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
    /// One that is on record and is not here no longer exists.
    pub masks: BTreeMap<Mask, CpuSet>,
    /// The CPUs of each thread's cpuset.
    pub bounds: BTreeMap<ThreadId, CpuSet>,
    /// The tasks that are in the wrong cpuset, by the one that they belong in.
    pub misplaced_tasks: BTreeMap<CgroupPath, BTreeSet<Pid>>,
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
    if survey.masks.is_empty() && survey.misplaced_tasks.is_empty() {
        ledger.overrides.masks.clear();
        return Steps::default();
    }
    let claims = Claims::of(ledger, survey.reach);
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
        (is_merged || values.any(|value| self.is_same(mask, now, value))).then(|| known.clone())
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
