//! Tells `run` of what lets the host back on its CPUs until a reconciliation runs: a partition that
//! turns invalid, or under masks a new top-level cgroup.
//!
//! This is dnotify, which raises SIGIO. An inotify instance takes milliseconds to close, and root
//! has only 128 of them for the whole machine.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use cpuherd_engine::Workload;
use cpuherd_engine::cgroup::{CgroupPath, Knob, Layout, Value};
use cpuherd_host::Linux;
use cpuherd_node::Host;
use nix::libc::{F_NOTIFY, c_ulong, fcntl};

const DN_MODIFY: c_ulong = 0x2;
const DN_CREATE: c_ulong = 0x4;
const DN_MULTISHOT: c_ulong = 0x8000_0000;

/// The signals come for as long as the files are open, and the caller must be holding them back.
pub fn watch(linux: &Linux, partitions: &[CgroupPath]) -> Vec<File> {
    if !partitions.is_empty() {
        let folders = partitions.iter().flat_map(|cgroup| linux.folders(cgroup));
        return folders.filter_map(|folder| notify(folder, DN_MODIFY)).collect();
    }
    let top = linux.top_of_cpusets().and_then(|top| notify(top, DN_CREATE));
    let blank = linux.blank_cpusets().into_iter().filter_map(|one| notify(one, DN_MODIFY));
    top.into_iter().chain(blank).collect()
}

/// The cgroups of `workload` that are valid partitions.
pub fn partitions(linux: &Linux, workload: &Workload) -> Vec<CgroupPath> {
    let layout = &linux.platform().layout;
    let containers = workload.request.containers.iter().map(|one| layout.container(workload, one));
    let is_valid = |cgroup: &CgroupPath| {
        let state = linux.read(cgroup, Knob::Partition);
        matches!(state, Ok(Some(Value::Partition(state))) if state.is_valid())
    };
    containers.chain([layout.pod(workload).join(Layout::IDLE)]).filter(is_valid).collect()
}

#[expect(unsafe_code)]
fn notify(folder: PathBuf, events: c_ulong) -> Option<File> {
    let folder = File::open(folder).ok()?;
    // SAFETY: the descriptor is open, and `F_NOTIFY` takes no pointer.
    let result = unsafe { fcntl(folder.as_raw_fd(), F_NOTIFY, events | DN_MULTISHOT) };
    (result == 0).then_some(folder)
}
