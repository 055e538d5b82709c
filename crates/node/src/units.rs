//! What `pin` and `unpin` do to the ledger.

use std::mem::discriminant;

use cpuherd_engine::cgroup::{CgroupVersion, Controller};
use cpuherd_engine::isolation::{Reach, aux_cpuset_of};
use cpuherd_engine::{Grant, Grants, Move, PinnedUnit, Pinning};
use cpuherd_model::{CpuSet, ForeignPins};

use crate::isolation::default_isolation;
use crate::reconciliation::{Observation, Reconciliation};
use crate::{Event, Failure, Fault, Host, Outcome, PinRequest};

impl<H: Host> Reconciliation<'_, H> {
    /// A stopped service or container keeps its CPUs. One that is gone does not.
    pub fn drop_vanished_units(&mut self) {
        let gone =
            self.ledger.allocations.units.extract_if(.., |unit| !self.host.has_unit(&unit.owner));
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
        let is_same = |known: &PinnedUnit| {
            known.name() == unit.name() || known.owner.cgroup == unit.owner.cgroup
        };
        let at = self.ledger.allocations.units.iter().position(is_same);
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
        let (cgroup, name) = (&unit.owner.cgroup, unit.name());
        let refuse = |why| Failure::Invalid(Fault::new(format_args!("cannot pin {name}: {why}")));
        if let Some(why) = self.ledger.why_not_pin(cgroup, &self.host.platform().layout, true) {
            return Err(refuse(why));
        }
        // Another kind of pin would last for another time.
        if let Some(other) = self.ledger.allocations.units.iter().find(|it| {
            it.owner.cgroup == *cgroup
                && discriminant(&it.owner.kind) != discriminant(&unit.owner.kind)
        }) {
            let name = other.name();
            return Err(refuse(format!("it is pinned already as {name}; pin or unpin that")));
        }
        let mut others =
            self.ledger.allocations.units.iter().filter(|it| it.owner.cgroup != *cgroup);
        if self.host.platform().version == CgroupVersion::V1
            && let Some(other) = others.find(|it| {
                it.name() != name && aux_cpuset_of(&it.owner.cgroup) == aux_cpuset_of(cgroup)
            })
        {
            return Err(refuse(format!(
                "on cgroup v1 its last name must differ from that of {}",
                other.name()
            )));
        }
        if !self.host.can_confine(cgroup) {
            let parent = self.host.locate(&cgroup.parent().unwrap_or_default(), None);
            let cause =
                format!("cannot pin {name}: {parent} does not enable the cpuset controller");
            let remedy = "Write +cpuset to cgroup.subtree_control there and above, or for a user's \
                          own units set Delegate=cpuset on user@.service.";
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
