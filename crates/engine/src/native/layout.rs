//! A machine as placement sees it: zones, caches and cores, with every gap in the topology filled.

use std::collections::{BTreeMap, BTreeSet};

use cpuherd_model::{CoreType, Cpu, CpuId, CpuSet, Machine, NodeId, NodeSet, SocketId};

/// An index into [`CpuLayout::zones`].
pub type ZoneId = usize;
/// Zones in ascending order.
pub type Zones = Vec<ZoneId>;

/// A NUMA node, or all the CPUs whose node is not known.
#[derive(Clone, Debug, Default)]
pub struct Zone {
    pub node: Option<NodeId>,
    pub socket: Option<SocketId>,
    /// The usable ones.
    pub cpus: CpuSet,
    /// Whether `cpuset.mems` may name it.
    pub has_memory: bool,
}

/// A usable CPU and its place. The order keeps cores, caches and zones together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HardwareThread {
    pub zone: ZoneId,
    /// A cache or a core is named by its lowest CPU.
    pub cache: CpuId,
    pub core: CpuId,
    pub id: CpuId,
    /// The core's online threads, usable or not.
    pub core_size: usize,
    pub core_type: Option<CoreType>,
}

#[derive(Clone, Debug)]
pub struct CpuLayout {
    pub machine: Machine,
    pub usable: CpuSet,
    pub isolated: CpuSet,
    pub zones: Vec<Zone>,
    /// The usable CPUs of each core type, fastest first.
    pub core_types: BTreeMap<Option<CoreType>, CpuSet>,
    /// Groups of zones that are close to each other, such as those of one socket.
    pub neighbourhoods: BTreeSet<Zones>,
    /// In CPUs, and at least one.
    pub largest_cache: usize,
    pub largest_core: usize,
    distances: Vec<Vec<u32>>,
    /// By CPU number.
    threads: Vec<Option<HardwareThread>>,
    by_place: Vec<HardwareThread>,
}

impl CpuLayout {
    pub fn new(machine: &Machine) -> Self {
        let usable = machine.usable_cpus();
        let zones = zones(machine, &usable);
        let distances = distances(machine, &zones);
        let threads = threads(machine, &usable, &zones);
        let mut core_types = BTreeMap::<_, CpuSet>::new();
        let mut cache_sizes = BTreeMap::<_, usize>::new();
        for thread in threads.iter().flatten() {
            *cache_sizes.entry(thread.cache).or_default() += 1;
            core_types.entry(thread.core_type).or_default().insert(thread.id);
        }
        Self {
            machine: machine.clone(),
            isolated: &machine.cpus_where(|cpu| cpu.isolated) & &usable,
            neighbourhoods: neighbourhoods(&distances),
            largest_cache: cache_sizes.into_values().max().unwrap_or(1),
            largest_core: threads
                .iter()
                .flatten()
                .map(|thread| thread.core_size)
                .max()
                .unwrap_or(1),
            by_place: in_order(threads.iter().flatten().copied()),
            usable,
            zones,
            core_types,
            distances,
            threads,
        }
    }

    /// The usable CPUs among `cpus`, by number.
    pub fn threads<'a>(&'a self, cpus: &'a CpuSet) -> impl Iterator<Item = HardwareThread> + 'a {
        cpus.iter().filter_map(|id| *self.threads.get(id.0 as usize)?)
    }

    /// The usable CPUs among `cpus`, by place.
    pub fn sorted_threads(&self, cpus: &CpuSet) -> Vec<HardwareThread> {
        let count = cpus.len();
        let mut threads = Vec::with_capacity(count);
        // Sorting a few is quicker than passing over all.
        if count * 16 < self.by_place.len() {
            threads.extend(self.threads(cpus));
            threads.sort_unstable();
        } else {
            threads.extend(self.by_place.iter().filter(|thread| cpus.contains(thread.id)));
        }
        threads
    }

    /// The cores that lie wholly within `cpus`.
    pub fn whole_cores(&self, cpus: &CpuSet) -> CpuSet {
        let mut present = vec![0; self.threads.len()];
        self.threads(cpus).for_each(|thread| present[thread.core.0 as usize] += 1);
        let whole = |thread: &HardwareThread| present[thread.core.0 as usize] == thread.core_size;
        self.threads(cpus).filter(whole).map(|thread| thread.id).collect()
    }

    pub fn all_zones(&self) -> Zones {
        (0..self.zones.len()).collect()
    }

    pub fn zone_of(&self, node: Option<NodeId>) -> Option<ZoneId> {
        self.zones.binary_search_by_key(&node, |zone| zone.node).ok()
    }

    pub fn zones_of_nodes(&self, nodes: &NodeSet) -> Zones {
        nodes.iter().filter_map(|node| self.zone_of(Some(node))).collect()
    }

    pub fn zones_of(&self, cpus: &CpuSet) -> Zones {
        in_order(self.threads(cpus).map(|thread| thread.zone))
    }

    pub fn cpus_in(&self, zones: &[ZoneId]) -> CpuSet {
        zones.iter().map(|&zone| &self.zones[zone].cpus).collect()
    }

