//! Answers the runtime's calls. It holds up every container on the node meanwhile, so a call that
//! changes nothing is answered from memory.

use cpuherd_cluster::nri::{Change, Container, Event as Call, Resources, Sandbox};
use cpuherd_engine::kubernetes::{NoticeKind, PodCgroup, PodEvent, PodInfo};
use cpuherd_model::QosClass;
use cpuherd_node::{Event, Failure, Fault, Request};

use super::devices::Devices;
use super::pod_info::pod_info;
use super::{Plugin, Reconciler};

pub fn name(call: &Call) -> &'static str {
    match call {
        Call::RunPod(_) => "run-pod",
        Call::StopPod(_) => "stop-pod",
        Call::RemovePod(_) => "remove-pod",
        Call::Create(..) => "create",
        Call::Start(..) => "start",
        Call::Started(..) => "started",
        Call::Update(..) => "update",
        Call::Updated(..) => "updated",
        Call::Stop(..) => "stop",
        Call::Remove(..) => "remove",
    }
}

fn tell_node(reconciler: &mut Reconciler, pod_event: PodEvent) -> Result<(), Failure> {
    reconciler.handle(Request::Pods(Box::new(pod_event))).result.map(drop)
}

impl Plugin {
    pub(super) fn answer(
        &mut self,
        call: Call,
        reconciler: &mut Reconciler,
    ) -> Result<Change, String> {
        match call {
            Call::RunPod(sandbox) => self.run_pod(sandbox, reconciler),
            Call::StopPod(sandbox) | Call::RemovePod(sandbox) => self.end_pod(&sandbox, reconciler),
            Call::Create(sandbox, container) => {
                return self.create(&sandbox, container, reconciler);
            }
            Call::Start(sandbox, container) => self.start(sandbox, container, reconciler)?,
            Call::Update(sandbox, container, new) => {
                return self.update(&sandbox, container, &new, reconciler);
            }
            Call::Started(sandbox, container) => self.started(&sandbox, &container, reconciler),
            Call::Updated(sandbox, container) => self.updated(&sandbox, &container, reconciler),
            Call::Stop(_, container) | Call::Remove(_, container) => {
                self.end_container(container.id, reconciler);
            }
        }
        Ok(Change::default())
    }

    /// For an event that cannot be refused. If it is not recorded, it is taken from the pod cache
    /// later.
    fn mention(&mut self, reconciler: &mut Reconciler, pod_event: PodEvent) {
        if tell_node(reconciler, pod_event).is_err() {
            self.is_behind = true;
            // This cycle reports what is wrong.
            reconciler.handle(Request::Reconcile);
        }
    }

    /// For an event that asks for CPUs.
    fn ask(&mut self, reconciler: &mut Reconciler, pod_event: PodEvent) -> Result<(), Failure> {
        self.apply_kubelet_settings(reconciler)?;
        tell_node(reconciler, pod_event)
    }

    /// A new pod has every CPU, unless the cgroup above it holds the pool.
    fn run_pod(&mut self, sandbox: Sandbox, reconciler: &mut Reconciler) {
        let is_covered =
            |pod: &PodCgroup| Self::record(reconciler).inherits && pod.qos != QosClass::Guaranteed;
        let cgroup = PodCgroup::new(&sandbox.cgroup_parent).filter(|pod| !is_covered(pod));
        self.pod_cache.note_sandbox(sandbox);
        if let Some(cgroup) = cgroup.filter(|_| Self::is_enforcing(reconciler)) {
            self.mention(reconciler, PodEvent::CgroupChanged(cgroup));
        }
    }

    fn end_pod(&mut self, sandbox: &Sandbox, reconciler: &mut Reconciler) {
        // A sandbox that was replaced is cleared away while its successor runs.
        let lives_on = self.pod_cache.remove_sandbox(sandbox);
        if lives_on {
            return;
        }
        reconciler.log.forget(|notice| notice.uid == sandbox.uid);
        if Self::record(reconciler).pod(&sandbox.uid).is_some_and(|pod| !pod.grants.is_empty()) {
            self.mention(reconciler, PodEvent::Ended { uid: sandbox.uid.clone() });
        }
    }

