//! The places where a first run starts: without root, with read-only cgroups, or on one CPU.

use crate::harness::{Driver, Setup, Test, guest_test};
use crate::lab::{Lab, assert_has, cpus, set_online};
use crate::shell::{Done, sh, try_sh};

const SHOW_CPUS: &str = "grep Cpus_allowed_list /proc/self/status";
const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";

pub fn tests() -> Vec<Test> {
    let tests =
        [guest_test!(without_root), guest_test!(with_read_only_cgroups), guest_test!(on_one_cpu)];
    tests.into_iter().map(|test| test.with(&[Driver::Systemd])).collect()
}

/// Runs the main job both ways, and returns the refusal and the CPUs that best effort gave.
#[track_caller]
fn both_ways(run: impl Fn(&str) -> Done) -> (String, cpuherd_model::CpuSet) {
    let refused = run(&format!("cpuherd run --cpus 1 --memory 256Mi -- {SHOW_CPUS}"));
    assert_eq!((refused.status, refused.stdout.as_str()), (Some(125), ""), "{}", refused.stderr);
    assert_has(&refused.stderr, &["--best-effort"]);
    let anyway = run(&format!("cpuherd run --best-effort --cpus 1 --memory 256Mi -- {SHOW_CPUS}"));
    assert_eq!(anyway.status, Some(0), "{}", anyway.stderr);
    assert_has(&anyway.stderr, &["Not enforced: keeping others off its CPUs; the memory limit"]);
    (refused.stderr, cpus(anyway.stdout.trim_start_matches("Cpus_allowed_list:")))
}

fn without_root(setup: Setup) {
    let lab = Lab::new(setup);
    sh("umask 077; cpuherd run --name db --cpuset 1-5 --detach -- sleep 9999 >/dev/null");
    let (refusal, given) = both_ways(|command| try_sh(&format!("{AS_NOBODY} {command}")));
    let line = format!("sudo /usr/local/bin/cpuherd run --cpus 1 --memory 256Mi -- {SHOW_CPUS}\n");
    assert_has(&refusal, &["needs root", &line]);
    assert!(given.len() == 1 && given.is_subset(&cpus("6-7")), "{given}");

    let status: serde_json::Value =
        serde_json::from_str(&sh(&format!("{AS_NOBODY} cpuherd status -o json"))).unwrap();
    assert_eq!(status, lab.status());
    assert_has(&sh(&format!("{AS_NOBODY} cpuherd topology")), &["8 CPUs, 4 cores"]);
    for command in ["stop db", "reset --yes", "resize db --cpus 1", "reload", "daemon"] {
        assert_has(&try_sh(&format!("{AS_NOBODY} cpuherd {command}")).stderr, &["needs root"]);
    }
    let lock = lab.file("/.cpuherd-lock".as_ref(), "cpuset", "");
    assert!(lock.exists());
    assert_has(
        &try_sh(&format!("{AS_NOBODY} flock -n {} true", lock.display())).stderr,
        &["Permission denied"],
    );
}

fn with_read_only_cgroups(setup: Setup) {
    let _lab = Lab::new(setup);
    let seal = "for point in $(findmnt -rno TARGET -t cgroup,cgroup2); do mount -o remount,bind,ro $point; done";
    let inside = |command: &str| {
        try_sh(&format!(
            "unshare -m sh -ec '{seal}; mount -t tmpfs none /run; mount -t tmpfs none /etc/cpuherd; {command}'"
        ))
    };
    let (refusal, given) = both_ways(inside);
    assert_has(
        &refusal,
        &[
            "mounted read-only",
            "docker run --privileged --cgroupns=private",
            "cpuherd run --cpus 1",
        ],
    );
    assert_eq!(given.len(), 1);
    assert_has(&inside("cpuherd status").stdout, &["No workload is running"]);
}

fn on_one_cpu(setup: Setup) {
    let lab = Lab::new(setup);
    (1..8).for_each(|cpu| set_online(cpu, false));
    let (refusal, given) = both_ways(try_sh);
    assert_has(&refusal, &["only CPU 0", "--cpus 0.5"]);
    assert_eq!(given, cpus("0"));
    lab.start("share", "--cpus 0.5 --memory 64Mi");
    assert_eq!(lab.quota(&lab.cgroup("share")), Some(50_000));
}
