//! Warnings for the answers in which the kubelet breaks its own rules.

use cpuherd_model::{CpuSet, NodeSet, TopologyPolicy};

use super::layout::Tier;
use super::{Holding, Kubelet};

impl Kubelet {
    /// What is wrong with `given` as an answer to a request for `count` of the `usable` CPUs.
    /// Each reads on from the container's name.
    pub(super) fn cpu_faults(
        &self,
        given: &CpuSet,
        count: usize,
        usable: &CpuSet,
        near: Option<&NodeSet>,
    ) -> Vec<String> {
        const UNEVEN: &str = "the kubelet assumes that all cores, and all sockets, are of one size";
        let mut faults = Vec::new();
        let mut report = |cpus: CpuSet, fault: &dyn Fn(CpuSet) -> String| {
            faults.extend((!cpus.is_empty()).then(|| fault(cpus)));
        };
        report(given & &self.cpus.reserved, &|cpus| format!("gets reserved CPU {cpus}: {UNEVEN}"));
        report(&(given - usable) - &self.cpus.reserved, &|cpus| {
            format!("gets CPU {cpus}, which another container holds: {UNEVEN}")
        });
        if self.settings.cpu_options.full_pcpus_only {
            report(&self.cpus.layout.widened(Tier::Core, given) - given, &|cpus| {
                format!("gets part of a core, without CPU {cpus}, in spite of full-pcpus-only")
            });
        }
        if let Some(nodes) =
            near.filter(|_| self.settings.topology_policy != TopologyPolicy::BestEffort)
        {
            report(given - &self.cpus.aligned_with(nodes), &|cpus| {
                format!(
                    "gets CPU {cpus}, outside NUMA node {nodes}, in spite of the topology policy"
                )
            });
        }
        if given.len() < count {
            faults.push(format!("gets only {} of its {count} CPUs: {UNEVEN}", given.len()));
        }
        faults
    }

    /// What is wrong with the node once a pod that holds this much is running.
    pub(super) fn pod_faults(&self, holding: &Holding) -> impl Iterator<Item = String> + use<> {
        let idle = (!holding.idle.is_empty()).then(|| {
            format!(
                "CPU {} stays out of the shared pool, idle, until the pod ends: the kubelet does \
                 not free what an init container held",
                holding.idle
            )
        });
        let emptied = (!holding.cpus.is_empty() && self.cpus.shared.is_empty()).then(|| {
            "the pod takes the last shared CPU, and a kubelet that restarts now refuses its own \
             checkpoint"
                .to_owned()
        });
        idle.into_iter().chain(emptied)
    }
}

pub fn broken_group(container: &str, node: &NodeSet, group: &NodeSet) -> String {
    format!(
        "container {container} gets memory on NUMA node {node} alone, inside the group {group}: a \
         kubelet that restarts now may refuse its own checkpoint"
    )
}
