//! The difference between the wanted tree and the kernel's, in an order that the kernel accepts.
//!
//! A settled node yields no steps. CPUs are let go before anyone else takes them. v1 wants a
//! child's cpuset and quota within its parent's at every moment, so values grow from the top down
//! and shrink from the bottom up.

use std::collections::BTreeMap;

use cpuherd_model::{CpuSet, Driver, Id, IdSet, Pid};
use serde::{Deserialize, Serialize};

use super::tree::{Kind, Wanted};
use super::{
    CgroupPath, Controllers, Knob, Layout, Observed, Platform, Snapshot, Tree, Value, Version,
};
use crate::{Ledger, Level};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    pub cgroup: CgroupPath,
    /// Whether the step goes through systemd, to the unit that the cgroup is named after.
    pub by_systemd: bool,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    /// A unit starts with its values, and a scope with its first process.
    Create {
        values: Vec<(Knob, Value)>,
        first: Option<Pid>,
    },
    /// Removes a cgroup that holds no process, with whatever is below it.
    Remove,
    HandDown(Controllers),
    TakeBack(Controllers),
    Attach(Vec<Pid>),
    Set {
        knob: Knob,
        from: Value,
        to: Value,
    },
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
        let Action::Set { from, to, .. } = &self.action else { return None };
        from.cpus().zip(to.cpus())
    }
}

pub fn steps(tree: &Tree, ledger: &Ledger, snapshot: &Snapshot, platform: &Platform) -> Vec<Step> {
    let mut plan = Plan { tree, snapshot, platform, changed: BTreeMap::new(), steps: Vec::new() };
    plan.remove();
    let (everyone, leapers) = (tree.cgroups.iter().collect::<Vec<_>>(), plan.leapers());
    plan.cpusets(Phase::LetGo, &everyone);
    plan.create();
    if platform.version == Version::V2 {
        // Only a cgroup without processes of its own can hand controllers down.
        plan.attach();
        plan.hand_down();
        plan.restore_root(ledger);
    }
    plan.cpusets(Phase::Grow, &leapers);
    plan.cpusets(Phase::Shrink, &leapers);
    plan.cpusets(Phase::Grow, &everyone);
    plan.cpusets(Phase::Shrink, &everyone);
    plan.limits();
    if platform.version == Version::V1 {
        // Only a cpuset that has CPUs and memory nodes takes a process.
        plan.attach();
    }
    plan.steps
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Existing cgroups drop what they are not to keep, if that leaves them something.
    LetGo,
    Grow,
    Shrink,
}

/// Some of the wanted cgroups, parents first.
type Cgroups<'a> = [(&'a CgroupPath, &'a Wanted)];

type Members<T> = fn(&Value) -> Option<&IdSet<T>>;

struct Plan<'a> {
    tree: &'a Tree,
    snapshot: &'a Snapshot,
    platform: &'a Platform,
    /// What the steps so far will have set.
    changed: BTreeMap<(&'a CgroupPath, Knob), Value>,
    steps: Vec<Step>,
}

impl<'a> Plan<'a> {
    /// The value that the knob will have after the steps so far.
    fn current(&self, path: &'a CgroupPath, knob: Knob) -> Value {
        let value = self.changed.get(&(path, knob)).or_else(|| self.snapshot.value(path, knob));
        let value = value.cloned().unwrap_or_else(|| knob.initial(self.platform.version));
        // On v2 an empty set inherits, which is as good as listing everything.
        let inherits = matches!(knob, Knob::Cpus | Knob::Mems)
            && self.platform.version == Version::V2
            && value == knob.initial(Version::V2);
        if inherits { self.everything(knob) } else { value }
    }

    /// All the CPUs, or all the memory nodes.
    fn everything(&self, knob: Knob) -> Value {
        match knob {
            Knob::Mems => Value::Mems(self.tree.all_mems.clone()),
            _ => Value::Cpus(self.tree.all_cpus.clone()),
        }
    }

    fn set(&mut self, path: &'a CgroupPath, wanted: &Wanted, knob: Knob, to: Value) {
        let from = self.current(path, knob);
        if from != to {
            self.changed.insert((path, knob), to.clone());
            let by_systemd =
                wanted.is_unit && knob.controller().is_known_to_systemd(self.platform.version);
            self.steps.push(Step {
                cgroup: path.clone(),
                by_systemd,
                action: Action::Set { knob, from, to },
            });
        }
    }

    /// Removes the empty cgroups of cpuherd's that are no longer wanted, children first.
    fn remove(&mut self) {
        let layout = &self.platform.layout;
        let levels = Level::ALL.map(|level| layout.level(level));
        for (path, observed) in self.snapshot.0.iter().rev() {
            let parent = path.parent().unwrap_or_default();
            let is_workload = levels.contains(&parent) && layout.workload_in(path.name()).is_some();
            let is_unit = levels.contains(path) || is_workload;
            let in_wanted_pod =
                matches!(self.tree.cgroups.get(&parent), Some(Wanted { kind: Kind::Pod(_), .. }));
            if (is_unit || in_wanted_pod)
                && !observed.is_populated
                && !self.tree.cgroups.contains_key(path)
            {
                let by_systemd = is_unit && layout.driver() == Driver::Systemd;
                self.steps.push(Step { cgroup: path.clone(), by_systemd, action: Action::Remove });
            }
        }
    }