    /// How many of `cpus` each zone has.
    pub fn count_by_zone(&self, cpus: &CpuSet) -> Vec<u64> {
        self.zones.iter().map(|zone| zone.cpus.common(cpus) as u64).collect()
    }

    pub fn sockets_in(&self, zones: &[ZoneId]) -> usize {
        in_order(zones.iter().map(|&zone| self.zones[zone].socket)).len()
    }

    /// From `zone` to the nearest of `others`; zero if there are none.
    pub fn distance(&self, zone: ZoneId, others: &[ZoneId]) -> u32 {
        others.iter().map(|&other| self.distances[other][zone]).min().unwrap_or(0)
    }

    /// The distances between all pairs, added up.
    pub fn span(&self, zones: &[ZoneId]) -> u64 {
        let from = |&a: &ZoneId| zones.iter().map(move |&b| u64::from(self.distances[a][b]));
        zones.iter().flat_map(from).sum()
    }

    /// Each of `zones` if it is `wanted`, and otherwise the nearest ones that are.
    pub fn nearest_zones(&self, zones: &[ZoneId], wanted: impl Fn(&Zone) -> bool) -> Zones {
        let candidates = || (0..self.zones.len()).filter(|&zone| wanted(&self.zones[zone]));
        in_order(zones.iter().flat_map(|&from| {
            let row = &self.distances[from];
            let least = candidates().map(|to| row[to]).min();
            candidates().filter(move |&to| Some(row[to]) == least)
        }))
    }

    /// Whether the kernel lists this zone. Memory cannot be confined to one that it does not.
    pub fn is_listed(&self, zone: ZoneId) -> bool {
        self.machine.numa.iter().any(|node| Some(node.id) == self.zones[zone].node)
    }
}

/// Sorted, and without repeats.
pub fn in_order<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items: Vec<_> = items.into_iter().collect();
    items.sort_unstable();
    items.dedup();
    items
}

/// On a machine of one node, a CPU can be nowhere else.
fn node_of(machine: &Machine, cpu: &Cpu) -> Option<NodeId> {
    match machine.numa.as_slice() {
        [only] => cpu.numa.or(Some(only.id)),
        _ => cpu.numa,
    }
}

fn zones(machine: &Machine, usable: &CpuSet) -> Vec<Zone> {
    let with_memory = machine.memory_nodes();
    let mut zones = BTreeMap::<_, Zone>::new();
    for node in &machine.numa {
        zones.entry(Some(node.id)).or_default().has_memory = with_memory.contains(node.id);
    }
    for cpu in machine.cpus.iter().filter(|cpu| usable.contains(cpu.id)) {
        let zone = zones.entry(node_of(machine, cpu)).or_default();
        zone.cpus.insert(cpu.id);
        zone.socket = zone.socket.or(cpu.socket);
    }
    zones.into_iter().map(|(node, zone)| Zone { node, ..zone }).collect()
}

fn threads(machine: &Machine, usable: &CpuSet, zones: &[Zone]) -> Vec<Option<HardwareThread>> {
    let mut threads =
        vec![None; machine.cpus.iter().map(|c| c.id.0 as usize + 1).max().unwrap_or(0)];
    let mut caches = BTreeMap::new();
    for core in machine.cores() {
        let (Some(first), core_size) = (core.first(), core.len()) else { continue };
        for cpu in core.iter().filter(|&id| usable.contains(id)).filter_map(|id| machine.cpu(id)) {
            let zone = zones.partition_point(|zone| zone.node < node_of(machine, cpu));
            let cache = *caches.entry((zone, cpu.socket, cpu.l3)).or_insert(cpu.id);
            let (id, core_type) = (cpu.id, cpu.core_type);
            threads[id.0 as usize] =
                Some(HardwareThread { zone, cache, core: first, id, core_size, core_type });
        }
    }
    threads
}

/// The firmware's table, or the usual values where it has none. A zone is at zero from itself.
fn distances(machine: &Machine, zones: &[Zone]) -> Vec<Vec<u32>> {
    const SAME_SOCKET: u32 = 12;
    const OTHER_SOCKET: u32 = 20;
    let position = |zone: &Zone| machine.numa.iter().position(|node| Some(node.id) == zone.node);
    let listed: Vec<_> = zones.iter().map(position).collect();
    let told = |a: ZoneId, b: ZoneId| machine.numa[listed[a]?].distances.as_ref()?.get(listed[b]?);
    let between = |a: ZoneId, b: ZoneId| match told(a, b) {
        _ if a == b => 0,
        Some(&distance) => distance.max(1),
        None if zones[a].socket.is_some() && zones[a].socket == zones[b].socket => SAME_SOCKET,
        None => OTHER_SOCKET,
    };
    (0..zones.len()).map(|a| (0..zones.len()).map(|b| between(a, b)).collect()).collect()
}

/// For each zone and each distance, the zones within that distance of it.
fn neighbourhoods(distances: &[Vec<u32>]) -> BTreeSet<Zones> {
    let around = |row: &Vec<u32>| {
        let within = |radius| (0..row.len()).filter(|&zone| row[zone] <= radius).collect();
        in_order(row.iter().copied()).into_iter().map(within).collect::<Vec<Zones>>()
    };
    distances.iter().flat_map(around).filter(|zones| zones.len() > 1).collect()
}
