//! One node through one life: who serves its requests, and what is known to be true of it.

use std::cell::{Ref, RefMut};
use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use cpuherd_engine::Ledger;
use cpuherd_fixtures::{Rng, one_in};
use cpuherd_model::{CpuId, CpuSet};
use cpuherd_node::{Event, Failure, Node, NodeSettings, Outcome, Reply, Request, RunMode};

use crate::checks::{self, Pins};
use crate::clients::Client;
use crate::coverage::Check;
use crate::forgotten::Forgotten;
use crate::hierarchy::Hierarchy;
use crate::host::{Faults, Mishap, Model, ModelHost, Trace};
use crate::host_processes::HostProcesses;
use crate::setup;

/// Far more than it takes for every backoff and truce to run out.
const MOST_RETRIES: usize = 30;

#[expect(clippy::struct_excessive_bools, reason = "each is a fact of its own")]
pub struct World {
    pub rng: Rng,
    pub host: ModelHost,
    pub daemon: Option<Node<ModelHost>>,
    pub clients: Vec<Client>,
    pub host_processes: HostProcesses,
    pub now: Duration,
    pub last_pid: u32,
    /// What a command or a daemon falls back on, as it would on a settings file.
    pub fallback: NodeSettings,
    /// As the last request that lived to answer left it.
    pub ledger: Ledger,
    /// The pins that nothing has had a reason to move since they were last seen to hold.
    pub pins: Pins,
    /// Every CPU that a ledger has called exclusive since then.
    pub claimed: CpuSet,
    /// Since then the state file was lost, so the cgroups may be all that knows of the pins.
    pub is_unrecorded: bool,
    /// Since then someone else has written to a cpuset.
    pub has_drifted: bool,
    /// A write has failed or met hotplug, so that masks may stand in for a partition.
    pub has_met_a_mishap: bool,
    /// Nothing has disturbed the node since the kernel last had all that the ledger calls for.
    pub is_settled: bool,
    /// The outside changes whose record was lost, so that they cannot be undone.
    pub forgotten: Forgotten,
    is_run_asking: bool,
    /// What this daemon has reported, and not yet called over.
    complaints: BTreeSet<String>,
    pristine: Vec<Hierarchy>,
}

impl World {
    pub fn new(seed: u64, tells_history: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let host = setup::host(&mut rng, tells_history);
        let has_systemd = host.platform.has_systemd;
        let host_processes =
            HostProcesses::move_in(&mut rng, &mut host.model.borrow_mut(), has_systemd);
        let kernel = host.model.borrow().kernel.clone();
        let mut world = Self {
            fallback: setup::configuration(&mut rng, &kernel.machine),
            rng,
            host,
            daemon: None,
            clients: Vec::new(),
            host_processes,
            is_run_asking: false,
            now: Duration::ZERO,
            last_pid: 1,
            ledger: Ledger::default(),
            pins: Pins::new(),
            claimed: CpuSet::new(),
            is_unrecorded: false,
            has_drifted: false,
            has_met_a_mishap: false,
            is_settled: true,
            forgotten: Forgotten::default(),
            complaints: BTreeSet::new(),
            pristine: kernel.hierarchies,
        };
        let (platform, cpus) = (&world.host.platform, kernel.machine.usable_cpus());
        world.tell(format_args!("{platform:?}\nCPUs {cpus}\n{:?}", world.fallback));
        if world.rng.bool() {
            world.start_daemon();
        }
        world
    }

