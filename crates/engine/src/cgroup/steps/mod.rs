//! The difference between the wanted tree and the kernel's, in an order that the kernel accepts.
//!
//! A settled node yields no steps. Cpusets change in three rounds, so that two containers that are
//! apart before and after never meet: all let go of what they are not to keep; the *leapers*, which
//! keep nothing and so cannot let go without taking, move; and then the others grow.

mod cpusets_v1;
mod cpusets_v2;
mod limits;
mod partitions;
mod structure;

use std::borrow::Cow;
use std::collections::BTreeMap;

use cpuherd_model::{CpuId, CpuSet, IdSet, NodeId, Pid};

use super::tree::Wanted;
use super::{CgroupPath, CgroupVersion, Controllers, Knob, Platform, Snapshot, Tree, Value};
use crate::Ledger;
use crate::isolation::MaskChange;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    pub cgroup: CgroupPath,
    /// Whether the step goes through systemd, to the unit that the cgroup is named after.
    pub by_systemd: bool,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// A unit starts with its values, and a scope with its first process.
    Create {
        values: Vec<(Knob, Value)>,
        first: Option<Pid>,
    },
    /// Removes a cgroup that holds no process, with whatever is below it.
    Remove,
    EnableControllers(Controllers),
    DisableControllers(Controllers),
    Attach(Vec<Pid>),
    Set {
        knob: Knob,
        from: Value,
        to: Value,
    },
    Isolate(MaskChange),
}

impl Step {
    fn direct(cgroup: &CgroupPath, action: Action) -> Self {
        Self { cgroup: cgroup.clone(), by_systemd: false, action }
    }

    /// The CPUs that the cgroup lets go of.
    pub fn vacates(&self) -> CpuSet {
        self.cpus().map(|(from, to)| from - to).unwrap_or_default()
    }

    /// The CPUs that the cgroup gains.
    pub fn takes(&self) -> CpuSet {
        self.cpus().map(|(from, to)| to - from).unwrap_or_default()
    }

    fn cpus(&self) -> Option<(&CpuSet, &CpuSet)> {
        let Action::Set { knob: Knob::Cpus, from, to } = &self.action else { return None };
        from.cpus().zip(to.cpus())
    }

    /// Whether it may change the CPUs that the host's cpusets allow.
    pub fn changes_host_cpusets(&self) -> bool {
        match &self.action {
            Action::Isolate(change) => change.changes_a_cpuset(),
            Action::Set { knob, .. } => knob.is_of_partitions(),
            _ => false,
        }
    }

    /// Whether it is part of making a partition, or of making one larger.
    pub fn builds_a_partition(&self) -> bool {
        match &self.action {
            Action::Set { to: Value::Partition(state), .. } => state.is_valid(),
            Action::Set { knob: Knob::Exclusive, from: Value::Cpus(from), to: Value::Cpus(to) } => {
                !to.is_subset(from)
            }
            _ => false,
        }
    }
}

pub fn steps(tree: &Tree, ledger: &Ledger, snapshot: &Snapshot, platform: &Platform) -> Vec<Step> {
    let mut plan = StepPlanner {
        tree,
        snapshot,
        platform,
        all_cpus: Value::Cpus(tree.all_cpus.clone()),
        all_mems: Value::Mems(tree.all_mems.clone()),
        changed: BTreeMap::new(),
        steps: Vec::new(),
    };
    plan.remove();
    match platform.version {
        CgroupVersion::V1 => {
            plan.let_go_v1();
            plan.create();
            plan.take_v1();
            plan.limits();
            // Only a cpuset that has CPUs and memory nodes takes a process.
            plan.attach();
        }
        CgroupVersion::V2 => {
            let detours = plan.detours();
            plan.let_go_v2(&detours);
            let let_go = plan.steps.len();
            plan.create();
            // Only a cgroup without processes of its own can enable controllers for its children.
            plan.attach();
            plan.enable_controllers();
            plan.restore_root(ledger);
            plan.take_v2(detours);
            plan.limits();
            plan.partitions(let_go);
        }
    }
    plan.steps
}

/// One of the two sets in a cpuset.
struct SetKnob<T> {
    knob: Knob,
    members: fn(&Value) -> Option<&IdSet<T>>,
    value: fn(IdSet<T>) -> Value,
}

const CPUS: SetKnob<CpuId> = SetKnob { knob: Knob::Cpus, members: Value::cpus, value: Value::Cpus };
const MEMS: SetKnob<NodeId> =
    SetKnob { knob: Knob::Mems, members: Value::mems, value: Value::Mems };

struct StepPlanner<'a> {
    tree: &'a Tree,
    snapshot: &'a Snapshot,
    platform: &'a Platform,
    all_cpus: Value,
    all_mems: Value,
    /// What the steps so far will have set.
    changed: BTreeMap<(&'a CgroupPath, Knob), Value>,
    steps: Vec<Step>,
}

impl<'a> StepPlanner<'a> {
    /// The value that the knob will have after the steps so far.
    fn current(&self, path: &'a CgroupPath, knob: Knob) -> Cow<'_, Value> {
        let version = self.platform.version;
        let value = self.changed.get(&(path, knob)).or_else(|| self.snapshot.value(path, knob));
        let value = value.map_or_else(|| Cow::Owned(knob.initial(version)), Cow::Borrowed);
        // On v2 an empty set inherits, which is as good as listing everything.
        match (version, &*value) {
            (CgroupVersion::V2, Value::Cpus(cpus)) if cpus.is_empty() && knob == Knob::Cpus => {
                Cow::Borrowed(&self.all_cpus)
            }
            (CgroupVersion::V2, Value::Mems(mems)) if mems.is_empty() => {
                Cow::Borrowed(&self.all_mems)
            }
            _ => value,
        }
    }

    fn set(&mut self, path: &'a CgroupPath, wanted: &Wanted, knob: Knob, to: &Value) {
        let from = self.current(path, knob);
        if *from != *to {
            let (from, to) = (from.into_owned(), to.clone());
            self.changed.insert((path, knob), to.clone());
            let by_systemd = wanted.is_unit && self.platform.is_set_by_systemd(knob);
            self.steps.push(Step {
                cgroup: path.clone(),
                by_systemd,
                action: Action::Set { knob, from, to },
            });
        }
    }
}
