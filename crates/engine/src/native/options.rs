//! The places where one container could go, from the best down.

use cpuherd_model::{CpuSet, Resource};

use super::cover::{Cover, Need};
use super::demand::Demand;
use super::layout::{Layout, ZoneId, Zones};
use super::pick;
use super::policy::Width;
use super::splits::Splits;
use super::vacancy::Vacancy;

/// How many of the best-fitting sets of zones are compared cache by cache and core by core.
const SETS_COMPARED: usize = 8;

/// A container's place.
#[derive(Clone, Debug)]
pub struct Seat {
    pub cpus: CpuSet,
    /// Where its memory may go, the best first.
    pub zones: Vec<ZoneId>,
}

pub struct Options<'a> {
    vacancy: &'a Vacancy<'a>,
    layout: &'a Layout,
    demand: &'a Demand<'a>,
    width: Width,
    must_be_near: bool,
    domain: &'a [ZoneId],
    /// Of the pod's other containers: the CPUs that it cannot have, and those that it may borrow.
    taken: CpuSet,
    borrowable: CpuSet,
}

impl<'a> Options<'a> {
    pub fn new(
        vacancy: &'a Vacancy,
        demand: &'a Demand,
        width: Width,
        near: bool,
        domain: &'a [ZoneId],
    ) -> Self {
        Self {
            vacancy,
            layout: &vacancy.native.layout,
            demand,
            width,
            must_be_near: near && demand.cpus > 0 && demand.kept.is_empty(),
            domain,
            taken: CpuSet::new(),
            borrowable: CpuSet::new(),
        }
    }

    /// Takes note of another container of the pod.
    pub fn beside(&mut self, other: &Seat, at_the_same_time: bool) {
        *if at_the_same_time { &mut self.taken } else { &mut self.borrowable } |= &other.cpus;
    }

    /// Offers each option until `done` says so. Those left out are no better for anyone.
    pub fn any(&self, done: &mut dyn FnMut(Seat) -> bool) -> bool {
        if self.demand.more_cpus() == 0 {
            return self.any_from(&(&self.vacancy.eligible - &self.taken), done);
        }
        let sources = self.vacancy.sources(self.demand);
        sources.iter().any(|source| self.any_from(&(source - &self.taken), done))
    }

    /// Every set of zones that is allowed and has room, the best first.
    pub fn zone_sets(&self, available: &CpuSet) -> Vec<Zones> {
        let cpus = self.layout.count_by_zone(available);
        let cover = self.cover(&cpus);
        let sizes = cover.sizes().take_while(|&size| size <= self.width.at_most);
        sizes.flat_map(|size| self.ranked(&cover, size, &cpus)).collect()
    }

    fn any_from(&self, available: &CpuSet, done: &mut dyn FnMut(Seat) -> bool) -> bool {
        let cpus = self.layout.count_by_zone(available);
        let cover = self.cover(&cpus);
        let sizes = cover.sizes().take_while(|&size| size <= self.width.at_most);
        let mut by_size = sizes.map(|size| self.ranked(&cover, size, &cpus));
        let every_split = |zones: &[ZoneId], done: &mut dyn FnMut(Seat) -> bool| {
            let within = available & &self.layout.cpus_in(zones);
            let by_zone = self.width.at_most < self.domain.len() || self.must_be_near;
            let splits = Splits::new(self.layout, &within, by_zone, self.vacancy.whole_cores_only);
            splits.any(self.demand.more_cpus(), &mut |cpus| {
                self.seat(&cpus, zones).is_some_and(&mut *done)
            })
        };
        if self.width.zones >= self.domain.len() {
            // The whole domain is allowed, and leaves the most freedom if the tightest fit fails.
            let Some(tightest) = by_size.find(|sets| !sets.is_empty()) else { return false };
            let best = self.best_seats(available, &tightest);
            return best.into_iter().any(&mut *done) || every_split(self.domain, done);
        }
        by_size.any(|sets| {
            self.best_seats(available, &sets).into_iter().take(1).any(&mut *done)
                || sets.iter().any(|zones| every_split(zones, done))
        })
    }

    fn cover<'b>(&'b self, cpus: &'b [u64]) -> Cover<'b> {
        let mut needs = vec![Need { amount: self.demand.more_cpus() as u64, supply: cpus }];
        let pinned = self.demand.pinned_memory();
        needs.extend(pinned.into_iter().flat_map(|asked| self.vacancy.memory.needs(asked)));
        Cover::new(needs, &self.demand.kept_zones, self.domain)
    }

