//! A Kubernetes node through pods' lives, cpuherd's absences and hotplug, until it lets go.

mod checks;
mod kubelet;

use std::collections::BTreeMap;
use std::time::Duration;

use cpuherd_engine::cgroup::{Controller, Knob, Value, Version};
use cpuherd_engine::kubernetes::{CurrentMode, PodEvent, is_mixed};
use cpuherd_fixtures::{self as fixtures, Rng, any_of, one_in};
use cpuherd_model::{CpuPolicy, CpuSet, Pid, PlacementHints, Resource, Role, WhenUnplaceable};
use cpuherd_node::{Configuration, Failure, Node, Outcome, Request, RunMode};

use self::kubelet::{KubePod, TOP, destroy, make, quota, spawn};
use crate::coverage::Check;
use crate::host::{ModelHost, Trace};
use crate::kernel::Kernel;
use crate::setup;

const EVENTS: usize = 40;

struct Cluster {
    rng: Rng,
    host: ModelHost,
    configuration: Configuration,
    /// `None` while cpuherd is away.
    node: Option<Node<ModelHost>>,
    pods: Vec<KubePod>,
    /// The CPUs that each process has been seen to own, and must keep.
    pins: BTreeMap<Pid, CpuSet>,
    clock: u32,
}

pub fn live(seed: u64, tells_history: bool) {
    let mut cluster = Cluster::new(Rng::with_seed(seed), tells_history);
    for _ in 0..EVENTS {
        cluster.something_happens();
        cluster.check_settled();
    }
    cluster.come_back();
    if cluster.has_only_pins_that_a_kubelet_keeps() {
        let before = cluster.host.model.borrow().affinities();
        cluster.synchronize(CurrentMode::HandOver);
        let during = std::mem::take(&mut cluster.host.model.borrow_mut().trace.affinities);
        assert!(during.iter().all(|now| *now == before), "the hand-over moved someone");
        Check::PodsHandedOver.ran();
    } else {
        cluster.synchronize(CurrentMode::Unpin);
        cluster.check_unpinned();
    }
}

impl Cluster {
    fn new(mut rng: Rng, tells_history: bool) -> Self {
        let suits = |host: &ModelHost| {
            let platform = &host.platform;
            !platform.has_systemd
                && platform.root_is_real
                && platform.controllers.contains(&Controller::Cpu)
        };
        let host =
            std::iter::repeat_with(|| setup::host(&mut rng, tells_history)).find(suits).unwrap();
        let mut settings = fixtures::settings(&mut rng, &host.model.borrow().kernel.machine);
        settings.cpu_policy = CpuPolicy::Static;
        settings.kubernetes.annotation_namespaces.insert("*".to_owned());
        settings.kubernetes.when_unplaceable =
            any_of(&mut rng, &[WhenUnplaceable::Fail, WhenUnplaceable::Share]);
        let configuration = Configuration { settings, file: None };
        let cluster = Self {
            rng,
            host,
            configuration,
            node: None,
            pods: Vec::new(),
            pins: BTreeMap::new(),
            clock: 100,
        };
        cluster.kernel(|kernel| {
            kernel.exit(Pid(1));
            make(kernel, "", TOP);
            make(kernel, TOP, "burstable");
            make(kernel, TOP, "besteffort");
        });
        cluster
    }

    fn kernel<T>(&self, with: impl FnOnce(&mut Kernel) -> T) -> T {
        with(&mut self.host.model.borrow_mut().kernel)
    }

    fn tell(&self, line: std::fmt::Arguments<'_>) {
        self.host.model.borrow().tell(line);
    }

    fn tick(&mut self) -> u32 {
        self.clock += 1;
        self.clock
    }

    /// `None` while cpuherd is away.
    fn ask(&mut self, request: Request) -> Option<Result<Outcome, Failure>> {
        let now = Duration::from_secs(u64::from(self.tick()) * 1000);
        self.host.model.borrow_mut().trace = Trace::default();
        let reply = self.node.as_mut()?.handle(request, now);
        reply.events.iter().for_each(|event| self.tell(format_args!("    {event}")));
        assert_eq!(self.host.model.borrow().trace.refusals, [""; 0]);
        assert!(matches!(reply.result, Ok(_) | Err(Failure::Refused(_))), "{:?}", reply.result);
        Some(reply.result)
    }

    fn handle_pod_event(&mut self, pod_event: PodEvent) -> Option<Result<Outcome, Failure>> {
        self.ask(Request::Pods(Box::new(pod_event)))
    }

    fn synchronize(&mut self, current_mode: CurrentMode) {
        let pods = Some(self.pods.iter().map(|pod| pod.pod_info(&pod.running)).collect());
        self.handle_pod_event(PodEvent::Synchronize {
            current_mode,
            why_not: None,
            label: None,
            pods,
        });
    }

