//! The places where one container could go, from the best down.

use std::borrow::Cow;

use cpuherd_model::CpuSet;

use super::cover::{Cover, Need};
use super::demand::Demand;
use super::layout::{CpuLayout, ZoneId, Zones};
use super::pick;
use super::policy::{Width, closeness_comes_first};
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
    layout: &'a CpuLayout,
    demand: &'a Demand<'a>,
    width: Width,
    must_be_near: bool,
    /// Its memory, pinned or not.
    memory: Vec<Need<'a>>,
    domain: Cow<'a, [ZoneId]>,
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
        let (layout, nodes) = (&vacancy.native.layout, &vacancy.hints.nodes);
        let mut domain = Cow::Borrowed(domain);
        if !nodes.is_empty() && demand.kept_zones.is_empty() {
            let named = layout.zones_of_nodes(nodes);
            domain.to_mut().retain(|zone| named.contains(zone));
        }
        Self {
            vacancy,
            layout,
            demand,
            width,
            must_be_near: near && demand.cpus > 0 && demand.kept.is_empty(),
            memory: vacancy.memory.needs(&demand.memory).collect(),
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
            let found = match self.best_seat(available, &tightest, &cpus) {
                Some(seat) => done(seat),
                // Cores of different sizes may add up in a way that the best fit misses.
                None => tightest.iter().take(SETS_COMPARED).any(|zones| every_split(zones, done)),
            };
            return found || every_split(&self.domain, done);
        }
        by_size.any(|sets| {
            self.best_seat(available, &sets, &cpus).is_some_and(&mut *done)
                || sets.iter().any(|zones| every_split(zones, done))
        })
    }

    fn cover<'b>(&'b self, cpus: &'b [u64]) -> Cover<'b> {
        let mut needs = vec![Need { amount: self.demand.more_cpus() as u64, supply: cpus }];
        if self.demand.pins_memory {
            needs.extend(&self.memory);
        }
        Cover::new(needs, &self.demand.kept_zones, &self.domain)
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
            // An init container soon gives its CPUs back, and had better borrow them.
            let room: u64 = zones.iter().map(|&zone| cpus[zone]).sum();
            let room = self.demand.role.stays().then_some(room);
            (self.drawbacks(zones, cpus), room, away_from_pod, self.layout.span(zones))
        });
        sets
    }

    /// What counts against a set of zones before caches and cores do, the worst first.
    fn drawbacks(&self, zones: &[ZoneId], cpus: &[u64]) -> [u64; 5] {
        let (layout, settings) = (self.layout, &self.vacancy.native.settings);
        let options = settings.cpu_options;
        let count = |unwanted: &dyn Fn(ZoneId) -> bool| {
            zones.iter().filter(|&&zone| unwanted(zone)).count() as u64
        };
        let from_devices = zones.iter().map(|&z| u64::from(layout.distance(z, &self.vacancy.near)));
        // A node without CPUs is slow memory, or a device's.
        let lopsided =
            count(&|zone| !layout.zones[zone].has_memory || layout.zones[zone].cpus.is_empty());
        let crowded = !self.vacancy.has_room(self.demand, zones);
        let span = if closeness_comes_first(settings) { layout.span(zones) } else { 0 };
        let even_share = (self.demand.more_cpus() / zones.len().max(1)) as u64;
        let uneven =
            options.distribute_cpus_across_numa && count(&|zone| cpus[zone] < even_share) > 0;
        [from_devices.sum(), lopsided, crowded.into(), uneven.into(), span]
    }

    /// Of the first few `sets`, the seat on the fewest caches and cores. `cpus` is as for `ranked`.
    fn best_seat(&self, available: &CpuSet, sets: &[Zones], cpus: &[u64]) -> Option<Seat> {
        let least = self.drawbacks(sets.first()?, cpus);
        let rivals = sets.iter().take(SETS_COMPARED);
        let mut best = None::<(_, Seat)>;
        for zones in rivals.take_while(|zones| self.drawbacks(zones, cpus) == least) {
            let picked = self.pick(&(available & &self.layout.cpus_in(zones)));
            let Some(seat) = self.seat(&picked, zones) else { continue };
            let excess = pick::excess(self.layout, &seat.cpus, self.across_cores());
            if excess == [0, 0] {
                return Some(seat);
            }
            if best.as_ref().is_none_or(|&(least, _)| excess < least) {
                best = Some((excess, seat));
            }
        }
        best.map(|(_, seat)| seat)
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
