//! The affinities that processes get from systemd: PID 1's own, and their units' `CPUAffinity=`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cpuherd_engine::cgroup::{CgroupPath, Knob};
use cpuherd_engine::isolation::{INIT, Mask, Reach};
use cpuherd_model::{CpuSet, Pid};
use cpuherd_node::{Affinity, Fault, HostMasks};

use super::Linux;
use super::erasure::MOST_ROUNDS;
use crate::affinity;
use crate::kernel::Kernel;
use crate::masks::{isolated_cpus, possible_cpus, threads};
use crate::systemd::manager_has_affinity;

impl Linux {
    /// The `CPUAffinity=` of each thread whose unit has one.
    pub(super) fn unit_affinities(&self) -> BTreeMap<Pid, CpuSet> {
        let mut affinities = BTreeMap::new();
        for (cgroup, unit) in &self.recent_unit_files().units {
            if !unit.cpu_affinity.is_empty() {
                let threads = self.tasks_of(cgroup).unwrap_or_default().into_iter();
                affinities.extend(threads.map(|id| (id, unit.cpu_affinity.clone())));
            }
        }
        affinities
    }

    pub(super) fn new_init_mask(&self) -> Option<Mask> {
        let is_kept = !Kernel::running().forgets_affinities();
        let uptime: f64 =
            self.root.read_text("/proc/uptime").ok()?.split(' ').next()?.parse().ok()?;
        let ticks = Duration::try_from_secs_f64(uptime).ok()?.as_millis()
            * u128::from(rustix::param::clock_ticks_per_second())
            / 1000;
        let is_ours = self.reach() == Reach::Machine && self.root.has_our_processes();
        (is_kept && is_ours && !self.init_has_an_affinity()?)
            .then_some(Mask::Init(ticks.try_into().ok()?))
    }

    /// One that someone has chosen is left alone: its cpuset may hide part of it, which could then
    /// not be put back.
    fn init_has_an_affinity(&self) -> Option<bool> {
        let cpusets = self.cpusets().ok()?;
        let bound: CpuSet = cpusets.effective(&cpusets.cgroup_of(&self.root, "1")?, Knob::Cpus)?;
        Some(
            affinity::of(INIT)? != &bound - &isolated_cpus(&self.root)
                || manager_has_affinity(&self.root),
        )
    }

    /// What the kernel gives PID 1.
    pub(super) fn affinity_of_init(&self) -> Option<CpuSet> {
        Some(&possible_cpus(&self.root).ok()? - &isolated_cpus(&self.root))
    }

    /// See [`cpuherd_engine::isolation::MaskChange::SetInherited`].
    pub(super) fn set_inherited(
        &self,
        since: u64,
        earlier: &[CpuSet],
        to: &CpuSet,
    ) -> Result<(), Fault> {
        if !manager_has_affinity(&self.root) {
            affinity::set(INIT, to)
                .map_err(|errno| Fault::io("set the affinity of", "/proc/1", &errno.into()))?;
        }
        let (cpusets, possible) = (self.cpusets()?, possible_cpus(&self.root)?);
        let top = self.platform.layout.top();
        let cgroups: Vec<_> = cpusets.children(&CgroupPath::ROOT).filter(|it| *it != top).collect();
        let mut seen = BTreeSet::new();
        for _ in 0..if earlier.is_empty() { 0 } else { MOST_ROUNDS } {
            seen.extend(self.unit_affinities().into_keys());
            let mut descendants = cpusets.affinities(&self.root, &cgroups, |id, cpus, bound| {
                // One that shares no CPU with its cpuset has all of that.
                let shows = |old: &CpuSet| {
                    if old.is_disjoint(bound) { cpus == bound } else { *cpus == old & bound }
                };
                !seen.contains(&id) && earlier.iter().any(shows)
            });
            seen.extend(descendants.iter().map(|one| one.thread.id));
            descendants.retain(|&Affinity { thread, .. }| {
                let mut line =
                    [thread].into_iter().chain(threads::ancestors(&self.root, thread.id));
                line.all(|one| one.id == INIT || one.started >= since) && thread.id != INIT
            });
            if descendants.is_empty() {
                break;
            }
            for Affinity { thread, cpus, bound, .. } in descendants {
                // The kernel refuses an affinity outside the cpuset. A thread can only have ended since.
                if !to.is_disjoint(&bound) {
                    let _ = affinity::set(thread.id, to);
                } else if cpus != bound {
                    let _ = affinity::set(thread.id, &possible);
                }
            }
        }
        Ok(())
    }
}
