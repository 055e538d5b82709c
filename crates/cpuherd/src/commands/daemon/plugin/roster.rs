//! The runtime's pods and containers, and what they say in the engine's terms.

use std::collections::BTreeMap;

use cpuherd_cluster::nri::{self, Census, Resources, Sandbox, State};
use cpuherd_engine::kubernetes::{PodCgroup, Seen, Sighting, is_container, is_relevant_annotation};
use cpuherd_model::{Container, MilliCpu, QosClass, Requirements, Resource, ResourceList, Shares};

/// Both by the runtime's id. A container that has stopped is left out.
#[derive(Debug, Default)]
pub struct Roster {
    pub sandboxes: BTreeMap<String, Sandbox>,
    pub containers: BTreeMap<String, nri::Container>,
}

impl Roster {
    pub fn new(census: Census) -> Self {
        let mut roster = Self::default();
        census.pods.into_iter().for_each(|sandbox| roster.note_sandbox(sandbox));
        census.containers.into_iter().for_each(|container| roster.note_container(container));
        roster
    }

    pub fn note_sandbox(&mut self, mut sandbox: Sandbox) {
        sandbox.annotations.retain(|key, _| is_relevant_annotation(key));
        self.sandboxes.insert(sandbox.id.clone(), sandbox);
    }

    pub fn note_container(&mut self, mut container: nri::Container) {
        super::devices::keep_telling_ones(&mut container.devices);
        if container.state != State::Stopped {
            self.containers.insert(container.id.clone(), container);
        }
    }

    pub fn remove_sandbox(&mut self, id: &str) {
        self.sandboxes.remove(id);
        self.containers.retain(|_, container| container.sandbox_id != id);
    }

    /// The containers of each pod, which has several sandboxes if one had to be made again.
    ///
    /// One that was created and never started lingers beside its successor. Of such namesakes this
    /// gives the one that runs, or else the one that `is_entered`.
    pub fn pods(&self, is_entered: impl Fn(&str) -> bool) -> Vec<(&Sandbox, Vec<&nri::Container>)> {
        let mut pods = BTreeMap::new();
        for sandbox in self.sandboxes.values() {
            pods.insert(&sandbox.uid, (sandbox, BTreeMap::new()));
        }
        let mut containers: Vec<_> = self.containers.values().collect();
        containers.sort_by_cached_key(|one| (has_begun(one), is_entered(&one.id)));
        for container in containers {
            let sandbox = self.sandboxes.get(&container.sandbox_id);
            if let Some((own, (latest, by_name))) =
                sandbox.and_then(|one| Some((one, pods.get_mut(&one.uid)?)))
            {
                *latest = own;
                by_name.insert(&container.name, container);
            }
        }
        pods.into_values()
            .map(|(sandbox, by_name)| (sandbox, by_name.into_values().collect()))
            .collect()
    }

    pub fn has_containers_of(&self, uid: &str) -> bool {
        let mut sandboxes =
            self.containers.values().filter_map(|one| self.sandboxes.get(&one.sandbox_id));
        sandboxes.any(|sandbox| sandbox.uid == uid)
    }

    /// Whether a folder in a pod's cgroup is that of a container, a sandbox or a monitor of either.
    pub fn explains(&self, folder: &str) -> bool {
        let mut ids = self.containers.keys().chain(self.sandboxes.keys());
        folder.contains("conmon") || ids.any(|id| is_container(folder, id))
    }
}

pub fn has_begun(container: &nri::Container) -> bool {
    matches!(container.state, State::Running | State::Paused)
}

/// `None` for a sandbox that is not the kubelet's.
pub fn sighting(sandbox: &Sandbox, containers: &[&nri::Container]) -> Option<Sighting> {
    let cgroup = PodCgroup::new(&sandbox.cgroup_parent)?;
    let seen = |container: &&nri::Container| Seen {
        id: container.id.clone(),
        container: Container {
            name: container.name.clone(),
            resources: requirements(&container.resources, cgroup.qos),
            ..Container::default()
        },
        period: container.resources.period,
    };
    let annotations = sandbox.annotations.iter().filter(|(key, _)| is_relevant_annotation(key));
    Some(Sighting {
        uid: sandbox.uid.clone(),
        namespace: sandbox.namespace.clone(),
        name: sandbox.name.clone(),
        annotations: annotations.map(|(key, value)| (key.clone(), value.clone())).collect(),
        sandbox: sandbox.id.clone(),
        spec: None,
        requested: request(&sandbox.resources),
        devices: BTreeMap::new(),
        containers: containers.iter().map(seen).collect(),
        cgroup,
    })
}

/// The least shares stand for no request.
fn request(resources: &Resources) -> Option<MilliCpu> {
    resources.shares.filter(|&shares| shares > Shares::MIN).map(Shares::to_request)
}

/// The runtime knows no memory request. In a Guaranteed pod that is the limit, and the CPU limit is
/// the request whether or not a quota enforces it.
fn requirements(resources: &Resources, qos: QosClass) -> Requirements {
    let mut pages = ResourceList::default();
    for &(size, limit) in resources.huge_pages.iter().filter(|(_, limit)| limit.0 > 0) {
        pages.set(Resource::HugePages(size), limit);
    }
    let Requirements { mut requests, mut limits } = Requirements::exactly(pages);
    if let Some(memory) = resources.memory {
        limits.set(Resource::Memory, memory);
    }
    if let Some((quota, period)) = resources.quota.zip(resources.period) {
        limits.set(Resource::Cpu, MilliCpu(quota.0.saturating_mul(1000) / period.0.max(1)));
    }
    if let Some(cpu) = request(resources) {
        requests.set(Resource::Cpu, cpu);
        if qos == QosClass::Guaranteed {
            limits.set(Resource::Cpu, cpu);
            return Requirements::exactly(limits);
        }
    }
    Requirements { requests, limits }
}

#[cfg(test)]
mod tests {
    use cpuherd_model::{Bytes, Micros, Pod};

    use super::*;

    #[test]
    fn a_container_that_never_started_does_not_stand_for_its_successor() {
        let container =
            |(id, state): (&str, _)| nri::Container { id: id.into(), state, ..Default::default() };
        let containers = [("a", State::Created), ("b", State::Running), ("c", State::Created)]
            .map(container)
            .into();
        let roster =
            Roster::new(Census { pods: vec![Sandbox::default()], containers, ..Census::default() });
        let ids: Vec<_> =
            roster.pods(|id| id == "a")[0].1.iter().map(|one| one.id.as_str()).collect();
        assert_eq!(ids, ["b"]);
    }

    #[test]
    fn a_containers_resources_give_its_pod_the_class_of_its_cgroup() {
        let equal = Resources {
            shares: Some(Shares(2048)),
            quota: Some(Micros(200_000)),
            period: Some(Micros(100_000)),
            memory: Some(Bytes(1 << 30)),
            ..Resources::default()
        };
        let cases = [
            ("limits equal requests", equal.clone(), QosClass::Guaranteed),
            ("a lifted quota", Resources { quota: None, ..equal.clone() }, QosClass::Guaranteed),
            ("another container has no limit", equal, QosClass::Burstable),
            (
                "nothing",
                Resources { shares: Some(Shares::MIN), ..Resources::default() },
                QosClass::BestEffort,
            ),
        ];
        for (why, resources, qos) in cases {
            let container =
                Container { resources: requirements(&resources, qos), ..Container::default() };
            assert_eq!(
                Pod { containers: vec![container], ..Pod::default() }.qos_class(),
                qos,
                "{why}"
            );
        }
    }
}
