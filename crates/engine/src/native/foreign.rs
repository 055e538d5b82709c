//! Places a pod around the CPUs that others have chosen.
//!
//! CPUs that nobody chose come first, then those of the host at large, then those of the widest
//! pins. Whoever chose CPUs keeps at least one, unless the operator names them or forces it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use cpuherd_model::{CpuId, CpuSet, ForeignPin, ForeignPins, Isolation, PinSource, PlacementHints};

use super::demand::Demand;
use super::vacancy::Vacancy;
use super::{Native, preferences, siblings};
use crate::Grants;

/// More names than this make a message unreadable. `status` lists them all.
const MOST_NAMES: usize = 8;

impl Native {
    /// Has later decisions go around `pins`.
    pub fn respect(&mut self, pins: ForeignPins) {
        self.layout.machine.foreign_pins = pins;
    }

    pub(super) fn foreign_pins(&self) -> &ForeignPins {
        &self.layout.machine.foreign_pins
    }

    /// Under `workloads` the host is not kept off, so nobody loses anything.
    fn moves_the_host(&self, hints: &PlacementHints) -> bool {
        hints.isolation.or(self.settings.isolation).or(hints.default_isolation)
            >= Some(Isolation::Host)
    }

    /// Those of `free` that can replace a lost CPU, and leave every pin one.
    pub(super) fn spare_cpus(&self, hints: &PlacementHints, free: &CpuSet) -> CpuSet {
        if !self.moves_the_host(hints) {
            return free.clone();
        }
        let open = free | &self.reserved;
        let left: Vec<_> = self.foreign_pins().pins.iter().map(|pin| &pin.cpus & &open).collect();
        let last = one_of_each(left.iter(), free);
        free - &(&(&last | &self.quiet_cores(hints, &last)) - &hints.cpus)
    }
}

/// A pin that has CPUs to lose.
struct Exposed<'a> {
    pin: &'a ForeignPin,
    left: CpuSet,
}

/// What is free for one pod, with the pins that others have on it.
pub struct PinnedVacancy<'a> {
    vacancy: &'a Vacancy<'a>,
    pins: Vec<Exposed<'a>>,
}

impl<'a> PinnedVacancy<'a> {
    pub fn new(vacancy: &'a Vacancy<'a>) -> Self {
        let native = vacancy.native;
        let open = &vacancy.free | &(&native.reserved & &native.layout.usable);
        let pins = native.foreign_pins().pins.iter();
        let pins = pins.map(|pin| Exposed { pin, left: &pin.cpus & &open });
        Self { vacancy, pins: pins.filter(|one| !one.left.is_disjoint(&vacancy.free)).collect() }
    }

    /// `None` if there is no room, or none that leaves everyone a CPU.
    pub fn place(&self, demands: &[Demand]) -> Option<Grants> {
        let ForeignPins { set_aside, own_affinity, .. } = self.vacancy.native.foreign_pins();
        let takes_cpus = demands.iter().any(|demand| demand.more_cpus() > 0);
        if !takes_cpus || (self.pins.is_empty() && set_aside.is_empty() && own_affinity.is_empty())
        {
            return self.place_anywhere(demands);
        }
        let sparing = self.place_sparing(demands);
        sparing.or_else(|| self.may_take_all().then(|| self.place_anywhere(demands))?)
    }

    /// As if nobody had chosen any CPUs.
    fn place_anywhere(&self, demands: &[Demand]) -> Option<Grants> {
        siblings::place_apart(self.vacancy, demands)
            .or_else(|| preferences::place(self.vacancy, demands))
    }

