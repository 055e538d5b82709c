//! The cycle's part in the kubelet's pods: reading their cgroups, and entering news of them.

use cpuherd_engine::cgroup::{Action, CgroupPath, Knob, Step, Version};
use cpuherd_engine::kubernetes::{Kubernetes, News, Stance, is_level};
use cpuherd_model::Machine;

use crate::apply::describe;
use crate::cycle::{Cycle, Look};
use crate::observe::{Reader, observe};
use crate::{Event, Failure, Fault, Host, Outcome, Presence, Stay};

const CPUSET: &[Knob] = &[Knob::Cpus];
const OF_PINNED: &[Knob] = &[Knob::Cpus, Knob::Mems, Knob::Quota];

impl<H: Host> Reader<'_, H> {
    /// Reads no further down than the pool is set, so a crowded node costs no more than another.
    pub fn kubelets_tree(&mut self, record: &Kubernetes) -> Result<(), Fault> {
        let is_needed = record.stance != Stance::Observe;
        let Some(top) = record.top.as_ref().filter(|_| is_needed) else { return Ok(()) };
        let is_entered = |cgroup: &CgroupPath| record.pods.iter().any(|pod| pod.cgroup == *cgroup);
        let is_deep = !(record.inherits && record.is_enforcing());
        let mut pods = Vec::new();
        for child in self.found(top, CPUSET, true)? {
            if is_level(child.name()) {
                let is_open = record.has_pin_within(&child);
                pods.extend(self.found(&child, CPUSET, is_deep || is_open)?);
            } else {
                pods.push(child);
            }
        }
        let unread = record.pods.iter().filter(|pod| pod.is_lifted && !pods.contains(&pod.cgroup));
        pods.extend(unread.map(|pod| pod.cgroup.clone()).collect::<Vec<_>>());
        for pod in pods {
            let (is_entered, is_v1) = (is_entered(&pod), self.version == Version::V1);
            let knobs = if is_entered { OF_PINNED } else { CPUSET };
            for leaf in self.found(&pod, knobs, is_deep || is_entered)? {
                self.found(&leaf, if is_deep { OF_PINNED } else { knobs }, false)?;
                if is_v1 {
                    self.nested(&leaf)?;
                }
                if let Some(observed) =
                    self.snapshot.0.get_mut(&leaf).filter(|one| is_v1 && !one.is_partial)
                {
                    observed.strays = self.host.strays(&leaf)?;
                }
            }
        }
        Ok(())
    }

    /// Reads a cgroup that may be gone, and gives its children if they are `wanted`.
    fn found(
        &mut self,
        cgroup: &CgroupPath,
        knobs: &[Knob],
        wanted: bool,
    ) -> Result<Vec<CgroupPath>, Fault> {
        let Some(observed) = self.start(cgroup, knobs)? else { return Ok(Vec::new()) };
        self.keep(cgroup, observed);
        let names = if wanted { self.host.children(cgroup)? } else { Vec::new() };
        Ok(names.iter().map(|name| cgroup.join(name)).collect())
    }
}

impl<H: Host> Cycle<'_, H> {
    /// Brings the record of pods into line with the machine. A pod has ended when its cgroup is
    /// gone, whether or not the runtime said so.
    pub fn review_pods(&mut self, machine: &Machine) {
        let record = &mut self.ledger.kubernetes;
        match self.stay {
            Stay::Plugin => drop(record.get_or_insert_default()),
            Stay::Visit => drop(record.take_if(|record| record.stance == Stance::Observe)),
            Stay::Resident => {}
        }
        let Some(record) = record else { return };
        let listed = std::mem::replace(&mut record.all_cpus, machine.usable_cpus());
        record.inherits &= listed == record.all_cpus;
        let is_enforcing = record.is_enforcing();
        let ended =
            record.pods.extract_if(.., |pod| self.host.presence(&pod.cgroup) == Presence::Absent);
        self.events.extend(
            ended
                .filter(|pod| is_enforcing && pod.is_pinned())
                .map(|pod| Event::Ended { workload: pod.name() }),
        );
    }

    pub fn hear(
        &mut self,
        news: &News,
        look: &mut Look,
        outcome: &mut Outcome,
    ) -> Result<(), Failure> {
        if let News::Census { pods, .. } = news {
            let record = self.ledger.kubernetes.get_or_insert_default();
            record.top = pods
                .iter()
                .flatten()
                .next()
                .map(|pod| pod.cgroup.top.clone())
                .or(record.top.take());
            record.inherits = false;
            // Pins are adopted from what the containers have, even by one who only observes.
            let mut whole = self.ledger.clone();
            whole.kubernetes.get_or_insert_default().stance = Stance::Enforce;
            look.snapshot = observe(self.host, &whole, &look.machine)?;
        }
        if let News::Resizing(pod) = news {
            self.troubles.excuse(&pod.cgroup.path);
        }
        let (notices, moves) = self.ledger.hear(news, &look.machine, &look.snapshot)?;
        outcome.moves = moves;
        self.events.extend(notices.into_iter().map(Event::Pod));
        // A pod that is now in the ledger is read more closely.
        look.snapshot = observe(self.host, &self.ledger, &look.machine)?;
        Ok(())
    }

    /// Fails if a step that is `left` keeps the pod `uid` from having its CPUs to itself.
    pub fn confirm_pod(&self, uid: &str, left: &[(Step, Option<Fault>)]) -> Result<(), Fault> {
        let record = self.ledger.kubernetes.as_ref();
        let Some(pod) = record.and_then(|record| record.pod(uid)).filter(|pod| pod.is_pinned())
        else {
            return Ok(());
        };
        let cpus = pod.running().map(|(.., grant)| &grant.cpus).collect();
        let is_in_the_way = |step: &Step| {
            let is_cpuset = matches!(step.action, Action::Set { knob: Knob::Cpus, .. });
            step.cgroup.is_within(&pod.cgroup)
                || (is_cpuset && pod.cgroup.is_within(&step.cgroup))
                || !step.vacates().is_disjoint(&cpus)
                || self.awaits_isolation(step, &pod.pod)
        };
        let Some((step, fault)) = left.iter().find(|(step, _)| is_in_the_way(step)) else {
            return Ok(());
        };
        let fault = fault.clone().or_else(|| left.iter().find_map(|(_, fault)| fault.clone()));
        Err(fault
            .unwrap_or_else(|| Fault::new(format_args!("could not {}", describe(self.host, step)))))
    }
}
