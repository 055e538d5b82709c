//! What is dear to read and seldom changes, kept until [`Linux::rest`].

use std::collections::BTreeMap;
use std::sync::{Arc, MutexGuard, PoisonError};

use cpuherd_engine::isolation::ThreadId;
use cpuherd_model::{CpuSet, Machine, Pid};
use cpuherd_node::Fault;

use super::Linux;
use crate::masks::{online_cpus, threads};
use crate::read_machine;
use crate::systemd::UnitFiles;

#[derive(Debug, Default)]
pub(super) struct Recent {
    machine: Option<Machine>,
    /// `None` for one that cannot be moved.
    kernel_threads: BTreeMap<Pid, Option<ThreadId>>,
    unit_files: Option<Arc<UnitFiles>>,
    has_changed_a_cpuset: bool,
}

impl Linux {
    fn recent(&self) -> MutexGuard<'_, Recent> {
        self.recent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Hotplug does not wait for a request to end, so the CPUs that are online are always read.
    pub(super) fn recent_machine(&self) -> Result<Machine, Fault> {
        let (bounds, kept) = (self.cgroups.bounds(), &mut self.recent().machine);
        let is_current = |machine: &Machine| {
            machine.bounds == bounds
                && online_cpus(&self.root) == Some(machine.cpus_where(|cpu| cpu.online))
        };
        let machine = match kept.take().filter(is_current) {
            Some(machine) => machine,
            None => Machine { bounds, ..read_machine(&self.root).map_err(Fault::new)? },
        };
        Ok(kept.insert(machine).clone())
    }

    /// The movable ones. They are listed every time, since a reconciliation's own steps can start one: systemd
    /// gets a new `psimon` whenever `init.scope` is changed.
    pub(super) fn recent_kernel_threads(&self, reserved: &CpuSet) -> Vec<ThreadId> {
        if !self.root.has_our_processes() {
            return Vec::new();
        }
        let (ids, known) =
            (threads::started_by_the_kernel(&self.root), &mut self.recent().kernel_threads);
        known.retain(|id, _| ids.contains(id));
        for id in ids {
            known
                .entry(id)
                .or_insert_with(|| threads::movable_kernel_thread(&self.root, id, reserved));
        }
        known.values().flatten().copied().collect()
    }

    /// None unless systemd is PID 1.
    pub(super) fn recent_unit_files(&self) -> Arc<UnitFiles> {
        let read = || {
            if self.platform.has_systemd {
                UnitFiles::read(&self.root)
            } else {
                UnitFiles::default()
            }
        };
        Arc::clone(self.recent().unit_files.get_or_insert_with(|| read().into()))
    }

    /// True once for each request.
    pub(super) fn is_first_cpuset_change(&self) -> bool {
        !std::mem::replace(&mut self.recent().has_changed_a_cpuset, true)
    }

    pub(super) fn has_just_listed(&self, thread: ThreadId) -> bool {
        self.recent().kernel_threads.get(&thread.id) == Some(&Some(thread))
    }
}
