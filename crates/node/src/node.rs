//! A live node: the one entry for commands and for the daemon.

use std::time::Duration;

use cpuherd_engine::cgroup::{CgroupPath, Step};
use cpuherd_engine::{Ledger, Placement, Workload};
use cpuherd_model::{CpuSet, Machine};

use crate::apply::describe;
use crate::cycle::{Cycle, Look, Standing};
use crate::store::Store;
use crate::troubles::Troubles;
use crate::{Configuration, Event, Failure, Fault, Host, Outcome, Reply, Request};

#[derive(Debug)]
pub struct Node<H> {
    host: H,
    store: Store,
    troubles: Troubles,
    /// The latest ledger known. It stands when the file is missing, damaged or cannot be written.
    ledger: Ledger,
    stay: Stay,
}

/// How long the caller looks after the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stay {
    /// For one command. When the last workload has gone, so does every trace of cpuherd.
    Visit,
    /// As its daemon. The top-level cgroup and the reservations stay, with or without workloads.
    Resident,
}

/// A node as it is, for those who only look.
#[derive(Clone, Debug)]
pub struct View {
    pub machine: Machine,
    /// Without the workloads that have ended, and with those that only the kernel knew.
    pub ledger: Ledger,
    pub shared_cpus: CpuSet,
    /// Whether a workload has ended and nobody has reclaimed what it held.
    pub has_remains: bool,
    /// What the kernel has yet to be told, in words.
    pub differences: Vec<String>,
}

impl<H: Host> Node<H> {
    /// `fallback` is in force if there is no ledger that says otherwise.
    pub fn new(host: H, fallback: Configuration, stay: Stay) -> Self {
        let ledger = Ledger {
            settings: fallback.settings,
            settings_file: fallback.file,
            ..Ledger::default()
        };
        Self { host, store: Store::default(), troubles: Troubles::default(), ledger, stay }
    }

    pub fn host(&self) -> &H {
        &self.host
    }

    pub fn host_mut(&mut self) -> &mut H {
        &mut self.host
    }

    /// The ledger as the last request left it.
    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// The cgroups whose values the last request kept.
    pub fn managed(&self) -> impl Iterator<Item = &CgroupPath> {
        self.troubles.last_tree().paths()
    }

    pub fn set_stay(&mut self, stay: Stay) {
        self.stay = stay;
    }

    /// When a `Reconcile` is next needed though nothing happens, on the clock of [`Node::handle`].
    pub fn next_retry(&self) -> Option<Duration> {
        self.troubles.next_moment()
    }

    /// Serves a request. `now` is read from any steady clock.
    pub fn handle(&mut self, request: Request, now: Duration) -> Reply {
        let mut events = Vec::new();
        let is_sweep = request == Request::Reconcile;
        let result = match self.cycle(true, now, &mut events) {
            Ok(mut cycle) => {
                let result = cycle.handle(request);
                events.append(&mut cycle.events);
                self.ledger = cycle.ledger;
                result
            }
            Err(fault) => Err(fault.into()),
        };
        if is_sweep {
            let fault = if let Err(Failure::Fault(fault)) = &result { Some(fault) } else { None };
            events.extend(self.troubles.note("the node", fault, now));
        }
        Reply { result, events }
    }

    /// The reply when not even the lock could be had. Like any fault, it is an event only once.
    pub fn cannot_start(&mut self, fault: Fault, now: Duration) -> Reply {
        let events = self.troubles.note("the node", Some(&fault), now).into_iter().collect();
        Reply { result: Err(fault.into()), events }
    }

