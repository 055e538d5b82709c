//! Answers the runtime's calls. It holds up every container on the node meanwhile, so a call that
//! changes nothing is answered from memory.

use cpuherd_cluster::nri::{Change, Container, Event as Call, Resources, Sandbox};
use cpuherd_engine::kubernetes::{News, NoticeKind, PodCgroup, Sighting};
use cpuherd_model::QosClass;
use cpuherd_node::{Event, Failure, Fault, Request};

use super::devices::Devices;
use super::{Keeper, Plugin, roster};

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

/// For news that cannot be refused. What goes wrong is reported by the cycle, which tries again.
fn mention(keeper: &mut Keeper, news: News) {
    if let Err(Failure::Fault(_)) = tell_node(keeper, news) {
        keeper.handle(Request::Reconcile);
    }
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
            Call::Started(sandbox, container) if Self::is_enforcing(keeper) => {
                self.note(sandbox, container);
            }
            Call::Started(sandbox, container) | Call::Updated(sandbox, container) => {
                self.look_again(sandbox, container, keeper);
            }
            Call::Stop(_, container) | Call::Remove(_, container) => {
                self.end_container(container.id, keeper);
            }
        }
        Ok(Change::default())
    }

    fn note(&mut self, sandbox: Sandbox, container: Container) {
        self.roster.note_sandbox(sandbox);
        self.roster.note_container(container);
    }

    /// A new pod has every CPU, unless the cgroup above it holds the pool.
    fn run_pod(&mut self, sandbox: Sandbox, keeper: &mut Keeper) {
        let is_covered =
            |pod: &PodCgroup| Self::record(keeper).inherits && pod.qos != QosClass::Guaranteed;
        let cgroup = PodCgroup::new(&sandbox.cgroup_parent).filter(|pod| !is_covered(pod));
        self.roster.note_sandbox(sandbox);
        if let Some(cgroup) = cgroup.filter(|_| Self::is_enforcing(keeper)) {
            mention(keeper, News::Stirred(cgroup));
        }
    }

    fn end_pod(&mut self, sandbox: &Sandbox, keeper: &mut Keeper) {
        self.roster.remove_sandbox(&sandbox.id);
        // A sandbox that was replaced is cleared away while its successor runs.
        if self.roster.has_containers_of(&sandbox.uid) {
            return;
        }
        keeper.log.forget(|notice| notice.uid == sandbox.uid);
        if Self::record(keeper).pod(&sandbox.uid).is_some_and(|pod| !pod.grants.is_empty()) {
            mention(keeper, News::Ended { uid: sandbox.uid.clone() });
        }
    }

    fn create(
        &mut self,
        sandbox: &Sandbox,
        container: Container,
        keeper: &mut Keeper,
    ) -> Result<Change, String> {
        // Only a kubelet with the static policy sends CPUs.
        if !container.resources.cpus.is_empty() {
            self.follow_kubelet(keeper);
        }
        if !self.roster.sandboxes.contains_key(&sandbox.id) {
            self.run_pod(sandbox.clone(), keeper);
        }
        self.place(sandbox, &container, keeper)?;
        let change = self.specs(keeper).at_creation(&container.id);
        self.roster.note_container(container);
        Ok(change)
    }

    fn place(
        &self,
        sandbox: &Sandbox,
        container: &Container,
        keeper: &mut Keeper,
    ) -> Result<(), String> {
        let Some(pod) = self.sighting_to_place(sandbox, container, keeper) else { return Ok(()) };
        let placed = tell_node(keeper, News::Starting(pod.clone()));
        placed.or_else(|failure| Self::cannot_pin(&pod, &failure, keeper))
    }

    /// The container's cgroup exists now, and its program has not begun.
    fn start(
        &mut self,
        sandbox: Sandbox,
        container: Container,
        keeper: &mut Keeper,
    ) -> Result<(), String> {
        // Its creation may have been missed, while cpuherd was connecting.
        if Self::record(keeper).pod_running(&container.id).is_none() {
            self.place(&sandbox, &container, keeper)?;
        }
        let is_entered =
            Self::is_enforcing(keeper) && Self::record(keeper).pod(&sandbox.uid).is_some();
        let sighting = roster::sighting(&sandbox, &[&container]).filter(|_| is_entered);
        let id = container.id.clone();
        self.note(sandbox, container);
        let Some(sighting) = sighting else { return Ok(()) };
        let confirmed = tell_node(keeper, News::Stirred(sighting.cgroup.clone())).and_then(|()| {
            let Some(wanted) = self.specs(keeper).pinned_cpus(&id) else { return Ok(()) };
            let linux = keeper.node.host();
            let Some(cgroup) = linux.container_cgroup(&sighting.cgroup.path, &id) else {
                let message = "its runtime, as Kata and gVisor do, gives its containers no cgroups, so \
                               it runs in the shared pool";
                keeper.tell(Event::Pod(sighting.notice(NoticeKind::NotPinned, message)));
                return Ok(());
            };
            let allowed = linux.effective(&cgroup).map(|(cpus, _)| cpus).unwrap_or_default();
            if allowed == wanted {
                return Ok(());
            }
            let fault = Fault::new(format_args!(
                "the kernel allows {cgroup} CPUs {allowed}, and not {wanted}"
            ));
            Err(fault
                .with_remedy("Look for another program that sets cpusets in or above it.")
                .into())
        });
        confirmed.or_else(|failure| Self::cannot_pin(&sighting, &failure, keeper))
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
        if !Self::is_enforcing(keeper) {
            return Ok(Change::default());
        }
        // What an update leaves out stays as it is.
        let has = &mut container.resources;
        (has.shares, has.quota) = (new.shares.or(has.shares), new.quota.or(has.quota));
        (has.period, has.memory) = (new.period.or(has.period), new.memory.or(has.memory));
        if let Some(sighting) = self.sighting_to_place(sandbox, &container, keeper)
            && let Err(failure) = tell_node(keeper, News::Resizing(sighting.clone()))
        {
            Self::cannot_pin(&sighting, &failure, keeper)?;
        }
        self.recount.spare(&container.id, keeper);
        Ok(self.specs(keeper).at_update(&container))
    }

    /// The runtime has written to the container's cgroup.
    fn look_again(&mut self, sandbox: Sandbox, container: Container, keeper: &mut Keeper) {
        let sighting = roster::sighting(&sandbox, &[&container]);
        self.note(sandbox, container);
        match sighting {
            Some(pod) if Self::is_enforcing(keeper) => mention(keeper, News::Stirred(pod.cgroup)),
            // One who observes can take its time, and enters containers with what they have.
            Some(pod) => self.is_behind |= keeper.ledger().is_concerned_with(&pod),
            None => {}
        }
    }

    /// The runtime may have forgotten its pod by now.
    fn end_container(&mut self, id: String, keeper: &mut Keeper) {
        self.roster.containers.remove(&id);
        if let Some(uid) = Self::record(keeper).pod_running(&id).map(|pod| pod.uid.clone()) {
            mention(keeper, News::Stopped { uid, id });
        }
    }

    /// The container with all that is known of its pod, if the ledger has to hear of it now.
    fn sighting_to_place(
        &self,
        sandbox: &Sandbox,
        container: &Container,
        keeper: &mut Keeper,
    ) -> Option<Sighting> {
        let mut pod =
            roster::sighting(sandbox, &[container]).filter(|_| Self::is_enforcing(keeper))?;
        pod.spec = self.cluster.as_ref().and_then(|cluster| cluster.pod(&pod.uid));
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
        let is_entitled = matches!(failure, Failure::Refused(_))
            || pod.containers.iter().any(|seen| pod.is_entitled(&seen.container, settings));
        if !is_entitled {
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