    fn create(&mut self) {
        for (path, wanted) in &self.tree.cgroups {
            let observed = self.snapshot.get(path);
            if wanted.kind == Kind::Foreign || observed.is_some_and(|observed| !observed.is_partial)
            {
                continue;
            }
            let mut values = Vec::new();
            if wanted.is_unit && observed.is_none() {
                // The top always names its CPUs, so that systemd keeps the cpuset controller.
                let is_top = *path == self.platform.layout.top();
                for (&knob, value) in &wanted.values {
                    let matters =
                        *value != self.current(path, knob) || (is_top && knob == Knob::Cpus);
                    if matters && knob.controller().is_known_to_systemd(self.platform.version) {
                        values.push((knob, value.clone()));
                        self.changed.insert((path, knob), value.clone());
                    }
                }
            }
            let first = if let Kind::Pod(pause) = wanted.kind { pause } else { None };
            let action = Action::Create { values, first };
            self.steps.push(Step { cgroup: path.clone(), by_systemd: wanted.is_unit, action });
        }
    }

    fn attach(&mut self) {
        let version = self.platform.version;
        for (path, wanted) in &self.tree.cgroups {
            let mut strays =
                self.snapshot.get(path).map(|seen| seen.strays.clone()).unwrap_or_default();
            let home = match (wanted.kind, version) {
                (Kind::Pod(newcomer), _) => {
                    let home = path.join(Layout::PAUSE);
                    let waiting = newcomer.filter(|pause| !strays.contains(pause));
                    strays.extend(waiting.filter(|_| !self.snapshot.is_populated(&home)));
                    home
                }
                // Hotplug throws processes out of a v1 cpuset that it empties.
                (Kind::Leaf, Version::V1) => path.clone(),
                _ => continue,
            };
            if !strays.is_empty() {
                self.steps.push(Step::direct(&home, Action::Attach(strays)));
            }
        }
    }

    fn hand_down(&mut self) {
        if self.tree.cgroups.contains_key(&self.platform.layout.top()) {
            self.hand_down_in(&CgroupPath::ROOT, self.platform.driver() == Driver::Systemd);
        }
        for (path, wanted) in &self.tree.cgroups {
            match wanted.kind {
                Kind::Level => self.hand_down_in(path, wanted.is_unit),
                Kind::Pod(_) => self.hand_down_in(path, false),
                Kind::Leaf | Kind::Foreign => {}
            }
        }
    }

    /// In a slice, systemd enables the controllers that it knows, for the scopes that ask for them.
    fn hand_down_in(&mut self, path: &CgroupPath, is_slice: bool) {
        let nothing = Observed::default();
        let observed = self.snapshot.get(path).unwrap_or(&nothing);
        let mut missing = &self.tree.controllers - &observed.hands_down;
        missing.retain(|controller| !is_slice || !controller.is_known_to_systemd(Version::V2));
        if missing.is_empty() {
            return;
        }
        if *path == CgroupPath::ROOT && !observed.strays.is_empty() {
            let residents = path.join(Layout::RESIDENTS);
            self.steps
                .push(Step::direct(&residents, Action::Create { values: Vec::new(), first: None }));
            self.steps.push(Step::direct(&residents, Action::Attach(observed.strays.clone())));
        }
        self.steps.push(Step::direct(path, Action::HandDown(missing)));
    }

    /// Once cpuherd's own cgroups are gone, the root gets its controllers and processes back.
    fn restore_root(&mut self, ledger: &Ledger) {
        let (root, top) = (CgroupPath::ROOT, self.platform.layout.top());
        if self.tree.cgroups.contains_key(&top) || self.snapshot.get(&top).is_some() {
            return;
        }
        if !ledger.handed_down.is_empty() {
            self.steps.push(Step::direct(&root, Action::TakeBack(ledger.handed_down.clone())));
        }
        let residents = root.join(Layout::RESIDENTS);
        let takes_processes =
            self.snapshot.get(&root).is_some_and(|root| root.hands_down == ledger.handed_down);
        if let Some(observed) = self.snapshot.get(&residents).filter(|_| takes_processes) {
            self.steps.push(Step::direct(&root, Action::Attach(observed.strays.clone())));
            self.steps.push(Step::direct(&residents, Action::Remove));
        }
    }

    /// The cgroups that keep none of their CPUs, and their ancestors. They cannot let go without
    /// taking, so they move before anyone else grows into what they leave.
    fn leapers(&self) -> Vec<(&'a CgroupPath, &'a Wanted)> {
        let leaps = |path: &&CgroupPath| {
            let want = self.tree.value(path, Knob::Cpus).and_then(Value::cpus);
            let has = self.snapshot.cpus(path).map(|_| self.allowed(path, Knob::Cpus, Value::cpus));
            has.zip(want).is_some_and(|(has, want)| !has.is_empty() && has.is_disjoint(want))
        };
        let leapers: Vec<_> = self.tree.paths().filter(leaps).collect();
        let cgroups = self.tree.cgroups.iter();
        cgroups.filter(|(path, _)| leapers.iter().any(|leaper| leaper.is_within(path))).collect()
    }

