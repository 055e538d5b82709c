//! Finding and merging a kubelet's settings, on nodes held in memory.
#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::collections::BTreeMap;
use std::path::PathBuf;

use cpuherd_kubelet::configuration::{
    Configuration, FaultKind, comparable, discover, restart_hash, running,
};
use serde_json::{Value, json};

const UNIT: &str = "/usr/lib/systemd/system/kubelet.service";

/// A `@` at the start of a file stands for the header of a KubeletConfiguration.
fn node(files: &[(&str, &str)]) -> BTreeMap<PathBuf, String> {
    let header = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n";
    let text =
        |text: &str| text.strip_prefix('@').map_or(text.into(), |rest| [header, rest].concat());
    files.iter().map(|&(path, content)| (path.into(), text(content))).collect()
}

fn started_with(flags: &str, files: &[(&str, &str)]) -> Configuration {
    let unit = format!("[Service]\nExecStart=/usr/bin/kubelet {flags}");
    discover(&node(&[&[(UNIT, unit.as_str())], files].concat())).unwrap()
}

#[test]
fn a_flag_replaces_a_files_whole_value_and_adds_to_an_earlier_flag() {
    let file = "@kubeReserved: {cpu: '1', pid: '9'}\nfeatureGates: {A: true}\n\
        enforceNodeAllocatable: [pods]\ncpuCFSQuota: no";
    let cases = [
        ("", "cpuCFSQuota", json!(false)),
        ("--kube-reserved cpu=2", "kubeReserved", json!({"cpu": "2"})),
        (
            "--kube-reserved=cpu=2 --kube_reserved=memory=1Gi",
            "kubeReserved",
            json!({"cpu": "2", "memory": "1Gi"}),
        ),
        ("--feature-gates=B=0", "featureGates", json!({"A": true, "B": false})),
        ("--enforce-node-allocatable=", "enforceNodeAllocatable", json!([])),
        (
            "--enforce-node-allocatable=a --enforce-node-allocatable=b",
            "enforceNodeAllocatable",
            json!(["a", "b"]),
        ),
        ("--eviction-hard=pid.available<5%%", "evictionHard", json!({"pid.available": "5%"})),
        ("--max-pods=1 --unknown x --max-pods 2", "maxPods", json!(2)),
        ("--pod-max-pids -1", "podPidsLimit", json!(-1)),
        ("--rotate-certificates -v 2", "rotateCertificates", json!(true)),
        (
            "--reserved-memory 1:memory=1Gi;",
            "reservedMemory",
            json!([{"numaNode": 1, "limits": {"memory": "1Gi"}}]),
        ),
    ];
    for (flags, key, expected) in cases {
        let found = started_with(&format!("--config=/c {flags}"), &[("/c", file)]);
        assert_eq!((&found.effective[key], &found.faults[..]), (&expected, &[][..]), "{flags}");
    }
}

#[test]
fn default_evictions_come_with_the_main_file_only() {
    let files = [("/c", "@"), ("/d/1.conf", "@evictionHard: {nodefs.available: 1%}")];
    for (flags, memory) in
        [("--config /c --config-dir /d", json!("100Mi")), ("--config-dir /d", Value::Null)]
    {
        let found = started_with(flags, &files);
        assert_eq!(found.effective["evictionHard"]["memory.available"], memory, "{flags}");
        assert_eq!(found.effective["evictionHard"]["nodefs.available"], "1%", "{flags}");
    }
}

#[test]
fn an_empty_enforcement_does_not_survive_a_folder_of_drop_ins() {
    let files = [("/c", "@enforceNodeAllocatable: []"), ("/d/1.conf", "@")];
    for (flags, expected) in [("", json!([])), ("--config-dir /d", json!(["pods"]))] {
        let found = started_with(&format!("--config /c {flags}"), &files);
        assert_eq!(found.effective["enforceNodeAllocatable"], expected, "{flags}");
    }
}

