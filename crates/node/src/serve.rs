//! What each request does to the ledger. Reconciliation then makes the kernel follow.

use cpuherd_engine::cgroup::{Action, Controller, Knob, Step, outside_cgroups, reserved_cgroups};
use cpuherd_engine::kubernetes::CurrentMode;
use cpuherd_engine::{
    AvailableMemory, CommandOwner, Grant, Ledger, Move, Workload, exclusive_cpus,
};
use cpuherd_model::{Container, MemoryReservation, Resource, Settings};

use crate::isolation::{cpus_without_partition, default_isolation, survey};
use crate::reconciliation::{Observation, Reconciliation};
use crate::{
    Admit, Event, Failure, Fault, Host, NodeSettings, Outcome, Presence, Request, Resize, RunMode,
    SettingsOffer,
};

/// `status` also lists units and pods, which other commands change.
pub fn no_such_workload(ledger: &Ledger, name: &str) -> Fault {
    let unit = ledger.unit(name).or_else(|| ledger.unit(&format!("{name}.service")));
    let mut pods = ledger.allocations.pods.iter();
    let remedy = if let Some(unit) = unit {
        format!("{} was pinned: use `cpuherd pin` or `cpuherd unpin`.", unit.name())
    } else if pods.any(|pod| pod.name() == name) {
        "That is one of the kubelet's pods: use kubectl.".to_owned()
    } else {
        "`cpuherd status` lists those that run.".to_owned()
    };
    Fault::new(format_args!("no workload is named {name:?}")).with_remedy(remedy)
}

