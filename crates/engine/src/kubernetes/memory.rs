//! Keeps a container's CPUs, memory and huge pages on the same NUMA nodes.
//!
//! A kubelet whose CPU policy is `none` chooses memory nodes without regard to CPUs: the lowest
//! that fit. Its choice stands wherever the CPUs fit there too. Otherwise the container is bound to
//! other nodes, or the CPUs of all but the first node would be of no use.

use cpuherd_model::{
    Container, CpuSet, Machine, NodeSet, PlacementHints, Pod, Quantity, Requirements, Resource,
    ResourceList,
};

use super::{ContainerInfo, PodInfo};
use crate::{Admission, ClusterPod, Grant, Grants, Native, Reason, Refusal};

fn is_huge(kind: &Resource) -> bool {
    matches!(kind, Resource::HugePages(_))
}

fn has_huge_pages(amounts: &ResourceList) -> bool {
    amounts.iter().any(|(kind, _)| is_huge(kind))
}

/// The nodes of a grant's CPUs on which it may have no memory.
fn unbound_nodes(grant: &Grant, machine: &Machine) -> NodeSet {
    if grant.mems.is_empty() {
        return NodeSet::new();
    }
    &(&machine.nodes_of(&grant.cpus) & &machine.memory_nodes()) - &grant.mems
}

/// The warning for a container that was found running away from its memory.
pub(super) fn misalignment(name: &str, grant: &Grant, machine: &Machine) -> Option<String> {
    let (nodes, mems) = (unbound_nodes(grant, machine), &grant.mems);
    (!nodes.is_empty()).then(|| {
        format!("container {name} has CPUs on NUMA node {nodes}, and its memory is on node {mems}")
    })
}

/// Whether the nodes that `grant` is bound to have too few huge pages for `container`, even if empty.
fn lacks_huge_pages(container: &Container, grant: &Grant, machine: &Machine) -> bool {
    let nodes = || machine.numa.iter().filter(|node| grant.mems.contains(node.id));
    let is_short = |(kind, amount): (&Resource, Quantity)| {
        let Resource::HugePages(size) = kind else { return false };
        let pages: u64 = nodes().filter_map(|node| node.hugepages.get(size)).sum();
        amount.to_count() > pages.saturating_mul(size.0)
    };
    !grant.mems.is_empty() && container.resources.requests.iter().any(is_short)
}

impl ClusterPod {
    /// Takes in the kubelet's nodes for a container that was entered without them. Returns its
    /// grant if that has changed.
    pub(super) fn adopt_memory(&mut self, seen: &ContainerInfo) -> Option<&Grant> {
        let name = &seen.container.name;
        let grant = self.grants.get_mut(name)?;
        let instance = self.owner.instances.get_mut(name)?;
        if seen.mems.is_empty() || !instance.kubelet_mems.is_empty() || !grant.mems.is_empty() {
            return None;
        }
        self.request.hints.binds_memory = true;
        (grant.mems, instance.kubelet_mems) = (seen.mems.clone(), seen.mems.clone());
        Some(grant)
    }

    /// Where only the pod's total is known, one container with a grant stands for all of it.
    pub(super) fn assume_huge_pages(&self, pod: &mut Pod, name: &str, pod_info: &PodInfo) {
        if self.owner.has_spec || pod_info.huge_pages.is_empty() {
            return;
        }
        let is_counted = pod.containers.iter().any(|one| {
            one.name != name
                && self.grants.contains_key(&one.name)
                && has_huge_pages(&one.resources.requests)
        });
        let Some(container) = pod.containers.iter_mut().find(|one| one.name == name) else {
            return;
        };
        let Requirements { requests, limits } = &mut container.resources;
        for amounts in [requests, limits] {
            let others = amounts.iter().filter(|(kind, _)| !is_huge(kind));
            let pages = pod_info.huge_pages.iter().filter(|_| !is_counted);
            *amounts = others.chain(pages).map(|(kind, size)| (kind.clone(), size)).collect();
        }
    }

    /// Before the container `name` of `pod` starts again, frees a grant that is on the wrong nodes.
    pub(super) fn release_misaligned(&mut self, pod: &Pod, name: &str, machine: &Machine) {
        let Some((container, grant)) = pod.container(name).zip(self.grants.get(name)) else {
            return;
        };
        let is_split = pod.hints.binds_memory && !unbound_nodes(grant, machine).is_empty();
        if is_split || lacks_huge_pages(container, grant, machine) {
            self.grants.remove(name);
            if let Some(instance) = self.owner.instances.get_mut(name) {
                instance.last_cpus = CpuSet::new();
            }
        }
    }

    /// The nodes of the huge pages that [another container stands for](Self::assume_huge_pages).
    /// Any container of the pod may be the one that uses them.
    pub(super) fn huge_page_nodes(&self, pod_info: &PodInfo) -> NodeSet {
        if self.owner.has_spec || pod_info.huge_pages.is_empty() {
            return NodeSet::new();
        }
        let booked = self.grants.values().flat_map(|grant| &grant.booked);
        booked.filter(|(_, amounts)| has_huge_pages(amounts)).map(|(&node, _)| node).collect()
    }
}

/// Where a pod's new containers should go.
pub(super) struct Destination<'a> {
    /// What the container held last, and gets again if that is free.
    pub last_cpus: &'a CpuSet,
    /// The kubelet's choice of nodes, which is kept if there is room.
    pub preferred: &'a NodeSet,
    /// See [`ClusterPod::huge_page_nodes`].
    pub required: &'a NodeSet,
}

impl Destination<'_> {
    /// The grants of `new`, given those that the pod has.
    pub fn fit(
        &self,
        native: &Native,
        old: (&Pod, &Grants),
        new: &Pod,
    ) -> Result<Admission, Refusal> {
        let fit = |cpus: &CpuSet, nodes: &NodeSet| {
            let hints =
                PlacementHints { cpus: cpus.clone(), nodes: nodes.clone(), ..new.hints.clone() };
            let mut admission = native.fit(old, &Pod { hints, ..new.clone() })?;
            // All of them, and not just those that it needs: a container that has more nodes than
            // its CPUs still allocates locally first.
            for (name, grant) in &mut admission.grants {
                if !old.1.contains_key(name) && !grant.mems.is_empty() {
                    grant.mems |= nodes;
                }
            }
            Ok(admission)
        };
        let (any_cpus, any_nodes) = (&CpuSet::new(), &NodeSet::new());
        let first = if self.required.is_empty() { self.preferred } else { self.required };
        let mut tries = vec![(self.last_cpus, first), (any_cpus, first)];
        if self.required.is_empty() {
            tries.push((self.last_cpus, any_nodes));
        }
        tries.retain(|(cpus, nodes)| !(cpus.is_empty() && nodes.is_empty()));
        tries.dedup();
        if let Some(admission) = tries.into_iter().find_map(|(cpus, nodes)| fit(cpus, nodes).ok()) {
            return Ok(admission);
        }
        let anywhere = fit(any_cpus, any_nodes);
        if self.required.is_empty() || anywhere.is_err() {
            return anywhere;
        }
        let message = format!(
            "its pod's huge pages are on NUMA node {}, which has no room; without the API server, \
             cpuherd cannot tell which container uses them",
            self.required
        );
        Err(Refusal::new(Reason::TopologyAffinity, message))
    }
}