#[test]
fn drop_ins_of_units_apply_by_name_and_the_administrators_hide_the_packages() {
    let variable = |pods: u32| format!("[Service]\nEnvironment=\"A=--max-pods {pods}\"");
    let found = started_with(
        "$A",
        &[
            ("/etc/systemd/system/kubelet.service.d/10.conf", &variable(1)),
            ("/etc/systemd/system/kubelet.service.d/20.conf", &variable(2)),
            ("/usr/lib/systemd/system/kubelet.service.d/20.conf", &variable(3)),
            ("/etc/systemd/system/kubelet.service.d/30.conf.bak", &variable(4)),
            ("/etc/systemd/system/kubelet.service.d/40.conf", "[Unit]\nEnvironment=A="),
        ],
    );
    assert_eq!(found.effective["maxPods"], 2);
    let origin = "/etc/systemd/system/kubelet.service.d/20.conf:2 --max-pods";
    assert_eq!(found.origin("maxPods").unwrap().to_string(), origin);
    assert_eq!(found.how_to_change("maxPods"), format!("change the flag at {origin}"));
}

#[test]
fn the_kubelet_is_found_behind_wrappers() {
    let commands = [
        "-/usr/local/bin/kubenswrapper /usr/bin/kubelet $A",
        "@/usr/bin/kubelet other-name $A",
        "/bin/sh -c 'exec /opt/bin/kubelet $${A} 2>&1 | tee log'",
        "/bin/docker run -v /var/lib/kubelet --volume=/a:/kubelet image kubelet $A",
    ];
    for command in commands {
        let unit = format!("[Service]\nEnvironment='A=--max-pods 7'\nExecStart={command}");
        let found = discover(&node(&[(UNIT, &unit)])).unwrap();
        assert_eq!((&found.effective["maxPods"], found.faults.len()), (&json!(7), 0), "{command}");
    }
}

#[test]
fn what_stops_the_kubelet_from_reading_its_settings_is_a_fault() {
    let cases = [
        ("--config=/absent", "", FaultKind::Missing),
        ("--config-dir=/absent", "", FaultKind::Missing),
        ("\nEnvironmentFile=/absent", "", FaultKind::Missing),
        ("--config=/c", "@a: [", FaultKind::Malformed),
        ("--config=/c", "maxPods: 1", FaultKind::Malformed),
        ("--config=/c", "kind: Config\nusers: [secret]", FaultKind::Malformed),
        ("--cgroups-per-qos false", "", FaultKind::Flag),
        ("--eviction-hard=memory.available=1Gi", "", FaultKind::Flag),
    ];
    for (flags, file, kind) in cases {
        let found = started_with(flags, &[("/c", file)]);
        assert_eq!(
            found.faults.iter().map(|fault| fault.kind).collect::<Vec<_>>(),
            [kind],
            "{flags}"
        );
        assert!(found.effective["users"].is_null());
    }
}

#[test]
fn credentials_in_the_settings_are_hidden() {
    let header = |token: &str| format!("@staticPodURLHeader: {{Authorization: [{token}]}}");
    let files = [("/c", &header("secret-1")[..]), ("/d/1.conf", &header("secret-2"))];
    let found =
        started_with("--config=/c --config-dir=/d --storage-driver-password=secret-3", &files);
    assert!(!serde_json::to_string(&found).unwrap().contains("secret"));
}

#[test]
fn k3s_arguments_add_up_and_an_edited_source_replaces_its_copy() {
    let copy = "/data/agent/etc/kubelet.conf.d/10-cli-config.conf";
    let found = discover(&node(&[
        (
            "/etc/rancher/k3s/config.yaml",
            "data-dir: /data\nkubelet-arg: [config=/mine, max-pods=1]",
        ),
        ("/etc/rancher/k3s/config.yaml.d/a.yaml", "kubelet-arg+:\n- v=2\n- --max-pods=2"),
        (copy, "@podsPerCore: 1"),
        ("/mine", "@podsPerCore: 2"),
    ]))
    .unwrap();
    assert_eq!([&found.effective["maxPods"], &found.effective["podsPerCore"]], [2, 2]);
    assert_eq!(found.origins["maxPods"].line, Some(3));
    assert_eq!(found.how_to_change("podsPerCore"), "change podsPerCore at /mine:3");
}

