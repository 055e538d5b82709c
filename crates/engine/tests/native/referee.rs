//! The rules of a legal placement, written a second time, plainly and with no thought for cost.

use std::collections::BTreeSet;

use cpuherd_engine::{Grants, exclusive_cpus};
use cpuherd_model::{
    Bytes, CpuSet, MemoryPolicy, NodeId, Pod, QosClass, Resource, ResourceList, TopologyPolicy,
    TopologyScope,
};

use crate::Node;

/// A set of NUMA nodes: one bit for each of [`Referee::nodes`].
pub type Mask = u32;

/// Judges placements of one pod on a settled node.
pub struct Referee<'a> {
    node: &'a Node,
    pod: &'a Pod,
    nodes: Vec<Option<NodeId>>,
    cores: Vec<CpuSet>,
    pool: CpuSet,
    pub free: CpuSet,
    /// By container: its exclusive CPUs, its pinned memory, and the node sets that it may use.
    pub counts: Vec<usize>,
    memory: Vec<Option<ResourceList>>,
    allowed: Vec<Vec<bool>>,
    allowed_for_pod: Vec<bool>,
}

impl<'a> Referee<'a> {
    pub fn new(node: &'a Node, pool: CpuSet, pod: &'a Pod) -> Self {
        let Node { machine, settings, .. } = node;
        let held: CpuSet =
            node.running.iter().flat_map(|(_, g)| g.values()).map(|g| &g.cpus).collect();
        let mut nodes: Vec<_> = machine.numa.iter().map(|node| Some(node.id)).collect();
        nodes.resize(nodes.len().max(1), None);
        let counts: Vec<_> =
            pod.containers.iter().map(|c| exclusive_cpus(pod, c, settings)).collect();
        let pinned = |(container, &count): (&cpuherd_model::Container, &usize)| {
            let asked = container.resources.requests.iter().filter(|(kind, _)| kind.is_memory());
            let entitled = count > 0 || pod.qos_class() == QosClass::Guaranteed;
            (entitled && settings.memory_policy == MemoryPolicy::Static)
                .then(|| asked.map(|(kind, amount)| (kind.clone(), amount)).collect())
        };
        let mut referee = Self {
            memory: pod.containers.iter().zip(&counts).map(pinned).collect(),
            free: &(&machine.usable_cpus() - &node.reserved) - &held,
            cores: machine.cores(),
            allowed: Vec::new(),
            allowed_for_pod: Vec::new(),
            node,
            pod,
            nodes,
            pool,
            counts,
        };
        let alone = |at: usize| referee.allowed_masks(&[vec![at]], TopologyScope::Container);
        let allowed = (0..pod.containers.len()).map(alone).collect();
        referee.allowed_for_pod = referee.allowed_masks(&referee.moments(), TopologyScope::Pod);
        referee.allowed = allowed;
        referee
    }

    pub fn masks(&self) -> std::ops::Range<Mask> {
        0..1 << self.nodes.len()
    }

    pub fn mask_of(&self, cpus: &CpuSet) -> Mask {
        let bit =
            |id| self.nodes.iter().position(|&n| n == self.node.machine.cpu(id).unwrap().numa);
        cpus.iter().fold(0, |mask, id| mask | 1 << bit(id).unwrap())
    }

    /// Whether the container needs nodes for memory, beyond those of its CPUs.
    pub fn has_pinned_memory(&self, at: usize) -> bool {
        self.memory[at].as_ref().is_some_and(|asked| !asked.is_empty())
    }

    /// Whether the next container may have `cpus`, after those that have `earlier`.
    pub fn allows_cpus(&self, earlier: &[CpuSet], cpus: &CpuSet) -> bool {
        let (Node { machine, settings, .. }, hints) = (self.node, &self.pod.hints);
        let types: BTreeSet<_> = cpus.iter().filter_map(|id| machine.cpu(id)?.core_type).collect();
        let running = earlier.iter().zip(&self.pod.containers).filter(|(_, c)| c.role.stays());
        let all: CpuSet = earlier.iter().chain([cpus]).collect();
        cpus.len() == self.counts[earlier.len()]
            && cpus.is_subset(&self.free)
            && running.into_iter().all(|(other, _)| other.is_disjoint(cpus))
            && !self.pool.is_subset(&all)
            && (hints.cpus.is_empty() || cpus.is_subset(&hints.cpus))
            && (types.len() <= 1 || !hints.cpus.is_empty())
            && hints.core_type.is_none_or(|wanted| types.iter().all(|&kind| kind == wanted))
            && (!settings.cpu_options.full_pcpus_only
                || self.cores.iter().all(|core| core.is_subset(cpus) || core.is_disjoint(cpus)))
            && (cpus.is_empty() || self.is_near_enough(cpus))
    }

    /// Whether the containers may use these nodes for CPUs and memory.
    pub fn allows_nodes(&self, masks: &[Mask]) -> bool {
        let union = masks.iter().fold(0, |union, mask| union | mask);
        self.allowed_for_pod[union as usize]
            && masks.iter().zip(&self.allowed).all(|(&mask, allowed)| allowed[mask as usize])
            && self.moments().iter().all(|running| {
                // Hall's condition: each set of nodes holds those who are confined to it.
                let running = running.iter().copied().filter(|&at| at < masks.len());
                self.masks().all(|within| {
                    let confined: Vec<_> =
                        running.clone().filter(|&at| masks[at] & !within == 0).collect();
                    self.memory_fits(&confined, within, true)
                })
            })
    }

