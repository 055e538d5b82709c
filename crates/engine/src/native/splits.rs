//! Lists the ways of taking some CPUs that differ in what they leave for the next container.
//!
//! CPUs of one zone are interchangeable, or whole cores of one zone and size are, so a way is a
//! count for each such group.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use cpuherd_model::CpuSet;

use super::layout::CpuLayout;
use super::pick;

struct CpuGroup {
    cpus: CpuSet,
    size: usize,
    /// CPUs are taken in multiples of this.
    unit: usize,
    /// What the groups after this one hold, and the largest number that divides all their units.
    rest: (usize, usize),
}

pub struct Splits<'a> {
    layout: &'a CpuLayout,
    groups: Vec<CpuGroup>,
}

impl<'a> Splits<'a> {
    /// With `by_core`, `available` holds only whole cores. Without `by_zone`, zones do not matter.
    pub fn new(layout: &'a CpuLayout, available: &CpuSet, by_zone: bool, by_core: bool) -> Self {
        let mut alike = BTreeMap::<_, CpuSet>::new();
        for thread in layout.threads(available) {
            let unit = if by_core { thread.core_size } else { 1 };
            alike.entry((unit, by_zone.then_some(thread.zone))).or_default().insert(thread.id);
        }
        let group = |((unit, _), cpus): (_, CpuSet)| CpuGroup {
            size: cpus.len(),
            cpus,
            unit,
            rest: (0, 0),
        };
        let mut groups: Vec<_> = alike.into_iter().map(group).collect();
        groups.sort_by_key(|group| Reverse((group.unit, group.size)));
        let mut rest = (0, 0);
        for group in groups.iter_mut().rev() {
            group.rest = rest;
            rest = (rest.0 + group.size, gcd(rest.1, group.unit));
        }
        Self { layout, groups }
    }

    /// Offers each way to take `count`, large cores and zones first, until `done` says so.
    pub fn any(&self, count: usize, done: &mut dyn FnMut(CpuSet) -> bool) -> bool {
        self.from(0, count, &mut Vec::new(), &mut 4096, done)
    }

    /// `dead_ends` is how many more branches may come to nothing, as odd core sizes can make them.
    fn from(
        &self,
        at: usize,
        short: usize,
        counts: &mut Vec<usize>,
        dead_ends: &mut usize,
        done: &mut dyn FnMut(CpuSet) -> bool,
    ) -> bool {
        if short == 0 {
            let taken = self.groups.iter().zip(counts.iter()).filter(|&(_, &count)| count > 0);
            let parts: Vec<_> = taken
                .map(|(group, &count)| pick::packed(self.layout, &group.cpus, count))
                .collect();
            return done(parts.iter().collect());
        }
        let Some(group) = self.groups.get(at) else { return false };
        let (rest_size, rest_unit) = group.rest;
        let found = (0..=short.min(group.size) / group.unit).rev().any(|units| {
            let left = short - units * group.unit;
            if *dead_ends == 0 || left > rest_size || !left.is_multiple_of(rest_unit) {
                return false;
            }
            counts.push(units * group.unit);
            let found = self.from(at + 1, left, counts, dead_ends, done);
            counts.pop();
            found
        });
        *dead_ends = dead_ends.saturating_sub(usize::from(!found));
        found
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
