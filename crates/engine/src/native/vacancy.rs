//! What is free for one pod, given its hints.

use cpuherd_model::{CoreType, CpuSet, PlacementHints};

use super::demand::Demand;
use super::layout::{ZoneId, Zones};
use super::memory::ZoneMemory;
use super::{Load, Native};

#[derive(Clone)]
pub struct Vacancy<'a> {
    pub native: &'a Native,
    pub hints: &'a PlacementHints,
    pub whole_cores_only: bool,
    /// The CPUs that nobody holds, and that are neither reserved nor kept idle.
    pub free: CpuSet,
    /// Those of them that the pod's hints and `full-pcpus-only` allow.
    pub eligible: CpuSet,
    /// The shared pool, of which something must be left.
    pub pool: CpuSet,
    pub memory: ZoneMemory,
    /// The zones with CPUs that are nearest to the pod's devices.
    pub near: Zones,
}

impl<'a> Vacancy<'a> {
    pub fn new(native: &'a Native, load: &Load, hints: &'a PlacementHints) -> Self {
        let layout = &native.layout;
        let devices = layout.zones_of_nodes(&hints.near);
        let taken = &load.held | &native.idle_under(load);
        let mut vacancy = Self {
            native,
            hints,
            whole_cores_only: native.settings.cpu_options.full_pcpus_only,
            free: &(&layout.usable - &native.reserved) - &taken,
            eligible: CpuSet::new(),
            pool: native.pool(&taken),
            memory: native.memory.less(&load.memory),
            near: layout.nearest_zones(&devices, |zone| !zone.cpus.is_empty()),
        };
        vacancy.eligible = vacancy.allowed_among(&vacancy.free);
        vacancy
    }

    /// Whether `zones` can hold a container's memory, by the books and in fact.
    pub fn has_room(&self, demand: &Demand, zones: &[ZoneId]) -> bool {
        let Native { layout, spare_memory, .. } = self.native;
        let nodes = || zones.iter().filter_map(|&zone| layout.zones[zone].node).collect();
        let bindable = || spare_memory.bindable_on(&layout.machine, &nodes());
        self.memory.needs(&demand.memory).all(|need| need.is_met_by(zones))
            && (spare_memory.0.is_empty() || demand.memory.memory() <= bindable())
    }

    pub fn allowed_among(&self, free: &CpuSet) -> CpuSet {
        let named = self.named_among(free);
        if self.whole_cores_only { self.native.layout.whole_cores(&named) } else { named }
    }

    pub fn named_among(&self, free: &CpuSet) -> CpuSet {
        if self.hints.cpus.is_empty() { free.clone() } else { free & &self.hints.cpus }
    }

    /// The sets that one container's CPUs may come from, the best first. It never draws on two.
    pub fn sources(&self, demand: &Demand) -> Vec<CpuSet> {
        let layout = &self.native.layout;
        let suits = |&(core_type, cpus): &(&Option<CoreType>, &CpuSet)| match self.hints.core_type {
            Some(wanted) => core_type.is_none_or(|core_type| core_type == wanted),
            None => demand.kept.is_empty() || !cpus.is_disjoint(&demand.kept),
        };
        let types =
            || layout.core_types.iter().filter(suits).map(|(_, cpus)| cpus & &self.eligible);

        let mut sources = Vec::new();
        if !layout.isolated.is_empty() {
            // The scheduler does not balance threads over isolated CPUs, which costs one CPU nothing.
            let quiet = || types().map(|cpus| &cpus & &layout.isolated);
            let balanced = || types().map(|cpus| &cpus - &layout.isolated);
            if demand.cpus == 1 {
                sources.extend(quiet().zip(balanced()).flat_map(<[CpuSet; 2]>::from));
            } else {
                sources.extend(balanced().chain(quiet()));
            }
        }
        sources.extend(types());
        if !self.hints.cpus.is_empty() && self.hints.core_type.is_none() {
            // Whoever names CPUs of two types means it.
            sources.push(self.eligible.clone());
        }
        sources.retain(|cpus| cpus.len() >= demand.more_cpus());
        sources.dedup();
        sources
    }
}
