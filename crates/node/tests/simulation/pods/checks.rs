//! The promises, on a Kubernetes node.

use cpuherd_engine::Grant;
use cpuherd_engine::cgroup::{Knob, Value};
use cpuherd_engine::kubernetes::{ClusterPod, CurrentMode, Kubernetes, PodEvent, is_mixed};
use cpuherd_model::{CpuSet, MilliCpu, Pid, QosClass, Resource};
use cpuherd_node::Request;

use super::Cluster;
use super::kubelet::{KubePod, quota};
use crate::coverage::Check;

impl Cluster {
    pub fn record(&self) -> Option<&Kubernetes> {
        self.node.as_ref()?.ledger().kubernetes.as_ref()
    }

    pub fn grant(&self, pod: &KubePod, container: &str) -> Option<Grant> {
        self.record()?.pod(&pod.spec.name)?.grants.get(container).cloned()
    }

    /// A container that could not grow is mixed without any annotation.
    pub fn has_only_pins_that_a_kubelet_keeps(&self) -> bool {
        let mut running = self.record().unwrap().pods.iter().flat_map(ClusterPod::running);
        self.pods.iter().all(|pod| pod.annotations.is_empty())
            && !running.any(|(container, _, grant)| is_mixed(container, grant))
    }

    /// A mixed container's pin is told from the pool only while some level holds that.
    pub fn forget_pins_that_cannot_be_read_back(&mut self) {
        let is_annotated =
            |pod: &&KubePod| pod.annotations.contains_key("cpuherd.io/exclusive-cpus");
        for pid in self.pods.iter().filter(is_annotated).flat_map(|pod| pod.running.values()) {
            self.pins.remove(pid);
        }
    }

    pub fn check_owner(&self, owner: Pid, cpus: &CpuSet) {
        self.kernel(|kernel| {
            for &pid in kernel.processes.keys() {
                let allowed = kernel.cpus_of(pid).unwrap();
                let is_right = if pid == owner {
                    cpus.is_subset(&allowed)
                } else {
                    cpus.is_disjoint(&allowed)
                };
                assert!(is_right, "{pid} may run on {allowed}, and {owner} owns {cpus}");
            }
        });
    }

    pub fn check_settled(&mut self) {
        let Some(Ok(outcome)) = self.ask(Request::Reconcile) else { return };
        assert!(outcome.is_settled);
        self.ask(Request::Reconcile);
        assert_eq!(self.host.model.borrow().trace.writes, 0, "a settled node was written to");
        self.check_that_nothing_is_read_twice();
        for pod in self.pods.clone() {
            let entry = self.record().unwrap().pod(&pod.spec.name);
            let booked: CpuSet =
                entry.iter().flat_map(|one| one.grants.values()).map(|grant| &grant.cpus).collect();
            assert!(
                MilliCpu::from_cpus(booked.len()) <= pod.spec.requests().cpu(),
                "{} has {booked}",
                pod.cgroup
            );
            let mut holds = 0;
            for (name, &pid) in &pod.running {
                let (container, grant) =
                    (pod.container(name), self.grant(&pod, name).unwrap_or_default());
                let has_pool = !grant.is_exclusive() || is_mixed(container, &grant);
                let expected =
                    if has_pool { &grant.cpus | &outcome.shared_cpus } else { grant.cpus.clone() };
                let (allowed, limit) = self.kernel(|kernel| {
                    (kernel.cpus_of(pid), kernel.read(&pod.leaf(pid), Knob::Quota))
                });
                assert_eq!(allowed, Some(expected), "the CPUs of {pid}");
                assert!(
                    MilliCpu::from_cpus(grant.cpus.len()) <= container.resources.requests.cpu()
                );
                assert!(grant.cpus.is_disjoint(&outcome.settings.reserved_cpus));
                let own =
                    container.resources.limit(&Resource::Cpu).filter(|_| !grant.is_exclusive());
                assert_eq!(limit, Some(quota(own)), "the quota of {pid}");
                if let Some(before) = self.pins.get(&pid) {
                    assert_eq!(*before, grant.cpus, "{pid} was moved");
                    Check::PodKeepsItsCpus.ran();
                }
                if grant.is_exclusive() {
                    self.check_owner(pid, &grant.cpus);
                    self.pins.insert(pid, grant.cpus);
                    holds += 1;
                    Check::PodHasItsCpus.ran();
                }
            }
            let limit = self.kernel(|kernel| kernel.read(&pod.cgroup, Knob::Quota));
            assert!(holds == 0 || limit == Some(Value::Max), "{} is throttled", pod.cgroup);
        }
    }

    /// Right after a sweep of a settled node.
    fn check_that_nothing_is_read_twice(&mut self) {
        let of_sweep = self.host.model.borrow().trace.reads;
        self.handle_pod_event(PodEvent::Stopped { uid: String::new(), id: String::new() });
        assert_eq!(self.host.model.borrow().trace.reads, of_sweep, "news cost more than a sweep");
    }

    pub fn check_unpinned(&mut self) {
        assert_eq!(self.record().unwrap().current_mode, CurrentMode::Observe);
        Check::PodsUnpinned.ran();
        self.kernel(|kernel| {
            for pod in &self.pods {
                for (name, &pid) in &pod.running {
                    assert_eq!(
                        kernel.cpus_of(pid),
                        Some(kernel.machine.usable_cpus()),
                        "the CPUs of {pid}"
                    );
                    let mems = kernel.effective_mems(&pod.leaf(pid));
                    assert_eq!(
                        Some(mems),
                        kernel.machine.bounds.nodes,
                        "the memory nodes of {pid}"
                    );
                    let own = quota(pod.container(name).resources.limit(&Resource::Cpu));
                    assert_eq!(
                        kernel.read(&pod.leaf(pid), Knob::Quota),
                        Some(own),
                        "the quota of {pid}"
                    );
                }
                // Lost state takes the pod's own with it, and then its class or its spec must tell.
                let has_limit = kernel.read(&pod.cgroup, Knob::Quota) != Some(Value::Max);
                let is_told = pod.is_known || pod.spec.qos_class() == QosClass::Guaranteed;
                let is_whole =
                    |name: &String| pod.container(name).resources.requests.cpu().whole().is_some();
                let can_tell = is_told
                    && pod.running.keys().any(is_whole)
                    && pod.spec.limit(&Resource::Cpu).is_some();
                assert!(has_limit || !can_tell, "{} has no quota", pod.cgroup);
            }
        });
    }
}