    /// The allowed sets of one size, the best first. `cpus` is what each zone has to offer.
    fn ranked(&self, cover: &Cover, size: usize, cpus: &[u64]) -> Vec<Zones> {
        let near = &self.vacancy.near;
        let mut sets = cover.sets(self.layout, size);
        sets.retain(|zones| {
            self.width.allows(self.layout, zones)
                && (!self.must_be_near || zones.iter().any(|zone| near.contains(zone)))
        });
        let own = self.layout.zones_of(&(&self.taken | &self.borrowable));
        sets.sort_by_cached_key(|zones| {
            let away_from_pod = zones.iter().filter(|zone| !own.contains(zone)).count();
            // The fullest zones that will do, so that the others stay whole for large requests.
            let room: u64 = zones.iter().map(|&zone| cpus[zone]).sum();
            (self.drawbacks(zones, cpus), away_from_pod, room)
        });
        sets
    }

    /// What counts against a set of zones before caches and cores do, the worst first.
    fn drawbacks(&self, zones: &[ZoneId], cpus: &[u64]) -> [u64; 5] {
        let (layout, memory) = (self.layout, &self.vacancy.memory);
        let options = self.vacancy.native.settings.cpu_options;
        let count = |unwanted: &dyn Fn(ZoneId) -> bool| {
            zones.iter().filter(|&&zone| unwanted(zone)).count() as u64
        };
        let from_devices = zones.iter().map(|&z| u64::from(layout.distance(z, &self.vacancy.near)));
        // A node without CPUs is slow memory, or a device's.
        let lopsided =
            count(&|zone| !layout.zones[zone].has_memory || layout.zones[zone].cpus.is_empty());
        let some_memory = Need { amount: 1, supply: memory.of(&Resource::Memory) };
        let crowded = !memory
            .needs(&self.demand.memory)
            .chain([some_memory])
            .all(|need| need.is_met_by(zones));
        let even_share = (self.demand.more_cpus() / zones.len().max(1)) as u64;
        let uneven =
            options.distribute_cpus_across_numa && count(&|zone| cpus[zone] < even_share) > 0;
        [from_devices.sum(), lopsided, crowded.into(), uneven.into(), layout.span(zones)]
    }

    /// The best seat in each of the first few `sets`, those on the fewest caches and cores first.
    fn best_seats(&self, available: &CpuSet, sets: &[Zones]) -> Vec<Seat> {
        let cpus = self.layout.count_by_zone(available);
        let scored = |zones: &Zones| {
            let picked = self.pick(&(available & &self.layout.cpus_in(zones)));
            let mut spread = pick::spread(self.layout, &(&picked | &self.demand.kept));
            if self.across_cores() {
                spread = [spread[0], self.demand.cpus - spread[2], spread[1]];
            }
            Some(((self.drawbacks(zones, &cpus), spread), self.seat(&picked, zones)?))
        };
        let mut best: Vec<_> = sets.iter().take(SETS_COMPARED).filter_map(scored).collect();
        best.sort_by_key(|&(score, _)| score);
        best.into_iter().map(|(_, seat)| seat).collect()
    }

    fn across_cores(&self) -> bool {
        let options = self.vacancy.native.settings.cpu_options;
        options.distribute_cpus_across_cores && !options.full_pcpus_only
    }

    fn pick(&self, available: &CpuSet) -> CpuSet {
        let (layout, count) = (self.layout, self.demand.more_cpus());
        let from = |available: &CpuSet, count| {
            if self.across_cores() {
                return pick::across_cores(layout, available, count);
            }
            if !self.demand.kept.is_empty() {
                return pick::nearest(layout, available, count, &self.demand.kept);
            }
            // Borrowed CPUs leave the shared pool as large as can be while the pod starts.
            match available & &self.borrowable {
                own if own.is_empty() => pick::packed(layout, available, count),
                own => pick::nearest(layout, available, count, &own),
            }
        };
        if !self.vacancy.native.settings.cpu_options.distribute_cpus_across_numa {
            return from(available, count);
        }
        let shares = pick::even_shares(layout, available, count, self.vacancy.whole_cores_only);
        shares.iter().fold(CpuSet::new(), |all, (zone, share)| &all | &from(zone, *share))
    }

    /// The seat that adds `picked` to what the container keeps, if that is legal.
    fn seat(&self, picked: &CpuSet, zones: &[ZoneId]) -> Option<Seat> {
        let cpus = picked | &self.demand.kept;
        let home = self.layout.zones_of(&cpus);
        let legal = picked.len() == self.demand.more_cpus()
            && (!self.vacancy.whole_cores_only || self.layout.whole_cores(picked) == *picked)
            && (!self.must_be_near || home.iter().any(|zone| self.vacancy.near.contains(zone)));
        let mut zones = zones.to_vec();
        zones.sort_by_key(|&zone| {
            let is_kept = self.demand.kept_zones.contains(&zone);
            (self.layout.distance(zone, &home), !is_kept, self.layout.zones[zone].cpus.is_empty())
        });
        legal.then_some(Seat { cpus, zones })
    }
}
