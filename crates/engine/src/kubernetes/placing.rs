//! What the start, the resize and the end of a container do to the ledger.

use std::collections::{BTreeMap, BTreeSet};

use cpuherd_model::{
    Container, CpuSet, Machine, MilliCpu, NodeSet, Pod, QosClass, Resource, Role, Wishes,
};

use super::annotations::Annotations;
use super::{ClusterPod, Instance, Kubernetes, News, Notice, NoticeKind, Seen, Sighting};
use crate::cgroup::{Knob, Snapshot};
use crate::{Admission, Grant, Ledger, Move, Reason, Refusal, exclusive_cpus};

/// The ledger, while news of pods is being entered.
pub(super) struct Desk<'a> {
    pub ledger: &'a mut Ledger,
    pub machine: &'a Machine,
    pub notices: Vec<Notice>,
    pub moves: Vec<Move>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Occasion {
    Start,
    Resize,
    /// It is running already, so it cannot be refused.
    Found,
}

impl Ledger {
    /// Enters news of pods. On a refusal the ledger is to be discarded.
    pub fn hear(
        &mut self,
        news: &News,
        machine: &Machine,
        snapshot: &Snapshot,
    ) -> Result<(Vec<Notice>, Vec<Move>), Refusal> {
        let mut desk = Desk { ledger: self, machine, notices: Vec::new(), moves: Vec::new() };
        match news {
            News::Census { stance, why_not, label, pods } => {
                desk.turn(*stance);
                pods.as_ref().map_or(Ok(()), |pods| desk.census(pods, snapshot))?;
                desk.record().why_not.clone_from(why_not);
                desk.record().label = *label;
            }
            News::Stirred(cgroup) => desk.record().top = Some(cgroup.top.clone()),
            News::Starting(pod) => desk.place_each(pod, Occasion::Start)?,
            News::Resizing(pod) => desk.place_each(pod, Occasion::Resize)?,
            News::Stopped { uid, id } => desk.known(uid).into_iter().for_each(|pod| pod.stop(id)),
            News::Ended { uid } => desk.known(uid).into_iter().for_each(|pod| {
                pod.instances.values_mut().for_each(|instance| instance.is_running = false);
                pod.release(|_, _| true);
            }),
        }
        Ok((desk.notices, desk.moves))
    }
}

