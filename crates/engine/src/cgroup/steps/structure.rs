//! The steps that make and remove cgroups, place processes and enable controllers.

use cpuherd_model::{Driver, Pid};

use super::{Action, Step, StepPlanner};
use crate::cgroup::tree::{CgroupKind, Wanted};
use crate::cgroup::{CgroupPath, CgroupVersion, Knob, Layout, Observed};
use crate::{Ledger, QosCgroup};

impl StepPlanner<'_> {
    /// Removes the empty cgroups of cpuherd's that are no longer wanted, children first.
    pub(super) fn remove(&mut self) {
        let layout = &self.platform.layout;
        let levels = QosCgroup::ALL.map(|level| layout.level(level));
        for (path, observed) in self.snapshot.0.iter().rev() {
            if observed.is_populated || self.tree.cgroups.contains_key(path) {
                continue;
            }
            let parent = path.parent().unwrap_or_default();
            let is_workload = levels.contains(&parent) && layout.workload_in(path.name()).is_some();
            let is_unit = levels.contains(path) || is_workload;
            let in_wanted_pod = matches!(
                self.tree.cgroups.get(&parent),
                Some(Wanted { kind: CgroupKind::Pod(_), .. })
            );
            if is_unit || in_wanted_pod {
                let by_systemd = is_unit && layout.driver() == Driver::Systemd;
                self.steps.push(Step { cgroup: path.clone(), by_systemd, action: Action::Remove });
            }
        }
    }

    pub(super) fn create(&mut self) {
        for (path, wanted) in &self.tree.cgroups {
            let observed = self.snapshot.get(path);
            if matches!(wanted.kind, CgroupKind::Foreign | CgroupKind::Container { .. })
                || observed.is_some_and(|observed| !observed.is_partial)
            {
                continue;
            }
            let mut values = Vec::new();
            if wanted.is_unit && observed.is_none() {
                // The top always names its CPUs, so that systemd keeps the cpuset controller. No
                // other unit starts with a cpuset: when systemd before 254 reloads, it adds those
                // that a unit started with to those that were set later.
                let is_top = *path == self.platform.layout.top();
                for (&knob, value) in &wanted.values {
                    let matters = match knob {
                        Knob::Cpus => is_top,
                        Knob::Mems => false,
                        _ => *value != *self.current(path, knob),
                    };
                    if matters && self.platform.is_set_by_systemd(knob) {
                        values.push((knob, value.clone()));
                        self.changed.insert((path, knob), value.clone());
                    }
                }
            }
            let first = if let CgroupKind::Pod(pause) = wanted.kind { pause } else { None };
            let action = Action::Create { values, first };
            self.steps.push(Step { cgroup: path.clone(), by_systemd: wanted.is_unit, action });
        }
    }

    pub(super) fn attach(&mut self) {
        let version = self.platform.version;
        for (path, wanted) in &self.tree.cgroups {
            let mut misplaced_tasks = self
                .snapshot
                .get(path)
                .map(|seen| seen.misplaced_tasks.clone())
                .unwrap_or_default();
            let home = match (wanted.kind, version) {
                (CgroupKind::Pod(admitting), _) => {
                    let home = path.join(Layout::PAUSE);
                    let waiting = admitting.filter(|pause| !misplaced_tasks.contains(pause));
                    misplaced_tasks.extend(waiting.filter(|_| !self.snapshot.is_populated(&home)));
                    home
                }
                // Hotplug throws processes out of a v1 cpuset that it empties.
                (CgroupKind::Leaf | CgroupKind::Container { .. }, CgroupVersion::V1) => {
                    path.clone()
                }
                _ => continue,
            };
            self.attach_to(&home, misplaced_tasks);
        }
    }

    pub(super) fn attach_to(&mut self, home: &CgroupPath, tasks: Vec<Pid>) {
        if !tasks.is_empty() {
            let step = Step::direct(home, Action::Attach(tasks));
            if !self.steps.contains(&step) {
                self.steps.push(step);
            }
        }
    }

    pub(super) fn enable_controllers(&mut self) {
        if self.tree.cgroups.contains_key(&self.platform.layout.top()) {
            self.enable_controllers_in(
                &CgroupPath::ROOT,
                self.platform.driver() == Driver::Systemd,
            );
        }
        for (path, wanted) in &self.tree.cgroups {
            match wanted.kind {
                CgroupKind::QosCgroup => self.enable_controllers_in(path, wanted.is_unit),
                CgroupKind::Pod(_) => self.enable_controllers_in(path, false),
                CgroupKind::Leaf | CgroupKind::Foreign | CgroupKind::Container { .. } => {}
            }
        }
    }

    /// In a slice, systemd enables the controllers that it knows, for the scopes that ask for them.
    fn enable_controllers_in(&mut self, path: &CgroupPath, is_slice: bool) {
        let nothing = Observed::default();
        let observed = self.snapshot.get(path).unwrap_or(&nothing);
        let mut missing = &self.tree.controllers - &observed.subtree_control;
        missing
            .retain(|controller| !is_slice || !controller.is_known_to_systemd(CgroupVersion::V2));
        if missing.is_empty() {
            return;
        }
        if *path == CgroupPath::ROOT && !observed.misplaced_tasks.is_empty() {
            let init_leaf = path.join(Layout::INIT_LEAF);
            self.steps
                .push(Step::direct(&init_leaf, Action::Create { values: Vec::new(), first: None }));
            self.steps
                .push(Step::direct(&init_leaf, Action::Attach(observed.misplaced_tasks.clone())));
        }
        self.steps.push(Step::direct(path, Action::EnableControllers(missing)));
    }

    /// Once cpuherd's own cgroups and values are gone, the root gets its controllers and processes
    /// back.
    pub(super) fn restore_root(&mut self, ledger: &Ledger) {
        let (root, top) = (CgroupPath::ROOT, self.platform.layout.top());
        let has_top = self.tree.cgroups.contains_key(&top) || self.snapshot.get(&top).is_some();
        if has_top || !ledger.overrides.host_is_restored() {
            return;
        }
        let enabled = ledger.overrides.controllers();
        if !enabled.is_empty() {
            self.steps.push(Step::direct(&root, Action::DisableControllers(enabled.clone())));
        }
        let init_leaf = root.join(Layout::INIT_LEAF);
        let takes_processes =
            self.snapshot.get(&root).is_some_and(|root| root.subtree_control == enabled);
        if let Some(observed) = self.snapshot.get(&init_leaf).filter(|_| takes_processes) {
            self.steps.push(Step::direct(&root, Action::Attach(observed.misplaced_tasks.clone())));
            self.steps.push(Step::direct(&init_leaf, Action::Remove));
        }
    }
}