    fn create(
        &mut self,
        sandbox: &Sandbox,
        container: Container,
        reconciler: &mut Reconciler,
    ) -> Result<Change, String> {
        // Only a kubelet with a static policy sends CPUs or memory nodes.
        let Resources { cpus, mems, .. } = &container.resources;
        if !(cpus.is_empty() && mems.is_empty()) {
            self.follow_kubelet(reconciler);
        }
        if !self.pod_cache.has_sandbox(sandbox) {
            self.run_pod(sandbox.clone(), reconciler);
        }
        self.place(sandbox, &container, reconciler)?;
        let change = self.specs(reconciler).at_creation(&container.id);
        self.pod_cache.note_container(&sandbox.uid, container);
        Ok(change)
    }

    fn place(
        &mut self,
        sandbox: &Sandbox,
        container: &Container,
        reconciler: &mut Reconciler,
    ) -> Result<(), String> {
        let Some(pod) = self.pod_to_place(sandbox, container, reconciler) else { return Ok(()) };
        let placed = self.ask(reconciler, PodEvent::Starting(pod.clone()));
        placed.or_else(|failure| Self::cannot_pin(&pod, &failure, reconciler))
    }

    /// The container's cgroup exists now, and its program has not begun.
    fn start(
        &mut self,
        sandbox: Sandbox,
        container: Container,
        reconciler: &mut Reconciler,
    ) -> Result<(), String> {
        let id = container.id.clone();
        // Its creation may have been missed, while cpuherd was connecting.
        let is_placed = Self::record(reconciler).pod_running(&id).is_some();
        let placed = if is_placed { Ok(()) } else { self.place(&sandbox, &container, reconciler) };
        let is_entered =
            Self::is_enforcing(reconciler) && Self::record(reconciler).pod(&sandbox.uid).is_some();
        let pod = pod_info(&sandbox, &[&container]).filter(|_| is_entered);
        // Whatever the answer, since CRI-O starts it even so.
        let uid = sandbox.uid.clone();
        self.pod_cache.note_sandbox(sandbox);
        self.pod_cache.note_container(&uid, container);
        placed?;
        let Some(pod) = pod else { return Ok(()) };
        self.confirm(&pod, &id, reconciler)
            .or_else(|failure| Self::cannot_pin(&pod, &failure, reconciler))
    }

    /// Fails unless the kernel gives the container `id` of an entered pod just what it is to have.
    fn confirm(&self, pod: &PodInfo, id: &str, reconciler: &mut Reconciler) -> Result<(), Failure> {
        tell_node(reconciler, PodEvent::CgroupChanged(pod.cgroup.clone()))?;
        let Some(wanted) = self.specs(reconciler).pinned_cpus(id) else { return Ok(()) };
        let linux = reconciler.node.host();
        let Some(cgroup) = linux.container_cgroup(&pod.cgroup.path, id) else {
            let message = "its runtime, as Kata and gVisor do, gives its containers no cgroups, so \
                           it runs in the shared pool";
            reconciler.tell(Event::Pod(pod.notice(NoticeKind::NotPinned, message)));
            return Ok(());
        };
        let allowed = linux.effective(&cgroup).map(|(cpus, _)| cpus).unwrap_or_default();
        if allowed == wanted {
            return Ok(());
        }
        let fault =
            Fault::new(format_args!("the kernel allows {cgroup} {allowed:#}, and not {wanted}"));
        Err(fault.with_remedy("Look for another program that sets cpusets in or above it.").into())
    }

