//! Watches a workload's NUMA nodes, for the moment to lift the binding or the protection of its memory.
//!
//! The kernel raises no event when a node runs low. So this looks, as often as the node could fill up.

use std::time::{Duration, Instant};

use cpuherd_engine::cgroup::{CgroupPath, Knob};
use cpuherd_engine::{AvailableMemory, Workload};
use cpuherd_host::Linux;
use cpuherd_model::{Bytes, Machine};
use cpuherd_node::Host;

/// In bytes a second: many threads that fault in huge pages.
const FASTEST_FILL: u64 = 16 << 30;
const INTERVALS: [Duration; 2] = [Duration::from_millis(20), Duration::from_secs(10)];

#[derive(Debug)]
pub struct MemoryGuard {
    containers: Vec<CgroupPath>,
    is_protected: bool,
    /// It is read at the first look, which a short command never sees.
    machine: Option<Machine>,
    next_look: Instant,
    /// It grows while a reconciliation changes nothing.
    retry: Duration,
}

impl MemoryGuard {
    /// With no workload, it never looks.
    pub fn new(workload: Option<(&Workload, &Linux)>) -> Self {
        let containers = workload.iter().flat_map(|(workload, linux)| {
            workload.guarded_containers().map(|it| linux.platform().layout.container(workload, it))
        });
        let is_protected = workload.is_some_and(|(workload, _)| workload.owner.is_protected);
        let [soonest, _] = INTERVALS;
        Self {
            containers: containers.collect(),
            is_protected,
            machine: None,
            next_look: Instant::now() + soonest,
            retry: soonest,
        }
    }

    pub fn next_look(&self) -> Option<Instant> {
        (!self.containers.is_empty()).then_some(self.next_look)
    }

    /// Returns true if a reconciliation is needed, which then decides by the same figures.
    pub fn look_if_due(&mut self, linux: &Linux) -> bool {
        if self.next_look().is_none_or(|due| Instant::now() < due) {
            return false;
        }
        let [soonest, latest] = INTERVALS;
        self.machine = self.machine.take().or_else(|| linux.machine().ok());
        let Some(machine) = &self.machine else {
            self.next_look = Instant::now() + latest;
            return false;
        };
        let (available, mut least) = (linux.available_memory(), u64::MAX);
        self.containers.retain(|cgroup| {
            let binding = binding_margin(linux, cgroup, machine, &available);
            let protection = || protection_margin(linux, cgroup, machine, &available);
            let margin = binding.into_iter().chain(self.is_protected.then(protection).flatten());
            margin.min().inspect(|margin| least = least.min(margin.0)).is_some()
        });
        let is_short = least == 0;
        self.retry = if is_short { (self.retry * 2).min(latest) } else { soonest };
        let until_short = Duration::from_millis(least / (FASTEST_FILL / 1000));
        self.next_look = Instant::now() + until_short.clamp(self.retry, latest);
        is_short
    }
}

/// What the nodes that it is bound to can spare, or zero if they cannot supply the rest of its limit.
fn binding_margin(
    linux: &Linux,
    cgroup: &CgroupPath,
    machine: &Machine,
    available: &AvailableMemory,
) -> Option<Bytes> {
    let read = |knob| linux.read(cgroup, knob).ok().flatten();
    let nodes = read(Knob::Mems)?.mems()?.clone();
    let is_bound = !nodes.is_empty() && !machine.memory_nodes().is_subset(&nodes);
    let limit = read(Knob::Memory).filter(|_| is_bound)?.number()?;
    let unused = Bytes(limit.saturating_sub(linux.memory_taken(cgroup).unwrap_or_default().0));
    let is_safe = available.sustains(machine, &nodes, unused);
    Some(if is_safe { available.spare_on(machine, &nodes) } else { Bytes(0) })
}

fn protection_margin(
    linux: &Linux,
    cgroup: &CgroupPath,
    machine: &Machine,
    available: &AvailableMemory,
) -> Option<Bytes> {
    linux.read(cgroup, Knob::MemoryMin).ok()??.number().filter(|&least| least > 0)?;
    let (cpus, _) = linux.effective(cgroup)?;
    Some(available.until_scarce(machine, &cpus))
}
