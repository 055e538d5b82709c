//! What the whole ledger withholds, and from whom.

use std::collections::BTreeMap;

use cpuherd_model::{CpuSet, Isolation, Machine, Pod};

use super::{Mask, Reach, Survey};
use crate::cgroup::CgroupPath;
use crate::{Ledger, Native};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Claims {
    /// No process but an owner's may run on these.
    pub withheld: CpuSet,
    /// What the host's cpusets give up. With all of those CPUs in partitions, that is nothing.
    /// Otherwise it is all of them: a cpuset left with only a partition's would get its parent's.
    pub from_host: CpuSet,
    /// The same for the kernel's threads that can be moved, such as `kcompactd`.
    pub from_kernel_threads: CpuSet,
    /// What interrupts and unbound workqueues give up.
    pub from_kernel: CpuSet,
    /// The CPUs of each pinned unit that has any, by its cgroup.
    pub units: BTreeMap<CgroupPath, CpuSet>,
}

impl Claims {
    pub fn of(ledger: &Ledger, survey: &Survey) -> Self {
        let idle = &ledger.idle_cpus;
        let (mut withheld, mut from_kernel) = (idle.clone(), idle.clone());
        for (pod, cpus) in ledger.owners() {
            let level = ledger.isolation_of(pod);
            if level >= Isolation::Host {
                withheld |= &cpus;
            }
            if level == Isolation::Full {
                from_kernel |= &cpus;
            }
        }
        let needs_masks = !withheld.is_subset(&survey.partitions.cpus());
        // Once narrowed, they stay so: the kernel refuses them the CPUs of a partition that stands.
        let moves_kernel_threads = needs_masks
            || (survey.leaves_kernel_threads && !survey.partitions.0.is_empty())
            || ledger.overrides.masks.iter().any(|it| matches!(it.target, Mask::KernelThread(_)));
        let is_machine = survey.reach == Reach::Machine;
        let only_if = |holds, cpus: &CpuSet| if holds { cpus.clone() } else { CpuSet::new() };
        let pinned = ledger.allocations.in_host_cgroups().filter(|(_, one)| one.is_pinned());
        Self {
            from_host: only_if(needs_masks, &withheld),
            from_kernel_threads: only_if(is_machine && moves_kernel_threads, &withheld),
            from_kernel: only_if(is_machine, &from_kernel),
            withheld,
            units: pinned.map(|(cgroup, one)| (cgroup.clone(), one.exclusive_cpus())).collect(),
        }
    }

    /// Whether none of the host's cpusets has to change.
    pub fn leave_cpusets(&self) -> bool {
        self.from_host.is_empty() && self.units.is_empty()
    }

    /// The CPUs of the pinned units at or below a cgroup.
    pub fn pins_within(&self, cgroup: &CgroupPath) -> CpuSet {
        self.units.iter().filter(|(unit, _)| unit.is_within(cgroup)).map(|(_, cpus)| cpus).collect()
    }
}

impl Ledger {
    /// The level that someone has named for a pod: its owner, or else the settings.
    pub fn named_isolation(&self, pod: &Pod) -> Option<Isolation> {
        pod.hints.isolation.or(self.settings.isolation)
    }

    pub fn isolation_of(&self, pod: &Pod) -> Isolation {
        self.named_isolation(pod).or(pod.hints.default_isolation).unwrap_or_default()
    }

    /// Notes the idle siblings of owners that run. Placement also keeps those of others free.
    pub fn note_idle_cpus(&mut self, placement: &Native, machine: &Machine) {
        let mut idle = placement.idle_cpus();
        if !idle.is_empty() {
            let full = self.owners().filter(|(pod, _)| self.isolation_of(pod) == Isolation::Full);
            let cpus: Vec<_> = full.map(|(_, cpus)| cpus).collect();
            idle &= &machine.with_siblings(&cpus.iter().collect());
        }
        self.idle_cpus = idle;
    }

    /// Each workload, unit and pod, with the CPUs that it has to itself now.
    fn owners(&self) -> impl Iterator<Item = (&Pod, CpuSet)> {
        self.enforced().map(|one| (&one.request, one.running().map(|(_, it)| &it.cpus).collect()))
    }
}
