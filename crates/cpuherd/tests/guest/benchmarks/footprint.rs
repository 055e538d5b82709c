//! The memory and the CPU time of the daemon with 250 pods, beside a kubelet's with none.
//!
//! The daemon has the chart's arguments, a real API server, and the chart's probes and scrapes. So
//! many shims do not fit in the guest: the pods have real cgroups and processes, and the test
//! runtime announces them.

use std::fs;
use std::os::unix::net::UnixListener;
use std::process::{Child, Command};
use std::thread::{self, sleep};
use std::time::Duration;

use cpuherd_fixtures::nri::{Proto, Runtime, container, pod, resources};
use serde_json::{Value, json};

use super::Row;
use crate::kubernetes::rig::{KUBELET_SETTINGS, api, await_that, daemon};
use crate::lab::allowed;
use crate::shell::{read, sh, wait_until, write};

const SOCKET: &str = "/tmp/nri.sock";
const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const PODS: usize = 250;
const PINNED: usize = 4;
/// For both to finish starting.
const SETTLING: Duration = Duration::from_secs(40);
/// Four of the daemon's sweeps, and two of the kubelet's slowest rounds.
const SPAN: Duration = Duration::from_mins(2);
/// Each page, and the seconds between two requests for it.
const POLLED: [(&str, u64); 3] = [("/readyz", 5), ("/healthz", 20), ("/metrics", 30)];

/// A pod's QoS cgroup, and its CPU request in millicores.
fn size(number: usize) -> (&'static str, u32) {
    match number % 3 {
        _ if number < PINNED => ("", 1000),
        0 => ("", 900),
        1 => ("/burstable", 50),
        _ => ("/besteffort", 0),
    }
}

/// About 5 kB as the API server sends it, like a Deployment's pod.
fn manifest(number: usize) -> Value {
    let (level, millis) = size(number);
    let amounts = json!({"cpu": format!("{millis}m"), "memory": "64Mi"});
    let resources = match level {
        "" => json!({"limits": amounts}),
        "/burstable" => json!({"requests": amounts}),
        _ => json!({}),
    };
    let env: Vec<_> = (0..30)
        .map(|n| json!({"name": format!("SETTING_{n}"), "value": "a usual value"}))
        .collect();
    let main = json!({"name": "main", "image": "server", "env": env, "resources": resources});
    let metadata = json!({"name": format!("{number:03}"), "labels": {"app": "server"}});
    json!({"metadata": metadata, "spec": {"nodeName": "lab", "containers": [main]}})
}

/// Creates a pod and starts its process. Gives that, and what a runtime would tell of it.
fn start_pod(number: usize) -> (u32, Proto, Proto) {
    let (status, created) =
        api::request("POST", "/api/v1/namespaces/default/pods", &manifest(number));
    assert_eq!(status, 201, "{created}");
    let uid = created["metadata"]["uid"].as_str().unwrap();
    let (level, millis) = size(number);
    let (name, asked) = (format!("{number:03}"), resources(millis.into(), 1 << 26, ""));
    let cgroup = format!("/kubepods{level}/pod{uid}");
    let folder = format!("/sys/fs/cgroup{cgroup}");
    fs::create_dir_all(format!("{folder}/{name}")).unwrap();
    write(format!("{folder}/cgroup.subtree_control"), "+cpuset +cpu");
    let process = Command::new("sleep").arg("99999").spawn().unwrap().id();
    write(format!("{folder}/{name}/cgroup.procs"), &process.to_string());
    // The last value of a field is the one that counts.
    let sandbox = pod(&name, &cgroup, &asked).with(3, uid);
    (process, sandbox, container(&name, &name, "main", &asked))
}

/// Answers the daemon's connection, and each resync that it takes.
fn be_the_runtime(pods: Vec<Proto>, containers: Vec<Proto>) {
    let listener = UnixListener::bind(SOCKET).unwrap();
    thread::spawn(move || {
        let mut kept = Vec::new();
        loop {
            let mut runtime = Runtime::accept(&listener);
            runtime.configure();
            runtime.synchronize(&pods, &containers, PODS);
            kept.push(runtime);
        }
    });
}

fn cpu_milliseconds(pid: u32) -> f64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let times = threads.map(|thread| read(thread.path().join("schedstat")));
    times.map(|line| line.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e6).sum()
}

fn mebibytes(pid: u32, field: &str) -> f64 {
    let status = read(format!("/proc/{pid}/status"));
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
}

