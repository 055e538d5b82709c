//! Tells `run` when its workload calls for a reconciliation: after a resize or hotplug, when a
//! partition turns invalid, or under masks when a top-level cgroup appears.
//!
//! Folders are watched with dnotify, which raises SIGIO. An inotify instance takes milliseconds to
//! close, and root has only 128 of them for the whole machine.

use std::fs::{File, FileTimes};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::SystemTime;

use cpuherd_engine::cgroup::{CgroupPath, Knob, Layout, Value};
use cpuherd_engine::{Move, Workload};
use cpuherd_host::{Hotplug, Linux};
use cpuherd_model::Isolation;
use cpuherd_node::Host;
use nix::libc::{F_NOTIFY, c_ulong, fcntl};

const DN_MODIFY: c_ulong = 0x2;
const DN_CREATE: c_ulong = 0x4;
const DN_ATTRIB: c_ulong = 0x20;
const DN_MULTISHOT: c_ulong = 0x8000_0000;

/// The signals come for as long as this lives, and the caller must be holding them back.
pub struct WorkloadWatch {
    /// As it was last seen.
    workload: Workload,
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
        let mut folders = Vec::from_iter(pause_folder(linux, workload).map(|it| (it, DN_ATTRIB)));
        let of_partitions = self.partitions.iter().flat_map(|cgroup| linux.folders(cgroup));
        folders.extend(of_partitions.map(|folder| (folder, DN_MODIFY)));
        if self.is_isolated && self.partitions.is_empty() {
            folders.extend(of_masks(linux));
        }
        self.folders = folders.into_iter().filter_map(notify).collect();
        self.workload.regrant(workload.grants.clone())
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
    let blank = linux.blank_cpusets().into_iter().map(|cpuset| (cpuset, DN_MODIFY));
    linux.top_of_cpusets().map(|top| (top, DN_CREATE)).into_iter().chain(blank)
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

#[expect(unsafe_code)]
fn notify((folder, events): (PathBuf, c_ulong)) -> Option<File> {
    let folder = File::open(folder).ok()?;
    // SAFETY: the descriptor is open, and `F_NOTIFY` takes no pointer.
    let result = unsafe { fcntl(folder.as_raw_fd(), F_NOTIFY, events | DN_MULTISHOT) };
    (result == 0).then_some(folder)
}