impl Desk<'_> {
    pub fn record(&mut self) -> &mut Kubernetes {
        self.ledger.kubernetes.get_or_insert_default()
    }

    pub fn known(&mut self, uid: &str) -> Option<&mut ClusterPod> {
        self.record().pods.iter_mut().find(|pod| pod.uid == uid)
    }

    /// The pod's entry, which is made if there is none.
    pub fn entry(&mut self, sighting: &Sighting) -> &mut ClusterPod {
        let pods = &mut self.record().pods;
        let at = pods.iter().position(|pod| pod.uid == sighting.uid).unwrap_or_else(|| {
            pods.push(ClusterPod::new(sighting));
            pods.len() - 1
        });
        pods[at].sandbox.clone_from(&sighting.sandbox);
        &mut pods[at]
    }

    pub fn annotations(&self, sighting: &Sighting) -> Annotations {
        Annotations::read(sighting, &self.ledger.settings.kubernetes, self.machine)
    }

    fn place_each(&mut self, sighting: &Sighting, occasion: Occasion) -> Result<(), Refusal> {
        self.record().top = Some(sighting.cgroup.top.clone());
        if !self.ledger.is_concerned_with(sighting) {
            return Ok(());
        }
        sighting.containers.iter().try_for_each(|seen| self.place(sighting, seen, occasion))
    }

    pub fn place(
        &mut self,
        sighting: &Sighting,
        seen: &Seen,
        occasion: Occasion,
    ) -> Result<(), Refusal> {
        let (annotations, name) = (self.annotations(sighting), &seen.container.name);
        let entry = self.entry(sighting);
        let is_first = entry.instances.is_empty();
        if occasion == Occasion::Start {
            entry.free_finished(name);
        }
        let before = entry.grants.get(name).filter(|_| entry.instances.contains_key(name)).cloned();
        let mut pod = entry.pod_with(sighting, seen, occasion, &annotations);
        if is_first {
            let ignored = annotations.ignored.iter();
            self.notices
                .extend(ignored.map(|why| sighting.notice(NoticeKind::AnnotationIgnored, why)));
        }
        if pod.container(name).is_none() {
            return Ok(());
        }
        let may_refuse = occasion != Occasion::Found
            && sighting.may_be_refused(&self.ledger.settings.kubernetes);
        let plans_ahead = occasion == Occasion::Start && before.is_none();
        let (admission, refusal) =
            match self.fit(sighting, &mut pod, name, plans_ahead, &annotations) {
                Ok(admission) => (admission, None),
                Err(refusal) if may_refuse => return Err(refusal),
                Err(refusal) => {
                    (self.entry(sighting).make_do(&mut pod, seen), Some(refusal.message))
                }
            };
        let is_enforcing = self.record().is_enforcing();
        let entry = self.entry(sighting);
        (entry.pod, entry.grants) = (pod, admission.grants);
        let grant = entry.grants.entry(name.clone()).or_default().clone();
        let instance = entry.run(seen);
        instance.refusal = refusal.clone().filter(|_| !grant.is_exclusive());
        if is_enforcing {
            // Its cgroup may be made with these changes, before any cycle has seen it.
            instance.changed.extend(grant.is_exclusive().then_some(Knob::Quota));
            instance.changed.extend((!grant.mems.is_empty()).then_some(Knob::Mems));
        }

        let is_news = before.is_none_or(|before| before.cpus != grant.cpus);
        let mut tell = |kind, message: String| self.notices.push(sighting.notice(kind, message));
        let (has, runs) = if is_enforcing { ("has", "runs") } else { ("would get", "would run") };
        if let Some(why) = refusal {
            let only = if grant.is_exclusive() {
                format!(" and on CPUs {}", grant.cpus)
            } else {
                String::new()
            };
            tell(
                NoticeKind::NotPinned,
                format!("container {name} {runs} in the shared pool{only}: {why}"),
            );
        } else if is_news && grant.is_exclusive() {
            let kind = if is_enforcing { NoticeKind::Pinned } else { NoticeKind::WouldPin };
            tell(kind, format!("container {name} {has} exclusive CPUs {}", grant.cpus));
        }
        for warning in admission.warnings.into_iter().filter(|_| is_news) {
            tell(NoticeKind::Placement, warning);
        }
        Ok(())
    }

    /// The pod's grants with one for `name`. If it `plans_ahead`, also for the containers that start
    /// right after it and run beside it. Planning past an init container could book more CPUs than
    /// the scheduler has counted.
    fn fit(
        &mut self,
        sighting: &Sighting,
        pod: &mut Pod,
        name: &str,
        plans_ahead: bool,
        annotations: &Annotations,
    ) -> Result<Admission, Refusal> {
        let near = |name: &str| sighting.devices.get(name).cloned().unwrap_or_default();
        let devices: BTreeSet<_> =
            sighting.devices.values().filter(|nodes| !nodes.is_empty()).collect();
        // One plan has one place to be near.
        let plans_ahead = plans_ahead && devices.len() <= 1;
        let (mut judged, mut fresh) = (pod.clone(), BTreeSet::new());
        let entry = self.entry(sighting).clone();
        let mut from_here = pod.containers.iter().skip_while(|one| one.name != name);
        let first = from_here.next();
        let has_company = plans_ahead && first.is_some_and(|one| one.role.stays());
        let is_new = |one: &Container| {
            !entry.grants.contains_key(&one.name) && !entry.instances.contains_key(&one.name)
        };
        let company = from_here.take_while(|one| has_company && one.role.stays() && is_new(one));
        for container in first.into_iter().chain(company) {
            let count = annotations
                .count(container)
                .map_err(|why| Refusal::new(Reason::Unexpected, why))?;
            judged.wishes.counts.remove(&container.name);
            judged.wishes.counts.extend(count.map(|count| (container.name.clone(), count)));
            fresh.extend((!entry.grants.contains_key(&container.name)).then_some(&container.name));
        }
        judged.wishes.near = match devices.first().filter(|_| has_company) {
            Some(&nodes) => NodeSet::clone(nodes),
            None => near(name),
        };
        if entry.pod.container(name).is_none() {
            self.check_total(sighting, &judged, &entry, name)?;
        }

        let mut old = Pod { containers: Vec::new(), ..entry.pod.clone() };
        let staying = judged.containers.iter().filter(|one| !fresh.contains(&one.name));
        old.containers
            .extend(staying.map(|one| entry.pod.container(&one.name).unwrap_or(one).clone()));
        let (native, moves) = self.ledger.settle(self.machine);
        self.moves.extend(moves);
        let grants = &self.entry(sighting).grants;
        let as_before = |cpus: &CpuSet| {
            let wishes = Wishes { cpus: cpus.clone(), ..judged.wishes.clone() };
            native.fit((&old, grants), &Pod { wishes, ..judged.clone() }).ok()
        };
        let last = entry.instances.get(name).map(|instance| &instance.last_cpus);
        let admission =
            last.filter(|cpus| !cpus.is_empty() && !fresh.is_empty()).and_then(as_before);
        let mut admission = admission.map_or_else(|| native.fit((&old, grants), &judged), Ok)?;
        if !admission.grants.values().any(Grant::is_exclusive) {
            // A device says nothing of CPUs, for a pod that has none of its own.
            admission.warnings.clear();
        }
        *pod = judged;
        Ok(admission)
    }

    /// Under pod-level resources each container looks as if it had requested the whole pod's CPUs,
    /// which only the pod's spec would tell.
    fn check_total(
        &self,
        sighting: &Sighting,
        pod: &Pod,
        entry: &ClusterPod,
        name: &str,
    ) -> Result<(), Refusal> {
        let Some(requested) = sighting.requested.filter(|_| !entry.has_spec) else {
            return Ok(());
        };
        let held: CpuSet = entry.grants.values().map(|grant| &grant.cpus).collect();
        let more =
            pod.container(name).map_or(0, |one| exclusive_cpus(pod, one, &self.ledger.settings));
        if more == 0 || MilliCpu::from_cpus(held.len() + more) <= requested {
            return Ok(());
        }
        let message = format!(
            "its containers would hold more CPUs than the {requested} that the pod requests; set \
             requests and limits on the containers, and not on the pod"
        );
        Err(Refusal::new(Reason::Unexpected, message))
    }
}