/// The CPU time that a process takes while `wait` runs.
fn cpu_during(pid: u32, wait: impl FnOnce()) -> f64 {
    let before = cpu_milliseconds(pid);
    wait();
    cpu_milliseconds(pid) - before
}

fn idle_cpu(pid: u32) -> f64 {
    sleep(SETTLING);
    cpu_during(pid, || sleep(SPAN))
}

fn peak_memory(pid: u32) -> f64 {
    let [peak, own, mapped] = ["VmHWM:", "RssAnon:", "RssFile:"].map(|field| mebibytes(pid, field));
    println!("peak {peak:.1} MiB; at rest {own:.1} of heap and stacks, {mapped:.1} of mapped code");
    peak
}

fn probe_and_scrape() {
    for second in 0..SPAN.as_secs() {
        for (page, _) in POLLED.iter().filter(|(_, period)| second % period == 0) {
            assert_eq!(daemon::get(page).unwrap().0, 200, "{page}");
        }
        sleep(Duration::from_secs(1));
    }
}

/// As in the chart's pod: the node under `/host`, and a service account.
fn start_daemon() -> Child {
    sh(&format!(
        "mkdir -p {SERVICE_ACCOUNT} /host; cd {SERVICE_ACCOUNT}
         cp /etc/kubernetes/ca.crt .; printf lab >token; printf kube-system >namespace"
    ));
    let script = format!(
        "mount --rbind / /host; exec cpuherd daemon --nri --root=/host --listen=127.0.0.1:9773 \
         --nri-socket=/host{SOCKET}"
    );
    Command::new("unshare")
        .args(["--mount", "sh", "-ec", &script])
        .env("NODE_NAME", "lab")
        .envs([("KUBERNETES_SERVICE_HOST", "127.0.0.1"), ("KUBERNETES_SERVICE_PORT", "6443")])
        .spawn()
        .unwrap()
}

/// Peak memory, idle CPU time, and CPU time under probes and scrapes.
fn measure_daemon() -> [f64; 3] {
    sh("node containerd; node apiserver; systemctl stop lab-containerd
        cd /sys/fs/cgroup; mkdir -p kubepods/{burstable,besteffort}
        systemd-run -q -u controllers -p Delegate=yes sleep 99999
        echo +cpuset +cpu | tee {.,kubepods,kubepods/*/}/cgroup.subtree_control");
    api::create("/api/v1/nodes", &json!({"metadata": {"name": "lab"}}));
    let (processes, pods, containers): (Vec<_>, Vec<_>, Vec<_>) =
        (0..PODS).map(start_pod).collect();
    be_the_runtime(pods, containers);
    let mut daemon = start_daemon();
    wait_until("four pods are pinned, and the rest have left their CPUs", || {
        let mut counts = processes.iter().map(|&pid| allowed(pid).len());
        counts.by_ref().take(PINNED).all(|count| count == 1) && counts.all(|count| count == 4)
    });
    await_that("the cluster has been told", || api::condition()["reason"] == "Enforcing");
    let pid = daemon.id();
    let (idle, polled) = (idle_cpu(pid), cpu_during(pid, probe_and_scrape));
    let peak = peak_memory(pid);
    daemon.kill().unwrap();
    daemon.wait().unwrap();
    sh("echo 1 >/sys/fs/cgroup/kubepods/cgroup.kill; sleep 5; node down");
    [peak, idle, polled]
}

/// It has no API server and nobody scrapes it, which both count in its favour.
fn measure_kubelet() -> [f64; 3] {
    write("/tmp/kubelet.yaml", &KUBELET_SETTINGS.replace("cpuManagerReconcilePeriod: 3s", ""));
    // With Go's own share of garbage, and not the lab's generous one.
    sh("GOGC=100 node up /tmp/kubelet.yaml");
    let pid = sh("pgrep -x kubelet").parse().unwrap();
    let idle = idle_cpu(pid);
    [peak_memory(pid), idle, idle]
}

pub fn run() -> Vec<Row> {
    let (ours, theirs) = (measure_daemon(), measure_kubelet());
    let row = |at: usize, work, unit, limit| Row {
        work,
        peer: "kubelet, no pods",
        unit,
        ours: ours[at],
        theirs: theirs[at],
        limit,
    };
    vec![
        row(0, "daemon, 250 pods: peak memory", "MiB", Some(1.0 / 3.0)),
        row(1, "  CPU time in 2 idle minutes", "ms", Some(0.05)),
        row(2, "  with probes and scrapes", "ms", None),
    ]
}
