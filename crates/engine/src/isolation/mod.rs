//! Keeps the rest of the machine off exclusive CPUs.
//!
//! Whatever says where something may run is a [`Mask`]: a unit's `AllowedCPUs`, a cpuset, an IRQ's
//! affinity. Each belongs to someone else, so the ledger remembers what its owner set, and it gets
//! that less what the ledger now withholds. Nothing is added or taken away by increments: when
//! nothing is withheld, the same rule gives every mask back.

mod cgroups;
mod claims;
mod kernel;
mod mask;
mod order;
mod shortfalls;
#[cfg(test)]
mod tests;
mod threads;

use std::collections::{BTreeMap, BTreeSet};

use cpuherd_model::{CpuSet, Machine, Pid};
use serde::{Deserialize, Serialize};

pub use self::claims::Claims;
pub use self::mask::{Change, HOUSEKEEPING_CPUSET, Mask, Thread, aux_cpuset_of, is_aux_cpuset};
pub use self::shortfalls::shortfalls;
use crate::Ledger;
use crate::cgroup::{Action, CgroupPath, Step, Value, Version};

/// Isolation's part of the ledger.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    /// The siblings that are kept idle.
    pub idle_cpus: CpuSet,
    /// In the order of their masks.
    pub masks: Vec<Narrowed>,
}

/// A mask that cpuherd has changed, or may have to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Narrowed {
    pub mask: Mask,
    /// What its owner set. On v2 an empty cpuset inherits, and an auxiliary cpuset has no owner but
    /// cpuherd.
    pub own: CpuSet,
    pub given: CpuSet,
    /// The other values of cpuherd's that it may hold, until it is seen to have `given`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    earlier: Vec<CpuSet>,
    /// What was last asked of a mask that may refuse, or that cannot be read back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    asked: Option<CpuSet>,
    /// A thread's cpuset is changing, so the kernel may be about to erase its affinity.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_exposed: bool,
}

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
    pub bounds: BTreeMap<Thread, CpuSet>,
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
pub fn plan(ledger: &mut Ledger, survey: &Survey, machine: &Machine, version: Version) -> Steps {
    if survey.masks.is_empty() && survey.misplaced_tasks.is_empty() {
        ledger.isolation.masks.clear();
        return Steps::default();
    }
    let claims = Claims::of(ledger, survey.reach);
    let known = std::mem::take(&mut ledger.isolation.masks);
    let usable = machine.usable_cpus();
    let may_have_partitions = version == Version::V2 && survey.reach == Reach::Machine;
    let partitioned =
        machine.cpus_where(|cpu| may_have_partitions && cpu.online && !usable.contains(cpu.id));
    let mut plan = Plan {
        claims,
        survey,
        version,
        every_cpu: &machine.cpus_where(|_| true) - &partitioned,
        usable,
        isolated: machine.isolated_cpus(),
        partitioned,
        known: known.into_iter().map(|entry| (entry.mask.clone(), entry)).collect(),
        entries: BTreeMap::new(),
        steps: Steps::default(),
    };
    plan.cgroups();
    plan.order_cgroups();
    plan.threads();
    plan.kernel();
    ledger.isolation.masks = plan.entries.into_values().collect();
    plan.steps
}

struct Plan<'a> {
    claims: Claims,
    survey: &'a Survey,
    version: Version,
    /// Offline ones too, so that a CPU that comes back is the host's at once.
    every_cpu: CpuSet,
    usable: CpuSet,
    /// Those of `isolcpus=`, where nothing is put that did not ask to be there.
    isolated: CpuSet,
    /// Those of other people's cpuset partitions, which a sibling invalidates by listing one.
    partitioned: CpuSet,
    /// The record as it was, and as it is to be.
    known: BTreeMap<Mask, Narrowed>,
    entries: BTreeMap<Mask, Narrowed>,
    steps: Steps,
}

