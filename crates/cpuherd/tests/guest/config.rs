//! `config` against what the real systemd passes and the real kubelet reports at `/configz`.

use crate::harness::{Driver, Hierarchy, Setup, Test, guest_test};
use crate::shell::{Done, sh, try_sh, wait_until, write};

const HEADER: &str = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n";
const UNIT: &str = "/etc/systemd/system/kubelet.service";

pub fn tests() -> Vec<Test> {
    let test = guest_test!(the_merge_is_the_real_kubelets);
    vec![test.on(&[Hierarchy::V2]).with(&[Driver::Systemd]).long()]
}

/// Leaves no kubelet behind for other tests, however this one ends.
struct Cleanup;

impl Drop for Cleanup {
    fn drop(&mut self) {
        try_sh(&format!("node down; rm -rf {UNIT} {UNIT}.d /etc/merge; systemctl daemon-reload"));
    }
}

fn the_merge_is_the_real_kubelets(_: Setup) {
    let _cleanup = Cleanup;
    sh("node up");
    let mut differences = disagreements("a transient unit");

    sh(&format!(
        "systemctl stop lab-kubelet; rm /var/lib/kubelet/*_state; mkdir -p {UNIT}.d /etc/merge/d/20
         cp /etc/kubernetes/kubelet.yaml /etc/merge/d/00.conf"
    ));
    let settings =
        |path: &str, text: &str| write(format!("/etc/merge/{path}"), &[HEADER, text].concat());
    settings(
        "main",
        "enforceNodeAllocatable: []\nkubeReserved: {cpu: 100m, memory: 100Mi, pid: '50'}\n\
         systemReserved: {pid: '70'}\nfeatureGates: {CPUManagerPolicyAlphaOptions: true}\n\
         maxPods: 0\ncpuCFSQuota: no\n",
    );
    settings("d/20/a.conf", "kubeReserved: {memory: 200Mi, pid: null}\npodsPerCore: 7\n");
    settings("d/20.conf", "evictionHard: {nodefs.available: 1%}\npodsPerCore: 8\n");
    settings("d/30.yaml", "podsPerCore: 9\n");
    write(
        "/etc/merge/env",
        "MORE=--system-reserved cpu=1 --system_reserved='memory=64Mi' \\\n  --pod-max-pids 999 \\\r\n --max-pods 4\r\n\
         export MORE=--max-pods=5\nPOLICY=\"static\"\n",
    );
    write(UNIT, "[Service]\nExecStart=/bin/false\nEnvironment=POLICY=none\n");
    let start = |files: &str| {
        let service = format!(
            "[Service]\nEnvironmentFile=/etc/merge/env\nEnvironmentFile=-/absent\nExecStart=\n\
             ExecStart={} {files} \\\n# --max-pods=6 \\\n  $MORE $UNSET \
             --cpu-manager-policy=${{POLICY}} --feature-gates=MemoryQoS=false\n",
            sh("command -v kubelet")
        );
        write(format!("{UNIT}.d/10.conf"), &service);
        sh("systemctl daemon-reload; systemctl restart kubelet");
    };
    start("--config /etc/merge/main --config-dir /etc/merge/d");
    differences += &disagreements("a file, drop-ins and flags");
    start("--config-dir /etc/merge/d");
    differences += &disagreements("drop-ins and flags with no file");
    assert!(differences.is_empty(), "{differences}");

    sh("sed -i s/999/500/ /etc/merge/env; sed -i 's/Core: 8/Core: 6/' /etc/merge/d/20.conf");
    let changed = try_sh("cpuherd config");
    assert_eq!(changed.status, Some(1), "{changed:?}");
    let has_row =
        |row: [&str; 3]| changed.stdout.lines().any(|line| line.split_whitespace().eq(row));
    assert!(has_row(["podPidsLimit", "999", "500"]), "{}", changed.stdout);
    assert!(
        changed.stdout.contains("/etc/merge/d/20.conf was written after"),
        "{}",
        changed.stdout
    );
}

/// What `config` prints, where it does not find that the kubelet and its files agree.
fn disagreements(case: &str) -> String {
    wait_until("the kubelet serves", || {
        let is_up = try_sh("sleep 1; pidof kubelet").status == Some(0);
        assert!(is_up, "{case}: {}", sh("journalctl -u kubelet -n 5 --no-pager"));
        try_sh("curl -fsk https://127.0.0.1:10250/configz >/tmp/configz.json").status == Some(0)
    });
    let disagreement = |command| {
        let Done { status, stdout, stderr } = try_sh(command);
        let agrees =
            status == Some(0) && stdout.contains("agree") && !stdout.contains("written after");
        (!agrees).then(|| format!("{case}: {command}\n{stdout}\n{stderr}\n"))
    };
    let commands = ["cpuherd config / /tmp/configz.json", "cpuherd config --all"];
    commands.into_iter().filter_map(disagreement).collect()
}
