//! Why the kubelet refuses a pod, and what it would take instead.

use std::cmp::Reverse;

use cpuherd_engine::{Explanation, NodeRoom, Reason, Refusal, RequestSize, Rule};
use cpuherd_model::{
    Bytes, CpuPolicy, CpuSet, NodeSet, Pod, Quantity, Resource, ResourceList, TopologyPolicy,
};

use super::admit::{AlignedRequest, Attempt};
use super::hints::Hint;
use super::layout::Tier;
use super::memory::{MemoryPool, demand};
use super::{Holding, Kubelet};

impl Kubelet {
    /// Call it once the refused pod holds nothing.
    pub(super) fn explain(
        &self,
        pod: &Pod,
        requests: &ResourceList,
        rule: Rule,
        mut refusal: Refusal,
    ) -> Refusal {
        if refusal.reason == Reason::Stalled {
            return refusal;
        }
        let asked = RequestSize::new(self.peak_cpus(pod), requests);
        if matches!(rule, Rule::FreeCpus | Rule::Topology) && asked.exclusive_cpus > 0 {
            let idle: CpuSet = self.pods.values().map(|holding| &holding.idle).collect();
            if !idle.is_empty() {
                let note = format!("; other pods' finished init containers still hold CPU {idle}");
                refusal.message.push_str(&note);
            }
        }
        let memory = self.memory.iter().flat_map(MemoryPool::free);
        let nodes = NodeRoom::survey(&self.machine, &self.cpus.free(), memory);
        refusal.explained(Explanation {
            largest: self.largest(&asked.memory, &nodes),
            asked,
            rule,
            nodes,
        })
    }

    /// Why no set of nodes is preferred by both lists of hints.
    pub(super) fn misalignment(
        &self,
        need: &AlignedRequest,
        of_cpus: Option<&[Hint]>,
        of_memory: Option<&[Hint]>,
        holding: &Holding,
    ) -> String {
        let single = self.settings.topology_policy == TopologyPolicy::SingleNumaNode;
        let liked = |hints: &[Hint]| {
            let liked = hints.iter().filter(|hint| hint.preferred).map(|hint| hint.mask);
            liked.filter(|mask| !single || mask.len() == 1).min_by_key(|&mask| (mask.len(), mask))
        };
        let rule = if single {
            "single-numa-node allows one NUMA node, and none"
        } else {
            "restricted allows only as few NUMA nodes as an empty machine would need, and no such set"
        };
        match (of_cpus.map(liked), of_memory.map(liked)) {
            (Some(None), _) if !holding.idle.is_empty() => format!(
                "{rule} has {} free CPUs and includes CPU {}, which its init containers had",
                need.cpus, holding.idle
            ),
            (Some(None), _) => format!("{rule} has {} free CPUs", need.cpus),
            (Some(Some(cpus)), Some(Some(memory))) => format!(
                "the kubelet wants one narrowest set of NUMA nodes for both CPUs and memory, but \
                 the CPUs fit on node {} and the memory on node {}",
                self.nodes.ids(cpus),
                self.nodes.ids(memory)
            ),
            _ => format!("{rule} has the memory free and overlaps no other container's set"),
        }
    }

    /// The container with the most CPUs that would be admitted: with the memory that was `asked`
    /// for if there is one, and otherwise with as much as there is beside its CPUs.
    fn largest(&self, asked: &ResourceList, rooms: &[NodeRoom]) -> Option<RequestSize> {
        if self.settings.cpu_policy == CpuPolicy::None {
            return None;
        }
        let sizes = self.sizes(rooms);
        let as_asked = sizes.iter().map(|&(cpus, _)| (cpus, asked.clone()));
        let as_free = sizes.iter().filter(|&&(_, bytes)| bytes > 0).map(|&(cpus, bytes)| {
            (cpus, [(Resource::Memory, Quantity::whole(bytes))].into_iter().collect())
        });
        let guaranteed = asked.get(&Resource::Memory).is_some();
        let mut all = as_asked.filter(|_| guaranteed).chain(as_free);
        let (exclusive_cpus, memory) = all.find(|(cpus, memory)| self.takes(*cpus, memory))?;
        Some(RequestSize { exclusive_cpus, memory })
    }

    /// The CPUs and bytes that would fill each roomy set of nodes, largest first.
    fn sizes(&self, rooms: &[NodeRoom]) -> Vec<(usize, u64)> {
        let most_cpus = self.budget.left(&Resource::Cpu).to_millis().0 / 1000;
        let most_cpus = self.cpus.most(usize::try_from(most_cpus).unwrap_or(usize::MAX));
        let most_bytes = self.budget.left(&Resource::Memory).to_count();
        let binds = matches!(
            self.settings.topology_policy,
            TopologyPolicy::Restricted | TopologyPolicy::SingleNumaNode
        );
        let fill = |nodes: NodeSet| {
            let within =
                || rooms.iter().filter(|room| room.node.is_none_or(|id| nodes.contains(id)));
            let cpus: usize = within().map(|room| room.free_cpus.len()).sum();
            let bytes = within().map(|room| room.free_memory.memory()).sum::<Bytes>().0;
            (
                if binds { self.cpus.most(cpus.min(most_cpus)) } else { most_cpus },
                if self.memory.is_some() { bytes.min(most_bytes) } else { most_bytes },
            )
        };
        let mut sizes: Vec<_> = self.roomy_sets(rooms).into_iter().map(fill).collect();
        sizes.retain(|&(cpus, _)| cpus > 0);
        sizes.sort_unstable_by_key(|&size| Reverse(size));
        sizes.dedup();
        sizes
    }

    /// The sets of nodes worth trying: each node, each memory group, and for each width the nodes
    /// with the most free CPUs, taken node by node and socket by socket.
    fn roomy_sets(&self, rooms: &[NodeRoom]) -> Vec<NodeSet> {
        let groups = self.memory.iter().flat_map(MemoryPool::groups);
        let mut sets: Vec<_> = groups.map(|mask| self.nodes.ids(mask)).collect();
        let grouped: NodeSet = sets.iter().collect();
        let (layout, free) = (&self.cpus.layout, self.cpus.free());
        let nodes: Vec<NodeSet> =
            rooms.iter().map(|room| room.node.into_iter().collect()).collect();
        let mut partitions = vec![nodes.clone()];
        if self.settings.cpu_options.align_by_socket {
            let sockets = layout.groups(Tier::Socket).iter();
            partitions.push(sockets.map(|cpus| self.machine.nodes_of(cpus)).collect());
        }
        for mut parts in partitions {
            parts.retain(|part| part.is_disjoint(&grouped));
            parts.sort_by_cached_key(|part| Reverse(layout.cpus_on(part).common(&free)));
            sets.extend((1..=parts.len()).map(|width| parts[..width].iter().collect()));
        }
        sets.extend(nodes);
        sets
    }

    /// Whether a container would get in, given that the pool has its CPUs.
    fn takes(&self, cpus: usize, memory: &ResourceList) -> bool {
        let demand = self.memory.as_ref().map(|_| demand(memory)).transpose();
        let (Ok(()), Ok(memory)) = (self.budget.check(memory), demand) else { return false };
        let (need, mut attempt) = (AlignedRequest { cpus, memory }, Attempt::default());
        let Ok(hint) = self.align(&need, &mut attempt) else { return false };
        let Attempt { holding, mut effort, .. } = attempt;
        self.memory.iter().zip(&need.memory).all(|(pool, demand)| {
            pool.choose(&self.nodes, hint, demand, &holding.memory, &mut effort).is_ok()
        })
    }
}
