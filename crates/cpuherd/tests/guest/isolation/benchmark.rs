//! `lab/test --benchmark isolation`: what a spinning workload loses to a host that spins on every
//! CPU, under `taskset`, under the kubelet's static policy and under `--isolate host`.

use std::process::ExitCode;
use std::thread::sleep;
use std::time::Duration;

use super::host::{SPIN, Spinners, service};
use crate::harness::{Driver, Hierarchy, Setup, booted_hierarchy};
use crate::lab::{Lab, allowed};
use crate::shell::{read, sh, wait_until, write};

const SPAN: Duration = Duration::from_secs(10);
const LIMIT: f64 = 0.1;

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

pub fn run() -> ExitCode {
    let Some(hierarchy @ Hierarchy::V2) = booted_hierarchy() else {
        eprintln!("this benchmark needs the guest: run lab/test --benchmark isolation");
        return ExitCode::from(2);
    };
    let lab = Lab::new(Setup { hierarchy, driver: Driver::Systemd });
    let (host, command) = (Spinners::start(&lab), "sh /tmp/spin");
    let bound = service(&lab, "bound", "", &format!("taskset -c 1 {command}"));
    let taskset = measure("taskset", bound, &host);
    let isolated = lab.start_command("spin", "--cpus 1 --isolate host", command);
    let [_, waited, switches] = measure("--isolate host", isolated, &host);
    // For comparison: `host` leaves the kernel's own threads where they are.
    let alone = lab.start_command("alone", "--cpus 1 --isolate full", command);
    measure("--isolate full", alone, &host);

    write("/tmp/kubelet.yaml", KUBELET);
    // A container's first process cannot stop itself.
    write("/tmp/spin.yaml", &POD.replace("SPIN", &SPIN.replace("$$", "$$$$")));
    sh("node up /tmp/kubelet.yaml; node pod /tmp/spin.yaml");
    let processes = format!("{}/cgroup.procs", sh("node cgroup spin main"));
    wait_until("it has started", || read(&processes).lines().count() == 2);
    let in_pod = read(&processes).lines().map(|pid| pid.parse().unwrap()).max().unwrap();
    let kubelet = measure("static policy", in_pod, &host);

    let mut worst = 0.0_f64;
    for (rival, [_, their_wait, their_switches]) in
        [("taskset", taskset), ("the static policy", kubelet)]
    {
        let ratios = [waited / their_wait, switches / their_switches];
        println!("against {rival}: {:.4} of the wait, {:.4} of the switches", ratios[0], ratios[1]);
        worst = ratios.into_iter().fold(worst, f64::max);
    }
    // The guest is about to be thrown away.
    std::mem::forget(lab);
    if worst <= LIMIT { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
