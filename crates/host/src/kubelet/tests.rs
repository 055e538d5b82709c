use std::fs;

use cpuherd_k8s::CPU_OPTIONS_FILE;
use cpuherd_model::{Settings, TopologyPolicy};
use tempfile::TempDir;

use super::*;

const SETTINGS: &str = "var/lib/kubelet/config.yaml";
const SOCKET: &str = "var/lib/kubelet/pod-resources/kubelet.sock";
const ALIGNED: &str = "apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
reservedSystemCPUs: 6-7
topologyManagerPolicy: single-numa-node
";
const STATIC: &str = "cpuManagerPolicy: static\n";
const OPTIONS: &str = "cpuManagerPolicyOptions: {full-pcpus-only: 'true'}\n";

/// A node's files, and the plugin's view of its kubelet.
struct Node {
    folder: TempDir,
    kubelet: Option<KubeletReader>,
}

impl Node {
    /// Its kubelet runs the static policy with `full-pcpus-only`.
    fn new() -> Self {
        let node = Self { folder: TempDir::new().unwrap(), kubelet: None };
        node.edit(&[STATIC, OPTIONS]);
        node.start_kubelet("static");
        node
    }

    /// Writes until the file's time is after `earlier`'s, since the clock of files is coarse.
    fn put_after(&self, file: &str, text: &str, earlier: &str) {
        let path = self.folder.path().join(file);
        let time = |file| {
            let about = self.folder.path().join(file).metadata().ok();
            about.map(|it| (it.ctime(), it.ctime_nsec()))
        };
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        while time(file) <= time(earlier) {
            fs::write(&path, text).unwrap();
        }
    }

    fn edit(&self, lines: &[&str]) {
        self.put_after(SETTINGS, &[ALIGNED, &lines.concat()].concat(), SOCKET);
    }

    fn start_kubelet(&self, policy: &str) {
        let checkpoint = format!(r#"{{"policyName": "{policy}"}}"#);
        fs::write(self.folder.path().join("var/lib/kubelet").join(CPU_FILE), checkpoint).unwrap();
        self.put_after(SOCKET, "", SETTINGS);
    }

    /// The settings in force once the plugin has looked.
    fn look(&mut self) -> Settings {
        let root = Root::new(self.folder.path()).unwrap();
        let kubelet = self.kubelet.get_or_insert_with(|| KubeletReader::new(&root));
        // The plugin would not look at an edit before the kubelet restarts. It must do no harm.
        kubelet.read(false);
        kubelet.refresh();
        kubelet.state().complete(&Settings::default())
    }

    fn restart_plugin(&mut self) -> Settings {
        self.kubelet = None;
        self.look()
    }
}

#[test]
fn reservations_and_alignment_come_from_the_kubelet_and_nothing_else() {
    let mut expected = Settings {
        reserved_cpus: "6-7".parse().unwrap(),
        system_reserved: "".parse().unwrap(),
        topology_policy: TopologyPolicy::SingleNumaNode,
        ..Settings::default()
    };
    expected.cpu_options.full_pcpus_only = true;
    assert_eq!(Node::new().look(), expected);
}

#[test]
fn one_cpu_is_reserved_where_the_kubelet_reserves_none() {
    let kubelet =
        KubeletState { settings: Some(Settings::kubelet_defaults()), ..KubeletState::default() };
    assert_eq!(kubelet.complete(&Settings::default()).system_reserved.cpu().0, 1000);
}

#[test]
fn options_outlast_either_order_of_edits_and_every_restart_of_the_plugin() {
    for half_way in [STATIC, OPTIONS] {
        for next in [Node::look, Node::restart_plugin] {
            let mut node = Node::new();
            let before = node.look();
            node.edit(&[half_way]);
            assert_eq!(next(&mut node), before, "with only {half_way}");
            node.edit(&[]);
            assert_eq!(next(&mut node), before, "before the kubelet's restart");
            node.start_kubelet("none");
            assert_eq!(next(&mut node), before, "under the policy none");
        }
    }
}

#[test]
fn options_are_taken_from_a_file_that_says_none_already() {
    let mut node = Node::new();
    node.edit(&[OPTIONS]);
    assert!(node.look().cpu_options.full_pcpus_only);
}

#[test]
fn options_end_when_a_static_kubelet_starts_without_them() {
    let mut node = Node::new();
    node.look();
    node.edit(&[STATIC]);
    node.start_kubelet("static");
    assert!(!node.restart_plugin().cpu_options.full_pcpus_only);
}

#[test]
fn settings_that_cannot_be_read_change_nothing() {
    let mut node = Node::new();
    let before = node.look();
    node.edit(&["{ half written"]);
    assert_eq!(node.look(), before);
}

#[test]
fn options_that_cannot_be_saved_hold_and_are_saved_later() {
    let mut node = Node::new();
    let obstacle = node.folder.path().join(&CPU_OPTIONS_FILE[1..]);
    fs::create_dir_all(&obstacle).unwrap();
    let before = node.look();
    assert!(node.kubelet.as_ref().unwrap().carried.trouble.is_some());
    node.edit(&[]);
    node.start_kubelet("none");
    assert_eq!(node.look(), before);
    fs::remove_dir(obstacle).unwrap();
    node.look();
    assert_eq!(node.restart_plugin(), before);
}