impl<H: Host> Reconciliation<'_, H> {
    /// Changes the ledger as asked. On failure the caller discards the changes.
    pub fn serve(
        &mut self,
        request: Request,
        observed: &mut Observation,
    ) -> Result<Outcome, Failure> {
        let mut outcome = Outcome::default();
        match request {
            Request::Reconcile => {
                self.relieve_short_memory(&observed.machine)?;
                return Ok(outcome);
            }
            Request::Admit(admit) => self.admit(*admit, observed, &mut outcome)?,
            Request::Finish { workload, container } => {
                self.workload(&workload)?.grants.remove(&container);
            }
            Request::Resize(resize) => self.resize(&resize, observed, &mut outcome)?,
            Request::Pin(pin) => self.pin(*pin, observed, &mut outcome)?,
            Request::Unpin { unit } => self.unpin(Some(&unit), &mut outcome),
            Request::Configure(configuration) => {
                outcome.moves = self.configure(*configuration, observed)?;
            }
            Request::Reset => {
                self.ledger.settings = Settings::default();
                self.ledger.settings_file = None;
                self.unpin(None, &mut outcome);
                self.adopt_outdated_placeholders();
                self.ledger
                    .allocations
                    .commands
                    .iter_mut()
                    .for_each(|workload| workload.owner.let_go = true);
                let record = self.ledger.kubernetes.as_mut();
                if let Some(record) = record.filter(|record| record.is_enforcing()) {
                    record.current_mode = CurrentMode::Unpin;
                    observed.snapshot = self.observe(&observed.machine)?;
                }
            }
            Request::Pods(pod_event) => {
                self.handle_pod_event(&pod_event, observed, &mut outcome)?;
            }
        }
        let (placement, moves) = self.ledger.settle(&observed.machine);
        if self.affects_everyone(&observed.machine) {
            observed.snapshot = self.observe(&observed.machine)?;
        }
        observed.survey =
            survey(self.host, &mut self.ledger, &observed.machine, &observed.snapshot, &placement)?;
        observed.placement = placement;
        outcome.moves.extend(moves);
        Ok(outcome)
    }

    fn workload(&mut self, name: &str) -> Result<&mut Workload, Failure> {
        let missing = no_such_workload(&self.ledger, name);
        self.ledger.workload_mut(name).ok_or(Failure::Invalid(missing))
    }

    fn admit(
        &mut self,
        admit: Admit,
        observed: &mut Observation,
        outcome: &mut Outcome,
    ) -> Result<(), Failure> {
        let Admit {
            mut pod,
            origin,
            name_is_a_hint,
            grace_seconds,
            pause,
            ticket,
            offer,
            caller,
            force,
            adopted,
        } = admit;
        if let Some(admitted) =
            self.ledger.allocations.commands.iter().find(|one| one.owner.ticket == Some(ticket))
        {
            self.admitting = Some((admitted.name().to_owned(), pause));
            outcome.workload = Some(admitted.clone());
            return Ok(());
        }
        if let Some(offer) = offer {
            self.consider(offer, observed)?;
        }
        if name_is_a_hint {
            pod.name = self.ledger.free_name(&pod.name);
        } else if self.ledger.workload(&pod.name).is_some() {
            let fault =
                Fault::new(format_args!("a workload named {} is already running", pod.name));
            let remedy =
                format!("Choose another with --name, or end it with `cpuherd stop {}`.", pod.name);
            return Err(Failure::Invalid(fault.with_remedy(remedy)));
        }
        pod.hints.default_isolation = default_isolation(self.host, &self.ledger);
        let mut spare = AvailableMemory::default();
        if pod.containers.iter().any(|one| exclusive_cpus(&pod, one, &self.ledger.settings) > 0) {
            self.respect_foreign_pins(observed, force);
            if pod.containers.iter().any(|one| pod.limit_of(one, &Resource::Memory).is_some()) {
                spare = self.spare_memory()?;
                observed.placement.consider_memory(spare.clone());
            }
        }
        let admission = observed.placement.plan(&pod)?;
        let mut workload = Workload::new(pod, origin, admission.grants, &self.ledger.settings);
        workload.owner =
            CommandOwner { grace_seconds, ticket: Some(ticket), caller, adopted, ..workload.owner };
        workload.owner.cpus_without_partition =
            cpus_without_partition(self.host, &self.ledger, &observed.machine);
        workload.check_names().map_err(|error| Failure::Invalid(Fault::new(error)))?;
        outcome.warnings = admission.warnings;
        outcome.warnings.extend(self.check_controllers(&workload)?);
        if self.ledger.settings.memory_reservation == MemoryReservation::None {
            workload.protect_memory(&observed.machine, &spare);
        }
        outcome.warnings.extend(workload.bind_memory(&observed.machine, spare));
        self.admitting = Some((workload.name().to_owned(), pause));
        outcome.workload = Some(workload.clone());
        self.ledger.allocations.commands.push(workload);
        Ok(())
    }

    fn resize(
        &mut self,
        resize: &Resize,
        observed: &mut Observation,
        outcome: &mut Outcome,
    ) -> Result<(), Failure> {
        let old = self.workload(&resize.workload)?.clone();
        let invalid = |cause: String| {
            Failure::Invalid(Fault::new(format_args!("cannot resize {}: {cause}", old.name())))
        };
        if old.owner.adopted.is_some() && resize.size.memory.is_some() {
            return Err(invalid("it was pinned, and its limits are its unit's".to_owned()));
        }
        if old.owner.let_go {
            return Err(invalid("`reset` has let go of it; start it again".to_owned()));
        }
        let pod = resize
            .size
            .resize(&old, resize.container.as_deref())
            .map_err(|error| invalid(error.to_string()))?;
        if let Some(most) = old.owner.caller.memory.filter(|&most| resize.size.memory > Some(most))
        {
            return Err(invalid(format!("the unit that started it allows {most} of memory")));
        }
        if resize.size.cpus.is_some() {
            self.respect_foreign_pins(observed, resize.force);
        }
        let admission = observed.placement.resize((&old.request, &old.grants), &pod)?;
        let mut new = Workload { request: pod, ..old.clone() };
        new.owner.rebuilt = false;
        outcome.moves = new.regrant(admission.grants);
        outcome.warnings = admission.warnings;
        outcome.warnings.extend(self.check_controllers(&new)?);
        for (container, _) in new
            .running()
            .filter(|&(container, _)| Some(container) != old.request.container(&container.name))
        {
            let in_use =
                self.host.memory_in_use(&self.host.platform().layout.container(&new, container))?;
            if let Some(limit) = resize.size.memory.filter(|&limit| limit < in_use) {
                return Err(invalid(format!(
                    "it is using {in_use} of memory, so a limit of {limit} would kill it"
                )));
            }
        }
        *self.workload(&resize.workload)? = new.clone();
        outcome.workload = Some(new);
        Ok(self.relieve_short_memory(&observed.machine)?)
    }

    pub fn consider(
        &mut self,
        offer: SettingsOffer,
        observed: &mut Observation,
    ) -> Result<(), Failure> {
        let SettingsOffer { configuration, is_explicit } = offer;
        let is_from_elsewhere =
            self.ledger.settings_file.is_some() && self.ledger.settings_file != configuration.file;
        if !is_explicit && (is_from_elsewhere || self.run_mode != RunMode::Command) {
            return Ok(());
        }
        if configuration.settings == self.ledger.settings {
            return self.check_reserved_cgroups(&configuration.source());
        }
        let mut trial = Ledger { settings: configuration.settings.clone(), ..self.ledger.clone() };
        let (_, would_move) = trial.settle(&observed.machine);
        if would_move.is_empty() && self.run_mode == RunMode::Command {
            self.configure(configuration, observed)?;
        } else {
            self.events
                .push(Event::SettingsWithheld { source: configuration.source(), would_move });
        }
        Ok(())
    }

    fn check_reserved_cgroups(&self, source: &str) -> Result<(), Failure> {
        let reserved = reserved_cgroups(&self.ledger.settings, &self.host.platform().layout);
        let absent = reserved.filter(|cgroup| self.host.presence(cgroup) == Presence::Absent);
        let absent: Vec<_> = absent.map(|cgroup| cgroup.to_string()).collect();
        if absent.is_empty() {
            return Ok(());
        }
        let cause =
            format!("{source} reserves for a cgroup that does not exist: {}", absent.join(", "));
        let remedy = "Create it, name the right one, or take it out of enforceNodeAllocatable.";
        Err(Failure::Invalid(Fault::new(cause).with_remedy(remedy)))
    }

    fn configure(
        &mut self,
        configuration: NodeSettings,
        observed: &mut Observation,
    ) -> Result<Vec<Move>, Failure> {
        let source = configuration.source();
        let is_new = configuration.settings != self.ledger.settings;
        let platform = self.host.platform();
        let outside = outside_cgroups(&self.ledger, &platform.layout);
        self.ledger.settings = configuration.settings;
        self.ledger.settings_file = configuration.file;

        self.check_reserved_cgroups(&source)?;
        if outside_cgroups(&self.ledger, &platform.layout) != outside {
            observed.snapshot = self.observe(&observed.machine)?;
        }
        if self.ledger.lacks_cpus(&observed.machine) {
            self.read_foreign_pins(&mut observed.machine, None);
        }
        let (placement, moves) = self.ledger.settle(&observed.machine);
        if !moves.is_empty() && !platform.controllers.contains(&Controller::Cpuset) {
            return Err(Failure::Unfit(self.host.explain_missing(Controller::Cpuset)));
        }
        observed.placement = placement;
        self.events.extend(is_new.then_some(Event::Configured { source }));
        Ok(moves)
    }

    /// Refuses a workload that asks for what no controller can enforce, and warns of the rest.
    fn check_controllers(&self, workload: &Workload) -> Result<Vec<String>, Failure> {
        let settings = &self.ledger.settings;
        let any = |holds: &dyn Fn(&Container, &Grant) -> bool| {
            workload.running().any(|(one, grant)| holds(one, grant))
        };
        let is_limited = |container: &Container, resource| {
            workload.request.limit_of(container, resource).is_some()
        };
        let has_huge_pages = workload
            .request
            .requests()
            .iter()
            .any(|(resource, _)| matches!(resource, Resource::HugePages(_)));
        let mut warnings = Vec::new();
        for controller in Controller::ALL
            .into_iter()
            .filter(|one| !self.host.platform().controllers.contains(one))
        {
            let (is_needed, goes_without) = match controller {
                Controller::Cpuset => (any(&|_, grant| *grant != Grant::default()), None),
                Controller::Cpu => (
                    any(&|one, grant| {
                        settings.cpu_quota
                            && !grant.is_exclusive()
                            && is_limited(one, &Resource::Cpu)
                    }),
                    Some("CPU weights"),
                ),
                Controller::Memory => {
                    (any(&|one, _| is_limited(one, &Resource::Memory)), Some("memory reservations"))
                }
                Controller::Pids => (false, settings.pod_pids_limit.map(|_| "process limits")),
                Controller::Hugetlb => (false, has_huge_pages.then_some("huge page limits")),
            };
            if is_needed {
                return Err(Failure::Unfit(self.host.explain_missing(controller)));
            }
            let cause = || self.host.explain_missing(controller).cause;
            warnings
                .extend(goes_without.map(|what| format!("{what} are not enforced: {}", cause())));
        }
        Ok(warnings)
    }

    /// Whether `workload` must not run, or count as resized, while `step` has not been taken.
    pub fn stands_in_the_way(&self, step: &Step, workload: &Workload) -> bool {
        if matches!(step.action, Action::Isolate(_)) {
            return workload.is_pinned() && self.awaits_isolation(step, &workload.request);
        }
        let pod = self.host.platform().layout.pod(workload);
        let shapes_it = !matches!(step.action, Action::Set { knob, .. } if knob != Knob::Cpus);
        // Whoever is not where the ledger has it may be anywhere: hotplug throws v1 processes up
        // to an ancestor, and a v2 cpuset with nothing online gets all that its parent has.
        let confines_someone = matches!(
            step.action,
            Action::Set { knob: Knob::Cpus, .. } | Action::Attach(_) | Action::EnableControllers(_)
        );
        step.cgroup.is_within(&pod)
            || (pod.is_within(&step.cgroup) && shapes_it)
            || (confines_someone && workload.is_pinned())
    }
}

impl NodeSettings {
    /// Where the settings came from, for a message.
    pub fn source(&self) -> String {
        self.file
            .as_ref()
            .map_or("cpuherd's defaults".to_owned(), |file| file.display().to_string())
    }
}