    pub fn allows(&self, grants: &Grants) -> bool {
        let grants: Vec<_> = self.pod.containers.iter().map(|c| &grants[&c.name]).collect();
        let cpus: Vec<_> = grants.iter().map(|grant| grant.cpus.clone()).collect();
        let mask = |at: usize| {
            let is_named =
                |node: &Option<NodeId>| node.is_none_or(|id| grants[at].mems.contains(id));
            let named = self.nodes.iter().enumerate().filter(|(_, node)| is_named(node));
            let mems: Mask = named.map(|(bit, _)| 1 << bit).sum();
            self.mask_of(&cpus[at]) | if self.has_pinned_memory(at) { mems } else { 0 }
        };
        (0..cpus.len()).all(|at| self.allows_cpus(&cpus[..at], &cpus[at]))
            && self.allows_nodes(&(0..cpus.len()).map(mask).collect::<Vec<_>>())
    }

    fn binds(&self) -> bool {
        use TopologyPolicy::{Restricted, SingleNumaNode};
        matches!(self.node.settings.topology_policy, Restricted | SingleNumaNode)
    }

    /// A device on a node without usable CPUs is left to the examples.
    fn is_near_enough(&self, cpus: &CpuSet) -> bool {
        let (machine, near) = (&self.node.machine, &self.pod.hints.near);
        !self.binds() || near.is_empty() || !machine.nodes_of(cpus).is_disjoint(near)
    }

    /// The containers that run as each one starts.
    fn moments(&self) -> Vec<Vec<usize>> {
        let containers = &self.pod.containers;
        let running = |now| {
            (0..=now).filter(|&at: &usize| at == now || containers[at].role.stays()).collect()
        };
        (0..containers.len()).map(running).collect()
    }

    fn members(&self, mask: Mask) -> impl Iterator<Item = Option<NodeId>> {
        self.nodes
            .iter()
            .enumerate()
            .filter(move |(bit, _)| mask >> bit & 1 == 1)
            .map(|(_, &id)| id)
    }

    /// Which node sets the topology policy allows containers that run at these moments.
    fn allowed_masks(&self, moments: &[Vec<usize>], scope: TopologyScope) -> Vec<bool> {
        let Node { machine, settings, reserved, .. } = self.node;
        let usable = &machine.usable_cpus() - reserved;
        let on = |node| &machine.cpus_where(|cpu| cpu.numa == node) & &usable;
        let holds = |&mask: &Mask| {
            let cpus: usize = self.members(mask).map(|node| on(node).len()).sum();
            moments.iter().all(|running| {
                running.iter().map(|&at| self.counts[at]).sum::<usize>() <= cpus
                    && self.memory_fits(running, mask, false)
            })
        };
        let fewest = match settings.topology_policy {
            _ if scope != settings.topology_scope || !self.binds() => Mask::BITS,
            TopologyPolicy::SingleNumaNode => 1,
            _ => self.masks().filter(holds).map(Mask::count_ones).min().unwrap_or(Mask::BITS),
        };
        let socket = |node| {
            let mut cpus = machine.cpus.iter().filter(|cpu| machine.usable_cpus().contains(cpu.id));
            cpus.find(|cpu| cpu.numa == node)?.socket
        };
        let sockets: Vec<_> = self.nodes.iter().map(|&node| socket(node)).collect();
        let sharing = |socket| sockets.iter().filter(|&&other| other == Some(socket)).count();
        let per_socket = sockets.iter().flatten().map(|&socket| sharing(socket)).max().unwrap_or(1);
        let by_socket = settings.cpu_options.align_by_socket
            && settings.topology_policy == TopologyPolicy::Restricted;
        let allows = |mask: Mask| {
            let on: Vec<_> =
                (0..sockets.len()).filter(|bit| mask >> bit & 1 == 1).map(|b| sockets[b]).collect();
            let touched = on.iter().collect::<BTreeSet<_>>().len();
            let few_sockets = touched <= (fewest as usize).div_ceil(per_socket);
            mask.count_ones() <= fewest || (by_socket && few_sockets && !on.contains(&None))
        };
        self.masks().map(allows).collect()
    }

    fn memory_fits(&self, containers: &[usize], mask: Mask, as_loaded: bool) -> bool {
        let mut asked = ResourceList::default();
        containers.iter().flat_map(|&at| &self.memory[at]).for_each(|memory| asked += memory);
        asked.iter().all(|(kind, amount)| {
            let room = |node| {
                let booked = if as_loaded { booked(self.node, node, kind) } else { 0 };
                capacity(self.node, node, kind).saturating_sub(booked)
            };
            amount.to_count() <= self.members(mask).map(room).sum()
        })
    }
}

/// What workloads may have of one kind of memory on a NUMA node.
pub fn capacity(node: &Node, id: Option<NodeId>, kind: &Resource) -> u64 {
    const PLENTY: u64 = 1 << 50;
    let Some(numa) = node.machine.numa.iter().find(|numa| Some(numa.id) == id) else {
        return PLENTY;
    };
    let in_pages = |size: &Bytes| size.0 * numa.hugepages.get(size).unwrap_or(&0);
    let total = match kind {
        _ if !node.machine.memory_nodes().contains(numa.id) => 0,
        Resource::HugePages(size) => in_pages(size),
        _ => {
            numa.memory_bytes.map_or(PLENTY, |b| b.0)
                - numa.hugepages.keys().map(in_pages).sum::<u64>()
        }
    };
    let reserved = node.settings.reserved_memory.get(&numa.id);
    total.saturating_sub(reserved.map_or(0, |list| list.amount(kind).to_count()))
}

/// What the running containers have booked there. Their init containers must have finished.
pub fn booked(node: &Node, id: Option<NodeId>, kind: &Resource) -> u64 {
    let grants = node.running.iter().flat_map(|(_, grants)| grants.values());
    grants.filter_map(|grant| grant.booked.get(&id?)).map(|list| list.amount(kind).to_count()).sum()
}