impl ClusterPod {
    fn new(sighting: &Sighting) -> Self {
        let (name, namespace) = (sighting.name.clone(), sighting.namespace.clone());
        Self {
            uid: sighting.uid.clone(),
            pod: Pod { name, namespace, ..sighting.spec.clone().unwrap_or_default() },
            has_spec: sighting.spec.is_some(),
            qos: sighting.cgroup.qos,
            cgroup: sighting.cgroup.path.clone(),
            sandbox: String::new(),
            grants: BTreeMap::new(),
            instances: BTreeMap::new(),
            period: None,
            // If it has a limit and no quota, that was lifted under a ledger that is lost.
            is_lifted: sighting.cgroup.qos == QosClass::Guaranteed
                || sighting.spec.as_ref().is_some_and(|spec| spec.limit(&Resource::Cpu).is_some()),
            quota: None,
            requested: sighting.requested,
        }
    }

    /// The pod, once what the runtime says of one container is taken in. The runtime is ahead of
    /// the API server in a resize, and knows less otherwise.
    pub(super) fn pod_with(
        &self,
        sighting: &Sighting,
        seen: &Seen,
        occasion: Occasion,
        annotations: &Annotations,
    ) -> Pod {
        let mut pod = self.pod.clone();
        let Wishes { counts, near, .. } = pod.wishes;
        pod.wishes = Wishes { counts, near, ..annotations.wishes.clone() };
        let (new, request) = (&seen.container, seen.container.resources.requests.cpu());
        let is_pod_level = !pod.resources.is_empty();
        match pod.containers.iter_mut().find(|known| known.name == new.name) {
            Some(_) if is_pod_level => {}
            Some(known) => {
                let differs = known.resources.requests.cpu().to_shares() != request.to_shares();
                if differs || (occasion == Occasion::Resize && request.0 > 0) {
                    // Only the spec tells of its devices.
                    let device = known
                        .device()
                        .cloned()
                        .map(|device| (known.resources.limits.amount(&device), device));
                    known.resources = new.resources.clone();
                    if let Some((amount, device)) = device {
                        known.resources.limits.set(device, amount);
                    }
                }
            }
            // An ephemeral container, which must not cost the pod its class.
            None if sighting.cgroup.qos == QosClass::Guaranteed && request.0 == 0 => {}
            None => pod.containers.push(new.clone()),
        }
        pod
    }

