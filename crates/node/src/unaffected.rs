//! Lets a `run` come and go without reading every other workload's cgroups.
//!
//! On v2, the workloads in a QoS level that holds the pool inherit it, so nobody's arrival or
//! departure changes them. They are *unaffected*, and are only asked whether they still run. That
//! holds while an earlier reconciliation has found them right, under the same settings and hardware.

use std::collections::BTreeSet;

use cpuherd_engine::cgroup::{CgroupPath, Step, levels_that_hold_the_pool};
use cpuherd_engine::{Grant, Workload};
use cpuherd_model::Machine;

use crate::reconciliation::Reconciliation;
use crate::store::digest;
use crate::{Fault, Host, RunMode};

impl<H: Host> Reconciliation<'_, H> {
    /// The cgroups of the workloads that could be unaffected.
    fn candidates(&self) -> impl Iterator<Item = CgroupPath> {
        let platform = self.host.platform();
        let levels = levels_that_hold_the_pool(&self.ledger, platform.version);
        let admitting = self.admitting.as_ref().map(|(name, _)| name.as_str());
        let inherits = move |workload: &&Workload| {
            levels.contains(&workload.owner.level)
                && Some(workload.name()) != admitting
                && workload.grants.values().all(|grant| *grant == Grant::default())
        };
        self.ledger.allocations.commands.iter().filter(inherits).map(|one| platform.layout.pod(one))
    }

    /// A digest of all that decides their values, apart from their own manifests.
    fn circumstances(&self, machine: &Machine) -> Option<u64> {
        let platform = self.host.platform();
        let levels = levels_that_hold_the_pool(&self.ledger, platform.version);
        self.ledger
            .allocations
            .commands
            .iter()
            .find(|workload| levels.contains(&workload.owner.level))?;
        let memory = (machine.memory(), machine.memory_nodes(), machine.hugepages(), platform.swap);
        let bounds = (machine.usable_cpus(), &machine.bounds.nodes, &platform.controllers);
        serde_json::to_vec(&(&self.ledger.settings, levels, memory, bounds))
            .map(|all| digest(&all))
            .ok()
    }

    fn were_found_right(&self, machine: &Machine) -> bool {
        self.ledger.found_right.is_some() && self.ledger.found_right == self.circumstances(machine)
    }

    pub fn find_unaffected(&self, machine: &Machine) -> Result<BTreeSet<CgroupPath>, Fault> {
        let mut running = BTreeSet::new();
        if self.were_found_right(machine) {
            for cgroup in self.candidates() {
                running.extend(self.host.is_populated(&cgroup)?.then_some(cgroup));
            }
        }
        Ok(running)
    }

    /// Returns true, and counts none as unaffected, if the settings or the hardware have changed.
    pub fn affects_everyone(&mut self, machine: &Machine) -> bool {
        let is_involved = !self.unaffected.is_empty() && !self.were_found_right(machine);
        if is_involved {
            self.unaffected.clear();
        }
        is_involved
    }

    /// Notes in the ledger whether later commands may pass them by. A daemon never does.
    pub fn note_unaffected(&mut self, steps: &[Step], machine: &Machine) {
        let has_step = |cgroup| steps.iter().any(|step| step.cgroup.is_within(&cgroup));
        let are_right = self.run_mode == RunMode::Command && !self.candidates().any(has_step);
        self.ledger.found_right = are_right.then(|| self.circumstances(machine)).flatten();
    }
}
