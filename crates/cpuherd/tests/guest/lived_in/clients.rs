//! A command whose work runs elsewhere is refused, and the line that is printed in its place works.

use super::services::{self, IMAGE};
use crate::harness::{Hierarchy, Setup, Test, guest_test};
use crate::lab::{Lab, assert_has};
use crate::shell::{sh, write};

pub fn tests() -> Vec<Test> {
    let tests = [
        guest_test!(docker_is_refused_and_its_own_flags_work),
        guest_test!(podman_and_systemd_run_are_refused_and_get_exclusive_cpus_another_way),
        guest_test!(work_that_leaves_from_a_script_is_named),
    ];
    tests.into_iter().map(|test| test.on(&[Hierarchy::V2])).collect()
}

/// Returns what the line that `run` prints in place of `client` prints, with `probe` as its work.
#[track_caller]
fn instead(lab: &Lab, client: &str, probe: &str) -> String {
    let refused =
        lab.cpuherd(&format!("run --cpuset 6-7 --memory 256Mi -- {client} sh -c '{probe}'"));
    assert_eq!((refused.status, &*refused.stdout), (Some(125), ""), "{}", refused.stderr);
    assert!(!refused.stderr.contains(" gets "), "{}", refused.stderr);
    sh(refused.stderr.lines().last().unwrap())
}

const CPUS: &str = "grep Cpus_allowed_list /proc/self/status | cut -f2";

fn docker_is_refused_and_its_own_flags_work(setup: Setup) {
    let lab = Lab::new(setup);
    services::docker(&lab);
    let probe = format!("{CPUS}; cat /sys/fs/cgroup/memory.max");
    assert_eq!(instead(&lab, &format!("docker run --rm {IMAGE}"), &probe), "6-7\n268435456");

    let id = sh(&format!("docker run -d --cpuset-cpus 2-3 {IMAGE} sleep 9999"));
    assert_eq!(sh(&format!("cpuherd run -q --cpus 2 -- sh -c '{CPUS}'")), "4-5");
    assert_has(&sh("cpuherd status"), &[&format!("container {}", &id[..12])]);
}

fn podman_and_systemd_run_are_refused_and_get_exclusive_cpus_another_way(setup: Setup) {
    let lab = Lab::new(setup);
    services::podman(&lab);
    let of_init = "grep -hs Cpus_allowed_list /host/1/status /proc/1/status | head -n 1 | cut -f2";
    let probe = format!("{CPUS}; {of_init}");
    let in_hosts_pids = format!("podman run --rm --network none --pid host {IMAGE}");
    assert_eq!(instead(&lab, &in_hosts_pids, &probe), "6-7\n0-7");
    let podman = format!("podman run --rm --network none -v /proc:/host {IMAGE}");
    for client in [&podman, "systemd-run -q --pipe", "env A=1 systemd-run -q --scope"] {
        assert_eq!(instead(&lab, client, &probe), "6-7\n0-5", "{client}");
    }
}

fn work_that_leaves_from_a_script_is_named(setup: Setup) {
    let lab = Lab::new(setup);
    lab.afterwards("rm /tmp/script /tmp/said");
    let wait = "sh -c 'for _ in $(seq 600); do grep -q \"was granted\" /tmp/said && exit; sleep 0.1; done'";
    let cases = [
        ("systemd-run -q --wait", "script has called systemd-run, whose work runs elsewhere"),
        (
            "echo $$ >/sys/fs/cgroup/system.slice/lab-cmd.service/cgroup.procs;",
            "script has moved itself",
        ),
    ];
    for (start, expected) in cases {
        write("/tmp/script", &format!("#!/bin/sh\n{start} {wait}\n"));
        let said = sh(
            "chmod +x /tmp/script; cpuherd run --cpus 1 -- /tmp/script 2>/tmp/said; cat /tmp/said",
        );
        assert_has(&said, &[expected]);
    }
}
