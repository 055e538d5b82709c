//! Keeps threads' affinities through changes of cpusets that would make the kernel erase them.
//!
//! Since Linux 6.2 a thread keeps an affinity that was set with `sched_setaffinity`. The one that
//! `isolcpus=` gives PID 1, and so every process, was not. Earlier kernels keep none, even when the
//! cpuset controller is only turned on or off; for changes of CPUs, see `Mask::Thread`.

use std::collections::BTreeSet;

use cpuherd_engine::cgroup::{
    Action, CgroupPath, CgroupVersion, Controller, Knob, PartitionState, PartitionSupport, Step,
    Value,
};
use cpuherd_engine::isolation::KTHREADD;
use cpuherd_node::{Affinity, Fault, Host};

use super::Linux;
use crate::affinity;
use crate::kernel::Kernel;
use crate::masks::{isolated_cpus, online_cpus, possible_cpus, threads};

/// A thread that forks before it is reached leaves a child for the next round.
pub(super) const MOST_ROUNDS: usize = 4;

impl Linux {
    pub(super) fn keeping_affinities(
        &self,
        step: &Step,
        apply: impl FnOnce() -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let toggles_cpusets = self.may_toggle_cpusets(step);
        if !Kernel::running().forgets_affinities() {
            if (toggles_cpusets || step.changes_host_cpusets()) && self.is_first_cpuset_change() {
                self.make_isolcpus_explicit();
            }
            if matches!(step.action, Action::Set { knob: Knob::Partition, .. })
                && step.builds_a_partition()
            {
                self.make_kernel_threads_explicit(&step.cgroup);
            }
            return apply();
        }
        let saved = if toggles_cpusets { self.narrow_affinities() } else { Vec::new() };
        let result = apply();
        for Affinity { thread, cpus, bound, .. } in saved {
            if affinity::of(thread.id) == Some(bound) && threads::is_alive(&self.root, thread) {
                // It can only have ended since.
                let _ = affinity::set(thread.id, &cpus);
            }
        }
        result
    }

    fn may_toggle_cpusets(&self, step: &Step) -> bool {
        self.platform.version == CgroupVersion::V2
            && match &step.action {
                Action::EnableControllers(controllers)
                | Action::DisableControllers(controllers) => {
                    step.cgroup == CgroupPath::ROOT && controllers.contains(&Controller::Cpuset)
                }
                Action::Create { .. } | Action::Remove => {
                    step.by_systemd && step.cgroup == self.platform.layout.top()
                }
                _ => false,
            }
    }

    fn narrow_affinities(&self) -> Vec<Affinity> {
        let Some(cpusets) = self.cpusets().ok().filter(|_| self.root.has_our_processes()) else {
            return Vec::new();
        };
        let names = self.children(&CgroupPath::ROOT).unwrap_or_default();
        let cgroups: Vec<_> = names.iter().map(|name| CgroupPath::ROOT.join(name)).collect();
        cpusets.affinities(&self.root, &cgroups, |_, cpus, bound| cpus != bound)
    }

    /// Sets the affinity that `isolcpus=` gave a thread once more, so that the kernel keeps it, and
    /// passes it on. No thread's CPUs change. It is not recorded, since the kernel has no way to make
    /// an affinity implicit again.
    fn make_isolcpus_explicit(&self) -> Option<()> {
        let isolated = Some(isolated_cpus(&self.root)).filter(|cpus| !cpus.is_empty())?;
        let cpusets = self.cpusets().ok().filter(|_| self.root.has_our_processes())?;
        let inherited = &online_cpus(&self.root)? - &isolated;
        let housekeeping = &possible_cpus(&self.root).ok()? - &isolated;
        let mut seen = BTreeSet::new();
        for _ in 0..MOST_ROUNDS {
            let all = cpusets.threads_within(&CgroupPath::ROOT).ok()?;
            seen.append(&mut threads::kernel_threads(&self.root));
            let mut new = &all - &seen;
            new.retain(|&id| affinity::of(id).as_ref() == Some(&inherited));
            if new.is_empty() {
                break;
            }
            for &id in &new {
                // It can only have ended since.
                let _ = affinity::set(id, &housekeeping);
            }
            seen.extend(all);
        }
        Some(())
    }

    /// Before Linux 7.0, a partition gives every kernel thread all the other CPUs, and at its end all
    /// CPUs. `kswapd` would lose its node, and an interrupt's thread its interrupt. Set explicitly,
    /// their affinities hold, even if the partition ends while no process of cpuherd's is alive.
    fn make_kernel_threads_explicit(&self, member: &CgroupPath) -> Option<()> {
        let online = online_cpus(&self.root)?;
        // Beside another partition it has been done, or is too late.
        let is_first = self.effective_cpus(&CgroupPath::ROOT)? == online;
        let moves_them = self.platform.partitions == PartitionSupport::MovesKernelThreads;
        if !(is_first && moves_them && self.root.has_our_processes()) {
            return None;
        }
        // When a partition ends, the root has its CPUs back before the threads do. This write changes
        // nothing, but waits for the kernel's cpuset lock, and so for them.
        let as_it_is = Value::Partition(PartitionState::Member);
        self.cpusets().ok()?.write(member, Knob::Partition, &as_it_is).ok()?;
        // The system call leaves out a CPU that is offline, or is on its way there.
        let shows_all = affinity::of(KTHREADD)? == possible_cpus(&self.root).ok()?;
        // Most are bound to their CPUs and refuse, and a partition leaves those alone.
        self.for_unbound_kernel_threads(|id| {
            let Some(cpus) = affinity::of(id).filter(|cpus| *cpus != online) else { return Ok(()) };
            let is_whole = shows_all && cpus.len() == 1;
            let whole = if is_whole { Some(cpus) } else { threads::whole_affinity(&self.root, id) };
            whole.map_or(Ok(()), |cpus| affinity::set(id, &cpus))
        });
        Some(())
    }
}
