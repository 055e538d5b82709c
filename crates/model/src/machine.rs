//! A machine's CPUs and memory. The serde form is the JSON of `cpuherd topology`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Bytes, CoreId, CoreType, CpuId, CpuSet, ForeignPins, L3Id, NodeId, NodeSet, SocketId};

/// Whatever the kernel does not tell is `None`. Both lists are in order of id.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Machine {
    pub cpus: Vec<Cpu>,
    #[serde(default)]
    pub numa: Vec<NumaNode>,
    /// `MemTotal`. Without it, the nodes' memory is added up.
    pub memory_bytes: Option<Bytes>,
    #[serde(skip)]
    pub bounds: Bounds,
    /// Read only for a decision that hands out CPUs, and empty otherwise.
    #[serde(skip)]
    pub foreign_pins: ForeignPins,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Cpu {
    #[serde(rename = "cpu")]
    pub id: CpuId,
    pub core: Option<CoreId>,
    pub socket: Option<SocketId>,
    pub numa: Option<NodeId>,
    pub l3: Option<L3Id>,
    pub online: bool,
    /// `None` where all cores are alike.
    pub core_type: Option<CoreType>,
    /// Kept from the scheduler's load balancing by `isolcpus=`.
    #[serde(default)]
    pub isolated: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NumaNode {
    pub id: NodeId,
    /// Huge pages included.
    pub memory_bytes: Option<Bytes>,
    /// To each node of [`Machine::numa`], in that order.
    pub distances: Option<Vec<u32>>,
    /// The number of pages of each size.
    #[serde(default, with = "sizes_in_kib")]
    pub hugepages: BTreeMap<Bytes, u64>,
}

/// The part of the machine that the cgroup root may use. `None` means all of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bounds {
    pub cpus: Option<CpuSet>,
    pub nodes: Option<NodeSet>,
    pub memory: Option<Bytes>,
}

impl Machine {
    pub fn cpu(&self, id: CpuId) -> Option<&Cpu> {
        self.cpus.binary_search_by_key(&id, |cpu| cpu.id).ok().map(|at| &self.cpus[at])
    }

    pub fn cpus_where(&self, wanted: impl Fn(&Cpu) -> bool) -> CpuSet {
        self.cpus.iter().filter(|cpu| wanted(cpu)).map(|cpu| cpu.id).collect()
    }

    /// The CPUs that are online and within bounds.
    pub fn usable_cpus(&self) -> CpuSet {
        let bounds = self.bounds.cpus.as_ref();
        self.cpus_where(|cpu| cpu.online && bounds.is_none_or(|cpus| cpus.contains(cpu.id)))
    }

    /// Those of `isolcpus=`.
    pub fn isolated_cpus(&self) -> CpuSet {
        self.cpus_where(|cpu| cpu.isolated)
    }

    /// The nodes within bounds that are not known to lack memory.
    pub fn memory_nodes(&self) -> NodeSet {
        let nodes = self.numa.iter().filter(|node| node.memory_bytes != Some(Bytes(0)));
        let bounds = self.bounds.nodes.as_ref();
        nodes.map(|node| node.id).filter(|&id| bounds.is_none_or(|ids| ids.contains(id))).collect()
    }

    /// The NUMA nodes that `cpus` are on.
    pub fn nodes_of(&self, cpus: &CpuSet) -> NodeSet {
        cpus.iter().filter_map(|id| self.cpu(id)?.numa).collect()
    }

    /// Those of [`Self::nodes_of`] whose memory can be used.
    pub fn home_of(&self, cpus: &CpuSet) -> NodeSet {
        &self.nodes_of(cpus) & &self.memory_nodes()
    }

    /// The online threads of each core. A CPU whose core is unknown is a core by itself.
    pub fn cores(&self) -> Vec<CpuSet> {
        let mut cores = BTreeMap::<_, CpuSet>::new();
        for cpu in self.cpus.iter().filter(|cpu| cpu.online) {
            cores.entry((cpu.socket, cpu.core.ok_or(cpu.id))).or_default().insert(cpu.id);
        }
        let mut cores: Vec<_> = cores.into_values().collect();
        cores.sort();
        cores
    }

    /// The online threads of the cores that `cpus` are on.
    pub fn with_siblings(&self, cpus: &CpuSet) -> CpuSet {
        self.cores().iter().filter(|core| !core.is_disjoint(cpus)).collect()
    }

    /// The memory within bounds, huge pages included.
    pub fn memory(&self) -> Bytes {
        let of_nodes: Bytes = self.nodes_in_bounds().filter_map(|node| node.memory_bytes).sum();
        let confined = of_nodes.0 > 0 && self.nodes_in_bounds().count() < self.nodes_with_memory();
        let total = self.memory_bytes.filter(|_| !confined).unwrap_or(of_nodes);
        self.bounds.memory.map_or(total, |limit| limit.min(total))
    }

    /// The bytes in huge pages of each size, within bounds.
    pub fn hugepages(&self) -> BTreeMap<Bytes, Bytes> {
        let mut totals = BTreeMap::<Bytes, Bytes>::new();
        for (&size, &count) in self.nodes_in_bounds().flat_map(|node| &node.hugepages) {
            let total = totals.entry(size).or_default();
            total.0 = total.0.saturating_add(size.0.saturating_mul(count));
        }
        totals
    }

    fn nodes_in_bounds(&self) -> impl Iterator<Item = &NumaNode> {
        let usable = self.memory_nodes();
        self.numa.iter().filter(move |node| usable.contains(node.id))
    }

    fn nodes_with_memory(&self) -> usize {
        self.numa.iter().filter(|node| node.memory_bytes != Some(Bytes(0))).count()
    }
}

/// Page sizes as sysfs names them: a number of KiB.
mod sizes_in_kib {
    use serde::{Deserializer, Serializer};

    use super::{BTreeMap, Bytes, Deserialize};

    pub fn serialize<S: Serializer>(
        pages: &BTreeMap<Bytes, u64>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        to.collect_map(pages.iter().map(|(size, count)| (size.0 / 1024, count)))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(
        from: D,
    ) -> Result<BTreeMap<Bytes, u64>, D::Error> {
        let pages = Option::<BTreeMap<u64, u64>>::deserialize(from)?.unwrap_or_default();
        Ok(pages.into_iter().map(|(kib, count)| (Bytes(kib.saturating_mul(1024)), count)).collect())
    }
}
