//! `cpuherd snapshot`, and its archive as `--root`.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::node::{CHECKPOINT, CPU_FILE, Node};
use crate::{cpuherd, data};

pub fn snapshot_of(root: &str, into: &Node) -> String {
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
    assert_eq!(plan("native")["reservedCPUs"], "0,5");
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
fn settings_that_rancher_wrote_as_json_count_in_the_snapshot() {
    let node = Node::copy_of(&data("configs/rke2"));
    let flags = r#"{"kubelet-arg": [
        "cpu-manager-policy=none"], "token": "a"}"#;
    node.put("etc/rancher/rke2/config.yaml.d/50-rancher.yaml", flags).put(CPU_FILE, CHECKPOINT);
    assert_eq!(node.json("doctor")["kubeletStarts"], false);
    assert_same_answers(node.path("").to_str().unwrap(), &["doctor", "config"]);
}

#[test]
fn it_is_unpacked_for_its_owner_alone_and_is_gone_after_a_kill() {
    let (node, scratch) = (Node::healthy(), Node::empty());
    let archive = snapshot_of(node.path("").to_str().unwrap(), &node);
    let mut plan = Command::new(env!("CARGO_BIN_EXE_cpuherd"));
    plan.args(["plan", "--root", &archive, "-"]).env("TMPDIR", scratch.path(""));
    let mut plan = plan.stdin(Stdio::piped()).spawn().unwrap();
    // More than a pipe holds, so this returns once it is reading pods, with the snapshot unpacked.
    plan.stdin.as_mut().unwrap().write_all(&vec![b'\n'; 2 << 20]).unwrap();
    let folders = || fs::read_dir(scratch.path("")).unwrap().map(|entry| entry.unwrap().path());
    let modes: Vec<_> = folders().map(|it| it.metadata().unwrap().permissions().mode()).collect();
    assert_eq!(modes, [0o40700]);

    plan.kill().and_then(|()| plan.wait()).unwrap();
    let is_gone = (0..3000).any(|_| {
        std::thread::sleep(Duration::from_millis(20));
        folders().count() == 0
    });
    assert!(is_gone);
}

#[test]
fn an_earlier_snapshot_outlasts_a_write_that_fails() {
    let node = Node::healthy();
    let archive = snapshot_of(node.path("").to_str().unwrap(), &node);
    let before = fs::read(&archive).unwrap();
    let mut limited = Command::new("sh");
    limited.args([
        "-c",
        "trap '' XFSZ; ulimit -f 1; exec \"$@\"",
        "-",
        env!("CARGO_BIN_EXE_cpuherd"),
    ]);
    let done = limited.args(["snapshot", &archive, "--root"]).arg(node.path("")).output().unwrap();
    assert!(String::from_utf8_lossy(&done.stderr).contains("cannot write"), "{done:?}");
    assert_eq!(fs::read(&archive).unwrap(), before);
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
