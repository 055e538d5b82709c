//! Memory and huge pages by zone: what there is, and how requests are spread over it.

use std::collections::{BTreeMap, VecDeque};

use cpuherd_model::{Bytes, CpuSet, NodeId, NodeSet, Quantity, Resource, ResourceList, Settings};

use super::cover::Need;
use super::layout::{CpuLayout, ZoneId, Zones, in_order};

/// Stands for a node's memory where it is not known. Allocatable still bounds the total.
const UNKNOWN: u64 = 1 << 62;

/// What one container has on each node.
pub type Booked = BTreeMap<NodeId, ResourceList>;

/// Bytes of each kind of memory in each zone.
#[derive(Clone, Debug)]
pub struct ZoneMemory {
    by_kind: BTreeMap<Resource, Vec<u64>>,
    /// A zero for each zone.
    nothing: Vec<u64>,
}

impl ZoneMemory {
    pub fn empty(layout: &CpuLayout) -> Self {
        Self { by_kind: BTreeMap::new(), nothing: vec![0; layout.zones.len()] }
    }

    /// What workloads may have: each node's memory, less its huge pages and `reservedMemory`.
    pub fn allocatable(layout: &CpuLayout, settings: &Settings) -> Self {
        let mut memory = Self::empty(layout);
        for (at, zone) in layout.zones.iter().enumerate() {
            let Some(node) = layout.machine.numa.iter().find(|node| Some(node.id) == zone.node)
            else {
                *memory.entry(&Resource::Memory, at) = UNKNOWN;
                continue;
            };
            if !zone.has_memory {
                continue;
            }
            let reserved = |kind: &Resource| {
                settings
                    .reserved_memory
                    .get(&node.id)
                    .map_or(0, |list| list.amount(kind).to_count())
            };
            let mut taken = reserved(&Resource::Memory);
            for (&size, &pages) in &node.hugepages {
                let (kind, bytes) = (Resource::HugePages(size), size.0.saturating_mul(pages));
                *memory.entry(&kind, at) = bytes.saturating_sub(reserved(&kind));
                taken = taken.saturating_add(bytes);
            }
            *memory.entry(&Resource::Memory, at) =
                node.memory_bytes.map_or(UNKNOWN, |total| total.0.saturating_sub(taken));
        }
        memory
    }

    pub fn of(&self, kind: &Resource) -> &[u64] {
        self.by_kind.get(kind).unwrap_or(&self.nothing)
    }

    pub fn needs<'a>(&'a self, request: &'a ResourceList) -> impl Iterator<Item = Need<'a>> {
        request
            .iter()
            .map(|(kind, amount)| Need { amount: amount.to_count(), supply: self.of(kind) })
    }

    /// What is known of one zone.
    pub fn list(&self, zone: ZoneId) -> ResourceList {
        let known = self.by_kind.iter().filter(|(_, bytes)| bytes[zone] < UNKNOWN / 2);
        known.map(|(kind, bytes)| (kind.clone(), Quantity::whole(bytes[zone]))).collect()
    }

    pub fn add(&mut self, layout: &CpuLayout, booked: &Booked) {
        self.combine(layout, booked, u64::saturating_add);
    }

    pub fn remove(&mut self, layout: &CpuLayout, booked: &Booked) {
        self.combine(layout, booked, u64::saturating_sub);
    }

    /// Lowers this use until `wanted` fits into what it leaves of `capacity`.
    pub fn make_room(&mut self, layout: &CpuLayout, capacity: &Self, wanted: &Booked) {
        let mut most = capacity.clone();
        most.remove(layout, wanted);
        for (kind, bytes) in &mut self.by_kind {
            bytes.iter_mut().zip(most.of(kind)).for_each(|(used, &most)| *used = most.min(*used));
        }
    }

    pub fn less(&self, used: &Self) -> Self {
        let mut left = self.clone();
        for (kind, bytes) in &mut left.by_kind {
            bytes.iter_mut().zip(used.of(kind)).for_each(|(b, &used)| *b = b.saturating_sub(used));
        }
        left
    }

    fn combine(&mut self, layout: &CpuLayout, booked: &Booked, operation: fn(u64, u64) -> u64) {
        for (&node, amounts) in booked {
            let Some(zone) = layout.zone_of(Some(node)) else { continue };
            for (kind, amount) in amounts.iter() {
                let bytes = self.entry(kind, zone);
                *bytes = operation(*bytes, amount.to_count());
            }
        }
    }

    fn entry(&mut self, kind: &Resource, zone: ZoneId) -> &mut u64 {
        &mut self.by_kind.entry(kind.clone()).or_insert_with(|| self.nothing.clone())[zone]
    }
}

/// A container's request, and the zones that it may use.
pub struct Claim<'a> {
    pub request: &'a ResourceList,
    /// Where it runs: its memory goes there first, in proportion.
    pub cpus: &'a CpuSet,
    /// The best first.
    pub zones: &'a [ZoneId],
}

