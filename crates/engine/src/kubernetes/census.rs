//! Brings the ledger into line with all that the runtime has, moving nothing that can stay.

use cpuherd_model::{Container, CpuSet, QosClass};

use super::placing::{Desk, Occasion};
use super::{ClusterPod, NoticeKind, Seen, Sighting, Stance, is_container, is_level, is_mixed};
use crate::cgroup::{Knob, Snapshot, Value};
use crate::{Grant, Refusal, exclusive_cpus};

impl Desk<'_> {
    pub fn turn(&mut self, stance: Stance) {
        let record = self.record();
        match (std::mem::replace(&mut record.stance, stance), stance) {
            // What pods would get gives way to what they have.
            (Stance::Observe, _) => record.pods.iter_mut().for_each(|pod| pod.release(|_, _| true)),
            (_, Stance::HandOver) => {
                record.pods.iter_mut().for_each(ClusterPod::keep_what_a_kubelet_can);
            }
            _ => {}
        }
    }

    pub fn census(&mut self, pods: &[Sighting], snapshot: &Snapshot) -> Result<(), Refusal> {
        let record = self.record();
        record.pods.retain_mut(|entry| {
            let sighting = pods.iter().find(|pod| pod.uid == entry.uid);
            let is_there = |id: &str| {
                sighting.is_some_and(|pod| pod.containers.iter().any(|one| one.id == id))
            };
            entry.instances.values_mut().for_each(|one| one.is_running &= is_there(&one.id));
            sighting.is_some()
        });
        let mut unplaced = Vec::new();
        // A sandbox outlives its pod's cgroup.
        for pod in pods.iter().filter(|pod| snapshot.get(&pod.cgroup.path).is_some()) {
            if !self.concerns(pod) {
                continue;
            }
            for seen in &pod.containers {
                let entry = self.entry(pod);
                if entry.running().any(|(_, instance, _)| instance.id == seen.id) {
                    // It may have been resized meanwhile.
                    let known = entry.pod.container(&seen.container.name);
                    let shares = |one: &Container| one.resources.requests.cpu().to_shares();
                    unplaced.extend(
                        (known.map(shares) != Some(shares(&seen.container))).then_some((pod, seen)),
                    );
                    continue;
                }
                entry.free_finished(&seen.container.name);
                if !self.adopt(pod, seen, snapshot) {
                    unplaced.push((pod, seen));
                }
            }
        }
        unplaced.into_iter().try_for_each(|(pod, seen)| self.place(pod, seen, Occasion::Found))
    }

    /// Enters a container with the CPUs that it is on, if they are what it is entitled to.
    fn adopt(&mut self, sighting: &Sighting, seen: &Seen, snapshot: &Snapshot) -> bool {
        let (annotations, name) = (self.annotations(sighting), &seen.container.name);
        let mut pod = self.entry(sighting).pod_with(sighting, seen, Occasion::Found, &annotations);
        let Some(container) = pod.container(name).cloned() else { return false };
        let Ok(count) = annotations.count(&container) else { return false };
        pod.wishes.counts.remove(name);
        pod.wishes.counts.extend(count.map(|count| (name.clone(), count)));
        let count = exclusive_cpus(&pod, &container, &self.ledger.settings);

        let mut leaves = snapshot.children(&sighting.cgroup.path);
        let Some((leaf, _)) = leaves.find(|(leaf, _)| is_container(leaf.name(), &seen.id)) else {
            return false;
        };
        let listed = snapshot.cpus(leaf).cloned().unwrap_or_default();
        let cpus =
            if listed.len() > count { &listed - &written_pool(sighting, snapshot) } else { listed };
        let mems = snapshot.value(leaf, Knob::Mems).and_then(Value::mems);
        let mems = mems.filter(|&mems| *mems != self.machine.memory_nodes()).cloned();
        let is_free = cpus.is_disjoint(&self.ledger.granted_cpus())
            && cpus.is_disjoint(&self.ledger.settings.reserved_cpus)
            && cpus != self.machine.usable_cpus();
        if count == 0
            || cpus.len() != count
            || !is_free
            || self.entry(sighting).grants.contains_key(name)
        {
            return false;
        }
        if self.record().is_enforcing() {
            let message = format!("container {name} keeps exclusive CPUs {cpus}");
            self.notices.push(sighting.notice(NoticeKind::Pinned, message));
        }
        let entry = self.entry(sighting);
        entry.pod = pod;
        entry.grants.insert(
            name.clone(),
            Grant { cpus, mems: mems.unwrap_or_default(), ..Grant::default() },
        );
        let instance = entry.run(seen);
        (instance.is_adopted, instance.refusal) = (true, None);
        true
    }
}

/// The shared pool as it was last set, which a mixed container has beside its own CPUs.
fn written_pool(sighting: &Sighting, snapshot: &Snapshot) -> CpuSet {
    let levels =
        snapshot.children(&sighting.cgroup.top).filter(|(level, _)| is_level(level.name()));
    let sets = levels.filter_map(|(level, _)| snapshot.cpus(level)).filter(|cpus| !cpus.is_empty());
    sets.min_by_key(|cpus| cpus.len()).cloned().unwrap_or_default()
}

impl ClusterPod {
    /// The static policy pins neither Burstable pods nor parts of a request.
    fn keep_what_a_kubelet_can(&mut self) {
        for container in &self.pod.containers {
            if let Some(grant) = self.grants.get_mut(&container.name)
                && (self.qos != QosClass::Guaranteed || is_mixed(container, grant))
            {
                let cpus = std::mem::take(grant).cpus;
                if let Some(instance) = self.instances.get_mut(&container.name) {
                    instance.last_cpus = cpus;
                }
                // Or else it would be given others at once.
                self.pod.wishes.counts.insert(container.name.clone(), 0);
            }
        }
    }
}
