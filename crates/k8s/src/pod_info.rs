//! What the runtime says of a pod, in the engine's terms.

use std::collections::BTreeMap;

use cpuherd_engine::kubernetes::{ContainerInfo, PodCgroup, PodInfo, is_relevant_annotation};
use cpuherd_model::{
    Container, MilliCpu, NodeSet, QosClass, Requirements, Resource, ResourceList, Shares,
};

use crate::nri::{self, Resources, Sandbox};

/// `None` for a sandbox that is not the kubelet's.
pub fn pod_info(sandbox: &Sandbox, containers: &[&nri::Container]) -> Option<PodInfo> {
    let cgroup = PodCgroup::new(&sandbox.cgroup_parent)?;
    let seen = |container: &&nri::Container| ContainerInfo {
        id: container.id.clone(),
        container: Container {
            name: container.name.clone(),
            resources: requirements(&container.resources, cgroup.qos),
            ..Container::default()
        },
        period: container.resources.period,
        mems: NodeSet::new(),
    };
    let annotations = sandbox.annotations.iter().filter(|(key, _)| is_relevant_annotation(key));
    Some(PodInfo {
        uid: sandbox.uid.clone(),
        namespace: sandbox.namespace.clone(),
        name: sandbox.name.clone(),
        annotations: annotations.map(|(key, value)| (key.clone(), value.clone())).collect(),
        sandbox: sandbox.id.clone(),
        spec: None,
        requested: request(&sandbox.resources).filter(|_| !is_capped(&sandbox.resources)),
        huge_pages: ResourceList::default(),
        devices: BTreeMap::new(),
        containers: containers.iter().map(seen).collect(),
        cgroup,
    })
}

/// The least shares stand for no request.
fn request(resources: &Resources) -> Option<MilliCpu> {
    resources.shares.filter(|&shares| shares > Shares::MIN).map(Shares::to_request)
}

/// The most shares stand for any request of 256 CPUs or more.
fn is_capped(resources: &Resources) -> bool {
    resources.shares == Some(Shares::MAX)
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
            if !is_capped(resources) || limits.cpu() < cpu {
                limits.set(Resource::Cpu, cpu);
            }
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
    fn shares_at_their_ceiling_are_not_taken_for_a_request_of_256_cpus() {
        let resources = Resources {
            shares: Some(MilliCpu::from_cpus(300).to_shares()),
            quota: Some(Micros(30_000_000)),
            period: Some(Micros(100_000)),
            ..Resources::default()
        };
        let container = nri::Container { resources: resources.clone(), ..Default::default() };
        let cgroup_parent = "/kubepods/pod1".to_owned();
        let sandbox = Sandbox { cgroup_parent, resources, ..Sandbox::default() };
        let pod = pod_info(&sandbox, &[&container]).unwrap();
        let request = pod.containers[0].container.resources.requests.cpu();
        assert_eq!((request.whole(), pod.requested), (Some(300), None));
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