/// What one container has in each zone.
pub type Spread = BTreeMap<ZoneId, ResourceList>;

/// Spreads the claims over their zones, if there is any way to.
pub fn spread(layout: &CpuLayout, free: &ZoneMemory, claims: &[Claim]) -> Option<Vec<Spread>> {
    let mut spreads = vec![Spread::new(); claims.len()];
    let kinds = claims.iter().flat_map(|claim| claim.request.iter().map(|(kind, _)| kind));
    for kind in in_order(kinds) {
        let mut flow = Flow { claims, room: free.of(kind).to_vec(), given: BTreeMap::new() };
        for (at, claim) in claims.iter().enumerate() {
            let mut short = claim.request.amount(kind).to_count();
            for (zone, share) in beside_cpus(layout, claim.cpus, kind, short) {
                short -= flow.give(at, zone, share);
            }
            while short > 0 {
                short -= flow.augment(at, short)?;
            }
        }
        for ((zone, at), bytes) in flow.given.into_iter().filter(|&(_, bytes)| bytes > 0) {
            spreads[at].entry(zone).or_default().set(kind.clone(), Bytes(bytes));
        }
    }
    Some(spreads)
}

/// `bytes` over the zones of `cpus`, in proportion and in whole pages.
pub fn beside_cpus(
    layout: &CpuLayout,
    cpus: &CpuSet,
    kind: &Resource,
    bytes: u64,
) -> Vec<(ZoneId, u64)> {
    let page = match kind {
        Resource::HugePages(size) => size.0.max(1),
        _ => 1,
    };
    let per_cpu = bytes / page / cpus.len().max(1) as u64 * page;
    let share = |zone: ZoneId| (zone, per_cpu * layout.zones[zone].cpus.common(cpus) as u64);
    layout.zones_of(cpus).into_iter().map(share).collect()
}

/// The nodes for `cpuset.mems`, given the zones where a container runs or has memory. It is empty,
/// which allows any node, if one of them is not a node that the kernel lists.
pub fn mems(layout: &CpuLayout, zones: &[ZoneId]) -> NodeSet {
    if !zones.iter().all(|&zone| layout.is_listed(zone)) {
        return NodeSet::new();
    }
    let mut usable: Zones = zones.iter().copied().filter(|&z| layout.zones[z].has_memory).collect();
    if usable.is_empty() {
        usable = layout.nearest_zones(zones, |zone| zone.has_memory);
    }
    usable.into_iter().filter_map(|zone| layout.zones[zone].node).collect()
}

/// The part of `spread` that lies on `mems`.
pub fn booked(layout: &CpuLayout, spread: Spread, mems: &NodeSet) -> Booked {
    let on_node = |(zone, amounts): (ZoneId, _)| Some((layout.zones[zone].node?, amounts));
    spread.into_iter().filter_map(on_node).filter(|&(node, _)| mems.contains(node)).collect()
}

/// One kind of memory on its way from zones to claims: a maximum flow, by shortest paths.
struct Flow<'a> {
    claims: &'a [Claim<'a>],
    room: Vec<u64>,
    /// By zone and claim.
    given: BTreeMap<(ZoneId, usize), u64>,
}

impl Flow<'_> {
    fn give(&mut self, claim: usize, zone: ZoneId, most: u64) -> u64 {
        let bytes = most.min(self.room[zone]);
        self.room[zone] -= bytes;
        *self.given.entry((zone, claim)).or_default() += bytes;
        bytes
    }

    /// Finds `claim` up to `most` bytes, moving other claims to their other zones if it must.
    fn augment(&mut self, claim: usize, most: u64) -> Option<u64> {
        // For each zone reached: who would take from it, and the zone which that claim would leave.
        let mut reached = BTreeMap::<ZoneId, (usize, Option<ZoneId>)>::new();
        let mut queue = VecDeque::from([(claim, None)]);
        let open = 'search: loop {
            let (taker, leaving) = queue.pop_front()?;
            for &zone in self.claims[taker].zones {
                if reached.contains_key(&zone) {
                    continue;
                }
                reached.insert(zone, (taker, leaving));
                if self.room[zone] > 0 {
                    break 'search zone;
                }
                let holders = self.given.range((zone, 0)..(zone + 1, 0)).filter(|&(_, &b)| b > 0);
                queue.extend(holders.map(|(&(_, holder), _)| (holder, Some(zone))));
            }
        };
        let path = || std::iter::successors(Some(open), |zone| reached[zone].1);
        let movable = path().filter_map(|zone| {
            let (taker, leaving) = reached[&zone];
            Some(self.given[&(leaving?, taker)])
        });
        let bytes = movable.fold(most.min(self.room[open]), u64::min);
        for zone in path() {
            let (taker, leaving) = reached[&zone];
            self.give(taker, zone, bytes);
            if let Some(left) = leaving {
                *self.given.entry((left, taker)).or_default() -= bytes;
                self.room[left] += bytes;
            }
        }
        Some(bytes)
    }
}
