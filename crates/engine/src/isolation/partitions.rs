//! Which grants the kernel itself keeps the host away from, as cpuset partitions.
//!
//! Only a command's container is made one. Its siblings are cpuherd's own, so nobody else writes
//! what would make it leak its CPUs. A service's siblings are written by systemd and by container
//! runtimes, and its cgroup, and so the partition, would end at each restart.

use std::collections::BTreeMap;

use cpuherd_model::{CpuSet, Isolation, Machine};

use crate::cgroup::{
    Action, CgroupPath, Knob, Layout, PartitionState, PartitionSupport, Platform, Step, Value,
};
use crate::{Ledger, Workload};

/// By their cgroups.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Partitions(pub BTreeMap<CgroupPath, Partition>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Partition {
    pub cpus: CpuSet,
    pub state: PartitionState,
}

impl Partitions {
    /// Those that `ledger` calls for. A workload has them for all its CPUs, or has none.
    pub fn of(ledger: &Ledger, machine: &Machine, platform: &Platform) -> Self {
        let mut all = BTreeMap::new();
        if platform.partitions == PartitionSupport::None || ledger.has_older_writers {
            return Self(all);
        }
        let mut idle = ledger.idle_cpus.clone();
        for workload in ledger.allocations.commands.iter().filter(|one| one.is_pinned()) {
            let level = ledger.isolation_of(&workload.request);
            let own = of_containers(workload, machine, &platform.layout);
            let Some(own) = own.filter(|_| level >= Isolation::Host) else { continue };
            all.extend(own);
            if level == Isolation::Full {
                let cpus = &idle & &machine.with_siblings(&workload.exclusive_cpus());
                idle -= &cpus;
                // Isolated CPUs share one root domain, and a deadline task needs all of its own.
                let state = state_of(&cpus, machine, false).filter(|_| !cpus.is_empty());
                let path = platform.layout.pod(workload).join(Layout::IDLE);
                all.extend(state.map(|state| (path, Partition { cpus, state })));
            }
        }
        Self(all)
    }

    pub fn cpus(&self) -> CpuSet {
        self.0.values().map(|partition| &partition.cpus).collect()
    }

    pub(super) fn has_root(&self) -> bool {
        self.0.values().any(|partition| partition.state == PartitionState::Root)
    }
}

fn of_containers(
    workload: &Workload,
    machine: &Machine,
    layout: &Layout,
) -> Option<Vec<(CgroupPath, Partition)>> {
    let cpus = workload.exclusive_cpus();
    let pinned = || workload.running().filter(|(_, grant)| grant.is_exclusive());
    // An init container's CPUs are also those of the containers that follow it.
    let overlap = pinned().map(|(_, grant)| grant.cpus.len()).sum::<usize>() > cpus.len();
    if overlap || cpus.is_subset(&workload.owner.cpus_without_partition) {
        return None;
    }
    pinned()
        .map(|(container, grant)| {
            let state = state_of(&grant.cpus, machine, grant.cpus.len() == 1)?;
            let partition = Partition { cpus: grant.cpus.clone(), state };
            Some((layout.container(workload, container), partition))
        })
        .collect()
}

/// The CPUs of `isolcpus=` cannot be in a `root` partition. And when an `isolated` one ends, Linux 6.12
/// forgets that they were isolated before.
fn state_of(cpus: &CpuSet, machine: &Machine, prefers_isolated: bool) -> Option<PartitionState> {
    let state = if prefers_isolated { PartitionState::Isolated } else { PartitionState::Root };
    cpus.is_disjoint(&machine.isolated_cpus()).then_some(state)
}

impl Ledger {
    /// Has masks stand in for the partitions that `step` failed to build.
    pub fn note_refused_partition(&mut self, step: &Step, machine: &Machine, layout: &Layout) {
        let added = match &step.action {
            Action::Set { knob: Knob::Exclusive, from: Value::Cpus(from), to: Value::Cpus(to) } => {
                Some(to - from)
            }
            _ => None,
        };
        for workload in &mut self.allocations.commands {
            let (pod, cpus) = (layout.pod(workload), workload.exclusive_cpus());
            let own = &cpus | &(&self.idle_cpus & &machine.with_siblings(&cpus));
            let is_below = pod.is_within(&step.cgroup)
                && added.as_ref().is_some_and(|added| !added.is_disjoint(&own));
            if is_below || step.cgroup.is_within(&pod) {
                workload.owner.cpus_without_partition = cpus;
            }
        }
    }
}