    /// What is free without the last CPU of any pin.
    pub fn sparing(&self) -> Vacancy<'a> {
        let free = &self.vacancy.free;
        if self.may_take_all() {
            return self.vacancy.clone();
        }
        self.limited_to(&(free - &self.last_cpus(free)))
    }

    /// A unit's own affinity, a device's node and a core under full isolation count for more than whose CPUs are taken.
    fn place_sparing(&self, demands: &[Demand]) -> Option<Grants> {
        let Vacancy { native, near, free, .. } = self.vacancy;
        let areas = [&native.foreign_pins().own_affinity, &native.layout.cpus_in(near), free];
        let tiers = self.tiers(demands);
        areas.into_iter().filter(|area| !area.is_empty()).find_map(|area| {
            [siblings::place_apart, preferences::place].into_iter().find_map(|search| {
                tiers.iter().find_map(|tier| {
                    let cpus = tier & area;
                    let grants = search(&self.limited_to(&cpus), demands)?;
                    if self.stranded_by(&grants).is_empty() {
                        return Some(grants);
                    }
                    search(&self.limited_to(&(&cpus - &self.last_cpus(&cpus))), demands)
                })
            })
        })
    }

    /// Ever larger sets of free CPUs, from the one that disturbs least.
    fn tiers(&self, demands: &[Demand]) -> Vec<CpuSet> {
        let (layout, free) = (&self.vacancy.native.layout, &self.vacancy.free);
        let mut by_harm = BTreeMap::<_, CpuSet>::new();
        for Exposed { pin, left } in &self.pins {
            let harm = (!pin.host_wide).then_some(Reverse(left.len()));
            *by_harm.entry(harm).or_default() |= &self.withheld_with(left);
        }
        let (mut open, mut tiers) = (free.clone(), vec![free.clone()]);
        for cpus in by_harm.values().rev() {
            open -= cpus;
            tiers.push(open.clone());
        }
        open &= &self.vacancy.native.foreign_pins().set_aside;
        if demands.iter().any(|demand| demand.cpus > 1) {
            // Nothing balances threads over these.
            open -= &layout.isolated;
        }
        tiers.push(open);
        tiers.retain(|cpus| !cpus.is_empty());
        tiers.dedup();
        tiers.reverse();
        tiers
    }

    fn limited_to(&self, cpus: &CpuSet) -> Vacancy<'a> {
        let eligible = self.vacancy.allowed_among(&(&self.vacancy.free & cpus));
        Vacancy { eligible, ..self.vacancy.clone() }
    }

    /// `cpus`, and under full isolation their siblings.
    fn withheld_with(&self, cpus: &CpuSet) -> CpuSet {
        cpus | &self.vacancy.native.quiet_cores(self.vacancy.hints, cpus)
    }

    /// What others lose if the pod gets `cpus`.
    fn lost_to(&self, cpus: &CpuSet) -> CpuSet {
        &self.withheld_with(cpus) & &self.vacancy.free
    }

    /// The CPUs to leave out of `among`, so that every pin keeps one.
    fn last_cpus(&self, among: &CpuSet) -> CpuSet {
        let at_stake = self.lost_to(&self.vacancy.named_among(among));
        self.withheld_with(&one_of_each(self.pins.iter().map(|one| &one.left), &at_stake))
    }

    fn stranded_by(&self, grants: &Grants) -> Vec<&'a ForeignPin> {
        let lost = self.lost_to(&grants.values().map(|grant| &grant.cpus).collect());
        self.pins.iter().filter(|one| one.left.is_subset(&lost)).map(|one| one.pin).collect()
    }

    fn moves_the_host(&self) -> bool {
        self.vacancy.native.moves_the_host(self.vacancy.hints)
    }

    fn may_take_all(&self) -> bool {
        let Vacancy { native, hints, .. } = self.vacancy;
        native.foreign_pins().is_forced || !hints.cpus.is_empty() || !self.moves_the_host()
    }

    /// Why `demands` were refused, if they would fit but for the pins.
    pub fn objection(&self, demands: &[Demand]) -> Option<String> {
        let grants = (!self.pins.is_empty()).then(|| self.place_anywhere(demands))??;
        Some(format!(
            "which would leave no CPU to {}; ask for fewer, or take theirs with --cpuset or --force",
            names(self.stranded_by(&grants))
        ))
    }

    /// Who is affected by `grants`.
    pub fn warnings(&self, grants: &Grants) -> Vec<String> {
        if self.pins.is_empty() {
            return Vec::new();
        }
        let lost = self.lost_to(&grants.values().map(|grant| &grant.cpus).collect());
        let (stranded, mut narrowed): (Vec<_>, Vec<_>) = (self.pins.iter())
            .filter(|one| !one.left.is_disjoint(&lost))
            .partition(|one| self.moves_the_host() && one.left.is_subset(&lost));
        narrowed.retain(|one| !one.pin.host_wide);
        let named = |pins: &[&Exposed]| names(pins.iter().map(|one| one.pin));
        let mut warnings = Vec::new();
        if !stranded.is_empty() {
            let cannot_start = stranded.iter().any(|one| one.pin.source == PinSource::CpuAffinity);
            warnings.push(format!(
                "this leaves no CPU to {}\nUntil the CPUs are free again, {}.",
                named(&stranded),
                if cannot_start {
                    "what runs moves to the host's, and a unit with CPUAffinity= cannot start"
                } else {
                    "what ran there moves to the host's"
                }
            ));
        }
        if !narrowed.is_empty() {
            let verb = if self.moves_the_host() { "takes CPUs from" } else { "shares CPUs with" };
            warnings.push(format!("this {verb} {}", named(&narrowed)));
        }
        warnings
    }
}

/// A few CPUs that include one of each of the `pins` that lie within `at_stake`.
fn one_of_each<'a>(pins: impl Iterator<Item = &'a CpuSet>, at_stake: &CpuSet) -> CpuSet {
    let mut pins: Vec<_> = pins.filter(|cpus| cpus.is_subset(at_stake)).collect();
    pins.sort_by_key(|cpus| Reverse(cpus.len()));
    let mut kept = CpuSet::new();
    while let Some(narrowest) = pins.pop() {
        let serves = |&cpu: &CpuId| pins.iter().filter(|cpus| cpus.contains(cpu)).count();
        let Some(cpu) = narrowest.iter().rev().max_by_key(serves) else { continue };
        kept.insert(cpu);
        pins.retain(|cpus| !cpus.contains(cpu));
    }
    kept
}

pub fn names<'a>(pins: impl IntoIterator<Item = &'a ForeignPin>) -> String {
    let mut names: Vec<_> = pins.into_iter().map(ForeignPin::to_string).collect();
    if names.len() > MOST_NAMES {
        let others = names.split_off(MOST_NAMES - 1).len();
        names.push(format!("{others} more that `cpuherd status` lists"));
    }
    let last = names.pop().unwrap_or_default();
    if names.is_empty() { last } else { format!("{} and {last}", names.join(", ")) }
}
