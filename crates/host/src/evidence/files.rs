//! What only the node itself can tell of its files: their age, and why some cannot be read.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cpuherd_kubelet::configuration::RunningKubelet;
use cpuherd_model::Pid;
use serde::{Deserialize, Serialize};

use crate::Root;
use crate::masks::threads::identify;

/// As a snapshot keeps it.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct FileFacts {
    /// The errors from reading the kubelet's state files.
    pub unread: Vec<String>,
    /// See [`newer_files`].
    pub newer_files: Vec<PathBuf>,
}

impl FileFacts {
    pub const PATH: &str = "/cpuherd-files.json";

    /// Empty unless `root` is a snapshot's.
    pub fn saved(root: &Root) -> Self {
        let bytes = root.read(Self::PATH).ok().filter(|_| !root.is_host());
        bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
    }
}

/// Those of a running kubelet's files that were written after it started.
pub fn newer_files(root: &Root, kubelet: &RunningKubelet) -> Vec<PathBuf> {
    let Some(started) = started_at(root, kubelet.pid) else {
        return FileFacts::saved(root).newer_files;
    };
    // The start is rounded down twice: the boot, and the time since.
    let is_newer = |file: &&PathBuf| written_at(root, file).is_some_and(|time| time > started + 1);
    kubelet.configuration.files.iter().filter(is_newer).cloned().collect()
}

/// In seconds since 1970. `None` for a copy of a node, whose files have the age of the copy.
fn started_at(root: &Root, pid: Pid) -> Option<u64> {
    let kind = rustix::fs::statfs(root.resolve("/proc").ok()?).ok()?.f_type;
    if kind != rustix::fs::PROC_SUPER_MAGIC {
        return None;
    }
    let system = root.read_text("/proc/stat").ok()?;
    let booted: u64 = system.lines().find_map(|line| line.strip_prefix("btime "))?.parse().ok()?;
    Some(booted + identify(root, pid)?.started / rustix::param::clock_ticks_per_second())
}

fn written_at(root: &Root, file: &Path) -> Option<u64> {
    root.resolve(file).ok()?.metadata().ok()?.mtime().try_into().ok()
}
