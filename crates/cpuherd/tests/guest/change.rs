//! Running workloads under changing hardware, and `cpuherd resize`.

use crate::harness::{Setup, Test, guest_test};
use crate::lab::{Lab, allowed, assert_has, cpus, set_online};
use crate::shell::{read, sh, wait_until};

pub fn tests() -> Vec<Test> {
    vec![
        guest_test!(an_owner_that_loses_a_cpu_gets_the_nearest_free_one),
        guest_test!(with_run_killed_the_next_command_reports_a_move),
        guest_test!(run_follows_a_resize),
        guest_test!(with_none_free_it_is_degraded_until_one_appears).core(),
        guest_test!(a_workload_is_resized_around_its_cpus),
    ]
}

fn an_owner_that_loses_a_cpu_gets_the_nearest_free_one(setup: Setup) {
    let lab = Lab::new(setup);
    lab.start_daemon();
    let pids = [
        lab.start("shared", ""),
        lab.start("pair", "--cpuset 2-3"),
        lab.start("single", "--cpuset 6"),
    ];
    let becomes = |expected: [&str; 3]| {
        wait_until(&format!("the CPUs are {expected:?}"), || {
            pids.map(allowed) == expected.map(cpus)
        })
    };
    set_online(6, false);
    becomes(["0-1,4-5", "2-3", "7"]);
    set_online(3, false);
    becomes(["0,4-5", "1-2", "7"]);
    set_online(3, true);
    set_online(6, true);
    becomes(["0,3-6", "1-2", "7"]);

    // `run` looks when hotplug has settled, and would not see a move there and back before that.
    let log = |name| read(format!("/var/log/cpuherd/{name}.log"));
    wait_until("its run has seen that", || log("single").contains("moves from CPU 6 to CPU 7"));

    // With no daemon, its `run` does the same.
    lab.stop_daemon();
    set_online(7, false);
    wait_until("it says so", || log("single").contains("single/main moves from CPU 7 to CPU 6"));
    assert!(!log("pair").contains("single"), "{}", log("pair"));
    assert_eq!(pids.map(allowed), ["0,3-5", "1-2", "6"].map(cpus));
    set_online(2, false);
    becomes(["0,4-5", "1,3", "6"]);
}

fn with_run_killed_the_next_command_reports_a_move(setup: Setup) {
    let lab = Lab::new(setup);
    let pid = lab.start("single", "--cpuset 6");
    sh(&format!("kill -9 $(ps -o ppid= -p {pid})"));
    wait_until("its pause process has left", || {
        sh("cat /proc/$(pgrep -x cpuherd-pause)/cgroup").contains("cpuherd-watcher-")
    });
    set_online(6, false);
    assert_has(&lab.cpuherd("run -- true").stderr, &["single/main moves from CPU 6 to CPU 7"]);
    assert_eq!(allowed(pid), cpus("7"));
    set_online(7, false);
    let reloaded = lab.cpuherd("reload");
    assert!(reloaded.stdout.starts_with("single/main moves from CPU 7"), "{reloaded:?}");
    assert_eq!(reloaded.stderr, "");
}

fn run_follows_a_resize(setup: Setup) {
    let lab = Lab::new(setup);
    lab.start("db", "--cpus 1");
    let says = |line| wait_until(line, || read("/var/log/cpuherd/db.log").contains(line));
    sh("cpuherd resize db --cpus 2");
    says("db/main moves from CPU 2 to CPUs 2-3");
    set_online(2, false);
    says("db/main moves from CPUs 2-3 to");
}

fn with_none_free_it_is_degraded_until_one_appears(setup: Setup) {
    let lab = Lab::new(setup);
    lab.start_daemon();
    let (big, small) = (lab.start("big", "--cpuset 1-6"), lab.start("small", "--cpuset 7"));
    let cgroup = lab.cgroup("small");
    let is_in_its_cpuset =
        || read(lab.file(&cgroup, "cpuset", "cgroup.procs")) == small.to_string();
    set_online(7, false);
    lab.await_log("small/main is degraded");
    wait_until("it is in the shared pool", || allowed(small) == cpus("0") && is_in_its_cpuset());
    let container = lab.container("small");
    assert_eq!(
        (container["exclusive"].as_bool(), container["degraded"].as_bool()),
        (Some(false), Some(true))
    );
    assert_eq!(lab.quota(&cgroup), Some(100_000));

    set_online(7, true);
    wait_until("it is whole again", || allowed(small) == cpus("7") && lab.quota(&cgroup).is_none());
    assert_eq!(allowed(big), cpus("1-6"));
    assert!(!lab.daemon_log().contains("cannot write"), "{}", lab.daemon_log());
}

fn a_workload_is_resized_around_its_cpus(setup: Setup) {
    let lab = Lab::new(setup);
    let shared = lab.start("shared", "");
    sh("rm -f /tmp/full; mkfifo /tmp/full");
    let pid = lab.start_command(
        "db",
        "--cpus 0.5 --memory 64Mi",
        "sh -c 'exec dd if=/dev/zero bs=32M 1<>/tmp/full'",
    );
    let cgroup = lab.cgroup("db");
    let levels = [cgroup.as_path(), cgroup.parent().unwrap()];
    let resize = |flags: &str| {
        sh(&format!("cpuherd resize db {flags}"));
        let own = allowed(pid);
        assert!(own == cpus("0-7") || allowed(shared) == &cpus("0-7") - &own, "{own}");
        (
            own,
            levels.map(|level| lab.quota(level)),
            levels.map(|level| read(lab.memory_limit(level))),
        )
    };
    let (two, quotas, _) = resize("--cpus 2");
    assert_eq!((two.len(), quotas), (2, [None; 2]));
    let (four, _, limits) = resize("--cpus 4 --memory 256Mi");
    assert!(four.len() == 4 && two.is_subset(&four), "{four}");
    assert_eq!(limits, ["268435456"; 2]);
    let (one, _, limits) = resize("--cpus 1 --memory 48Mi");
    assert!(one.len() == 1 && one.is_subset(&four), "{one}");
    assert_eq!(limits, ["50331648"; 2]);

    assert_eq!(lab.cpuherd("resize db --cpus 8").status, Some(1));
    assert_has(&lab.cpuherd("resize db --memory 16Mi").stderr, &["would kill it"]);
    assert_has(&sh("cpuherd resize db --cpus 3 --dry-run"), &["db/main moves from"]);
    assert_eq!(allowed(pid), one);
    let (all, quotas, _) = resize("--cpus 1.5");
    assert_eq!((all, quotas), (cpus("0-7"), [Some(150_000); 2]));
}
