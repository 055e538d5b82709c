//! `cpuherd config`, on a small node of each distribution.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::{cpuherd, data};

fn layout(name: &str) -> String {
    data(&format!("configs/{name}"))
}

fn answer(name: &str) -> Value {
    let outcome = cpuherd(&["config", "--root", &layout(name), "-o", "json"], "");
    assert_eq!(outcome.status, 0, "{name}: {}", outcome.stderr);
    outcome.json()
}

/// A copy of the kubeadm layout, with these files added or replaced.
fn kubeadm_with(files: &[(&str, &str)]) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    let mut copy = std::process::Command::new("cp");
    assert!(copy.arg("-R").arg(layout("kubeadm/.")).arg(root.path()).status().unwrap().success());
    for (path, text) in files {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    root
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

#[test]
fn every_layout_gives_its_policy_and_reservation() {
    let (list, kube) = ("/reservedSystemCPUs", "/kubeReserved/cpu");
    let cases = [
        ("kubeadm", "static", list, "0,8"),
        ("eks", "static", kube, "90m"),
        ("gke", "static", kube, "90m"),
        ("aks", "static", kube, "180m"),
        ("k3s", "static", list, "0-1"),
        ("rke2", "static", list, "0-1"),
        ("talos", "static", "/systemReserved/cpu", "50m"),
        ("openshift", "static", list, "0-1"),
        ("bottlerocket", "static", list, "0-1"),
        ("microk8s", "static", kube, "500m"),
        ("gardener", "none", kube, "80m"),
        ("configz", "static", kube, "550m"),
    ];
    for (name, policy, key, reserved) in cases {
        let answer = answer(name);
        assert_eq!(answer["effective"]["cpuManagerPolicy"], policy, "{name}");
        assert_eq!(answer["effective"].pointer(key).unwrap(), reserved, "{name}");
        assert_eq!(answer["distribution"], name.replace("configz", "unknown"));
        let problems = cpuherd_input::merged_settings(&answer["effective"]).problems(None);
        let remedies: Vec<_> = problems.iter().map(|problem| &problem.remedy).collect();
        let expected: &[&str] =
            if name == "rke2" { &["make its memory add up to 1Gi"] } else { &[] };
        assert_eq!(remedies, expected, "{name}");
    }
}

#[test]
fn every_layout_makes_its_point() {
    let flag = json!({"file": "/etc/default/kubelet", "line": 2, "flag": "--reserved-cpus"});
    let copy = "/var/lib/rancher/k3s/agent/etc/kubelet.conf.d/20-cli-config-dir/10-cpu.conf";
    let cases = [
        ("kubeadm", "/origins/reservedSystemCPUs", flag),
        ("kubeadm", "/overridden/0/value", json!("0")),
        ("kubeadm", "/origins/maxPods", json!({"default": true})),
        ("eks", "/effective/kubeReserved/memory", json!("2Gi")),
        (
            "aks",
            "/effective/evictionHard",
            json!({"memory.available": "750Mi", "nodefs.available": "10%"}),
        ),
        ("k3s", "/origins/cpuManagerPolicy/file", json!(copy)),
        ("openshift", "/effective/systemReserved/memory", json!("1Gi")),
        ("microk8s", "/rootDir", json!("/var/snap/microk8s/common/var/lib/kubelet")),
    ];
    for (name, pointer, expected) in cases {
        assert_eq!(answer(name).pointer(pointer), Some(&expected), "{name}");
    }
}

#[test]
fn a_running_kubelet_that_differs_is_a_no() {
    let started = "kubelet\0--config=/var/lib/kubelet/config.yaml\0--reserved-cpus=8,0\0";
    let root = kubeadm_with(&[
        ("proc/7/cmdline", started),
        ("var/lib/kubelet/cpu_manager_state", r#"{"policyName":"none"}"#),
    ]);
    let outcome = cpuherd(&["config", "--root", text(root.path()), "-o", "json"], "");
    assert_eq!(outcome.status, 1);
    assert_eq!(
        outcome.json()["running"]["differences"],
        json!([
            {"key": "cpuManagerPolicy", "running": "none", "disk": "static"},
            {"key": "topologyManagerPolicy", "running": "none", "disk": "single-numa-node"},
        ])
    );
}

#[test]
fn the_node_with_an_old_flag_is_the_odd_one_out() {
    let flags = "KUBELET_KUBEADM_ARGS=--cpu-manager-policy=none";
    let odd = kubeadm_with(&[("var/lib/kubelet/kubeadm-flags.env", flags)]);
    let (usual, saved) = (layout("kubeadm"), answer("kubeadm").to_string());
    let outcome = cpuherd(&["config", &usual, text(odd.path()), "-", "-o", "json"], &saved);
    let compared = outcome.json();
    assert_eq!((outcome.status, &compared["oddNodes"]), (1, &json!([odd.path()])));
    assert_eq!(compared["differences"].as_array().unwrap().len(), 1);
    assert_eq!(compared["differences"][0]["values"][1]["origin"]["flag"], "--cpu-manager-policy");
    assert_eq!(cpuherd(&["config", &usual, "-"], &saved).status, 0);
    assert_eq!(cpuherd(&["config", "--hash", &usual, text(odd.path())], "").status, 1);
}

#[test]
fn a_misspelt_key_is_named_with_its_line() {
    let file = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\nmaxPod: 1";
    let outcome = cpuherd(&["config", "--config", "-"], file);
    assert!(outcome.stderr.contains("standard input:3: maxPod"), "{}", outcome.stderr);
    assert!(outcome.stderr.contains("did you mean maxPods?"), "{}", outcome.stderr);
}

#[test]
fn there_is_no_hash_of_settings_that_could_not_be_read() {
    let (broken, empty) =
        (kubeadm_with(&[("var/lib/kubelet/config.yaml", "a: [")]), tempfile::tempdir().unwrap());
    for (root, cause) in [(broken, "config.yaml:1: not valid YAML"), (empty, "found no kubelet")] {
        let outcome = cpuherd(&["config", "--hash", "--root", text(root.path())], "");
        assert_eq!((outcome.status, outcome.stdout.as_str()), (2, ""));
        assert!(outcome.stderr.contains(cause), "{}", outcome.stderr);
    }
}