#[test]
fn the_enabled_one_of_two_installations_counts() {
    let k3s = [
        (
            "/etc/systemd/system/k3s-agent.service",
            "[Service]\nExecStart=/k3s agent --kubelet-arg max-pods=2",
        ),
        ("/etc/systemd/system/multi-user.target.wants/k3s-agent.service", ""),
    ];
    assert_eq!(started_with("--max-pods=1", &k3s[..1]).effective["maxPods"], 1);
    let found = started_with("--max-pods=1", &k3s);
    assert_eq!(found.effective["maxPods"], 2);
    assert!(found.notes[0].starts_with("kubelet.service would start a kubelet too"));
}

#[test]
fn only_the_nodes_own_kubelet_counts_as_running() {
    let files = node(&[
        ("/proc/2/cmdline", "journalctl\0kubelet\0"),
        ("/proc/3/cmdline", "kubelet\0--max-pods=3\0"),
        ("/proc/3/status", "Uid:\t1000\t1000\nNSpid:\t3"),
        ("/proc/4/cmdline", "kubelet\0--max-pods=4\0"),
        ("/proc/4/status", "Uid:\t0\t0\nNSpid:\t4\t1"),
        ("/proc/50/cmdline", "/bin/kubelet\0--max-pods\u{0}50\0"),
        ("/proc/50/status", "Uid:\t0\t0\nNSpid:\t50"),
        ("/proc/50/cgroup", "0::/system.slice/node.service"),
    ]);
    let found = running(&files).unwrap();
    assert_eq!((found.pid.0, &found.configuration.effective["maxPods"]), (50, &json!(50)));
    assert_eq!(discover(&files).unwrap().unit.as_deref(), Some("node.service"));
    assert_eq!(discover(&node(&[("/etc/kubernetes/kubelet.conf", "kind: Config")])), None);
}

#[test]
fn spellings_of_one_value_compare_equal() {
    let cases = [
        ("kubeReserved.memory", json!("1024Mi"), json!("1Gi"), json!("1G")),
        ("reservedSystemCPUs", json!("1,0"), json!("0-1"), json!(0)),
        ("cpuManagerReconcilePeriod", json!("60s"), json!("1m0s"), json!("1ms")),
        ("enforceNodeAllocatable", json!(["none"]), json!([]), json!(["pods"])),
        ("cpuManagerPolicyOptions.full-pcpus-only", json!("false"), Value::Null, json!("1")),
    ];
    for (key, one, same, other) in cases {
        assert_eq!(comparable(key, &one), comparable(key, &same), "{key}");
        assert_ne!(comparable(key, &one), comparable(key, &other), "{key}");
    }
}

#[test]
fn the_hash_moves_only_when_a_restart_is_not_enough() {
    let base = json!({"cpuManagerPolicy": "static", "kubeReserved": {"cpu": "500m"}});
    let cases = [
        ("cpuManagerPolicy", json!("none"), true),
        ("reservedSystemCPUs", json!("1"), true),
        ("kubeReserved", json!({"cpu": "1100m"}), true),
        ("cpuManagerPolicyOptions", json!({"strict-cpu-reservation": "true"}), true),
        ("memoryManagerPolicy", json!("Static"), true),
        ("cgroupDriver", json!("systemd"), true),
        ("cgroupRoot", json!("/nested"), true),
        ("kubeReserved", json!({"cpu": "1", "memory": "1Gi"}), false),
        ("cgroupRoot", json!("/"), false),
        ("maxPods", json!(5), false),
    ];
    for (key, value, moves) in cases {
        let mut changed = base.clone();
        changed[key] = value;
        assert_eq!(restart_hash(&changed) != restart_hash(&base), moves, "{changed}");
    }
    assert_ne!(restart_hash(&json!({"cpuManagerPolicy": "vendors"})), restart_hash(&json!({})));
    assert_eq!(restart_hash(&base), "da52d7daf226c5f8", "tools have stored this value");
}