    /// Answers a request as [`Node::handle`] would, and writes nothing.
    pub fn rehearse(&mut self, request: Request) -> Reply {
        let rehearsal = |mut cycle: Cycle<'_, H>| {
            let mut look = cycle.look()?;
            cycle.events.clear();
            let outcome = cycle.serve(request, &mut look)?;
            let (_, steps) = cycle.decide(&look);
            let outcome =
                cycle.complete(outcome, &steps, look.placement.shared_cpus(), steps.is_empty());
            cycle.events.retain(|event| matches!(event, Event::SettingsWithheld { .. }));
            Ok((outcome, cycle.events))
        };
        match self
            .cycle(false, Duration::ZERO, &mut Vec::new())
            .map_err(Failure::from)
            .and_then(rehearsal)
        {
            Ok((outcome, events)) => Reply { result: Ok(outcome), events },
            Err(failure) => Reply { result: Err(failure), events: Vec::new() },
        }
    }

    /// Reads the node. It needs neither privileges nor the lock.
    pub fn view(&mut self) -> Result<View, Fault> {
        let mut cycle = self.cycle(false, Duration::ZERO, &mut Vec::new())?;
        let look = cycle.look()?;
        let (_, steps) = cycle.decide(&look);
        Ok(View {
            shared_cpus: look.placement.shared_cpus(),
            has_remains: cycle.events.iter().any(|event| matches!(event, Event::Ended { .. }))
                || (cycle.ledger.workloads.is_empty() && !steps.is_empty()),
            differences: steps.iter().map(|step| describe(cycle.host, step)).collect(),
            machine: look.machine,
            ledger: cycle.ledger,
        })
    }

    fn cycle(
        &mut self,
        may_write: bool,
        now: Duration,
        events: &mut Vec<Event>,
    ) -> Result<Cycle<'_, H>, Fault> {
        if let Some(ledger) = self.store.load(&mut self.host, may_write, events)? {
            self.ledger = ledger;
        }
        let Self { host, store, troubles, ledger, stay } = self;
        let (ledger, stay) = (ledger.clone(), *stay);
        Ok(Cycle { host, store, troubles, ledger, stay, now, newcomer: None, events: Vec::new() })
    }
}

impl<H: Host> Cycle<'_, H> {
    fn handle(&mut self, request: Request) -> Result<Outcome, Failure> {
        let mut look = self.look()?;
        let is_sweep = request == Request::Reconcile;
        if matches!(request, Request::Admit(_)) && self.has_remains(&look) {
            // The newcomer may take the name, and so the cgroup, of one that has ended.
            self.converge(look, true)?;
            look = self.look()?;
        }
        let (before, told) = (self.ledger.clone(), self.events.len());
        let served = self.serve(request, &mut look).and_then(|outcome| {
            if !is_sweep {
                let (_, steps) = self.decide(&look);
                self.record(!steps.is_empty())?;
            }
            Ok(outcome)
        });
        let outcome = match served {
            Ok(outcome) => outcome,
            Err(failure) => {
                (self.ledger, self.newcomer) = (before, None);
                let unsaid = self.events.split_off(told).into_iter();
                self.events
                    .extend(unsaid.filter(|event| matches!(event, Event::SettingsWithheld { .. })));
                let look = self.look()?;
                self.converge(look, false)?;
                return Err(failure);
            }
        };
        self.announce(&outcome.moves);
        let Standing { taken, left, shared_cpus } = self.converge(look, !is_sweep)?;
        let outcome = self.complete(outcome, &taken, shared_cpus, left.is_empty());
        if let Some(workload) = &outcome.workload {
            self.confirm(workload, &left)?;
        }
        Ok(outcome)
    }

    /// Whether any workload's cgroup stands empty.
    fn has_remains(&self, look: &Look) -> bool {
        let layout = &self.host.platform().layout;
        let is_pod = |path: &CgroupPath| layout.workload_in(path.name()).is_some();
        look.snapshot
            .below(&layout.top())
            .any(|(path, observed)| is_pod(path) && !observed.is_populated)
    }

    fn complete(
        &self,
        outcome: Outcome,
        steps: &[Step],
        shared_cpus: CpuSet,
        is_settled: bool,
    ) -> Outcome {
        Outcome {
            // Hardware can change while a request is being served.
            workload: outcome
                .workload
                .and_then(|workload| self.ledger.workload(workload.name()).cloned()),
            changes: steps.iter().map(|step| describe(self.host, step)).collect(),
            settings: self.ledger.settings.clone(),
            shared_cpus,
            is_settled,
            ..outcome
        }
    }

    /// Fails unless the kernel, read back, gives `workload` all that it was granted.
    fn confirm(
        &mut self,
        workload: &Workload,
        left: &[(Step, Option<Fault>)],
    ) -> Result<(), Fault> {
        let Some((step, _)) = left.iter().find(|(step, _)| self.stands_in_the_way(step, workload))
        else {
            if self.newcomer.is_some() {
                let (workload, cpus) = (workload.name().to_owned(), workload.exclusive_cpus());
                self.events.push(Event::Admitted { workload, cpus });
            }
            return Ok(());
        };
        // A step that only waits does so for an earlier one, which has the cause.
        let in_the_way = left.iter().filter(|(step, _)| self.stands_in_the_way(step, workload));
        let fault = in_the_way.chain(left).find_map(|(_, fault)| fault.clone());
        Err(fault
            .unwrap_or_else(|| Fault::new(format_args!("could not {}", describe(self.host, step)))))
    }
}
