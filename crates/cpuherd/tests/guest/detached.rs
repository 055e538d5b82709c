//! `wait`, `logs` and `exec`.

use crate::harness::{Driver, Setup, Test, guest_test};
use crate::lab::{Lab, assert_has};
use crate::shell::{sh, try_sh};

pub fn tests() -> Vec<Test> {
    vec![
        guest_test!(wait_and_logs_answer_during_and_after_a_workload).with(&[Driver::Systemd]),
        guest_test!(exec_runs_on_the_cpus_of_a_sleeping_workload).core(),
    ]
}

fn wait_and_logs_answer_during_and_after_a_workload(setup: Setup) {
    let lab = Lab::new(setup);
    let start = "cpuherd run -q -d --name job --cpus 1 --";
    sh("rm -rf /var/log/cpuherd");
    sh(&format!("umask 077; {start} sh -c 'echo one; sleep 1; echo two >&2; exit 7'"));
    assert_eq!(sh("cpuherd logs -f job"), "one\ntwo");
    assert_eq!(lab.cpuherd("wait job").status, Some(7));
    lab.assert_nothing_is_left();
    assert_eq!(try_sh("setpriv --reuid 65534 cpuherd wait job").status, Some(7));
    assert_eq!(sh("cpuherd logs job"), "one\ntwo");

    let truncating =
        "echo earlier; until [ -s /tmp/followed ]; do sleep 0.1; done; echo new >/dev/stdout";
    sh(&format!("rm -f /tmp/followed; {start} sh -c '{truncating}'"));
    assert_eq!(sh("cpuherd logs -f job >/tmp/followed; cat /tmp/followed"), "earlier\nnew");

    // The unit that started it has ended by the time that it does.
    sh(&format!("systemd-run -q --wait {start} sleep 9999"));
    let stopped = try_sh("(sleep 0.5; cpuherd stop job) & cpuherd wait job -o json");
    assert_eq!(stopped.status, Some(143), "{stopped:?}");
    assert_has(&stopped.stdout, &["\"exitStatus\": 143"]);
    assert_eq!(sh("cpuherd logs job"), "");
    sh(&format!("{start} sleep 9999 &>/tmp/job.out"));
    assert_has(&lab.cpuherd("logs job").stderr, &["was redirected"]);
    sh("cpuherd stop job; cpuherd run --name job -- true");
    assert_has(&lab.cpuherd("wait job").stderr, &["no workload is named"]);

    let pid = lab.start_command("job", "", "sleep 2");
    let unknown = try_sh(&format!("kill -9 $(ps -o ppid= -p {pid}); cpuherd wait job"));
    assert_eq!(unknown.status, Some(125));
    assert_has(&unknown.stderr, &["has ended", "its `run` was killed"]);
    for command in ["wait absent", "logs ../../../etc/passwd", "exec absent -- true"] {
        assert_has(&lab.cpuherd(command).stderr, &["no workload is named"]);
    }
}

fn exec_runs_on_the_cpus_of_a_sleeping_workload(setup: Setup) {
    let lab = Lab::new(setup);
    let pid = lab.start_command("shield", "--cpuset 6-7 --memory 64Mi", "sleep infinity");
    let probe = "id -un; echo $CPUHERD_EXCLUSIVE_CPUS $A; grep Cpus_allowed_list /proc/self/status";
    assert_eq!(
        sh(&format!("taskset -c 0 cpuherd exec shield --user tester -E A=b -- sh -c '{probe}'")),
        "tester\n6-7 b\nCpus_allowed_list:\t6-7"
    );
    let cgroups = |of: &str| sh(&format!("{of} | grep -E '^0::/cpuherd|cpuset|memory|pids'"));
    assert_eq!(
        cgroups("cpuherd exec shield -- cat /proc/self/cgroup"),
        cgroups(&format!("cat /proc/{pid}/cgroup"))
    );
    assert_eq!(lab.cpuherd("exec shield -- sh -c 'exit 3'").status, Some(3));
    assert_eq!(lab.cpuherd("exec shield -- absent").status, Some(127));
    let ended = try_sh(
        "(sleep 1; cpuherd stop shield) & cpuherd exec shield -- sleep 9999 || echo $?; wait",
    );
    assert_eq!(ended.stdout, "143");
}
