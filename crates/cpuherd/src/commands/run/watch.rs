//! Tells `run` when its workload calls for a reconciliation: after a resize or hotplug, when a
//! partition turns invalid, or under masks when a top-level cgroup appears.

use std::fs::{File, FileTimes};
use std::path::PathBuf;
use std::time::SystemTime;

use cpuherd_engine::cgroup::{CgroupPath, Knob, Layout, Value};
use cpuherd_engine::{Move, Workload};
use cpuherd_host::{Hotplug, Linux, dnotify};
use cpuherd_model::Isolation;
use cpuherd_node::Host;
use nix::libc::c_ulong;

/// The signals come for as long as this lives, and the caller must be holding them back.
pub struct WorkloadWatch {
    /// As it was last seen.
    workload: Workload,
    pub has_moved: bool,
    is_isolated: bool,
    partitions: Vec<CgroupPath>,
    folders: Vec<File>,
    hotplug: Option<Hotplug>,
    resized_at: Option<SystemTime>,
}

impl WorkloadWatch {
    pub fn new(linux: &Linux, workload: &Workload, level: Isolation) -> Self {
        let (is_isolated, partitions, folders, hotplug) = Default::default();
        let resized_at = resized_at(linux, workload);
        let mut watch = Self {
            workload: workload.clone(),
            has_moved: false,
            is_isolated,
            partitions,
            folders,
            hotplug,
            resized_at,
        };
        watch.follow(linux, workload, level);
        watch
    }

    /// Watches what matters to `workload` as it is now, and returns how it has moved.
    pub fn follow(&mut self, linux: &Linux, workload: &Workload, level: Isolation) -> Vec<Move> {
        self.is_isolated = workload.is_pinned() && level >= Isolation::Host;
        self.partitions = valid_partitions(linux, workload);
        // It stays open, since a workload that loses its CPUs waits for their return.
        if workload.is_pinned() && self.hotplug.is_none() {
            self.hotplug = Hotplug::listen();
        }
        let mut folders =
            Vec::from_iter(pause_folder(linux, workload).map(|it| (it, dnotify::ATTRIB)));
        let of_partitions = self.partitions.iter().flat_map(|cgroup| linux.folders(cgroup));
        folders.extend(of_partitions.map(|folder| (folder, dnotify::MODIFY)));
        if self.is_isolated && self.partitions.is_empty() {
            folders.extend(of_masks(linux));
        }
        self.folders = folders.into_iter().filter_map(notify).collect();
        let moves = self.workload.regrant(workload.grants.clone());
        self.has_moved |= moves.iter().any(|moved| moved.from.cpus != moved.to.cpus);
        moves
    }

    /// A reconciliation may end in masks, and a cgroup that appears meanwhile must not be missed.
    pub fn expect_masks(&mut self, linux: &Linux) {
        self.folders.extend(of_masks(linux).filter_map(notify));
    }

    pub fn is_isolated(&self) -> bool {
        self.is_isolated
    }

    pub fn has_partitions(&self) -> bool {
        !self.partitions.is_empty()
    }

    /// Any event of a partition's cgroup brings the signal, and most are of no concern.
    pub fn partitions_stand(&self, linux: &Linux) -> bool {
        self.has_partitions() && valid_partitions(linux, &self.workload) == self.partitions
    }

    /// Whether a resize has been [announced](announce_resize) since this was last asked.
    pub fn take_resize(&mut self, linux: &Linux) -> bool {
        let latest = resized_at(linux, &self.workload);
        std::mem::replace(&mut self.resized_at, latest) != latest
    }

    pub fn hotplug(&self) -> Option<&Hotplug> {
        self.hotplug.as_ref()
    }
}

/// Wakes the workload's `run`, if that is still alive, by touching a folder that it watches.
pub fn announce_resize(linux: &Linux, workload: &Workload) {
    if let Some(folder) = pause_folder(linux, workload) {
        // The kernel reports a change of attributes only if both times are set.
        let now = SystemTime::now();
        let times = FileTimes::new().set_accessed(now).set_modified(now);
        let _ = File::open(folder).and_then(|folder| folder.set_times(times));
    }
}

fn resized_at(linux: &Linux, workload: &Workload) -> Option<SystemTime> {
    pause_folder(linux, workload)?.metadata().and_then(|folder| folder.modified()).ok()
}

/// systemd sets attributes on the scope above it at every reload, and none here.
fn pause_folder(linux: &Linux, workload: &Workload) -> Option<PathBuf> {
    linux.folders(&linux.platform().layout.pod(workload).join(Layout::PAUSE)).next()
}

fn of_masks(linux: &Linux) -> impl Iterator<Item = (PathBuf, c_ulong)> {
    let blank = linux.blank_cpusets().into_iter().map(|cpuset| (cpuset, dnotify::MODIFY));
    linux.top_of_cpusets().map(|top| (top, dnotify::CREATE)).into_iter().chain(blank)
}

fn valid_partitions(linux: &Linux, workload: &Workload) -> Vec<CgroupPath> {
    let layout = &linux.platform().layout;
    let containers = workload.request.containers.iter().map(|one| layout.container(workload, one));
    let is_valid = |cgroup: &CgroupPath| {
        let state = linux.read(cgroup, Knob::Partition);
        matches!(state, Ok(Some(Value::Partition(state))) if state.is_valid())
    };
    containers.chain([layout.pod(workload).join(Layout::IDLE)]).filter(is_valid).collect()
}

fn notify((folder, events): (PathBuf, c_ulong)) -> Option<File> {
    dnotify::watch(&folder, events)
}
