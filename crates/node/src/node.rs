//! A live node: the one entry for commands and for the daemon.

use std::time::Duration;

use cpuherd_engine::cgroup::{Action, CgroupPath};
use cpuherd_engine::{Ledger, Placement};
use cpuherd_model::{CpuSet, Machine};

use crate::apply::describe;
use crate::reconciliation::Reconciliation;
use crate::retries::RetryTracker;
use crate::store::{Backup, Store};
use crate::{Event, Failure, Fault, Host, NodeSettings, Reply, Request};

/// How often a daemon looks at everything, for the changes that raise no event.
pub const SWEEP: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Node<H> {
    host: H,
    store: Store,
    retries: RetryTracker,
    /// The latest ledger known. It stands when the file is missing, damaged or cannot be written.
    ledger: Ledger,
    run_mode: RunMode,
}

/// How long the caller looks after the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunMode {
    /// For one command. When the last workload has gone, so does every trace of cpuherd.
    Command,
    /// As its daemon. The top-level cgroup and the reservations stay, with or without workloads.
    Daemon,
    /// As its daemon, and the container runtime's plugin.
    Plugin,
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
    pub fn new(host: H, fallback: NodeSettings, run_mode: RunMode) -> Self {
        let ledger = Ledger {
            settings: fallback.settings,
            settings_file: fallback.file,
            ..Ledger::default()
        };
        Self { host, store: Store::default(), retries: RetryTracker::default(), ledger, run_mode }
    }

    pub fn host(&self) -> &H {
        &self.host
    }

    pub fn host_mut(&mut self) -> &mut H {
        &mut self.host
    }

    /// Starts from the state file again, as a new command would, and keeps only its backoffs.
    pub fn reopen(&mut self, host: H) {
        let Ledger { settings, settings_file, .. } = std::mem::take(&mut self.ledger);
        self.ledger = Ledger { settings, settings_file, ..Ledger::default() };
        (self.host, self.store) = (host, Store::default());
    }

    /// For when someone else has taken over whatever was failing.
    pub fn forget_retries(&mut self) {
        self.retries = RetryTracker::default();
    }

    pub fn into_host(self) -> H {
        self.host
    }

    /// The ledger as the last request left it.
    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// The cgroups whose values the last request kept.
    pub fn managed(&self) -> impl Iterator<Item = &CgroupPath> {
        self.retries.last_tree().paths()
    }

    pub fn set_run_mode(&mut self, run_mode: RunMode) {
        self.run_mode = run_mode;
    }

    /// When a `Reconcile` is next needed though nothing happens, on the clock of [`Node::handle`].
    pub fn next_retry(&self) -> Option<Duration> {
        self.retries.next_moment()
    }

    /// Serves a request. `now` is read from any steady clock.
    pub fn handle(&mut self, request: Request, now: Duration) -> Reply {
        self.serve(request, now, false)
    }

    /// Serves the arrival or the departure of a `run`, at a cost that hardly grows with the node.
    /// Unlike [`Node::handle`], it may leave what others wrote to the cgroups of shared workloads.
    pub fn handle_in_passing(&mut self, request: Request, now: Duration) -> Reply {
        let concerns_only_itself = matches!(request, Request::Admit(_) | Request::Reconcile);
        self.serve(request, now, concerns_only_itself && self.run_mode == RunMode::Command)
    }

    fn serve(&mut self, request: Request, now: Duration, may_pass_by: bool) -> Reply {
        let mut events = Vec::new();
        let is_sweep = request == Request::Reconcile;
        let reconciliation =
            self.reconciliation(true, now, &mut events).and_then(|mut reconciliation| {
                if may_pass_by {
                    reconciliation.unaffected =
                        reconciliation.find_unaffected(&reconciliation.host.machine()?)?;
                }
                Ok(reconciliation)
            });
        let result = match reconciliation {
            Ok(mut reconciliation) => {
                let result = reconciliation.handle(request);
                events.append(&mut reconciliation.events);
                self.ledger = reconciliation.ledger;
                result
            }
            Err(fault) => Err(fault.into()),
        };
        if is_sweep {
            let fault = if let Err(Failure::Fault(fault)) = &result { Some(fault) } else { None };
            events.extend(self.retries.note("the node", fault, now));
        }
        Reply { result, events }
    }

    /// The reply when not even the lock could be had. Like any fault, it is an event only once.
    pub fn cannot_start(&mut self, fault: Fault, now: Duration) -> Reply {
        let events = self.retries.note("the node", Some(&fault), now).into_iter().collect();
        Reply { result: Err(fault.into()), events }
    }

    /// Answers a request as [`Node::handle`] would, and writes nothing.
    pub fn rehearse(&mut self, request: Request) -> Reply {
        let rehearsal = |mut reconciliation: Reconciliation<'_, H>| {
            let mut observed = reconciliation.refresh()?;
            reconciliation.events.clear();
            let outcome = reconciliation.serve(request, &mut observed)?;
            let (_, steps) = reconciliation.decide(&observed);
            let mut outcome =
                reconciliation.complete(outcome, &steps, &observed.placement, steps.len());
            reconciliation.vouch(&mut outcome, &observed, std::iter::empty());
            reconciliation.events.retain(|event| matches!(event, Event::SettingsWithheld { .. }));
            Ok((outcome, reconciliation.events))
        };
        match self
            .reconciliation(false, Duration::ZERO, &mut Vec::new())
            .map_err(Failure::from)
            .and_then(rehearsal)
        {
            Ok((outcome, events)) => Reply { result: Ok(outcome), events },
            Err(failure) => Reply { result: Err(failure), events: Vec::new() },
        }
    }

    /// Reads the node. It needs neither privileges nor the lock.
    pub fn view(&mut self) -> Result<View, Fault> {
        let mut reconciliation = self.reconciliation(false, Duration::ZERO, &mut Vec::new())?;
        let observed = reconciliation.refresh()?;
        let (_, mut steps) = reconciliation.decide(&observed);
        if reconciliation.host.is_copy() {
            steps.retain(|step| !matches!(step.action, Action::Isolate(_)));
        }
        Ok(View {
            shared_cpus: observed.placement.shared_cpus(),
            has_remains: reconciliation
                .events
                .iter()
                .any(|event| matches!(event, Event::Ended { .. }))
                || (reconciliation.ledger.allocations.commands.is_empty() && !steps.is_empty()),
            differences: steps.iter().map(|step| describe(reconciliation.host, step)).collect(),
            machine: observed.machine,
            ledger: reconciliation.ledger,
        })
    }

    fn reconciliation(
        &mut self,
        may_write: bool,
        now: Duration,
        events: &mut Vec<Event>,
    ) -> Result<Reconciliation<'_, H>, Fault> {
        if let Some(ledger) = self.store.load(&mut self.host, may_write, events)? {
            self.ledger = ledger;
        } else if self.store.is_blank() {
            Backup::restore(&self.host, &mut self.ledger);
        }
        let Self { host, store, retries, ledger, run_mode } = self;
        let (ledger, run_mode) = (ledger.clone(), *run_mode);
        let (admitting, unaffected, events) = Default::default();
        Ok(Reconciliation {
            host,
            store,
            retries,
            ledger,
            run_mode,
            now,
            admitting,
            unaffected,
            events,
        })
    }
}
