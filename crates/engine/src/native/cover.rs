//! Finds sets of zones that together have enough CPUs, memory and huge pages.
//!
//! There are exponentially many sets, so a listing is cut short. It is complete up to eight
//! zones; beyond that it always has the roomiest set of each neighbourhood.

use std::cmp::Reverse;

use super::layout::{CpuLayout, ZoneId, Zones, in_order};

/// The most sets of one size among eight zones.
const SETS_LISTED: usize = 70;
const STEPS_PER_LISTING: usize = 2048;

/// An amount of one resource, and how much of it each zone has.
#[derive(Clone, Copy, Debug)]
pub struct Need<'a> {
    pub amount: u64,
    pub supply: &'a [u64],
}

impl Need<'_> {
    pub fn found_in(&self, zones: &[ZoneId]) -> u64 {
        zones.iter().fold(0, |total, &zone| total.saturating_add(self.supply[zone]))
    }

    pub fn is_met_by(&self, zones: &[ZoneId]) -> bool {
        self.found_in(zones) >= self.amount
    }
}

pub struct Cover<'a> {
    needs: Vec<Need<'a>>,
    required: &'a [ZoneId],
    /// The other zones that have something to give, the most useful first.
    optional: Vec<ZoneId>,
}

impl<'a> Cover<'a> {
    /// The sets will hold all of `required`, and otherwise lie within `among`.
    pub fn new(mut needs: Vec<Need<'a>>, required: &'a [ZoneId], among: &[ZoneId]) -> Self {
        needs.retain(|need| need.amount > 0);
        // The share of the request that a zone could hold, judged first by its scarcest resource.
        let usefulness = |zone: ZoneId| {
            let share = |need: &Need| need.supply[zone].saturating_mul(1024) / need.amount;
            (needs.iter().map(share).min(), needs.iter().map(share).fold(0, u64::saturating_add))
        };
        let gives = |&zone: &ZoneId| needs.iter().any(|need| need.supply[zone] > 0);
        let mut optional: Vec<_> =
            among.iter().copied().filter(|zone| !required.contains(zone) && gives(zone)).collect();
        optional.sort_by_cached_key(|&zone| Reverse(usefulness(zone)));
        Self { needs, required, optional }
    }

    /// The sizes at which there may be a set.
    pub fn sizes(&self) -> std::ops::Range<usize> {
        let extra_for = |need: &Need| {
            let mut supplies: Vec<_> =
                self.optional.iter().map(|&zone| need.supply[zone]).collect();
            supplies.sort_unstable_by_key(|&supply| Reverse(supply));
            let mut short = need.amount.saturating_sub(need.found_in(self.required));
            let mut extra = 0;
            while short > 0 && extra < supplies.len() {
                short = short.saturating_sub(supplies[extra]);
                extra += 1;
            }
            extra + usize::from(short > 0)
        };
        let fewest = self.needs.iter().map(extra_for).max().unwrap_or(0);
        self.required.len() + fewest..self.required.len() + self.optional.len() + 1
    }

    /// The size of the smallest set.
    pub fn fewest(&self) -> Option<usize> {
        self.sizes().find(|&size| !self.listed(size, 1).is_empty())
    }

    /// Sets of exactly `size` zones, in no particular order.
    pub fn sets(&self, layout: &CpuLayout, size: usize) -> Vec<Zones> {
        let extra = size - self.required.len();
        if extra <= 1 {
            return self.listed(size, usize::MAX);
        }
        let local = layout.neighbourhoods.iter().filter_map(|host_masks| {
            let inside = self.optional.iter().filter(|zone| host_masks.binary_search(zone).is_ok());
            let set = in_order(inside.take(extra).chain(self.required).copied());
            (set.len() == size && self.is_met_by(&set)).then_some(set)
        });
        in_order(local.chain(self.listed(size, SETS_LISTED)))
    }

    fn is_met_by(&self, zones: &[ZoneId]) -> bool {
        self.needs.iter().all(|need| need.is_met_by(zones))
    }

    /// Up to `limit` sets, found depth first.
    fn listed(&self, size: usize, limit: usize) -> Vec<Zones> {
        let mut sets = Vec::new();
        let mut steps = STEPS_PER_LISTING + self.optional.len();
        let mut keep = |set: &[ZoneId]| {
            sets.push(in_order(set.iter().copied()));
            sets.len() < limit
        };
        self.extend(&mut self.required.to_vec(), &self.optional, size, &mut steps, &mut keep);
        sets
    }

    /// Offers `keep` each way to bring `set` up to `size` from `rest`. Returns whether to go on.
    fn extend(
        &self,
        set: &mut Vec<ZoneId>,
        rest: &[ZoneId],
        size: usize,
        steps: &mut usize,
        keep: &mut impl FnMut(&[ZoneId]) -> bool,
    ) -> bool {
        let slots = size - set.len();
        if slots == 0 {
            return !self.is_met_by(set) || keep(set);
        }
        let within_reach = |need: &Need| {
            let best = rest.iter().map(|&zone| need.supply[zone]).max().unwrap_or(0);
            need.found_in(set).saturating_add(best.saturating_mul(slots as u64)) >= need.amount
        };
        if !self.needs.iter().all(within_reach) {
            return true;
        }
        (0..(rest.len() + 1).saturating_sub(slots)).all(|at| {
            *steps = steps.saturating_sub(1);
            set.push(rest[at]);
            let go_on = *steps > 0 && self.extend(set, &rest[at + 1..], size, steps, keep);
            set.pop();
            go_on
        })
    }
}
