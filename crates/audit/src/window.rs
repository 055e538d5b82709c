//! The time between two samples, worked out once for every subject.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use cpuherd_model::{CpuId, CpuSet, Machine};

use crate::activity::rates;
use crate::sample::{Process, Sample, Thread};
use crate::{Activity, Rate, Share};

pub(crate) struct Window<'a> {
    pub machine: &'a Machine,
    pub before: &'a Sample,
    pub after: &'a Sample,
    pub length: Duration,
    /// Those of every holder. A boot argument has to name them all.
    pub held_cpus: &'a CpuSet,
    /// The online CPUs that nobody holds.
    pub spare_cpus: CpuSet,
    cores: Vec<CpuSet>,
    /// Those of `after`, with what each of their threads did.
    pub processes: Vec<(&'a Process, Vec<Run<'a>>)>,
    /// By the key of each interrupt.
    pub rates: BTreeMap<&'a str, BTreeMap<CpuId, Rate>>,
    activity: BTreeMap<CpuId, Activity>,
}

/// What one thread did.
pub(crate) struct Run<'a> {
    pub process: &'a Process,
    pub thread: &'a Thread,
    pub ran: Share,
    pub waited: Share,
    pub timeslices: Rate,
    /// Where it was when the window opened, if it was running then.
    first_cpu: Option<CpuId>,
}

impl<'a> Window<'a> {
    pub fn new(
        machine: &'a Machine,
        held: &'a CpuSet,
        before: &'a Sample,
        after: &'a Sample,
    ) -> Self {
        let length = after.counters.at.saturating_duration_since(before.counters.at);
        let threads = before.processes.iter().flat_map(|process| &process.threads);
        let earlier: HashMap<_, _> = threads.map(|one| ((one.id, one.started), one)).collect();
        let run = |process: &'a Process, thread: &'a Thread| {
            let then = earlier.get(&(thread.id, thread.started));
            let (ran, waited, slices, time) = match then {
                Some(then) => (
                    thread.ran.saturating_sub(then.ran),
                    thread.waited.saturating_sub(then.waited),
                    thread.timeslices.saturating_sub(then.timeslices),
                    thread.at.saturating_duration_since(then.at),
                ),
                None if thread.started >= before.uptime => {
                    (thread.ran, thread.waited, thread.timeslices, length)
                }
                // It has just been let onto these CPUs, and spent its life elsewhere.
                None => Default::default(),
            };
            let [ran, waited] = [ran, waited].map(|part| Share::of(part, time).at_most(Share::ALL));
            let first_cpu = then.filter(|then| then.is_runnable).map(|then| then.last_cpu);
            Run { process, thread, ran, waited, timeslices: Rate::of(slices, time), first_cpu }
        };
        let runs = |process: &'a Process| {
            (process, process.threads.iter().map(|thread| run(process, thread)).collect())
        };
        let keys = after.counters.interrupts.keys().map(String::as_str);
        Self {
            machine,
            before,
            after,
            length,
            held_cpus: held,
            spare_cpus: &machine.cpus_where(|cpu| cpu.online) - held,
            cores: machine.cores(),
            processes: after.processes.iter().map(runs).collect(),
            rates: keys.map(|key| (key, rates(&before.counters, &after.counters, key))).collect(),
            activity: Activity::between(&before.counters, &after.counters),
        }
    }

    pub fn activity(&self, cpu: CpuId) -> Activity {
        self.activity.get(&cpu).copied().unwrap_or_default()
    }

    pub fn runs(&self) -> impl Iterator<Item = &Run<'a>> {
        self.processes.iter().flat_map(|(_, runs)| runs)
    }

    /// The other threads of a CPU's core.
    pub fn siblings(&self, cpu: CpuId) -> impl Iterator<Item = CpuId> {
        let core = self.cores.iter().find(|core| core.contains(cpu));
        core.into_iter().flat_map(CpuSet::iter).filter(move |&other| other != cpu)
    }
}

impl Run<'_> {
    /// Where its time went. The kernel tells only where a thread is, so the time of one that was
    /// seen on two CPUs is split between them.
    pub fn places(&self) -> impl Iterator<Item = (CpuId, Share)> + use<> {
        let last = self.thread.last_cpu;
        let first = self.first_cpu.filter(|&first| first != last);
        let each = self.ran * if first.is_some() { 0.5 } else { 1.0 };
        first.into_iter().chain([last]).map(move |cpu| (cpu, each)).filter(move |_| each.0 > 0.0)
    }
}
