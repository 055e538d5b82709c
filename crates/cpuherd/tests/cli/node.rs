//! A folder laid out like a kubeadm node on cgroup v2, with a pinned container and a shared one.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::{Outcome, cpuherd};

pub const SETTINGS: &str = "var/lib/kubelet/config.yaml";
pub const CPU_FILE: &str = "var/lib/kubelet/cpu_manager_state";
pub const STATIC: &str = "cpuManagerPolicy: static\nreservedSystemCPUs: '0'\n";
/// Written by kubelet 1.34.3 in the lab.
pub const CHECKPOINT: &str = r#"{"policyName":"static","defaultCpuSet":"0-1,4-7","entries":{"77f0a56c54256b124b5fe7f5820cbf7d":{"main":"2-3"}},"checksum":3160134171}"#;
pub const PINNED: &str = "sys/fs/cgroup/kubepods.slice/kubepods-pod77f0a56c54256b124b5fe7f5820cbf7d.slice/cri-containerd-aaaaaaaaaaaa.scope";
pub const SHARED: &str = "sys/fs/cgroup/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod9_2.slice/cri-containerd-bbbbbbbbbbbb.scope";
pub const CONTROLLERS: &str = "cpuset cpu memory hugetlb pids";

pub struct Node(TempDir);

impl Node {
    pub fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn copy_of(folder: &str) -> Self {
        let node = Self::empty();
        let copy = Command::new("cp").args(["-rT", folder]).arg(node.path("")).status();
        assert!(copy.unwrap().success());
        node
    }

    /// `files` maps each path to its content.
    pub fn with_files(files: &Value) -> Self {
        let node = Self::empty();
        for (path, text) in files.as_object().unwrap() {
            node.put(path, text.as_str().unwrap());
        }
        node
    }

    pub fn healthy() -> Self {
        let node = Self::empty();
        node.put("sys/devices/system/cpu/online", "0-7")
            .put("proc/meminfo", "MemTotal: 4000000 kB");
        node.put("var/lib/kubelet/kubeadm-flags.env", "KUBELET_KUBEADM_ARGS=--v=2\n");
        let unit = format!(
            "[Service]\nEnvironmentFile=/var/lib/kubelet/kubeadm-flags.env\n\
             ExecStart=/usr/bin/kubelet --config=/{SETTINGS} $KUBELET_KUBEADM_ARGS\n"
        );
        node.put("etc/systemd/system/kubelet.service", &unit)
            .settings(STATIC)
            .put(CPU_FILE, CHECKPOINT);
        for (cgroup, cpus, weight, link) in [
            (PINNED, "2-3", "79", "db_shop_main-aaaaaaaaaaaa"),
            (SHARED, "0-1,4-7", "1", "web_shop_main-bbbbbbbbbbbb"),
        ] {
            node.cgroup(cgroup)
                .put(&format!("{cgroup}/cpuset.cpus"), cpus)
                .put(&format!("{cgroup}/cpu.weight"), weight);
            node.put(&format!("var/log/containers/{link}.log"), "");
        }
        node
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    pub fn put(&self, path: &str, text: &str) -> &Self {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), text).unwrap();
        self
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap().trim().to_owned()
    }

    pub fn settings(&self, lines: &str) -> &Self {
        self.put(SETTINGS, &settings(lines))
    }

    /// Makes a cgroup and those above it, with every controller.
    pub fn cgroup(&self, path: &str) -> &Self {
        for folder in
            PathBuf::from(path).ancestors().filter(|folder| folder.starts_with("sys/fs/cgroup"))
        {
            for file in ["cgroup.controllers", "cgroup.subtree_control"] {
                self.put(folder.join(file).to_str().unwrap(), CONTROLLERS);
            }
        }
        self
    }

    pub fn process(&self, pid: u32, command: &str) -> &Self {
        let name = command.split(' ').next().unwrap().rsplit('/').next().unwrap();
        self.put(&format!("proc/{pid}/comm"), name)
            .put(&format!("proc/{pid}/cmdline"), &command.replace(' ', "\0"))
    }

    pub fn run(&self, command: &str, input: &str) -> Outcome {
        let words: Vec<_> =
            command.split(' ').chain(["--root", self.0.path().to_str().unwrap()]).collect();
        cpuherd(&words, input)
    }

    pub fn json(&self, command: &str) -> Value {
        self.run(&format!("{command} -o json"), "").json()
    }
}

pub fn settings(lines: &str) -> String {
    format!(
        "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\ncgroupDriver: systemd\n{lines}\n"
    )
}

/// A report's errors and warnings, as `severity code`.
pub fn troubles(report: &Value) -> Vec<String> {
    let findings =
        report["findings"].as_array().unwrap().iter().filter(|one| one["severity"] != "info");
    findings
        .map(|one| {
            format!("{} {}", one["severity"].as_str().unwrap(), one["code"].as_str().unwrap())
        })
        .collect()
}
