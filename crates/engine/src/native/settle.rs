//! Rebuilds the placement around running workloads, after hotplug, new settings or nothing at all.
//!
//! Whatever is still legal is kept exactly. Only then is anything repaired, from what is left, so
//! that mending one workload never moves another.

use std::collections::BTreeMap;

use cpuherd_model::{
    Container, CpuPolicy, CpuSet, Machine, NodeSet, PlacementHints, Pod, ResourceList, Settings,
    TopologyPolicy,
};

use super::demand::{Demand, run_together};
use super::foreign::PinnedVacancy;
use super::layout::{CpuLayout, in_order};
use super::memory::{self, Booked, Claim, Spread};
use super::vacancy::Vacancy;
use super::{Native, pick, reservation};
use crate::{Grant, Grants};

/// A container that exists.
struct ExistingContainer<'a> {
    /// Its pod's place among those running, and its own place in the pod.
    workload: usize,
    position: usize,
    pod: &'a Pod,
    container: &'a Container,
    demand: Demand<'a>,
    had: &'a Grant,
    grant: Grant,
}

impl ExistingContainer<'_> {
    fn lacks_cpus(&self) -> bool {
        self.grant.cpus.len() < self.demand.cpus
    }

    /// Whether the two are of one pod, and take turns.
    fn may_share_with(&self, other: &Self) -> bool {
        let role = |entry: &Self| (entry.position, entry.container.role);
        self.workload == other.workload && !run_together(role(self), role(other))
    }
}

impl Native {
    /// The placement that holds `running`, and each workload's grants from now on.
    ///
    /// Only containers that have a grant exist. A legal pin is kept exactly, and on a conflict the
    /// earlier workload wins. An owner that lost CPUs gets the nearest free ones, or none at all
    /// until there are enough. Settling the result again changes nothing.
    pub fn settle(
        machine: &Machine,
        settings: &Settings,
        previously_reserved: &CpuSet,
        running: &[(&Pod, &Grants)],
    ) -> (Self, Vec<Grants>) {
        let layout = CpuLayout::new(machine);
        let mut existing = existing(settings, running);
        keep_cpus(&layout, settings, &mut existing);
        let reserved =
            reservation::reserve(&layout, settings, previously_reserved, &held(&existing));
        let mut native = Self::unloaded(layout, settings, reserved);
        for entry in &mut existing {
            native.keep_memory(entry);
        }
        native.repair_cpus(&mut existing);
        native.repair_memory(&mut existing);

        let mut grants = vec![Grants::new(); running.len()];
        for entry in existing {
            grants[entry.workload].insert(entry.container.name.clone(), entry.grant);
        }
        for (&(pod, _), grants) in running.iter().zip(&grants) {
            native.hold(pod, grants, |_| true);
        }
        (native, grants)
    }

    /// What admission would give without the rules of alignment and allocatable, or else nothing.
    pub(super) fn likely_grants(&self, pod: &Pod) -> Grants {
        let hints = PlacementHints {
            counts: pod.hints.counts.clone(),
            whole_cores: Some(false),
            topology_policy: Some(TopologyPolicy::None),
            ..PlacementHints::default()
        };
        let lenient = Pod { hints, ..pod.clone() };
        let demands = Demand::all(&lenient, &self.settings);
        self.decide(&self.load, &lenient, &demands, Ok(())).unwrap_or_default().grants
    }

    fn repair_cpus(&mut self, existing: &mut [ExistingContainer]) {
        // Those that kept something come first: failing, they free it for the others.
        for partial in [true, false] {
            for at in 0..existing.len() {
                if existing[at].lacks_cpus() && existing[at].grant.is_exclusive() == partial {
                    existing[at].grant.cpus = self.made_whole(existing, at).unwrap_or_default();
                }
            }
            let pinned = held(existing);
            self.reserved =
                reservation::reserve(&self.layout, &self.settings, &self.reserved, &pinned);
        }
    }

    /// All the CPUs that a container is entitled to, if there are enough.
    fn made_whole(&self, existing: &[ExistingContainer], at: usize) -> Option<CpuSet> {
        let (layout, entry) = (&self.layout, &existing[at]);
        let held = held(existing);
        let rivals = existing.iter().filter(|other| !entry.may_share_with(other));
        let mut free =
            &(&layout.usable - &self.reserved) - &rivals.map(|t| &t.grant.cpus).collect();
        free = self.spare_cpus(&entry.pod.hints, &(&free - &entry.grant.cpus));
        let count = entry.demand.cpus - entry.grant.cpus.len();
        if free.len() < count {
            return None;
        }
        let pool = self.pool(&held);
        let as_if_new =
            (!entry.had.is_exclusive()).then(|| self.as_if_new(existing, at, &free, &pool));
        let mut more =
            as_if_new.flatten().unwrap_or_else(|| self.replacements(entry, &free, count));
        if pool.is_subset(&more) {
            free.remove(pool.first()?);
            more = self.replacements(entry, &free, count);
        }
        (more.len() == count).then(|| &more | &entry.grant.cpus)
    }

