//! Tells `run` of each new top-level cgroup, which is free to use isolated CPUs until a reconciliation runs.
//!
//! This is dnotify, which raises SIGIO. An inotify instance takes milliseconds to close, and root
//! has only 128 of them for the whole machine.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use cpuherd_host::Linux;
use nix::libc::{F_NOTIFY, c_ulong, fcntl};

const DN_MODIFY: c_ulong = 0x2;
const DN_CREATE: c_ulong = 0x4;
const DN_MULTISHOT: c_ulong = 0x8000_0000;

/// The signals come for as long as the files are open, and the caller must be holding them back.
pub fn watch(linux: &Linux) -> Vec<File> {
    let top = linux.top_of_cpusets().and_then(|top| notify(top, DN_CREATE));
    let blank = linux.blank_cpusets().into_iter().filter_map(|one| notify(one, DN_MODIFY));
    top.into_iter().chain(blank).collect()
}

#[expect(unsafe_code)]
fn notify(folder: PathBuf, events: c_ulong) -> Option<File> {
    let folder = File::open(folder).ok()?;
    // SAFETY: the descriptor is open, and `F_NOTIFY` takes no pointer.
    let result = unsafe { fcntl(folder.as_raw_fd(), F_NOTIFY, events | DN_MULTISHOT) };
    (result == 0).then_some(folder)
}
