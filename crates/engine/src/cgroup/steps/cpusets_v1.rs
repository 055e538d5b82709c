//! The order of cpuset writes on v1.
//!
//! A write moves only the cgroup's own processes, but a child's set must lie within its parent's at
//! every moment. So sets grow from the top down and shrink from the bottom up.

use cpuherd_model::{Id, IdSet};

use super::{Action, CPUS, MEMS, SetKnob, StepPlanner};
use crate::cgroup::tree::{CgroupKind, Wanted};
use crate::cgroup::{CgroupPath, Knob, Value};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Existing cgroups drop what they are not to keep, if that leaves them something.
    LetGo,
    Grow,
    Shrink,
}

/// Some of the wanted cgroups, parents first.
type WantedCgroups<'a> = Vec<(&'a CgroupPath, &'a Wanted)>;

impl<'a> StepPlanner<'a> {
    pub(super) fn let_go_v1(&mut self) {
        self.cpusets(Phase::LetGo, &self.misplaced());
        if self.move_within_parents() {
            self.cpusets(Phase::LetGo, &self.misplaced());
        }
    }

    /// Moves those whose processes may use the whole parent already: a container's own cpusets, and
    /// a container that hotplug has thrown into its pod. Left for later, the first would keep its
    /// parent from letting go, and the second would grow with its pod. Returns whether any moved.
    fn move_within_parents(&mut self) -> bool {
        let count = self.steps.len();
        for (path, wanted) in self.misplaced() {
            let (Some(parent), Some(observed)) = (path.parent(), self.snapshot.get(path)) else {
                continue;
            };
            let Some((parent, above)) = self.tree.cgroups.get_key_value(&parent) else { continue };
            let Some(want) = wanted.values.get(&Knob::Cpus).and_then(Value::cpus) else { continue };
            let [has, room] = [path, parent]
                .map(|one| self.current(one, Knob::Cpus).cpus().cloned().unwrap_or_default());
            let is_nested = wanted.kind == CgroupKind::Foreign
                && matches!(above.kind, CgroupKind::Leaf | CgroupKind::Container { .. })
                && self.snapshot.children(path).next().is_none();
            let is_thrown_out = has.is_empty() && !observed.misplaced_tasks.is_empty();
            let mut fitting = want & &room;
            if is_nested && fitting.is_empty() {
                // Until its parent has grown, it waits on the CPUs that its parent keeps.
                let kept = above.values.get(&Knob::Cpus).and_then(Value::cpus);
                fitting = kept.map(|kept| kept & &has).unwrap_or_default();
            }
            if (is_nested || is_thrown_out) && has.is_disjoint(want) && !fitting.is_empty() {
                self.set(path, wanted, Knob::Cpus, &Value::Cpus(fitting));
                let mems = self.current(path, Knob::Mems);
                if is_thrown_out
                    && !observed.is_partial
                    && mems.mems().is_some_and(|it| !it.is_empty())
                {
                    self.attach_to(path, observed.misplaced_tasks.clone());
                }
            }
        }
        self.steps.len() > count
    }

    pub(super) fn take_v1(&mut self) {
        let misplaced = self.misplaced();
        for cgroups in [self.leapers(&misplaced), misplaced] {
            self.cpusets(Phase::Grow, &cgroups);
            self.cpusets(Phase::Shrink, &cgroups);
        }
    }

    /// The cgroups that do not have the cpuset that is wanted.
    fn misplaced(&self) -> WantedCgroups<'a> {
        let differs = |(path, wanted): &(&'a CgroupPath, &'a Wanted)| {
            let mut sets = wanted.values.range(Knob::Cpus..=Knob::Mems);
            sets.any(|(&knob, want)| *self.current(path, knob) != *want)
        };
        self.tree.cgroups.iter().filter(differs).collect()
    }

    /// Those of `cgroups` that keep none of their CPUs, and those above and below them.
    fn leapers(&self, cgroups: &WantedCgroups<'a>) -> WantedCgroups<'a> {
        let leaps = |path: &&'a CgroupPath| {
            let want = self.tree.value(path, Knob::Cpus).and_then(Value::cpus);
            let has = self.current(path, Knob::Cpus);
            has.cpus().zip(want).is_some_and(|(has, want)| !has.is_empty() && has.is_disjoint(want))
        };
        let leapers: Vec<_> = cgroups.iter().map(|&(path, _)| path).filter(leaps).collect();
        let is_kin = |path: &CgroupPath| {
            leapers.iter().any(|leaper| leaper.is_within(path) || path.is_within(leaper))
        };
        cgroups.iter().copied().filter(|(path, _)| is_kin(path)).collect()
    }

    fn cpusets(&mut self, phase: Phase, cgroups: &WantedCgroups<'a>) {
        self.sets(phase, cgroups, &MEMS);
        self.sets(phase, cgroups, &CPUS);
    }

    fn sets<T: Id>(&mut self, phase: Phase, cgroups: &WantedCgroups<'a>, set: &SetKnob<T>) {
        let mut order = cgroups.clone();
        if phase != Phase::Grow {
            order.reverse();
        }
        for (path, wanted) in order {
            let Some(want) = wanted.values.get(&set.knob).and_then(set.members) else { continue };
            let have = self.current(path, set.knob);
            let Some(have) = (set.members)(&have).filter(|&have| have != want) else { continue };
            let next = match phase {
                Phase::LetGo if !have.is_disjoint(want) => {
                    &(have & want) | &self.in_children(path, set)
                }
                Phase::Grow if !want.is_subset(have) => want | &self.in_children(path, set),
                Phase::LetGo | Phase::Grow => continue,
                Phase::Shrink => want.clone(),
            };
            self.set(path, wanted, set.knob, &(set.value)(next));
        }
    }

    fn in_children<T: Id>(&self, path: &'a CgroupPath, set: &SetKnob<T>) -> IdSet<T> {
        let children = self.snapshot.children(path).filter(|(child, _)| !self.is_removed(child));
        let values: Vec<_> = children.map(|(child, _)| self.current(child, set.knob)).collect();
        values.iter().filter_map(|value| (set.members)(value)).collect()
    }

    fn is_removed(&self, path: &CgroupPath) -> bool {
        let mut removals = self.steps.iter().take_while(|step| step.action == Action::Remove);
        removals.any(|step| step.cgroup == *path)
    }
}