    /// The CPUs that admission would give, on the nodes where the container's memory is.
    fn as_if_new(
        &self,
        existing: &[ExistingContainer],
        at: usize,
        free: &CpuSet,
        pool: &CpuSet,
    ) -> Option<CpuSet> {
        let entry = &existing[at];
        let mut vacancy = Vacancy::new(self, &self.load, &entry.pod.hints);
        (vacancy.eligible, vacancy.free) = (vacancy.allowed_among(free), free.clone());
        vacancy.pool = pool.clone();
        vacancy.memory = self.free_memory(existing, at);
        let mut demand = entry.demand.clone();
        demand.kept_zones = self.layout.zones_of_nodes(&entry.grant.mems);
        Some(PinnedVacancy::new(&vacancy).place(&[demand])?.into_values().next()?.cpus)
    }

    /// Up to `count` of `free`: like the CPUs that the container had, and near them.
    fn replacements(&self, entry: &ExistingContainer, free: &CpuSet, count: usize) -> CpuSet {
        let (layout, had) = (&self.layout, &entry.had.cpus);
        let PlacementHints { cpus: named, core_type, near, .. } = &entry.pod.hints;
        let known = || had.iter().filter_map(|id| layout.machine.cpu(id));
        let types = in_order(known().filter_map(|cpu| cpu.core_type).chain(*core_type));
        let was_isolated = known().any(|cpu| cpu.isolated);
        // The kernel forgets where an offline CPU was, but its memory and devices still tell.
        let mut around = had.clone();
        if known().all(|cpu| cpu.numa.is_none()) {
            let nodes = if entry.had.mems.is_empty() { near } else { &entry.had.mems };
            around |= &layout.cpus_in(&layout.zones_of_nodes(nodes));
        }
        let chosen = self.foreign_pins().cpus();
        let mut by_likeness = BTreeMap::<_, CpuSet>::new();
        for thread in layout.threads(free) {
            let unlikeness = (
                !named.contains(thread.id),
                chosen.contains(thread.id),
                layout.isolated.contains(thread.id) != was_isolated,
                thread.core_type.filter(|core_type| !types.contains(core_type)),
            );
            by_likeness.entry(unlikeness).or_default().insert(thread.id);
        }
        by_likeness.values().fold(CpuSet::new(), |chosen, alike| {
            &chosen | &pick::nearest(layout, alike, count - chosen.len(), &around)
        })
    }

    /// Keeps the nodes that still exist, and the booking if it is the request and lies on them.
    fn keep_memory(&self, entry: &mut ExistingContainer) {
        if !entry.demand.pins_memory {
            return;
        }
        let has_memory = |&node: &_| {
            self.layout.zone_of(Some(node)).is_some_and(|zone| self.layout.zones[zone].has_memory)
        };
        let mems: NodeSet = entry.had.mems.iter().filter(has_memory).collect();
        let mut total = ResourceList::default();
        entry.had.booked.values().for_each(|amounts| total += amounts);
        let in_bytes = |list: &ResourceList| {
            list.iter().map(|(kind, amount)| (kind.clone(), amount.to_count())).collect::<Vec<_>>()
        };
        if in_bytes(&total) == in_bytes(&entry.demand.memory)
            && entry.had.booked.keys().all(|&node| mems.contains(node))
        {
            entry.grant.booked = entry.had.booked.clone();
        }
        entry.grant.mems = mems;
    }

    fn repair_memory(&self, existing: &mut [ExistingContainer]) {
        // Memory that already lies on certain nodes has the first claim on them.
        for confined in [true, false] {
            for at in 0..existing.len() {
                let ExistingContainer { demand, grant, had, .. } = &existing[at];
                let intact = !grant.mems.is_empty() && grant.mems == had.mems;
                if !demand.pins_memory || !grant.booked.is_empty() || intact != confined {
                    continue;
                }
                let (mems, booked) = match demand.memory.is_empty() {
                    true if intact && grant.cpus == had.cpus => continue,
                    true => (
                        memory::mems(&self.layout, &self.layout.zones_of(&grant.cpus)),
                        Booked::new(),
                    ),
                    false => self.rebooked(existing, at, intact).unwrap_or_default(),
                };
                (existing[at].grant.mems, existing[at].grant.booked) = (mems, booked);
            }
        }
    }