    fn come_back(&mut self) {
        self.tell(format_args!("cpuherd starts"));
        self.node = Some(Node::new(self.host.clone(), self.configuration.clone(), RunMode::Plugin));
        self.ask(Request::Reconcile);
        self.synchronize(CurrentMode::Enforce);
    }

    fn something_happens(&mut self) {
        let pod = (!self.pods.is_empty()).then(|| self.rng.usize(..self.pods.len()));
        match (self.rng.u32(..25), pod) {
            (0..8, Some(at)) => self.advance(at),
            (8..10, Some(at)) => self.crash(at),
            (10..12, Some(at)) => self.remove(at),
            (12, Some(at)) => self.resize(at),
            (13, _) if self.node.is_some() => self.hotplug(),
            (14, _) => self.go_away(),
            (15, Some(at)) => self.nest(at),
            (16..20, _) if self.node.is_none() => self.come_back(),
            (20, Some(at)) => self.deliver_spec(at),
            _ => self.add(),
        }
    }

    fn deliver_spec(&mut self, at: usize) {
        self.tell(format_args!("the spec of {} arrives", self.pods[at].spec.name));
        self.pods[at].is_known = true;
        self.synchronize(CurrentMode::Enforce);
        let entry = self.record().and_then(|record| record.pod(&self.pods[at].spec.name));
        assert!(entry.is_none_or(|entry| entry.has_spec), "the spec was not merged");
    }

    fn go_away(&mut self) {
        self.tell(format_args!("cpuherd is killed"));
        if self.node.take().is_some() && one_in(&mut self.rng, 3) {
            self.tell(format_args!("its state is lost"));
            self.forget_pins_that_cannot_be_read_back();
            self.host.model.borrow_mut().disk.clear();
        }
    }

    fn hotplug(&mut self) {
        let cpus = self.kernel(|kernel| kernel.machine.cpus_where(|_| true));
        let cpu = self.rng.choice(cpus.iter().collect::<Vec<_>>()).unwrap();
        self.tell(format_args!("CPU {cpu} comes or goes"));
        self.kernel(|kernel| kernel.toggle(cpu));
        // The pool must not be empty, so even one who did not own it may lose a CPU.
        self.pins.clear();
        self.ask(Request::Reconcile);
    }

    fn add(&mut self) {
        let (name, pause) = (format!("pod{}", self.tick()), Pid(self.tick()));
        let machine = self.kernel(|kernel| kernel.machine.clone());
        let mut spec = fixtures::pod(&mut self.rng, &name, &machine);
        spec.hints = PlacementHints::default();
        let choices = [
            ("exclusive", "true"),
            ("exclusive", "false"),
            ("exclusive-cpus", "c0=1"),
            ("whole-cores", "true"),
        ];
        let annotation = one_in(&mut self.rng, 3).then(|| any_of(&mut self.rng, &choices));
        let annotations =
            annotation.map(|(key, value)| (format!("cpuherd.io/{key}"), value.to_owned()));
        let cgroup = self.kernel(|kernel| {
            let cgroup = make(kernel, &KubePod::parent(&spec), &name);
            kernel.write(&cgroup, Knob::Quota, &quota(spec.limit(&Resource::Cpu))).unwrap();
            let sandbox = make(kernel, &cgroup, "sandbox");
            spawn(kernel, &sandbox, pause);
            cgroup
        });
        let (annotations, is_known) = (annotations.into_iter().collect(), self.rng.bool());
        let pod =
            KubePod { spec, annotations, is_known, cgroup, begun: 0, running: BTreeMap::new() };
        self.tell(format_args!("the kubelet adds {pod:?}"));
        self.handle_pod_event(PodEvent::CgroupChanged(pod.pod_info([]).cgroup));
        self.pods.push(pod);
    }

    /// Starts the pod's next container, or else one that has crashed.
    fn advance(&mut self, at: usize) {
        let pod = self.pods[at].clone();
        if let Some(init) = pod.running.keys().find(|name| pod.container(name).role == Role::Init) {
            self.stop(at, init);
        }
        let has_crashed = |one: &&cpuherd_model::Container| {
            one.role.stays() && !pod.running.contains_key(&one.name)
        };
        match pod.spec.containers.get(pod.begun) {
            Some(next) => self.pods[at].begun += usize::from(self.start(at, &next.name)),
            None => drop(
                pod.spec.containers.iter().find(has_crashed).map(|one| self.start(at, &one.name)),
            ),
        }
    }

