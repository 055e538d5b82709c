//! What `pin` and `unpin` do to the ledger.

use cpuherd_engine::cgroup::Controller;
use cpuherd_engine::isolation::Reach;
use cpuherd_engine::{Grant, Grants, Move, PinnedUnit, Pinning};
use cpuherd_model::{CpuSet, ForeignPins};

use crate::isolation::default_isolation;
use crate::reconciliation::{Observation, Reconciliation};
use crate::{Event, Failure, Fault, Host, Outcome, PinRequest};

impl<H: Host> Reconciliation<'_, H> {
    /// A stopped unit keeps its CPUs. One that systemd no longer knows does not.
    pub fn drop_vanished_units(&mut self) {
        let gone = self
            .ledger
            .allocations
            .units
            .extract_if(.., |unit| !self.host.has_unit(&unit.owner.cgroup));
        self.events.extend(gone.map(|unit| Event::Ended { workload: unit.request.name }));
    }

    /// Pinning a unit again changes its size or its level, around the CPUs that it has.
    pub fn pin(
        &mut self,
        pin: PinRequest,
        observed: &mut Observation,
        outcome: &mut Outcome,
    ) -> Result<(), Failure> {
        let PinRequest { mut unit, offer, force } = pin;
        self.check_can_pin(&unit)?;
        if let Some(offer) = offer {
            self.consider(offer, observed)?;
        }
        let at = self.ledger.allocations.units.iter().position(|known| known.name() == unit.name());
        let old = at.map(|at| self.ledger.allocations.units.remove(at));
        unit.request.hints.default_isolation = match &old {
            Some(old) => old.request.hints.default_isolation,
            None => default_isolation(self.host, &self.ledger),
        };
        let mut host = self.read_foreign_pins(&mut observed.machine, Some(&unit.owner.cgroup));
        let own = host.units.remove(&unit.owner.cgroup).unwrap_or_default().cpu_affinity;
        let pins = observed.machine.foreign_pins.clone();
        let kept = old.as_ref().filter(|old| unit.wants_the_place_of(old));
        if kept.is_none() {
            observed.placement = self.ledger.settle(&observed.machine).0;
        }
        observed.placement.respect(ForeignPins {
            own_affinity: own.clone(),
            is_forced: force,
            ..pins
        });
        let admission = match kept {
            Some(old) => observed.placement.resize((&old.request, &old.grants), &unit.request)?,
            None => observed.placement.plan(&unit.request)?,
        };
        let is_named = force || !unit.request.hints.cpus.is_empty();
        let cpus: CpuSet = admission.grants.values().map(|grant| &grant.cpus).collect();
        if !is_named && !own.is_empty() && !cpus.is_empty() && own.is_disjoint(&cpus) {
            let cause = format!(
                "cannot pin {} to {cpus:#}: with CPUAffinity={own} it could not start there",
                unit.name()
            );
            let remedy = "Remove that setting, or name the CPUs with --cpuset.";
            return Err(Failure::Invalid(Fault::new(cause).with_remedy(remedy)));
        }
        unit.grants = admission.grants;
        for (container, from) in old.into_iter().flat_map(|old| old.grants) {
            let to = unit.grants.get(&container).filter(|to| to.cpus != from.cpus).cloned();
            outcome.moves.extend(to.map(|to| Move { owner: unit.id(), container, from, to }));
        }
        if let Some(container) =
            unit.request.containers.first().filter(|_| unit.exclusive_cpus().is_empty())
        {
            let why =
                Pinning::of(&unit.request, container, &self.ledger.settings, &Grant::default());
            let cause = format!("cannot pin {}: {why}", unit.name());
            return Err(Failure::Invalid(Fault::new(cause)));
        }
        outcome.warnings = admission.warnings;
        outcome.unit = Some(unit.clone());
        self.ledger
            .allocations
            .units
            .insert(at.unwrap_or(self.ledger.allocations.units.len()), unit);
        Ok(())
    }

    fn check_can_pin(&self, unit: &PinnedUnit) -> Result<(), Failure> {
        if !self.host.platform().controllers.contains(&Controller::Cpuset) {
            return Err(Failure::Unfit(self.host.explain_missing(Controller::Cpuset)));
        }
        if self.host.reach() == Reach::Subtree {
            let cause = format!("cannot pin {} from a ledger for part of the node", unit.name());
            let remedy = "Leave out --cgroup-root and cgroupRoot.";
            return Err(Failure::Invalid(Fault::new(cause).with_remedy(remedy)));
        }
        Ok(())
    }

    /// Lets go of one unit, or of all. One that is not pinned is no error, so this can be repeated.
    pub fn unpin(&mut self, name: Option<&str>, outcome: &mut Outcome) {
        let is_meant = |unit: &mut PinnedUnit| name.is_none_or(|name| name == unit.name());
        for mut unit in self.ledger.allocations.units.extract_if(.., is_meant) {
            outcome.moves.extend(unit.regrant(Grants::new()));
        }
    }
}
