//! What each CPU did between two readings of the counters.

use std::collections::BTreeMap;
use std::time::Duration;

use cpuherd_model::CpuId;

use crate::sample::{Counters, IrqSource, QuotaUsage, Times};
use crate::units::quotient;
use crate::{Rate, Share};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Activity {
    pub threads: Share,
    pub interrupts: Share,
    pub stolen: Share,
    pub from_devices: Rate,
    pub from_timer: Rate,
    pub from_peers: Rate,
}

impl Activity {
    pub fn between(before: &Counters, after: &Counters) -> BTreeMap<CpuId, Self> {
        let spent = |(&cpu, now): (&CpuId, &Times)| {
            let then = before.times.get(&cpu).unwrap_or(now);
            let parts = [
                now.threads.saturating_sub(then.threads),
                now.interrupts.saturating_sub(then.interrupts),
                now.stolen.saturating_sub(then.stolen),
                now.idle.saturating_sub(then.idle),
            ]
            .map(|part| part.as_secs_f64());
            let [threads, interrupts, stolen, _] =
                parts.map(|part| Share(quotient(part, parts.iter().sum())));
            (cpu, Self { threads, interrupts, stolen, ..Self::default() })
        };
        let mut all: BTreeMap<_, _> = after.times.iter().map(spent).collect();
        for (key, interrupt) in &after.interrupts {
            for (cpu, rate) in rates(before, after, key) {
                let one = all.entry(cpu).or_default();
                let total = match interrupt.source {
                    IrqSource::Device => &mut one.from_devices,
                    IrqSource::Timer => &mut one.from_timer,
                    IrqSource::Peer => &mut one.from_peers,
                };
                *total = *total + rate;
            }
        }
        all
    }

    pub fn busy(&self) -> Share {
        self.threads + self.interrupts
    }
}

/// How often an interrupt fired, on each CPU where it did.
pub(crate) fn rates(before: &Counters, after: &Counters, key: &str) -> BTreeMap<CpuId, Rate> {
    let length = after.at.saturating_duration_since(before.at);
    let Some((then, now)) = before.interrupts.get(key).zip(after.interrupts.get(key)) else {
        return BTreeMap::new();
    };
    let rate = |(cpu, count): (&CpuId, &u32)| {
        // A CPU that was not read before has no count to start from.
        before.times.get(cpu)?;
        let fired = count.wrapping_sub(then.counts.get(cpu).copied().unwrap_or(0));
        // The counter has 32 bits. A step this large is a step back: its number was given out anew.
        (1..1 << 31).contains(&fired).then(|| (*cpu, Rate::of(fired.into(), length)))
    };
    now.counts.iter().filter_map(rate).collect()
}

impl QuotaUsage {
    /// For how much of `length`, since it was as `before`, it stopped threads that use `cpus` CPUs.
    pub fn throttling(&self, before: &Self, length: Duration, cpus: usize) -> Share {
        let periods = self.throttled_periods.saturating_sub(before.throttled_periods);
        let time = Share::of(self.throttled.saturating_sub(before.throttled), length);
        // The time of a cgroup further up also counts CPUs that are somebody else's.
        time.each_of(cpus.max(1))
            .at_most(Rate::of(periods, length).costing(self.period))
            .at_most(Share::ALL)
    }
}
