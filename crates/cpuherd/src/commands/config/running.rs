//! Where the running kubelet differs from the one that would start next.
//!
//! It does not tell what it read at its start. Its command line and its checkpoints tell a part,
//! and the age of its files tells whether there may be more.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cpuherd_host::Root;
use cpuherd_kubelet::configuration::{self, Configuration, Distribution, comparable, leaves};
use cpuherd_model::Pid;
use serde::Serialize;
use serde_json::Value;

use super::shown;
use crate::output;

const CHECKPOINTS: [(&str, &str); 2] =
    [("cpu_manager_state", "cpuManagerPolicy"), ("memory_manager_state", "memoryManagerPolicy")];

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Process {
    pid: Pid,
    pub differences: Vec<Difference>,
    /// Those of its files that were written after it started.
    newer_files: Vec<PathBuf>,
}

#[derive(Serialize)]
pub struct Difference {
    key: String,
    running: Value,
    disk: Value,
}

pub fn compare(
    root: &Root,
    disk: &Configuration,
    wanted: impl Fn(&str) -> bool,
) -> Option<Process> {
    let configuration::Running { pid, configuration: mut running } = configuration::running(root)?;
    for (file, key) in CHECKPOINTS {
        let bytes = root.read(running.root_dir.join(file)).unwrap_or_default();
        let checkpoint: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        if let Some(policy) = checkpoint["policyName"].as_str() {
            running.effective[key] = policy.into();
        }
    }
    let (now, next) = (leaves(&running.effective), leaves(&disk.effective));
    let keys: BTreeSet<_> = now.keys().chain(next.keys()).filter(|key| wanted(key)).collect();
    let difference = |key: &String| {
        let [running, on_disk] =
            [&now, &next].map(|side| side.get(key).copied().unwrap_or(&Value::Null));
        // RKE2 works out flags of its own at each start.
        let is_derived =
            disk.distribution == Distribution::Rke2 && key == "cgroupDriver" && on_disk.is_null();
        (!is_derived && comparable(key, running) != comparable(key, on_disk)).then(|| Difference {
            key: key.clone(),
            running: running.clone(),
            disk: on_disk.clone(),
        })
    };
    let mut differences: Vec<_> = keys.into_iter().filter_map(difference).collect();
    if running.root_dir != disk.root_dir {
        let [running, disk] = [&running, disk].map(|side| side.root_dir.to_string_lossy().into());
        differences.push(Difference { key: "--root-dir".into(), running, disk });
    }

    let started = started_at(root, pid);
    // `btime` and the start time are both rounded down.
    let is_newer =
        |file: &PathBuf| started.zip(written_at(root, file)).is_some_and(|(s, w)| w > s + 1);
    Some(Process {
        pid,
        differences,
        newer_files: running.files.into_iter().filter(is_newer).collect(),
    })
}

pub fn text(process: &Process) -> String {
    let subject = format!("The running kubelet (PID {})", process.pid);
    let mut lines = vec![if process.differences.is_empty() {
        format!("{subject} agrees, as far as its flags and checkpoints show.")
    } else {
        let row = |it: &Difference| [it.key.clone(), shown(&it.running), shown(&it.disk)];
        let table =
            output::table(["SETTING", "RUNNING", "ON DISK"], process.differences.iter().map(row));
        format!("{subject} differs, so a restart will change it:\n{table}")
    }];
    let newer = process.newer_files.iter().map(|file| file.display());
    lines.extend(newer.map(|file| format!("{file} was written after it started.")));
    lines.join("\n")
}

/// In seconds since 1970. `None` for a copy of a node, whose files have the age of the copy.
fn started_at(root: &Root, pid: Pid) -> Option<u64> {
    if rustix::fs::statfs(root.resolve("/proc").ok()?).ok()?.f_type != rustix::fs::PROC_SUPER_MAGIC
    {
        return None;
    }
    let system = root.read_text("/proc/stat").ok()?;
    let booted: u64 = system.lines().find_map(|line| line.strip_prefix("btime "))?.parse().ok()?;
    // `starttime` is the twentieth field after the name, which may hold anything.
    let process = root.read_text(format!("/proc/{pid}/stat")).ok()?;
    let ticks: u64 = process.rsplit_once(')')?.1.split_whitespace().nth(19)?.parse().ok()?;
    Some(booted + ticks / rustix::param::clock_ticks_per_second())
}

fn written_at(root: &Root, file: &Path) -> Option<u64> {
    root.resolve(file).ok()?.metadata().ok()?.mtime().try_into().ok()
}
