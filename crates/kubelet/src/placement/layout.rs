//! A machine's CPUs as the kubelet sees them, and the order in which it looks at them.

use std::collections::BTreeMap;

use cpuherd_model::{Cpu, CpuSet, Machine, NodeId, NodeSet};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    Socket,
    Node,
    /// What the kubelet calls an uncore cache.
    Cache,
    Core,
}

/// The online CPUs, grouped four ways. Each list is in the order of the kubelet's ids.
#[derive(Debug)]
pub struct CpuLayout {
    pub cpus: CpuSet,
    /// The ids of the NUMA nodes that have CPUs.
    pub node_ids: Vec<NodeId>,
    sockets: Vec<CpuSet>,
    nodes: Vec<CpuSet>,
    caches: Vec<CpuSet>,
    cores: Vec<CpuSet>,
}

impl CpuLayout {
    pub fn new(machine: &Machine) -> Self {
        let nodes = grouped(machine, node_of);
        let cores = grouped(machine, core_of);
        let l3s = grouped(machine, |cpu| cpu.l3);
        let mut cores_on = BTreeMap::<NodeId, usize>::new();
        for &(node, ..) in cores.keys() {
            *cores_on.entry(node).or_default() += 1;
        }

        // cAdvisor files an L3 of a node's size under the node, where the kubelet does not look:
        // it then uses the socket's id as the cache's.
        let caches = grouped(machine, |cpu| {
            let node_size = cores_on[&node_of(cpu)] * cores[&core_of(cpu)].len();
            cpu.l3.filter(|_| l3s[&cpu.l3].len() != node_size).map_or(socket_of(cpu), |l3| l3.0)
        });
        let mut cores: Vec<_> = cores.into_values().collect();
        cores.sort();
        Self {
            cpus: machine.cpus_where(|cpu| cpu.online),
            node_ids: nodes.keys().copied().collect(),
            sockets: grouped(machine, socket_of).into_values().collect(),
            nodes: nodes.into_values().collect(),
            caches: caches.into_values().collect(),
            cores,
        }
    }

    pub fn groups(&self, tier: Tier) -> &[CpuSet] {
        match tier {
            Tier::Socket => &self.sockets,
            Tier::Node => &self.nodes,
            Tier::Cache => &self.caches,
            Tier::Core => &self.cores,
        }
    }

    /// The CPUs to a group, by division. It is wrong for some groups whenever they differ in size.
    pub fn average(&self, tier: Tier) -> usize {
        (self.cpus.len() / self.groups(tier).len().max(1)).max(1)
    }

    /// Sockets and NUMA nodes, with the one that holds the other first.
    pub fn nesting(&self) -> [Tier; 2] {
        if self.sockets.len() >= self.nodes.len() {
            [Tier::Node, Tier::Socket]
        } else {
            [Tier::Socket, Tier::Node]
        }
    }

    /// The groups that have a CPU in `free`: parent by parent, and the fullest first at each tier.
    /// A group that spans two parents is listed under both.
    pub fn ranked(&self, tier: Tier, free: &CpuSet) -> Vec<&CpuSet> {
        let [outer, inner] = self.nesting();
        let parents = match tier {
            Tier::Core => self.ranked(inner, free),
            Tier::Cache => self.ranked(Tier::Node, free),
            _ if tier == inner => self.ranked(outer, free),
            _ => vec![&self.cpus],
        };
        let mut ranked = Vec::new();
        for parent in parents {
            let (start, here) = (ranked.len(), parent & free);
            ranked.extend(self.touched(tier, &here).map(|group| (group.common(free), group)));
            ranked[start..].sort_by_key(|&(free, _)| free);
        }
        ranked.into_iter().map(|(_, group)| group).collect()
    }

    /// The groups that hold any of `cpus`.
    pub fn touched<'a>(&'a self, tier: Tier, cpus: &CpuSet) -> impl Iterator<Item = &'a CpuSet> {
        self.groups(tier).iter().filter(move |group| !group.is_disjoint(cpus))
    }

    /// `cpus`, with the rest of every group that they are in.
    pub fn widened(&self, tier: Tier, cpus: &CpuSet) -> CpuSet {
        self.touched(tier, cpus).collect()
    }

    pub fn cpus_on(&self, nodes: &NodeSet) -> CpuSet {
        let all = self.node_ids.iter().zip(&self.nodes);
        all.filter(|&(&id, _)| nodes.contains(id)).map(|(_, cpus)| cpus).collect()
    }
}

fn grouped<K: Ord>(machine: &Machine, key: impl Fn(&Cpu) -> K) -> BTreeMap<K, CpuSet> {
    let mut groups = BTreeMap::<K, CpuSet>::new();
    for cpu in machine.cpus.iter().filter(|cpu| cpu.online) {
        groups.entry(key(cpu)).or_default().insert(cpu.id);
    }
    groups
}

fn socket_of(cpu: &Cpu) -> u32 {
    cpu.socket.map_or(0, |socket| socket.0)
}

/// On a kernel without NUMA, cAdvisor calls each socket a node.
pub fn node_of(cpu: &Cpu) -> NodeId {
    cpu.numa.unwrap_or(NodeId(socket_of(cpu)))
}

/// A CPU whose core is unknown is a core by itself.
fn core_of(cpu: &Cpu) -> (NodeId, u32, Result<u32, u32>) {
    (node_of(cpu), socket_of(cpu), cpu.core.map(|core| core.0).ok_or(cpu.id.0))
}
