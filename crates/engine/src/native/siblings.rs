//! Under full isolation a pod has its cores to itself: the threads that it does not use stay idle.

use cpuherd_model::{CpuSet, Isolation, PlacementHints};

use super::demand::Demand;
use super::vacancy::Vacancy;
use super::{Load, Native, search};
use crate::Grants;

impl Native {
    /// The siblings that nothing may run on.
    pub(crate) fn idle_cpus(&self) -> CpuSet {
        self.idle_under(&self.load)
    }

    /// A reserved CPU is never idle, and nor is the last of the shared pool.
    pub(super) fn idle_under(&self, load: &Load) -> CpuSet {
        let mut idle = &(&load.quiet_cores - &load.held) - &self.reserved;
        if !idle.is_empty() {
            let pool = self.pool(&load.held);
            if let Some(last) = pool.first().filter(|_| pool.is_subset(&idle)) {
                idle.remove(last);
            }
        }
        idle
    }

    /// All threads of the cores that a pod with these CPUs wants quiet.
    pub(super) fn quiet_cores(&self, hints: &PlacementHints, cpus: &CpuSet) -> CpuSet {
        if !self.wants_quiet(hints) {
            return CpuSet::new();
        }
        &self.layout.machine.with_siblings(cpus) & &self.layout.usable
    }

    fn wants_quiet(&self, hints: &PlacementHints) -> bool {
        hints.isolation.or(self.settings.isolation) == Some(Isolation::Full)
    }
}

/// A place on cores that nobody else uses, if the pod wants one and there is one.
pub(super) fn place_apart(vacancy: &Vacancy, demands: &[Demand]) -> Option<Grants> {
    if !vacancy.native.wants_quiet(vacancy.hints) {
        return None;
    }
    search::place(
        &Vacancy { eligible: on_free_cores(vacancy, demands), ..vacancy.clone() },
        demands,
    )
}

/// The eligible CPUs whose cores nobody else uses.
pub(super) fn on_free_cores(vacancy: &Vacancy, demands: &[Demand]) -> CpuSet {
    let unshared: CpuSet = demands.iter().map(|one| &one.kept).chain([&vacancy.free]).collect();
    &vacancy.eligible & &vacancy.native.layout.whole_cores(&unshared)
}
