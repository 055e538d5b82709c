//! Answers the runtime's calls. It holds up every container on the node meanwhile, so a call that
//! changes nothing is answered from memory.

use cpuherd_cluster::nri::{Change, Container, Event as Call, Resources, Sandbox};
use cpuherd_engine::kubernetes::{News, NoticeKind, PodCgroup, Sighting};
use cpuherd_model::QosClass;
use cpuherd_node::{Event, Failure, Fault, Request};

use super::devices::Devices;
use super::sighting::sighting;
use super::{Keeper, Plugin};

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

fn tell_node(keeper: &mut Keeper, news: News) -> Result<(), Failure> {
    keeper.handle(Request::Pods(Box::new(news))).result.map(drop)
}

impl Plugin {
    pub(super) fn answer(&mut self, call: Call, keeper: &mut Keeper) -> Result<Change, String> {
        match call {
            Call::RunPod(sandbox) => self.run_pod(sandbox, keeper),
            Call::StopPod(sandbox) | Call::RemovePod(sandbox) => self.end_pod(&sandbox, keeper),
            Call::Create(sandbox, container) => return self.create(&sandbox, container, keeper),
            Call::Start(sandbox, container) => self.start(sandbox, container, keeper)?,
            Call::Update(sandbox, container, new) => {
                return self.update(&sandbox, container, &new, keeper);
            }
            Call::Started(sandbox, container) => self.started(&sandbox, &container, keeper),
            Call::Updated(sandbox, container) => self.updated(&sandbox, &container, keeper),
            Call::Stop(_, container) | Call::Remove(_, container) => {
                self.end_container(container.id, keeper);
            }
        }
        Ok(Change::default())
    }

    /// For news that cannot be refused. If the ledger misses it, a census brings it from the roster.
    fn mention(&mut self, keeper: &mut Keeper, news: News) {
        if tell_node(keeper, news).is_err() {
            self.is_behind = true;
            // This cycle reports what is wrong.
            keeper.handle(Request::Reconcile);
        }
    }

    /// For news that asks for CPUs.
    fn ask(&mut self, keeper: &mut Keeper, news: News) -> Result<(), Failure> {
        self.apply_kubelet_settings(keeper)?;
        tell_node(keeper, news)
    }

    /// A new pod has every CPU, unless the cgroup above it holds the pool.
    fn run_pod(&mut self, sandbox: Sandbox, keeper: &mut Keeper) {
        let is_covered =
            |pod: &PodCgroup| Self::record(keeper).inherits && pod.qos != QosClass::Guaranteed;
        let cgroup = PodCgroup::new(&sandbox.cgroup_parent).filter(|pod| !is_covered(pod));
        self.roster.note_sandbox(sandbox);
        if let Some(cgroup) = cgroup.filter(|_| Self::is_enforcing(keeper)) {
            self.mention(keeper, News::Stirred(cgroup));
        }
    }

    fn end_pod(&mut self, sandbox: &Sandbox, keeper: &mut Keeper) {
        // A sandbox that was replaced is cleared away while its successor runs.
        let lives_on = self.roster.remove_sandbox(sandbox);
        if lives_on {
            return;
        }
        keeper.log.forget(|notice| notice.uid == sandbox.uid);
        if Self::record(keeper).pod(&sandbox.uid).is_some_and(|pod| !pod.grants.is_empty()) {
            self.mention(keeper, News::Ended { uid: sandbox.uid.clone() });
        }
    }

    fn create(
        &mut self,
        sandbox: &Sandbox,
        container: Container,
        keeper: &mut Keeper,
    ) -> Result<Change, String> {
        // Only a kubelet with a static policy sends CPUs or memory nodes.
        let Resources { cpus, mems, .. } = &container.resources;
        if !(cpus.is_empty() && mems.is_empty()) {
            self.follow_kubelet(keeper);
        }
        if !self.roster.has_sandbox(sandbox) {
            self.run_pod(sandbox.clone(), keeper);
        }
        self.place(sandbox, &container, keeper)?;
        let change = self.specs(keeper).at_creation(&container.id);
        self.roster.note_container(&sandbox.uid, container);
        Ok(change)
    }

    fn place(
        &mut self,
        sandbox: &Sandbox,
        container: &Container,
        keeper: &mut Keeper,
    ) -> Result<(), String> {
        let Some(pod) = self.sighting_to_place(sandbox, container, keeper) else { return Ok(()) };
        let placed = self.ask(keeper, News::Starting(pod.clone()));
        placed.or_else(|failure| Self::cannot_pin(&pod, &failure, keeper))
    }

    /// The container's cgroup exists now, and its program has not begun.
    fn start(
        &mut self,
        sandbox: Sandbox,
        container: Container,
        keeper: &mut Keeper,
    ) -> Result<(), String> {
        let id = container.id.clone();
        // Its creation may have been missed, while cpuherd was connecting.
        let is_placed = Self::record(keeper).pod_running(&id).is_some();
        let placed = if is_placed { Ok(()) } else { self.place(&sandbox, &container, keeper) };
        let is_entered =
            Self::is_enforcing(keeper) && Self::record(keeper).pod(&sandbox.uid).is_some();
        let pod = sighting(&sandbox, &[&container]).filter(|_| is_entered);
        // Whatever the answer, since CRI-O starts it even so.
        let uid = sandbox.uid.clone();
        self.roster.note_sandbox(sandbox);
        self.roster.note_container(&uid, container);
        placed?;
        let Some(pod) = pod else { return Ok(()) };
        self.confirm(&pod, &id, keeper).or_else(|failure| Self::cannot_pin(&pod, &failure, keeper))
    }

