//! The memory and the idle CPU time of the daemon with 250 pods, beside a kubelet's with none.
//!
//! So many shims do not fit in the guest. The pods have real cgroups and processes, and the test
//! runtime announces them.

use std::fs;
use std::os::unix::net::UnixListener;
use std::process::Command;
use std::thread::{self, sleep};
use std::time::Duration;

use cpuherd_fixtures::nri::{Proto, Runtime, container, pod, resources};

use super::Row;
use crate::kubernetes::rig::KUBELET_SETTINGS;
use crate::lab::allowed;
use crate::shell::{read, sh, wait_until, write};

const SOCKET: &str = "/tmp/nri.sock";
const PODS: usize = 250;
const PINNED: usize = 4;
/// For both to finish starting.
const SETTLING: Duration = Duration::from_secs(40);
/// Four of the daemon's sweeps, and two of the kubelet's slowest rounds.
const SPAN: Duration = Duration::from_mins(2);

/// Starts a pod's process in its cgroups. Gives that, and what a runtime would tell of it.
fn start_pod(number: usize) -> (u32, Proto, Proto) {
    let (level, millis) = match number % 3 {
        _ if number < PINNED => ("", 1000),
        0 => ("", 900),
        1 => ("/burstable", 50),
        _ => ("/besteffort", 0),
    };
    let (name, asked) = (format!("{number:03}"), resources(millis, 1 << 26, ""));
    let cgroup = format!("/kubepods{level}/pod{name}");
    let folder = format!("/sys/fs/cgroup{cgroup}");
    fs::create_dir_all(format!("{folder}/{name}")).unwrap();
    write(format!("{folder}/cgroup.subtree_control"), "+cpuset +cpu");
    let process = Command::new("sleep").arg("99999").spawn().unwrap().id();
    write(format!("{folder}/{name}/cgroup.procs"), &process.to_string());
    (process, pod(&name, &cgroup, &asked), container(&name, &name, "main", &asked))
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

fn at_rest(pid: u32) -> [f64; 2] {
    sleep(SETTLING);
    let before = cpu_milliseconds(pid);
    sleep(SPAN);
    let [peak, own, mapped] = ["VmHWM:", "RssAnon:", "RssFile:"].map(|field| mebibytes(pid, field));
    println!("peak {peak:.1} MiB; at rest {own:.1} of heap and stacks, {mapped:.1} of mapped code");
    [peak, cpu_milliseconds(pid) - before]
}

fn daemon() -> [f64; 2] {
    sh("cd /sys/fs/cgroup; mkdir -p kubepods/{burstable,besteffort}
        systemd-run -q -u controllers -p Delegate=yes sleep 99999
        echo +cpuset +cpu | tee {.,kubepods,kubepods/*/}/cgroup.subtree_control");
    let (processes, pods, containers): (Vec<_>, Vec<_>, Vec<_>) =
        (0..PODS).map(start_pod).collect();
    be_the_runtime(pods, containers);
    let arguments = ["daemon", "--nri", "--nri-socket", SOCKET, "--listen", "127.0.0.1:9773"];
    let mut daemon = Command::new("cpuherd").args(arguments).spawn().unwrap();
    wait_until("four pods are pinned, and the rest have left their CPUs", || {
        let mut counts = processes.iter().map(|&pid| allowed(pid).len());
        counts.by_ref().take(PINNED).all(|count| count == 1) && counts.all(|count| count == 4)
    });
    let figures = at_rest(daemon.id());
    daemon.kill().unwrap();
    daemon.wait().unwrap();
    sh(
        "cd /sys/fs/cgroup; echo 1 >kubepods/cgroup.kill; sleep 5; find kubepods -depth -type d -delete",
    );
    figures
}

fn kubelet() -> [f64; 2] {
    write("/tmp/kubelet.yaml", &KUBELET_SETTINGS.replace("cpuManagerReconcilePeriod: 3s", ""));
    // With Go's own share of garbage, and not the lab's generous one.
    sh("GOGC=100 node up /tmp/kubelet.yaml");
    at_rest(sh("pgrep -x kubelet").parse().unwrap())
}

pub fn run() -> Vec<Row> {
    let (ours, theirs) = (daemon(), kubelet());
    let row = |at: usize, work, unit, limit| Row {
        work,
        peer: "kubelet, no pods",
        unit,
        ours: ours[at],
        theirs: theirs[at],
        limit: Some(limit),
    };
    vec![
        row(0, "daemon, 250 pods: peak memory", "MiB", 0.2),
        row(1, "  CPU time in 2 idle minutes", "ms", 0.05),
    ]
}
