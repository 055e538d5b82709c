//! The steps that end partitions, once others have let go, and those that make them, last of all.
//!
//! Before Linux 7.0, a sibling that lists one of a partition's CPUs makes it invalid and leaves the
//! CPUs withheld. If its cgroup is then removed, the host lacks them until it reboots. So no such
//! write is made while a partition stands, and an invalid one becomes a member before anything else.

use cpuherd_model::CpuSet;

use super::{Action, Step, StepPlanner};
use crate::cgroup::{CgroupPath, Knob, PartitionState, Value};

const MEMBER: Value = Value::Partition(PartitionState::Member);

/// Whether `step` has a sibling of `partition` list any of `cpus`.
fn conflicts(step: &Step, partition: &CgroupPath, cpus: &CpuSet) -> bool {
    step.cpus().is_some_and(|(_, to)| !to.is_disjoint(cpus))
        && step.cgroup != *partition
        && step.cgroup.parent() == partition.parent()
}

impl<'a> StepPlanner<'a> {
    /// Puts its steps among those that are planned, of which the first `let_go` take no CPU.
    pub(super) fn partitions(&mut self, let_go: usize) {
        let (others, snapshot) = (std::mem::take(&mut self.steps), self.snapshot);
        let in_state = |is_meant: fn(PartitionState) -> bool| {
            snapshot.0.iter().filter(move |(_, observed)| is_meant(observed.partition()))
        };
        for (path, _) in in_state(|state| state == PartitionState::Invalid) {
            self.write(path, Knob::Partition, MEMBER);
        }
        // Others let go first, or a cpuset that has lost all its CPUs would spread over those that a
        // partition gives up. Only what a partition is in the way of has to wait.
        let standing: Vec<_> = in_state(PartitionState::is_valid).collect();
        let removes_one =
            standing.iter().any(|(path, _)| others.contains(&Step::direct(path, Action::Remove)));
        let has_to_wait = |step: &&Step| {
            (removes_one && step.action == Action::Remove)
                || standing.iter().any(|(path, observed)| {
                    observed.exclusive_cpus().is_some_and(|cpus| conflicts(step, path, cpus))
                })
        };
        let (waiting, before): (Vec<_>, Vec<_>) = others[..let_go].iter().partition(has_to_wait);
        self.steps.extend(before.into_iter().cloned());

        let is_removed = |path: &CgroupPath| {
            others.iter().any(|step| step.action == Action::Remove && path.is_within(&step.cgroup))
        };
        for (path, _) in in_state(PartitionState::is_valid) {
            // One that goes with all its siblings needs no step.
            let has_ended = path.parent().is_some_and(|pod| is_removed(&pod));
            if !has_ended && !self.may_stand(path, &others) {
                self.write(path, Knob::Partition, MEMBER);
            }
        }
        for (path, observed) in snapshot.0.iter().rev() {
            if let Some(listed) = observed.exclusive_cpus().filter(|_| !is_removed(path)) {
                let kept = self.kept(path, listed);
                // Beside an ended partition a sibling may list anything, and only emptying always works.
                let has_ended = self.tree.value(path, Knob::Partition).is_some()
                    && *self.current(path, Knob::Partition) == MEMBER;
                let kept = if has_ended && kept != *listed { CpuSet::new() } else { kept };
                self.write(path, Knob::Exclusive, Value::Cpus(kept));
            }
        }
        self.steps.extend(waiting.into_iter().chain(&others[let_go..]).cloned());
        for (path, wanted) in &self.tree.cgroups {
            if let Some(cpus) = wanted.values.get(&Knob::Exclusive).and_then(Value::cpus) {
                self.build(path, cpus, wanted.values.get(&Knob::Partition));
            }
        }
    }

    fn write(&mut self, path: &'a CgroupPath, knob: Knob, to: Value) {
        let from = self.current(path, knob).into_owned();
        if from != to {
            self.changed.insert((path, knob), to.clone());
            self.steps.push(Step::direct(path, Action::Set { knob, from, to }));
        }
    }

    /// The part of an exclusive list that is still wanted.
    fn kept(&self, path: &CgroupPath, listed: &CpuSet) -> CpuSet {
        let Some(wanted) = self.tree.value(path, Knob::Exclusive).and_then(Value::cpus) else {
            return CpuSet::new();
        };
        // The top's siblings are other people's, and can make the kernel refuse it any list but an
        // empty one. A list by itself withholds nothing, so this one is not shortened.
        if *path == self.platform.layout.top() { listed.clone() } else { listed & wanted }
    }

    /// Whether a valid partition can keep some of its CPUs through the `others`.
    fn may_stand(&self, path: &CgroupPath, others: &[Step]) -> bool {
        let listed = |path: &CgroupPath| self.snapshot.get(path)?.exclusive_cpus();
        let kept = listed(path).map(|listed| self.kept(path, listed)).unwrap_or_default();
        let mut above = path.ancestors().filter(|one| *one != CgroupPath::ROOT);
        !kept.is_empty()
            && self.tree.value(path, Knob::Partition).is_some()
            && above.all(|one| listed(&one).is_some_and(|cpus| kept.is_subset(cpus)))
            && !others.iter().any(|step| conflicts(step, path, &kept))
    }

    fn build(&mut self, path: &'a CgroupPath, cpus: &CpuSet, state: Option<&Value>) {
        // The kernel has had faults in changing a partition's type directly.
        if state.is_some_and(|state| *self.current(path, Knob::Partition) != *state) {
            self.write(path, Knob::Partition, MEMBER);
        }
        if !self.current(path, Knob::Exclusive).cpus().is_some_and(|has| cpus.is_subset(has)) {
            self.write(path, Knob::Exclusive, Value::Cpus(cpus.clone()));
        }
        if let Some(state) = state {
            self.write(path, Knob::Partition, state.clone());
        }
    }
}
