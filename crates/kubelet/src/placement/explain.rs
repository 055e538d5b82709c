//! Why the kubelet refuses a pod, and what it would take instead.

use std::cmp::Reverse;

use cpuherd_engine::{Explanation, NodeRoom, Reason, Refusal, Request, Rule};
use cpuherd_model::{
    CpuPolicy, CpuSet, NodeSet, Pod, Quantity, Resource, ResourceList, TopologyPolicy,
};

use super::admit::{Attempt, Need};
use super::hints::Hint;
use super::layout::Tier;
use super::memory::{Demand, MemoryPool};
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
        let asked = Request::new(self.peak_cpus(pod), requests);
        if matches!(rule, Rule::FreeCpus | Rule::Topology) && asked.exclusive_cpus > 0 {
            let idle: CpuSet = self.pods.values().map(|holding| &holding.idle).collect();
            if !idle.is_empty() {
                let note = format!("; other pods' finished init containers still hold CPU {idle}");
                refusal.message.push_str(&note);
            }
        }
        let memory = self.memory.iter().flat_map(MemoryPool::free);
        let nodes = NodeRoom::survey(&self.machine, &self.cpus.free(), memory);
        refusal.explained(Explanation { largest: self.largest(&nodes), asked, rule, nodes })
    }

    /// Why no set of nodes is preferred by both lists of hints.
    pub(super) fn misalignment(
        &self,
        need: &Need,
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
                 the CPUs fit on {} and the memory on {}",
                self.nodes.ids(cpus),
                self.nodes.ids(memory)
            ),
            _ => format!("{rule} has the memory free and overlaps no other container's set"),
        }
    }

    /// The most CPUs, and then the most memory, that a pod of one container would be given.
    fn largest(&self, rooms: &[NodeRoom]) -> Option<Request> {
        let left = |resource| self.budget.left(&resource);
        if self.settings.cpu_policy == CpuPolicy::None || left(Resource::Pods).is_zero() {
            return None;
        }
        let most_cpus = usize::try_from(left(Resource::Cpu).to_millis().0 / 1000).ok()?;
        let most_memory = left(Resource::Memory).to_count();
        let fill = |nodes: NodeSet| {
            let within =
                || rooms.iter().filter(|room| room.node.is_none_or(|id| nodes.contains(id)));
            let cpus: usize = within().map(|room| room.free_cpus.len()).sum();
            let free =
                within().map(|room| room.free_memory.memory().0).fold(0, u64::saturating_add);
            let memory = if self.memory.is_some() { free.min(most_memory) } else { most_memory };
            (self.cpus.most(cpus.min(most_cpus)), memory)
        };
        let mut sizes: Vec<_> = self.roomy_sets(rooms).into_iter().map(fill).collect();
        if matches!(
            self.settings.topology_policy,
            TopologyPolicy::None | TopologyPolicy::BestEffort
        ) {
            // CPUs need not be where the memory is.
            sizes.extend(
                sizes.clone().iter().map(|&(_, memory)| (self.cpus.most(most_cpus), memory)),
            );
        }
        sizes.retain(|&(cpus, memory)| cpus > 0 && memory > 0);
        sizes.sort_unstable_by_key(|&size| Reverse(size));
        sizes.dedup();
        let (cpus, memory) = sizes.into_iter().find(|&(cpus, memory)| self.takes(cpus, memory))?;
        let memory = [(Resource::Memory, Quantity::whole(memory))].into_iter().collect();
        Some(Request { exclusive_cpus: cpus, memory })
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

    /// Whether the topology and memory managers would let such a container in.
    fn takes(&self, cpus: usize, memory: u64) -> bool {
        let demand = Demand::from([(Resource::Memory, memory)]);
        let need = Need { cpus, memory: self.memory.as_ref().map(|_| demand.clone()) };
        let mut attempt = Attempt::default();
        let Ok(hint) = self.align(&need, &mut attempt) else { return false };
        let Attempt { holding, mut effort, .. } = attempt;
        self.memory.as_ref().is_none_or(|pool| {
            pool.choose(&self.nodes, hint, &demand, &holding.memory, &mut effort).is_ok()
        })
    }
}