    /// What the kernel allowed a cgroup when it was observed. On v2 that is what it lists of its
    /// parent's, or with nothing in common all of that.
    fn allowed<T: Id>(&self, path: &CgroupPath, knob: Knob, members: Members<T>) -> IdSet<T> {
        let listed = self.snapshot.value(path, knob).and_then(members).cloned().unwrap_or_default();
        if self.platform.version == Version::V1 {
            return listed;
        }
        let room = match path.parent() {
            Some(parent) => self.allowed(&parent, knob, members),
            None => members(&self.everything(knob)).cloned().unwrap_or_default(),
        };
        if listed.is_disjoint(&room) { room } else { &listed & &room }
    }

    fn cpusets(&mut self, phase: Phase, cgroups: &Cgroups<'a>) {
        self.sets(phase, cgroups, Knob::Mems, Value::mems, Value::Mems);
        self.sets(phase, cgroups, Knob::Cpus, Value::cpus, Value::Cpus);
    }

    fn sets<T: Id>(
        &mut self,
        phase: Phase,
        cgroups: &Cgroups<'a>,
        knob: Knob,
        members: Members<T>,
        value: fn(IdSet<T>) -> Value,
    ) {
        let mut order = cgroups.to_vec();
        if phase != Phase::Grow {
            order.reverse();
        }
        for (path, wanted) in order {
            let Some(want) = wanted.values.get(&knob).and_then(members) else { continue };
            let Some(have) = members(&self.current(path, knob)).cloned() else { continue };
            if have == *want || (phase == Phase::LetGo && self.snapshot.value(path, knob).is_none())
            {
                continue;
            }
            let mut in_children = IdSet::new();
            if self.platform.version == Version::V1 {
                for (child, _) in
                    self.snapshot.children(path).filter(|(child, _)| !self.is_removed(child))
                {
                    in_children.extend(
                        members(&self.current(child, knob)).into_iter().flat_map(IdSet::iter),
                    );
                }
            }
            let next = match phase {
                Phase::LetGo if !have.is_disjoint(want) => {
                    // What it lists but was never allowed is not yet its to keep.
                    let allowed = self.allowed(path, knob, members);
                    let held = if allowed.is_disjoint(want) { &have } else { &allowed };
                    &(held & want) | &in_children
                }
                Phase::Grow if !want.is_subset(&have) => want | &in_children,
                Phase::LetGo | Phase::Grow => continue,
                Phase::Shrink => want.clone(),
            };
            self.set(path, wanted, knob, value(next));
        }
    }

    fn is_removed(&self, path: &CgroupPath) -> bool {
        let mut removals = self.steps.iter().take_while(|step| step.action == Action::Remove);
        removals.any(|step| step.cgroup == *path)
    }

    /// Every value but the cpusets: raised from the top down, then lowered from the bottom up.
    fn limits(&mut self) {
        let mut lowered = Vec::new();
        for (path, wanted) in &self.tree.cgroups {
            self.make_room_for_quotas(path, wanted);
            for (&knob, value) in &wanted.values {
                if matches!(knob, Knob::Cpus | Knob::Mems) || self.may_be_missing(knob) {
                    continue;
                }
                if value.is_below(&self.current(path, knob)) {
                    lowered.push((path, wanted, knob, value));
                } else {
                    self.set(path, wanted, knob, value.clone());
                }
            }
        }
        for (path, wanted, knob, value) in lowered.into_iter().rev() {
            self.set(path, wanted, knob, value.clone());
        }
    }

    /// A rebuilt pod's quota is left as it stands, unless a new period rounds a container's above
    /// it, which v1 would refuse.
    fn make_room_for_quotas(&mut self, path: &'a CgroupPath, wanted: &Wanted) {
        if !matches!(wanted.kind, Kind::Pod(_)) || wanted.values.contains_key(&Knob::Quota) {
            return;
        }
        for (child, _) in self.snapshot.children(path) {
            let quota = self.tree.value(child, Knob::Quota);
            if let Some(needed @ &Value::Bandwidth { quota, period }) = quota
                && self.current(path, Knob::Quota).is_below(needed)
            {
                self.set(path, wanted, Knob::Quota, self.platform.pod_quota(quota, period));
            }
        }
    }

    /// Swap accounting and group OOM kills are parts of the memory controller that a kernel may
    /// lack. Until some cgroup shows their files, they wait for the next look.
    fn may_be_missing(&self, knob: Knob) -> bool {
        matches!(knob, Knob::Swap | Knob::OomGroup)
            && !self.snapshot.0.values().any(|observed| observed.values.contains_key(&knob))
    }
}
