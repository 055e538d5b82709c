//! What a spinning workload loses to a host that spins on every CPU, under `taskset`, under the
//! kubelet's static policy, under tuned's `cpu-partitioning` and under `--isolate host`.

use std::thread::sleep;
use std::time::Duration;

use cpuherd_model::CpuId;

use super::{Row, SETUP};
use crate::isolation::host::{SPIN, Spinners, service};
use crate::lab::{Lab, allowed};
use crate::shell::{read, sh, wait_until, write};

/// For the kernel's deferred work on whatever set the scene.
const WARM_UP: Duration = Duration::from_secs(3);
const SPAN: Duration = Duration::from_secs(30);

const KUBELET: &str = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n\
                       cpuManagerPolicy: static\nreservedSystemCPUs: '0'";
const POD: &str = "apiVersion: v1\nkind: Pod\nmetadata: {name: spin}\nspec:\n  hostNetwork: true\n  \
                   containers:\n  - name: main\n    image: localhost/busybox:lab\n    \
                   command: [sh, -c, 'sh -c \"$0\"; true', 'SPIN']\n    \
                   resources: {limits: {cpu: '1', memory: 64Mi}}";

/// Milliseconds on a CPU, milliseconds waiting for one, and involuntary switches.
fn counters(pid: u32) -> [f64; 3] {
    let (times, status) =
        (read(format!("/proc/{pid}/schedstat")), read(format!("/proc/{pid}/status")));
    let time = |at| times.split(' ').nth(at).unwrap().parse::<f64>().unwrap() / 1e6;
    let switches = status.lines().find_map(|line| line.strip_prefix("nonvoluntary_ctxt_switches:"));
    [time(0), time(1), switches.unwrap().trim().parse().unwrap()]
}

/// Everything spins only while it is measured, since the guest has few real cores.
fn measure(what: &str, pid: u32, host: &Spinners) -> [f64; 3] {
    wait_until("it is ready", || read(format!("/proc/{pid}/status")).contains("State:\tT"));
    assert_eq!(allowed(pid).len(), 1, "{what} did not pin it");
    sh(&format!("kill -CONT {pid}"));
    host.signal("CONT");
    sleep(WARM_UP);
    let before = counters(pid);
    sleep(SPAN);
    let after = counters(pid);
    host.signal("STOP");
    let [ran, waited, switches] = [0, 1, 2].map(|at| after[at] - before[at]);
    println!(
        "{what:16} CPU {}: ran {ran:6.0} ms, waited {waited:7.1} ms, {switches:5} involuntary switches",
        allowed(pid)
    );
    sh(&format!("kill -KILL {pid}"));
    [ran, waited, switches]
}

pub fn run() -> Vec<Row> {
    let lab = Lab::new(SETUP);
    let (host, command) = (Spinners::start(&lab), "sh /tmp/spin");
    let bound = service(&lab, "bound", "", &format!("taskset -c 1 {command}"));
    let taskset = measure("taskset", bound, &host);
    let isolated = lab.start_command("spin", "--cpus 1 --isolate host", command);
    let ours = measure("--isolate host", isolated, &host);
    // For comparison: `host` leaves interrupts and workqueues where they are.
    let alone = lab.start_command("alone", "--cpus 1 --isolate full", command);
    measure("--isolate full", alone, &host);

    // Only what it does without a reboot.
    write("/etc/tuned/cpu-partitioning-variables.conf", "isolated_cores=1\nno_balance_cores=1\n");
    sh("systemctl start tuned; tuned-adm profile cpu-partitioning");
    assert!(!allowed(1).contains(CpuId(1)), "tuned has not isolated its CPU");
    let shielded = service(&lab, "shielded", "", &format!("taskset -c 1 {command}"));
    let tuned = measure("tuned", shielded, &host);
    sh("tuned-adm off; systemctl stop tuned noise");
    let host = Spinners::start(&lab);

    write("/tmp/kubelet.yaml", KUBELET);
    // A container's first process cannot stop itself.
    write("/tmp/spin.yaml", &POD.replace("SPIN", &SPIN.replace("$$", "$$$$")));
    sh("node up /tmp/kubelet.yaml; node pod /tmp/spin.yaml");
    let processes = format!("{}/cgroup.procs", sh("node cgroup spin main"));
    wait_until("it has started", || read(&processes).lines().count() == 2);
    let in_pod = read(&processes).lines().map(|pid| pid.parse().unwrap()).max().unwrap();
    let kubelet = measure("static policy", in_pod, &host);

    std::mem::forget(lab);

    let mut rows = Vec::new();
    for (at, work, unit) in
        [(1, "--isolate host: run-queue wait", "ms"), (2, "  involuntary switches", "times")]
    {
        let peers = [
            ("taskset", taskset, Some(0.1)),
            ("static policy", kubelet, Some(0.1)),
            ("tuned", tuned, None),
        ];
        for (peer, theirs, limit) in peers {
            let (ours, theirs) = (ours[at], theirs[at]);
            rows.push(Row { work, peer, unit, ours, theirs, limit });
        }
    }
    rows
}
