//! Many samples of a command's life, as the two that [`crate::audit`] compares.
//!
//! Threads come and go, and a command's own are gone at the end. So each thread counts as it was
//! last seen, and memory as it was at its largest.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cpuherd_model::{Bytes, Pid};

use crate::sample::{Process, Sample, SubjectUsage, Thread};

/// A build starts millions, and those that were seen only briefly took little.
const MOST_ENDED: usize = 4096;

type ThreadKey = (Pid, Duration);

fn key(thread: &Thread) -> ThreadKey {
    (thread.id, thread.started)
}

#[derive(Debug)]
pub struct Lifetime {
    first: Sample,
    last: Sample,
    /// Each thread that the last sample lacks, as a process of its own.
    ended: BTreeMap<ThreadKey, Process>,
}

fn one_for_each_thread(processes: &[Process]) -> impl Iterator<Item = (ThreadKey, Process)> {
    processes.iter().flat_map(|Process { name, cgroups, threads }| {
        threads.iter().map(|thread| {
            let (name, cgroups) = (name.clone(), cgroups.clone());
            (key(thread), Process { name, cgroups, threads: vec![thread.clone()] })
        })
    })
}

fn keys(sample: &Sample) -> BTreeSet<ThreadKey> {
    sample.processes.iter().flat_map(|process| &process.threads).map(key).collect()
}

impl Lifetime {
    pub fn new(first: Sample) -> Self {
        Self { last: first.clone(), first, ended: BTreeMap::new() }
    }

    pub fn add(&mut self, mut sample: Sample) {
        // An older thread that has been let onto these CPUs counts from when it was first seen.
        let known = keys(&self.first);
        let is_newcomer = |key: &ThreadKey| key.1 < self.first.uptime && !known.contains(key);
        let newcomers = one_for_each_thread(&sample.processes).filter(|(key, _)| is_newcomer(key));
        let newcomers: Vec<_> = newcomers.map(|(_, process)| process).collect();
        self.first.processes.extend(newcomers);

        let present = keys(&sample);
        self.ended.extend(one_for_each_thread(&self.last.processes));
        self.ended.retain(|key, _| !present.contains(key));
        if self.ended.len() > MOST_ENDED {
            let mut ended = Vec::from_iter(std::mem::take(&mut self.ended));
            ended.sort_by_key(|(_, process)| process.threads[0].ran);
            self.ended = ended.into_iter().rev().take(MOST_ENDED).collect();
        }

        let total = |usage: &SubjectUsage| usage.memory.values().copied().sum::<Bytes>();
        for (name, earlier) in std::mem::take(&mut self.last.holdings) {
            let now = sample.holdings.entry(name).or_default();
            now.usage = now.usage.or(earlier.usage);
            if total(&earlier) > total(now) {
                now.memory = earlier.memory;
            }
            // A quota that was set meanwhile had counted nothing before.
            for (cgroup, quota) in earlier.quotas {
                now.quotas.entry(cgroup).or_insert(quota);
            }
        }
        self.last = sample;
    }

    /// The first sample and the last. `wakeups` is how often the command's threads went to sleep.
    pub fn ends(self, wakeups: u64) -> (Sample, Sample) {
        let Self { mut first, mut last, ended } = self;
        last.processes.extend(ended.into_values());
        // Whatever part of it a thread was there for, its time is a share of the whole.
        for sample in [&mut first, &mut last] {
            let threads = sample.processes.iter_mut().flat_map(|process| &mut process.threads);
            threads.for_each(|thread| thread.at = sample.counters.at);
        }
        for (name, now) in &mut last.holdings {
            now.wakeups = wakeups;
            // A cgroup counts its throttling only while it has a quota.
            let then = &mut first.holdings.entry(name.clone()).or_default().quotas;
            for cgroup in now.quotas.keys() {
                then.entry(cgroup.clone()).or_default();
            }
        }
        (first, last)
    }
}
