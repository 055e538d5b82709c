//! Which grants the kernel itself keeps the host away from, as cpuset partitions.
//!
//! Only a command's container is made one. Its siblings are cpuherd's own, so nobody else writes
//! what would make it leak its CPUs. A service's siblings are written by systemd and by container
//! runtimes, and its cgroup, and so the partition, would end at each restart.
//!
//! Each has the type `root`. An `isolated` one makes the kernel start workqueue threads within the
//! write. Before Linux 7.0 that deadlocks with any process that changes its cgroup meanwhile, and on
//! any kernel a SIGKILL cuts it short, with a warning.

use std::collections::BTreeMap;

use cpuherd_model::{CpuSet, Isolation, Machine};

use crate::cgroup::{Action, CgroupPath, Knob, Layout, PartitionSupport, Platform, Step, Value};
use crate::{Ledger, Workload};

/// The CPUs of each, by its cgroup.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Partitions(pub BTreeMap<CgroupPath, CpuSet>);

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
                let path = platform.layout.pod(workload).join(Layout::IDLE);
                all.extend(
                    (!cpus.is_empty() && may_be_root(&cpus, machine)).then_some((path, cpus)),
                );
            }
        }
        Self(all)
    }

    pub fn cpus(&self) -> CpuSet {
        self.0.values().collect()
    }
}

fn of_containers(
    workload: &Workload,
    machine: &Machine,
    layout: &Layout,
) -> Option<Vec<(CgroupPath, CpuSet)>> {
    let cpus = workload.exclusive_cpus();
    let pinned = || workload.running().filter(|(_, grant)| grant.is_exclusive());
    // An init container's CPUs are also those of the containers that follow it.
    let overlap = pinned().map(|(_, grant)| grant.cpus.len()).sum::<usize>() > cpus.len();
    let is_ruled_out = overlap
        || cpus.is_subset(&workload.owner.cpus_without_partition)
        || !may_be_root(&cpus, machine);
    let each = pinned().map(|(one, grant)| (layout.container(workload, one), grant.cpus.clone()));
    (!is_ruled_out).then(|| each.collect())
}

/// The CPUs of `isolcpus=` cannot be in a `root` partition.
fn may_be_root(cpus: &CpuSet, machine: &Machine) -> bool {
    cpus.is_disjoint(&machine.isolated_cpus())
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
