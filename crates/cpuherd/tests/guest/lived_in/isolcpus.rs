//! `isolcpus=6,7` holds for the host during a run and after it.

use super::record::HostRecord;
use crate::harness::{Setup, Test, guest_test};
use crate::isolation::host::{intruders, service};
use crate::lab::{Lab, allowed, cpus};
use crate::shell::{sh, wait_until};

pub fn tests() -> Vec<Test> {
    vec![guest_test!(the_host_stays_off_the_cpus_of_isolcpus).core().under_isolcpus()]
}

fn the_host_stays_off_the_cpus_of_isolcpus(setup: Setup) {
    let lab = Lab::new(setup);
    let housekeeping = cpus("0-5");
    let started = |name: &str, flags: &str| {
        service(&lab, name, &format!("-p Type=exec {flags}"), "sleep 9999")
    };
    let (bound, polling) =
        (started("bound", "-p CPUAffinity=3"), started("poll", "-p CPUAffinity=7"));
    let is_quiet = |owner: u32| {
        let mut others = intruders(&cpus("6-7"), owner);
        // The pause process sleeps in the workload's own cgroup.
        others.retain(|one| {
            !one.contains(&format!("({polling})")) && !one.starts_with("cpuherd-pause")
        });
        assert_eq!(others, [""; 0]);
    };
    is_quiet(0);
    let before = HostRecord::take();

    for flags in ["--cpus 0.5", "--cpus 2 --isolate workloads", "--cpus 2"] {
        sh(&format!("cpuherd run {flags} -- true"));
        assert_eq!(allowed(1), housekeeping, "{flags}");
        is_quiet(0);
    }
    let alone = lab.start("alone", "--cpuset 2-3");
    assert_eq!([alone, 1, bound].map(allowed), ["2-3", "0-1,4-5", "0-1,4-5"].map(cpus));
    is_quiet(0);
    sh("cpuherd stop alone");
    assert_eq!([1, bound].map(allowed), [housekeeping.clone(), cpus("3")]);
    let one = lab.start("one", "--cpus 1");
    assert_eq!([one, 1].map(allowed), [cpus("6"), housekeeping.clone()]);
    let db = lab.start("db", "--cpuset 2-3");
    let late = started("late", "");
    wait_until("it is confined", || allowed(late) == cpus("0-1,4-5"));
    assert_eq!([db, 1, bound, polling].map(allowed), ["2-3", "0-1,4-5", "0-1,4-5", "7"].map(cpus));
    is_quiet(one);
    sh("cpuherd stop --all");
    assert_eq!([late, started("later", "")].map(allowed), [housekeeping.clone(), housekeeping]);
    is_quiet(0);
    before.assert_same();
}
