//! A Kubernetes node through pods' lives, lost events, failed writes and cpuherd's absences, until
//! cpuherd lets go. The real plugin answers the model runtime's calls.

mod checks;
mod daemon;
mod events;
mod runtime;

use std::cell::{Ref, RefMut};
use std::collections::BTreeMap;
use std::time::Duration;

use cpuherd_engine::cgroup::Controller;
use cpuherd_fixtures::{self as fixtures, Rng, any_of, one_in};
use cpuherd_k8s::api::{ApiEvent, WatchUpdate};
use cpuherd_k8s::nri::{Adjustment, Answer, Call, RuntimeInfo, RuntimeState};
use cpuherd_k8s::{Environment, Input, KubeletState};
use cpuherd_model::{
    CpuPolicy, CpuSet, Driver, MemoryPolicy, Pid, Settings, TopologyPolicy, WhenUnplaceable,
};
use cpuherd_node::{NodeSettings, Request, SWEEP};

use self::daemon::Daemon;
use self::runtime::{KubePod, kubepods};
use crate::coverage::Check;
use crate::host::{Faults, Mishap, Model, ModelHost, Trace};
use crate::{checks as promises, setup};

const EVENTS: usize = 40;
/// The process of a best-effort pod that is always there, and so shows the shared pool.
const SHARER: Pid = Pid(50);

struct Cluster {
    rng: Rng,
    host: ModelHost,
    driver: Driver,
    own: NodeSettings,
    kubelet: KubeletState,
    runtime: RuntimeInfo,
    label: Option<&'static str>,
    /// `None` while cpuherd is away.
    daemon: Option<Daemon>,
    pods: Vec<KubePod>,
    /// The CPUs that each process has been seen to have to itself, and must keep.
    pins: BTreeMap<Pid, CpuSet>,
    /// Nothing has been lost or has failed since the node was last found right.
    is_calm: bool,
    now: Duration,
    last_pid: u32,
}

pub fn live(seed: u64, tells_history: bool) {
    let mut cluster = Cluster::new(Rng::with_seed(seed), tells_history);
    for _ in 0..EVENTS {
        cluster.something_happens();
        if cluster.daemon.is_some() && one_in(&mut cluster.rng, 3) {
            cluster.settle();
            cluster.check_enforced();
        }
    }
    if cluster.daemon.is_none() {
        cluster.start_daemon();
    }
    cluster.settle();
    cluster.check_enforced();
    if cluster.has_only_pins_that_a_kubelet_keeps() && cluster.rng.bool() {
        cluster.hand_over();
    } else {
        cluster.unpin("unpin");
    }
}

fn settings(rng: &mut Rng, host: &ModelHost) -> Settings {
    let mut settings = fixtures::settings(rng, &host.model.borrow().kernel.machine);
    if one_in(rng, 3) {
        (settings.topology_policy, settings.memory_policy) =
            (TopologyPolicy::None, MemoryPolicy::None);
        settings.cpu_options.full_pcpus_only = false;
    }
    settings.cpu_policy = CpuPolicy::Static;
    settings.kubernetes.annotation_namespaces.insert("*".to_owned());
    settings.kubernetes.when_unplaceable =
        any_of(rng, &[WhenUnplaceable::Fail, WhenUnplaceable::Share]);
    settings
}

impl Cluster {
    fn new(mut rng: Rng, tells_history: bool) -> Self {
        let suits = |ModelHost { platform, .. }: &ModelHost| {
            platform.root_is_real && platform.controllers.contains(&Controller::Cpu)
        };
        let host =
            std::iter::repeat_with(|| setup::host(&mut rng, tells_history)).find(suits).unwrap();
        let own = NodeSettings { settings: settings(&mut rng, &host), file: None };
        let kubelet = KubeletState {
            settings: Some(Settings { cpu_policy: CpuPolicy::None, ..own.settings.clone() }),
            cpu_options: Some(own.settings.cpu_options),
            ..KubeletState::default()
        };
        let version = any_of(&mut rng, &["1.7.24", "2.1.0"]).to_owned();
        let mut cluster = Self {
            rng,
            driver: host.platform.driver(),
            host,
            own,
            kubelet,
            runtime: RuntimeInfo { name: "containerd".to_owned(), version },
            label: None,
            daemon: None,
            pods: Vec::new(),
            pins: BTreeMap::new(),
            is_calm: true,
            now: Duration::ZERO,
            last_pid: 100,
        };
        cluster.tell(format_args!("{:?}\n{:?}", cluster.host.platform, cluster.own));
        cluster.model_mut().kernel.exit(Pid(1));
        for names in [&[][..], &["burstable"], &["besteffort"]] {
            cluster.model_mut().make_cgroup(&kubepods(cluster.driver, names));
        }
        cluster.add_sharer();
        if !one_in(&mut cluster.rng, 4) {
            cluster.start_daemon();
        }
        cluster
    }