    /// Books a container's memory on the nodes that it has and, unless those are `intact`, on the
    /// nearest ones with room. With no room anywhere, it is not confined at all.
    fn rebooked(
        &self,
        existing: &[ExistingContainer],
        at: usize,
        intact: bool,
    ) -> Option<(NodeSet, Booked)> {
        let (layout, ExistingContainer { demand, grant, .. }) = (&self.layout, &existing[at]);
        let free = self.free_memory(existing, at);
        let mut home = layout.zones_of_nodes(&grant.mems);
        let book = |free: &_, cpus: &CpuSet, zones: &[_]| -> Option<Spread> {
            memory::spread(layout, free, &[Claim { request: &demand.memory, cpus, zones }])?.pop()
        };
        if intact {
            let cpus = &grant.cpus & &layout.cpus_in(&home);
            // It is running there, whether or not the books have room.
            let overbooked = || Spread::from([(home[0], demand.memory.clone())]);
            let spread = book(&free, &cpus, &home).unwrap_or_else(overbooked);
            return Some((grant.mems.clone(), memory::booked(layout, spread, &grant.mems)));
        }
        home.extend(layout.zones_of(&grant.cpus));
        let mut zones = layout.all_zones();
        zones.sort_by_key(|&zone| {
            let too_small = !free.needs(&demand.memory).all(|need| need.is_met_by(&[zone]));
            (layout.distance(zone, &home), layout.zones[zone].cpus.is_empty(), too_small)
        });
        let spread = book(&free, &grant.cpus, &zones)?;
        let mems = memory::mems(layout, &in_order(home.into_iter().chain(spread.keys().copied())));
        let booked = memory::booked(layout, spread, &mems);
        Some((mems, booked))
    }

    /// What the containers that run at the same time as this one leave.
    fn free_memory(&self, existing: &[ExistingContainer], at: usize) -> memory::ZoneMemory {
        let mut free = self.memory.clone();
        for (other, entry) in existing.iter().enumerate() {
            if other != at && !entry.may_share_with(&existing[at]) {
                free.remove(&self.layout, &entry.grant.booked);
            }
        }
        free
    }
}

fn existing<'a>(
    settings: &Settings,
    running: &[(&'a Pod, &'a Grants)],
) -> Vec<ExistingContainer<'a>> {
    let mut existing = Vec::new();
    for (workload, &(pod, grants)) in running.iter().enumerate() {
        for (position, container) in pod.containers.iter().enumerate() {
            let Some(had) = grants.get(&container.name) else { continue };
            let mut demand = Demand::new(pod, container, settings);
            if settings.cpu_policy == CpuPolicy::Static {
                // A pin is not judged again, even by what the container asks for.
                demand.cpus = demand.cpus.max(had.cpus.len());
            }
            let grant = Grant::default();
            existing.push(ExistingContainer {
                workload,
                position,
                pod,
                container,
                demand,
                had,
                grant,
            });
        }
    }
    existing
}

fn held(existing: &[ExistingContainer]) -> CpuSet {
    existing.iter().map(|entry| &entry.grant.cpus).collect()
}

/// Gives each container those of its CPUs that it may still have.
fn keep_cpus(layout: &CpuLayout, settings: &Settings, existing: &mut [ExistingContainer]) {
    if settings.cpu_policy == CpuPolicy::None {
        return;
    }
    let mut unclaimed = &layout.usable - &settings.reserved_cpus;
    for pod in existing.chunk_by_mut(|a, b| a.workload == b.workload) {
        let mut left = unclaimed.clone();
        for entry in pod {
            entry.grant.cpus = &entry.had.cpus & &left;
            unclaimed -= &entry.grant.cpus;
            if entry.container.role.stays() {
                left -= &entry.grant.cpus;
            }
        }
    }
    // The shared pool needs a CPU. It costs least to take it from one who is short already.
    while layout.usable.is_subset(&held(existing)) {
        let owners = existing.iter_mut().filter(|entry| entry.grant.is_exclusive());
        let Some(loser) = owners.max_by_key(|entry| entry.lacks_cpus()) else { return };
        loser.grant.cpus = CpuSet::new();
    }
}