impl Plan<'_> {
    /// Whether two values of a mask mean the same. Some masks never show an offline CPU.
    fn is_same(&self, mask: &Mask, a: &CpuSet, b: &CpuSet) -> bool {
        let hides_offline = match mask {
            Mask::AuxCpuset(_) | Mask::Cpuset(_) => self.version == Version::V1,
            Mask::Thread(_) | Mask::KernelThread(_) => true,
            _ => false,
        };
        a == b || (hides_offline && a & &self.usable == b & &self.usable)
    }

    /// The record of a mask, unless someone else has set it since.
    fn recognise(&self, mask: &Mask, now: &CpuSet) -> Option<Narrowed> {
        let known = self.known.get(mask)?;
        let mut values = [&known.own, &known.given].into_iter().chain(&known.earlier);
        // When systemd reloads, it adds a later drop-in's CPUs to those of cpuherd's.
        let is_merged = matches!(mask, Mask::Unit(_)) && *now == &known.own | &known.given;
        (is_merged || values.any(|value| self.is_same(mask, now, value))).then(|| known.clone())
    }

    /// The record of a mask whose value may be a copy of `model`'s. A copy of what cpuherd wrote
    /// stands for what the model's owner set.
    fn recognise_or_adopt(&self, mask: &Mask, now: &CpuSet, model: Option<&Mask>) -> Narrowed {
        self.recognise(mask, now).unwrap_or_else(|| {
            let copied = model.filter(|model| self.survey.masks.get(model) == Some(now));
            // A cpuset's parent may be a new copy itself, which only this plan has entered.
            let entered = copied.filter(|model| matches!(model, Mask::Cpuset(_)));
            let original = copied
                .and_then(|model| self.recognise(model, now))
                .or_else(|| self.entries.get(entered?).cloned());
            Narrowed::new(mask, original.map_or_else(|| now.clone(), |model| model.own))
        })
    }

    /// As a v2 cpuset would have it: the part of `asked` that fits, or all the room if nothing
    /// could run on that.
    fn within(&self, asked: &CpuSet, room: &CpuSet) -> CpuSet {
        let common = asked & room;
        if common.is_disjoint(&self.usable) { room.clone() } else { common }
    }

    /// Makes `given` the mask's value from now on, and says whether it has that already.
    fn give(&self, entry: &mut Narrowed, now: &CpuSet, given: CpuSet) -> bool {
        let has_it = self.is_same(&entry.mask, now, &given);
        entry.earlier.clear();
        entry.given = given;
        if !has_it {
            entry.may_hold(now);
        }
        has_it
    }

    fn enter(&mut self, entry: Narrowed) {
        self.entries.insert(entry.mask.clone(), entry);
    }
}

impl Narrowed {
    fn new(mask: &Mask, own: CpuSet) -> Self {
        let (mask, given) = (mask.clone(), own.clone());
        Self { mask, own, given, earlier: Vec::new(), asked: None, is_exposed: false }
    }

    fn may_hold(&mut self, value: &CpuSet) {
        if ![&self.own, &self.given].contains(&value) && !self.earlier.contains(value) {
            self.earlier.push(value.clone());
        }
    }

    /// Whether the kernel was asked to move it, and did not.
    fn has_refused(&self) -> bool {
        self.mask.may_refuse() && self.asked.as_ref() == Some(&self.given)
    }
}

impl Record {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// What each mask is to keep. A thread's is left out: it is the kernel that changes that one.
    pub(crate) fn wanted(&self) -> BTreeMap<Mask, Value> {
        let kept = self.masks.iter().filter(|entry| !matches!(entry.mask, Mask::Thread(_)));
        kept.map(|entry| (entry.mask.clone(), Value::Cpus(entry.given.clone()))).collect()
    }

    /// What the owner of a cpuset or a unit has set, given the value that it has `now`.
    pub fn owners_value<'a>(
        &'a self,
        cgroup: &CgroupPath,
        now: &'a CpuSet,
        usable: &CpuSet,
    ) -> &'a CpuSet {
        let entry = self.masks.iter().find(|entry| entry.mask.cgroup() == Some(cgroup));
        entry.filter(|entry| &entry.given & usable == now & usable).map_or(now, |entry| &entry.own)
    }

    /// Whether a thread is on record with an affinity of its own.
    pub fn has_affinity(&self, thread: Thread) -> bool {
        self.entry(&Mask::Thread(thread)).is_some()
    }

    fn entry(&self, mask: &Mask) -> Option<usize> {
        self.masks.iter().position(|entry| entry.mask == *mask)
    }

    /// Whether a change only gives a mask back to its owner, which needs no new record.
    pub fn is_undone_by(&self, change: &Change) -> bool {
        match change {
            Change::Set { mask, to, .. } => {
                self.entry(mask).is_some_and(|at| self.masks[at].own == *to)
            }
            Change::Move(_) => false,
        }
    }

    /// Notes that a step was tried, where trying again would be useless. Returns true if its
    /// failure is expected, and so is no fault. It is not called for a transient failure.
    pub fn note_attempt(&mut self, step: &Step, has_failed: bool) -> bool {
        if matches!(&step.action, Action::Isolate(change) if change.changes_a_cpuset()) {
            // This may have erased an affinity that was set earlier in the same pass.
            let threads = self.masks.iter_mut().filter(|it| matches!(it.mask, Mask::Thread(_)));
            threads.for_each(|entry| entry.asked = None);
        }
        let Action::Isolate(change @ Change::Set { mask, to, .. }) = &step.action else {
            return false;
        };
        let is_final = match mask {
            Mask::Balancer(_) => !has_failed,
            Mask::Thread(_) => true,
            _ => mask.may_refuse() && !self.is_undone_by(change),
        };
        if let Some(at) = self.entry(mask) {
            let entry = &mut self.masks[at];
            if is_final {
                entry.asked = Some(to.clone());
            }
            // Reading it back does not show offline CPUs.
            if !has_failed && matches!(mask, Mask::KernelThread(_)) {
                entry.earlier.clear();
            }
        }
        is_final
    }
}