    /// The grants when `seen` cannot have what `pod` entitles it to. One that could not grow keeps
    /// what it has.
    fn make_do(&self, pod: &mut Pod, seen: &Seen) -> Admission {
        let (name, request) = (&seen.container.name, seen.container.resources.requests.cpu());
        let mut grants = self.grants.clone();
        let kept =
            grants.remove(name).filter(|grant| MilliCpu::from_cpus(grant.cpus.len()) <= request);
        let kept = kept.unwrap_or_default();
        // Otherwise it would get the rest as soon as any CPUs were free, whatever the rules.
        pod.wishes.counts.insert(name.clone(), kept.cpus.len());
        grants.insert(name.clone(), kept);
        Admission { grants, warnings: Vec::new() }
    }

    /// Notes that `seen` is the container's latest run.
    pub(super) fn run(&mut self, seen: &Seen) -> &mut Instance {
        self.period = seen.period.or(self.period);
        let instance = self.instances.entry(seen.container.name.clone()).or_default();
        if instance.id != seen.id {
            let last_cpus = std::mem::take(&mut instance.last_cpus);
            *instance = Instance { id: seen.id.clone(), last_cpus, ..Instance::default() };
        }
        instance.is_running = true;
        instance
    }

    /// A container that stops keeps its claim, since it may be started again.
    pub(super) fn stop(&mut self, id: &str) {
        let stopped = self.instances.values_mut().filter(|instance| instance.id == id);
        stopped.for_each(|instance| instance.is_running = false);
    }

    /// Frees the init containers that are done, as the start of `next` shows. Without the pod's
    /// spec, one that has stopped before another first starts is taken for one.
    pub(super) fn free_finished(&mut self, next: &str) {
        let is_first_start = !self.instances.contains_key(next) || !self.grants.contains_key(next);
        let has_spec = self.has_spec;
        self.release(|role, has_stopped| {
            has_stopped && is_first_start && (role == Role::Init || !has_spec)
        });
    }

    /// Drops the grants of those containers that are `done`, given their role and whether they have
    /// run and stopped.
    pub(super) fn release(&mut self, done: impl Fn(Role, bool) -> bool) {
        for container in &self.pod.containers {
            let instance = self.instances.get_mut(&container.name);
            if done(container.role, instance.as_ref().is_some_and(|one| !one.is_running))
                && let Some((grant, instance)) = self.grants.remove(&container.name).zip(instance)
            {
                instance.last_cpus = grant.cpus;
            }
        }
    }
}