    pub fn model(&self) -> Ref<'_, Model> {
        self.host.model.borrow()
    }

    pub fn model_mut(&self) -> RefMut<'_, Model> {
        self.host.model.borrow_mut()
    }

    pub fn tell(&self, line: fmt::Arguments<'_>) {
        self.model().tell(line);
    }

    pub fn any_cpu(&mut self) -> CpuId {
        let model = self.host.model.borrow();
        self.rng.choice(&model.kernel.machine.cpus).unwrap().id
    }

    pub fn start_daemon(&mut self) {
        self.tell(format_args!("a daemon starts"));
        self.daemon = Some(Node::new(self.host.clone(), self.fallback.clone(), RunMode::Daemon));
        self.complaints.clear();
    }

    /// Sends a request, which now and then meets a mishap. `None` if whoever served it died.
    pub fn ask(&mut self, request: Request) -> Option<Result<Outcome, Failure>> {
        let most = if self.rng.bool() { 6 } else { 40 };
        let after = self.rng.usize(..most);
        let mishap = match self.rng.u32(..16) {
            0..3 => Some(Mishap::Crash { after }),
            3 => Some(Mishap::FlakyWrites(self.rng.fork())),
            4 => Some(Mishap::Hotplug { after, cpu: self.any_cpu() }),
            _ => None,
        };
        self.serve(request, mishap).map(|reply| reply.result)
    }

    /// As `run` asks when it comes and when it goes.
    pub fn ask_in_passing(&mut self, request: Request) -> Option<Result<Outcome, Failure>> {
        self.is_run_asking = true;
        self.ask(request)
    }

    pub fn reconcile(&mut self) -> Reply {
        self.serve(Request::Reconcile, None).unwrap()
    }

    fn serve(&mut self, request: Request, mishap: Option<Mishap>) -> Option<Reply> {
        self.tell(format_args!("  {:?}: {request:?}, with {mishap:?}", self.now));
        let before = self.model().affinities();
        let alive = self.model().kernel.processes.len();
        let was_settled = self.is_settled && !self.has_drifted;
        let resized =
            if let Request::Resize(it) = &request { Some(it.workload.clone()) } else { None };
        self.model_mut().trace = Trace::default();
        self.model_mut().faults.mishap = mishap;

        let mut visitor = Node::new(self.host.clone(), self.fallback.clone(), RunMode::Command);
        let node = self.daemon.as_mut().unwrap_or(&mut visitor);
        // What another program wrote may outlast a `run`, and only the other requests vouch for it.
        let is_in_passing = std::mem::take(&mut self.is_run_asking);
        let reply = if is_in_passing {
            node.handle_in_passing(request, self.now)
        } else {
            node.handle(request, self.now)
        };
        let ledger = node.ledger().clone();

        self.model_mut().faults.mishap = None;
        assert_eq!(self.model().kernel.processes.len(), alive, "promise 9: a process was killed");
        checks::refusals_have_a_cause(&self.model().trace);
        let Trace { has_crashed, has_hotplugged, has_failed_a_write, .. } = self.model().trace;
        self.claimed |= &ledger.granted_cpus();
        self.has_met_a_mishap |= !has_crashed
            && (has_hotplugged || has_failed_a_write)
            && ledger
                .allocations
                .commands
                .iter()
                .any(|it| !it.owner.cpus_without_partition.is_empty());
        if has_hotplugged {
            self.excuse_pins_after_hotplug();
        }
        self.is_settled = !(has_crashed || has_hotplugged || has_failed_a_write)
            && reply.result.as_ref().map_or(self.is_settled, |outcome| outcome.is_settled);
        self.is_settled &= !(is_in_passing && self.has_drifted && self.daemon.is_none());
        if has_crashed {
            self.tell(format_args!("    it crashes"));
            if self.daemon.is_some() {
                self.start_daemon();
            }
            return None;
        }
        self.tell(format_args!("    {:?}", reply.result.as_ref().map(|done| done.is_settled)));
        self.check_events(&reply.events);
        // One that fails only in the kernel has been recorded, and is tried again.
        let is_unrecorded = !has_failed_a_write || self.model().faults.disk_is_full;
        if let Some(name) =
            resized.filter(|_| reply.result.is_err() && is_unrecorded && !has_hotplugged)
            && let [Some(old), Some(new)] = [&self.ledger, &ledger].map(|it| it.workload(&name))
            && was_settled
        {
            assert_eq!(old.request, new.request, "a resize that failed has changed {name}");
            Check::FailedResizeChangesNothing.ran();
        }
        if was_settled && has_failed_a_write && !has_hotplugged {
            self.check_nothing_is_taken_early(&before, &ledger);
        }
        self.ledger = ledger;
        if self.is_settled && !self.has_drifted {
            self.check_no_passing_overlap(&before);
        }
        if self.is_settled && reply.result.is_ok() {
            self.check_settled_node();
        }
        Some(reply)
    }

    /// Promise 7: a daemon says nothing twice, unless it has said in between that it was over.
    fn check_events(&mut self, events: &[Event]) {
        for event in events {
            self.tell(format_args!("    says: {event}"));
            let complaint = match event {
                Event::Failed(fault) if !fault.to_string().contains("the disk") => {
                    fault.cause.to_string()
                }
                Event::Contested { file, .. } => file.clone(),
                Event::Recovered { subject } => {
                    self.complaints.retain(|said| !said.contains(subject.trim_end_matches('/')));
                    continue;
                }
                _ => continue,
            };
            let is_new = self.complaints.insert(complaint);
            assert!(is_new || self.daemon.is_none(), "promise 7: said twice: {event}");
        }
    }

    /// Follows the daemon's timer until it has nothing left to wait for.
    pub fn run_out_timers(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        for _ in 0..MOST_RETRIES {
            let Some(moment) = self.daemon.as_ref().and_then(Node::next_retry) else {
                return events;
            };
            self.now = self.now.max(moment);
            events.extend(self.reconcile().events);
        }
        panic!("the daemon never comes to rest");
    }

    /// Ends every fault. The node must then converge, and stay without a write.
    pub fn calm_down(&mut self) {
        self.tell(format_args!("every fault ends"));
        self.model_mut().faults = Faults::default();
        self.model_mut().kernel.processes.values_mut().for_each(|memory| *memory = 0);
        self.reconcile();
        self.run_out_timers();
        assert!(self.is_settled, "the node does not converge");
        if self.daemon.is_some() && one_in(&mut self.rng, 4) {
            self.start_daemon();
        }
        let events = self.reconcile().events;
        assert_eq!(self.model().trace.writes, 0, "promise 4: a settled node was written to");
        let is_new = |event: &Event| !matches!(event, Event::StateIsNewer { .. });
        assert!(!events.iter().any(is_new), "promise 7: a settled node says {events:?}");
    }

    /// Promise 8: when all has ended, the node is as it was found.
    pub fn wind_up(&mut self) {
        self.calm_down();
        self.daemon = None;
        while !self.clients.is_empty() {
            self.end_workload(0);
        }
        self.calm_down();
        for unit in self.ledger.allocations.units.clone() {
            self.serve(Request::Unpin { unit: unit.request.name }, None);
        }
        self.check_host_is_restored();
        let model = self.model();
        for (now, pristine) in model.kernel.hierarchies.iter().zip(&self.pristine) {
            let is_ours = |path: &&String| path.starts_with(self.host.platform.layout.top().name());
            let mut left = now.cgroups.keys().filter(is_ours);
            assert!(left.all(|path| path.contains("residents")), "cgroups are left: {now:?}");
            let [now, pristine] =
                [now, pristine].map(|it| self.forgotten.erase(self.essentials(it)));
            assert_eq!(now, pristine, "promise 8: the cgroups are not as they were found");
            Check::CgroupsRestored.ran();
        }
        let mut files = model.disk.values();
        assert!(files.all(|content| checks::is_newer(content)), "a state file is left");
    }
}
