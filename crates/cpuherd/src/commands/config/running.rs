//! Where the running kubelet differs from the one that would start next.
//!
//! It does not tell what it read at its start. Its command line and its checkpoints tell a part,
//! and the age of its files tells whether there may be more.

use std::path::PathBuf;

use cpuherd_host::{Root, newer_files};
use cpuherd_kubelet::checkpoint::{CPU_FILE, MEMORY_FILE};
use cpuherd_kubelet::configuration::{self, Configuration, Distribution};
use cpuherd_model::Pid;
use serde::Serialize;
use serde_json::Value;

use crate::output;

const CHECKPOINTS: [(&str, &str); 2] =
    [(CPU_FILE, "cpuManagerPolicy"), (MEMORY_FILE, "memoryManagerPolicy")];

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
    let kubelet = configuration::running(root)?;
    let (pid, newer_files) = (kubelet.pid, newer_files(root, &kubelet));
    let mut running = kubelet.configuration;
    for (file, key) in CHECKPOINTS {
        let bytes = root.read(running.root_dir.join(file)).unwrap_or_default();
        let checkpoint: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        if let Some(policy) = checkpoint["policyName"].as_str() {
            running.effective[key] = policy.into();
        }
    }
    // RKE2 works out flags of its own at each start.
    let is_derived = |it: &Difference| {
        disk.distribution == Distribution::Rke2 && it.key == "cgroupDriver" && it.disk.is_null()
    };
    let mut differences: Vec<_> = configuration::differences(&running.effective, &disk.effective)
        .into_iter()
        .map(|(key, running, disk)| Difference { key, running, disk })
        .filter(|it| wanted(&it.key) && !is_derived(it))
        .collect();
    if running.root_dir != disk.root_dir {
        let [running, disk] = [&running, disk].map(|side| side.root_dir.to_string_lossy().into());
        differences.push(Difference { key: "--root-dir".into(), running, disk });
    }
    Some(Process { pid, differences, newer_files })
}

pub fn text(process: &Process) -> String {
    let subject = format!("The running kubelet (PID {})", process.pid);
    let mut lines = vec![if process.differences.is_empty() {
        format!("{subject} agrees, as far as its flags and checkpoints show.")
    } else {
        let row = |it: &Difference| {
            [it.key.clone(), output::setting(&it.running), output::setting(&it.disk)]
        };
        let table =
            output::table(["SETTING", "RUNNING", "ON DISK"], process.differences.iter().map(row));
        format!("{subject} differs, so a restart will change it:\n{table}")
    }];
    let newer = process.newer_files.iter().map(|file| output::line(file.display()));
    lines.extend(newer.map(|file| format!("{file} was written after it started.")));
    lines.join("\n")
}