    /// Fails unless the kernel gives the container `id` of an entered pod just what it is to have.
    fn confirm(&self, pod: &Sighting, id: &str, keeper: &mut Keeper) -> Result<(), Failure> {
        tell_node(keeper, News::Stirred(pod.cgroup.clone()))?;
        let Some(wanted) = self.specs(keeper).pinned_cpus(id) else { return Ok(()) };
        let linux = keeper.node.host();
        let Some(cgroup) = linux.container_cgroup(&pod.cgroup.path, id) else {
            let message = "its runtime, as Kata and gVisor do, gives its containers no cgroups, so \
                           it runs in the shared pool";
            keeper.tell(Event::Pod(pod.notice(NoticeKind::NotPinned, message)));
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

    /// A census enters what the ledger lacks, with the CPUs that it has, once the runtime has its
    /// answer. That is every container while pods are only observed, and else one whose refusal
    /// the runtime did not heed.
    fn started(&mut self, sandbox: &Sandbox, container: &Container, keeper: &Keeper) {
        let is_here = self.roster.note_start(&container.id);
        let Some(pod) = sighting(sandbox, &[container]).filter(|_| is_here) else { return };
        self.is_behind |= if Self::is_enforcing(keeper) {
            Self::record(keeper).pod_running(&container.id).is_none()
                && pod.has_entitled(&keeper.ledger().settings.kubernetes)
        } else {
            keeper.ledger().is_concerned_with(&pod)
        };
    }

    fn update(
        &mut self,
        sandbox: &Sandbox,
        mut container: Container,
        new: &Resources,
        keeper: &mut Keeper,
    ) -> Result<Change, String> {
        if !new.cpus.is_empty() {
            self.follow_kubelet(keeper);
        }
        // containerd also updates a container that has exited, which must not get its CPUs back.
        if !Self::is_enforcing(keeper) || self.roster.container(&container.id).is_none() {
            return Ok(Change::default());
        }
        container.resources.update(new);
        if let Some(pod) = self.sighting_to_place(sandbox, &container, keeper)
            && let Err(failure) = self.ask(keeper, News::Resizing(pod.clone()))
        {
            Self::cannot_pin(&pod, &failure, keeper)?;
        }
        self.recount.spare(&container.id, keeper);
        Ok(self.specs(keeper).at_update(&container))
    }

    /// The runtime has written to the container's cgroup.
    fn updated(&mut self, sandbox: &Sandbox, container: &Container, keeper: &mut Keeper) {
        let is_here = self
            .roster
            .revise(&container.id, |known| known.resources = container.resources.clone());
        let Some(pod) = sighting(sandbox, &[container]).filter(|_| is_here) else { return };
        if Self::is_enforcing(keeper) {
            self.mention(keeper, News::Stirred(pod.cgroup));
        } else {
            self.is_behind |= keeper.ledger().is_concerned_with(&pod);
        }
    }

    /// The runtime may have forgotten its pod by now.
    pub(super) fn end_container(&mut self, id: String, keeper: &mut Keeper) {
        self.roster.remove_container(&id);
        if let Some(uid) = Self::record(keeper).pod_running(&id).map(|pod| pod.uid.clone()) {
            self.mention(keeper, News::Stopped { uid, id });
        }
    }

    /// The container with all that is known of its pod, if the ledger has to hear of it now.
    fn sighting_to_place(
        &self,
        sandbox: &Sandbox,
        container: &Container,
        keeper: &mut Keeper,
    ) -> Option<Sighting> {
        if !Self::is_enforcing(keeper) {
            return None;
        }
        let mut pod = self.describe(sandbox, &[container], keeper)?;
        if !keeper.ledger().is_concerned_with(&pod) {
            return None;
        }
        Devices::new(&self.root, self.kubelet.pod_resources()).find(&mut pod, &[container], keeper);
        Some(pod)
    }

    /// Reports a failure, and passes it on to the runtime if the container must not go ahead.
    fn cannot_pin(pod: &Sighting, failure: &Failure, keeper: &mut Keeper) -> Result<(), String> {
        let names: Vec<_> =
            pod.containers.iter().map(|seen| seen.container.name.as_str()).collect();
        let (name, why) = (names.join(", "), failure.to_string().replace('\n', "; "));
        let settings = &keeper.ledger().settings.kubernetes;
        if !matches!(failure, Failure::Refused(_)) && !pod.has_entitled(settings) {
            return Ok(());
        }
        if !pod.may_be_refused(settings) {
            let message = format!("container {name} goes ahead without CPUs of its own: {why}");
            keeper.tell(Event::Pod(pod.notice(NoticeKind::NotPinned, message)));
            return Ok(());
        }
        let message = format!("container {name} cannot have its exclusive CPUs: {why}");
        keeper.tell(Event::Pod(pod.notice(NoticeKind::CannotPin, &message)));
        Err(format!("cpuherd: {message}"))
    }
}