    fn model(&self) -> Ref<'_, Model> {
        self.host.model.borrow()
    }

    fn model_mut(&self) -> RefMut<'_, Model> {
        self.host.model.borrow_mut()
    }

    fn tell(&self, line: std::fmt::Arguments<'_>) {
        self.model().tell(line);
    }

    fn start_daemon(&mut self) {
        self.tell(format_args!("cpuherd starts"));
        self.model_mut().trace = Trace::default();
        self.daemon = Some(Daemon::start(&self.host, &self.own, self.kubelet.clone(), self.now));
        let known = self.pods.iter().filter(|pod| pod.is_known).map(KubePod::api_spec).collect();
        self.send(Input::Api(ApiEvent::Pods(WatchUpdate::Replace(known))));
        self.send_label();
        self.send(Input::Synchronized(self.runtime_state()));
    }

    fn send_label(&mut self) {
        let label = self.label.map(|mode| ("cpuherd.io/mode".to_owned(), mode.to_owned()));
        self.send(Input::Api(ApiEvent::Labels(label.into_iter().collect())));
    }

    fn runtime_state(&self) -> RuntimeState {
        let running = self.pods.iter().flat_map(|pod| pod.running.values());
        RuntimeState {
            runtime: self.runtime.clone(),
            pods: self.pods.iter().map(KubePod::sandbox).collect(),
            containers: running.map(|running| running.spec.clone()).collect(),
        }
    }

    /// One turn of the daemon's loop. `None` if there is no daemon, or it dies on the way.
    fn turn<T>(&mut self, work: impl FnOnce(&mut Daemon) -> T) -> Option<T> {
        self.now += Duration::from_millis(10);
        self.model_mut().trace = Trace::default();
        let daemon = self.daemon.as_mut()?;
        daemon.env.now = self.now;
        let result = work(daemon);
        daemon.plugin.reconcile(&mut daemon.env);
        daemon.plugin.publish(&[], &mut daemon.env);

        self.model_mut().faults.mishap = None;
        let Trace { has_crashed, has_failed_a_write, .. } = self.model().trace;
        self.is_calm &= !(has_crashed || has_failed_a_write);
        if self.is_calm {
            promises::refusals_have_a_cause(&self.model().trace);
        }
        if has_failed_a_write {
            Check::FailedWrite.ran();
        }
        if has_crashed {
            self.tell(format_args!("cpuherd crashes"));
            self.daemon = None;
        }
        Some(result).filter(|_| !has_crashed)
    }

    /// Now and then the next turn meets a mishap.
    fn tempt_fate(&mut self) {
        let mishap = match self.rng.u32(..24) {
            0 => Mishap::Crash { after: self.rng.usize(..6) },
            1 | 2 => Mishap::FlakyWrites(self.rng.fork()),
            _ => return,
        };
        self.tell(format_args!("  with {mishap:?}"));
        self.model_mut().faults.mishap = self.daemon.is_some().then_some(mishap);
    }

    fn send(&mut self, input: Input) {
        self.turn(|daemon| daemon.plugin.handle(input, &mut daemon.env));
    }

    /// `None` if no plugin answered, and so the runtime goes ahead.
    fn call(&mut self, call: Call) -> Option<Answer> {
        self.tell(format_args!("  {}", call.name()));
        self.tempt_fate();
        self.turn(|daemon| daemon.plugin.answer(call, &mut daemon.env))
    }

    /// A call whose answer does not matter, and which sometimes never arrives.
    fn notify(&mut self, call: Call) {
        if self.daemon.is_some() && one_in(&mut self.rng, 8) {
            self.tell(format_args!("  {} is lost", call.name()));
            self.is_calm = false;
            Check::LostEvent.ran();
        } else {
            self.call(call);
        }
    }

    /// What a timer or a write to a watched cgroup brings about.
    fn sweep(&mut self) {
        self.turn(|daemon| daemon.env.request(Request::Reconcile));
    }

    fn answer_resync(&mut self) {
        while let Some(adjustments) = self.daemon.as_mut().and_then(|it| it.env.resync.take()) {
            let runtime_state = self.runtime_state();
            for (id, adjustment) in adjustments {
                self.update_container(&id, &adjustment);
            }
            self.send(Input::Resynced(Some(runtime_state)));
        }
    }

    fn update_container(&mut self, id: &str, adjustment: &Adjustment) {
        for pod in &mut self.pods {
            let leaf = pod.leaf(id);
            for running in pod.running.values_mut().filter(|running| *running.spec.id == *id) {
                running.spec.adjust(adjustment);
                // The runtime reports no failure to the plugin.
                _ = self.host.model.borrow_mut().write_spec(&leaf, &running.spec.resources);
            }
        }
    }

    /// Ends every fault, and lets the daemon's timers run until it has nothing more to do.
    fn settle(&mut self) {
        self.tell(format_args!("every fault ends"));
        self.model_mut().faults = Faults::default();
        let mut quiet_sweeps = 0;
        for _ in 0..20 {
            let env = &mut self.daemon.as_mut().unwrap().env;
            env.activity = 0;
            let pause = if quiet_sweeps == 1 { 10 * SWEEP } else { SWEEP };
            self.now = (self.now + pause).max(env.node.next_retry().unwrap_or_default());
            self.sweep();
            let is_quiet = self.model().trace.writes == 0;
            self.answer_resync();
            let is_quiet = is_quiet && self.daemon.as_ref().unwrap().env.activity == 0;
            quiet_sweeps = if is_quiet { quiet_sweeps + 1 } else { 0 };
            // An untracked cgroup may have to be seen twice.
            if quiet_sweeps == 3 {
                self.is_calm = true;
                return;
            }
        }
        panic!("promise 4: the node never comes to rest");
    }
}