    /// A resync enters what the ledger lacks, with the CPUs that it has, once the runtime has its
    /// answer. That is every container while pods are only observed, and else one whose refusal
    /// the runtime did not heed.
    fn started(&mut self, sandbox: &Sandbox, container: &Container, reconciler: &Reconciler) {
        let is_here = self.pod_cache.note_start(&container.id);
        let Some(pod) = pod_info(sandbox, &[container]).filter(|_| is_here) else { return };
        self.is_behind |= if Self::is_enforcing(reconciler) {
            Self::record(reconciler).pod_running(&container.id).is_none()
                && pod.has_entitled(&reconciler.ledger().settings.kubernetes)
        } else {
            reconciler.ledger().is_concerned_with(&pod)
        };
    }

    fn update(
        &mut self,
        sandbox: &Sandbox,
        mut container: Container,
        new: &Resources,
        reconciler: &mut Reconciler,
    ) -> Result<Change, String> {
        if !new.cpus.is_empty() {
            self.follow_kubelet(reconciler);
        }
        // containerd also updates a container that has exited, which must not get its CPUs back.
        if !Self::is_enforcing(reconciler) || self.pod_cache.container(&container.id).is_none() {
            return Ok(Change::default());
        }
        container.resources.update(new);
        if let Some(pod) = self.pod_to_place(sandbox, &container, reconciler)
            && let Err(failure) = self.ask(reconciler, PodEvent::Resizing(pod.clone()))
        {
            Self::cannot_pin(&pod, &failure, reconciler)?;
        }
        self.resync.spare(&container.id, reconciler);
        Ok(self.specs(reconciler).at_update(&container))
    }

    /// The runtime has written to the container's cgroup.
    fn updated(&mut self, sandbox: &Sandbox, container: &Container, reconciler: &mut Reconciler) {
        let is_here = self
            .pod_cache
            .revise(&container.id, |known| known.resources = container.resources.clone());
        let Some(pod) = pod_info(sandbox, &[container]).filter(|_| is_here) else { return };
        if Self::is_enforcing(reconciler) {
            self.mention(reconciler, PodEvent::CgroupChanged(pod.cgroup));
        } else {
            self.is_behind |= reconciler.ledger().is_concerned_with(&pod);
        }
    }

    /// The runtime may have forgotten its pod by now.
    pub(super) fn end_container(&mut self, id: String, reconciler: &mut Reconciler) {
        self.pod_cache.remove_container(&id);
        if let Some(uid) = Self::record(reconciler).pod_running(&id).map(|pod| pod.uid.clone()) {
            self.mention(reconciler, PodEvent::Stopped { uid, id });
        }
    }

    /// The container with all that is known of its pod, if the ledger needs it now.
    fn pod_to_place(
        &self,
        sandbox: &Sandbox,
        container: &Container,
        reconciler: &mut Reconciler,
    ) -> Option<PodInfo> {
        if !Self::is_enforcing(reconciler) {
            return None;
        }
        let mut pod = self.describe(sandbox, &[container], reconciler)?;
        if !reconciler.ledger().is_concerned_with(&pod) {
            return None;
        }
        Devices::new(&self.root, self.kubelet.pod_resources()).find(
            &mut pod,
            &[container],
            reconciler,
        );
        Some(pod)
    }

    /// Reports a failure, and passes it on to the runtime if the container must not go ahead.
    fn cannot_pin(
        pod: &PodInfo,
        failure: &Failure,
        reconciler: &mut Reconciler,
    ) -> Result<(), String> {
        let names: Vec<_> =
            pod.containers.iter().map(|seen| seen.container.name.as_str()).collect();
        let (name, why) = (names.join(", "), failure.to_string().replace('\n', "; "));
        let settings = &reconciler.ledger().settings.kubernetes;
        if !matches!(failure, Failure::Refused(_)) && !pod.has_entitled(settings) {
            return Ok(());
        }
        if !pod.may_be_refused(settings) {
            let message = format!("container {name} goes ahead without CPUs of its own: {why}");
            reconciler.tell(Event::Pod(pod.notice(NoticeKind::NotPinned, message)));
            return Ok(());
        }
        let message = format!("container {name} cannot have its exclusive CPUs: {why}");
        reconciler.tell(Event::Pod(pod.notice(NoticeKind::CannotPin, &message)));
        Err(format!("cpuherd: {message}"))
    }
}
