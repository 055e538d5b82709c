//! What is dear to read and seldom changes, kept until [`Linux::rest`].

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, MutexGuard, PoisonError};

use cpuherd_engine::isolation::ThreadId;
use cpuherd_model::{CpuSet, Machine, Pid};
use cpuherd_node::Fault;
use rustix::io::Errno;

use super::Linux;
use crate::masks::{online_cpus, threads};
use crate::read_machine;
use crate::systemd::{UnitFiles, UnitFilesStamp};

#[derive(Debug, Default)]
pub(super) struct Recent {
    machine: Option<Machine>,
    /// `None` for one that cannot be moved.
    kernel_threads: BTreeMap<Pid, Option<ThreadId>>,
    unit_files: Option<Arc<UnitFiles>>,
    has_changed_a_cpuset: bool,
    across_requests: AcrossRequests,
}

/// What outlasts that too.
#[derive(Debug, Default)]
struct AcrossRequests {
    has_rested: bool,
    unit_files: Option<(UnitFilesStamp, Arc<UnitFiles>)>,
    /// The kernel threads that are bound to their CPUs.
    bound: BTreeSet<Pid>,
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

    /// None unless systemd is PID 1. From its second request on, a daemon reads only a stamp.
    pub(super) fn recent_unit_files(&self) -> Arc<UnitFiles> {
        let Recent { unit_files, across_requests, .. } = &mut *self.recent();
        let read = || {
            if !self.platform.has_systemd {
                return Arc::default();
            }
            let stamp = across_requests.has_rested.then(|| UnitFilesStamp::of(&self.root));
            let kept =
                across_requests.unit_files.take().filter(|(then, _)| Some(then) == stamp.as_ref());
            let files = kept.map_or_else(|| UnitFiles::read(&self.root).into(), |(_, files)| files);
            across_requests.unit_files = stamp.map(|stamp| (stamp, Arc::clone(&files)));
            files
        };
        Arc::clone(unit_files.get_or_insert_with(read))
    }

    /// Calls `set` for each kernel thread that has not yet refused an affinity.
    pub(super) fn for_unbound_kernel_threads(&self, mut set: impl FnMut(Pid) -> Result<(), Errno>) {
        let (ids, bound) =
            (threads::started_by_the_kernel(&self.root), &mut self.recent().across_requests.bound);
        *bound = ids
            .into_iter()
            .filter(|&id| bound.contains(&id) || set(id) == Err(Errno::INVAL))
            .collect();
    }

    pub(super) fn forget_recent(&mut self) {
        let across_requests = AcrossRequests {
            has_rested: true,
            ..std::mem::take(&mut self.recent().across_requests)
        };
        self.recent = Recent { across_requests, ..Recent::default() }.into();
    }

    /// True once for each request.
    pub(super) fn is_first_cpuset_change(&self) -> bool {
        !std::mem::replace(&mut self.recent().has_changed_a_cpuset, true)
    }

    pub(super) fn forget_listing(&self, thread: ThreadId) {
        self.recent().kernel_threads.remove(&thread.id);
    }

    pub(super) fn has_just_listed(&self, thread: ThreadId) -> bool {
        self.recent().kernel_threads.get(&thread.id) == Some(&Some(thread))
    }
}
