//! `cpuherd snapshot`, and its archive as `--root`.

use std::process::Command;

use crate::node::{CPU_FILE, Node};
use crate::{cpuherd, data};

fn snapshot_of(root: &str, into: &Node) -> String {
    let archive = into.path("node.tar.gz").to_str().unwrap().to_owned();
    assert_eq!(cpuherd(&["snapshot", &archive, "--root", root], "").status, 0);
    archive
}

pub fn assert_same_answers(root: &str, commands: &[&str]) {
    let scratch = Node::empty();
    let archive = snapshot_of(root, &scratch);
    for command in commands {
        let [live, saved] =
            [root, &archive].map(|root| cpuherd(&[command, "-o", "json", "--root", root], ""));
        assert_eq!((saved.status, saved.json()), (live.status, live.json()), "{command} on {root}");
    }
}

#[test]
fn every_reading_command_answers_as_on_the_node() {
    let node = Node::healthy();
    node.put(CPU_FILE, "")
        .process(8, "/koordlet")
        .put("var/log/kubelet.log", "TopologyAffinityError\n");
    assert_same_answers(
        node.path("").to_str().unwrap(),
        &["doctor", "repair", "config", "topology", "plan"],
    );
}

#[test]
fn the_kubelets_plan_takes_the_snapshots_settings_flags_and_version() {
    let node = Node::healthy();
    node.put("var/lib/kubelet/kubeadm-flags.env", "KUBELET_KUBEADM_ARGS=--reserved-cpus=0,5");
    node.put("var/log/kubelet.log", "I1225 x] \"Kubelet version\" kubeletVersion=\"v1.31.2\"\n");
    let archive = snapshot_of(node.path("").to_str().unwrap(), &node);
    let plan = |placement| {
        cpuherd(&["plan", "--placement", placement, "-o", "json", "--root", &archive], "").json()
    };
    let kubelet = plan("kubelet");
    assert_eq!(kubelet["reservedCPUs"], "0,5");
    assert!(kubelet["notes"].to_string().contains("inexact for 1.31"), "{kubelet:#}");
    assert_eq!(plan("native")["reservedCPUs"], "0");
}

#[test]
fn each_layouts_settings_survive_redaction() {
    for layout in std::fs::read_dir(data("configs")).unwrap().map(|entry| entry.unwrap().path()) {
        if layout.is_dir() {
            assert_same_answers(layout.to_str().unwrap(), &["doctor", "config"]);
        }
    }
}

#[test]
fn it_holds_the_log_and_no_secret() {
    let node = Node::healthy();
    for file in [
        "etc/kubernetes/kubelet.conf",
        "var/lib/kubelet/pki/kubelet.key",
        "var/lib/kubelet/pods/a/volumes/token",
        "proc/7/environ",
        "proc/8/cmdline",
    ] {
        node.put(file, "hunter2");
    }
    node.put(
        "var/lib/kubelet/kubeadm-flags.env",
        "OTHER=hunter2\nKUBELET_KUBEADM_ARGS=--some-token=hunter2\n",
    );
    node.process(7, "/usr/bin/kubelet --some-token hunter2")
        .put("var/log/kubelet.log", "a kept line\nFLAG: --some-token=\"hunter2\"\n");
    node.put("etc/containerd/config.toml", "password = \"hunter2\"");
    let archive = snapshot_of(node.path("").to_str().unwrap(), &node);
    let content = Command::new("tar").args(["-xzOf", &archive]).output().unwrap().stdout;
    let content = String::from_utf8_lossy(&content);
    assert!(content.contains("a kept line") && !content.contains("hunter2"), "{content}");
}

#[test]
fn a_snapshot_is_never_repaired_and_a_broken_one_is_refused() {
    let node = Node::healthy();
    let archive = snapshot_of(node.put(CPU_FILE, "").path("").to_str().unwrap(), &node);
    assert_eq!(cpuherd(&["repair", "--yes", "--root", &archive], "").status, 2);

    let bytes = std::fs::read(&archive).unwrap();
    std::fs::write(&archive, &bytes[..bytes.len() - 4]).unwrap();
    let outcome = cpuherd(&["doctor", "--root", &archive], "");
    assert!(outcome.status == 2 && outcome.stderr.contains("cannot unpack"), "{}", outcome.stderr);
}