    /// Returns whether it was let to.
    fn start(&mut self, at: usize, name: &String) -> bool {
        let (pod, pid) = (self.pods[at].clone(), Pid(self.tick()));
        self.tell(format_args!("{}/{name} starts as {pid}", pod.spec.name));
        let pod_info = pod.pod_info([(name, &pid)]);
        if let Some(Err(refusal)) = self.handle_pod_event(PodEvent::Starting(pod_info.clone())) {
            self.tell(format_args!("    {refusal}"));
            return false;
        }
        let grant = self.grant(&pod, name).unwrap_or_default();
        self.kernel(|kernel| {
            let leaf = make(kernel, &pod.cgroup, &format!("id{pid}"));
            let limit = pod
                .container(name)
                .resources
                .limit(&Resource::Cpu)
                .filter(|_| !grant.is_exclusive());
            kernel.write(&leaf, Knob::Quota, &quota(limit)).unwrap();
            if grant.is_exclusive() && !is_mixed(pod.container(name), &grant) {
                kernel.write(&leaf, Knob::Cpus, &Value::Cpus(grant.cpus.clone())).unwrap();
            }
            spawn(kernel, &leaf, pid);
        });
        self.pods[at].running.insert(name.clone(), pid);
        self.handle_pod_event(PodEvent::CgroupChanged(pod_info.cgroup));
        self.check_owner(pid, &grant.cpus);
        true
    }

    fn stop(&mut self, at: usize, name: &str) {
        let pid = self.pods[at].running.remove(name).unwrap();
        let (uid, leaf) = (self.pods[at].spec.name.clone(), self.pods[at].leaf(pid));
        self.tell(format_args!("{uid}/{name} stops"));
        self.kernel(|kernel| destroy(kernel, &leaf));
        let id = format!("id{pid}");
        self.host.model.borrow_mut().faults.disk_is_full = one_in(&mut self.rng, 4);
        self.handle_pod_event(PodEvent::Stopped { uid, id: id.clone() });
        self.host.model.borrow_mut().faults.disk_is_full = false;
        assert!(self.record().is_none_or(|it| it.pod_running(&id).is_none()), "the stop was lost");
    }

    fn any_app(&mut self, at: usize) -> Option<String> {
        let pod = &self.pods[at];
        let apps = pod.running.keys().filter(|name| pod.container(name).role.stays());
        self.rng.choice(apps.cloned().collect::<Vec<_>>())
    }

    fn crash(&mut self, at: usize) {
        let Some(name) = self.any_app(at) else { return };
        let held = self.grant(&self.pods[at], &name).filter(cpuherd_engine::Grant::is_exclusive);
        self.stop(at, &name);
        if self.rng.bool() {
            let has_started = self.start(at, &name);
            let holds = self.grant(&self.pods[at], &name);
            assert!(
                held.is_none() || (has_started && holds == held),
                "it had {held:?}, and has {holds:?}"
            );
        }
    }

    fn resize(&mut self, at: usize) {
        let Some(name) = self.any_app(at).filter(|_| self.node.is_some()) else { return };
        let mut pod = self.pods[at].clone();
        let (pid, cpu) = (
            pod.running[&name],
            cpuherd_model::MilliCpu(any_of(&mut self.rng, &[500, 1000, 2000])),
        );
        let resources =
            &mut pod.spec.containers.iter_mut().find(|one| one.name == name).unwrap().resources;
        if resources.limit(&Resource::Cpu).is_none() {
            return;
        }
        resources.requests.set(Resource::Cpu, cpu);
        resources.limits.set(Resource::Cpu, cpu);
        self.tell(format_args!("{}/{name} is resized to {cpu}", pod.spec.name));
        let pod_info = pod.pod_info([(&name, &pid)]);
        if let Some(Ok(_)) = self.handle_pod_event(PodEvent::Resizing(pod_info.clone())) {
            self.kernel(|kernel| {
                kernel.write(&pod.cgroup, Knob::Quota, &Value::Max).unwrap();
                kernel.write(&pod.leaf(pid), Knob::Quota, &quota(Some(cpu.into()))).unwrap();
                kernel
                    .write(&pod.cgroup, Knob::Quota, &quota(pod.spec.limit(&Resource::Cpu)))
                    .unwrap();
            });
            self.pins.remove(&pid);
            self.pods[at] = pod;
            self.handle_pod_event(PodEvent::CgroupChanged(pod_info.cgroup));
        }
    }

    /// A privileged container makes a cpuset below its own, which on v1 binds all above it.
    fn nest(&mut self, at: usize) {
        let Some(name) = self.any_app(at) else { return };
        let leaf = self.pods[at].leaf(self.pods[at].running[&name]);
        self.tell(format_args!("{leaf} makes a child"));
        self.kernel(|kernel| (kernel.version == Version::V1).then(|| make(kernel, &leaf, "child")));
    }

    fn remove(&mut self, at: usize) {
        for name in self.pods[at].running.clone().keys() {
            self.stop(at, name);
        }
        let pod = self.pods.remove(at);
        self.tell(format_args!("the kubelet removes {}", pod.spec.name));
        if self.rng.bool() {
            self.handle_pod_event(PodEvent::Ended { uid: pod.spec.name.clone() });
        }
        self.kernel(|kernel| destroy(kernel, &pod.cgroup));
    }
}
