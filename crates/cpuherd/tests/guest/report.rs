//! `run --report`, and `audit` of what is not pinned or only wakes itself.

use serde_json::Value;

use crate::harness::{Driver, Hierarchy, Setup, Test, guest_test};
use crate::isolation::host::service;
use crate::lab::{Lab, assert_has};
use crate::shell::{read, sh, try_sh, wait_until, write};

const FILE: &str = "/tmp/report.json";
/// It spins for a second.
const WORK: &str = "timeout 1 sh -c 'while :; do :; done'";
const SPIN: &str = "sh -c 'while :; do :; done'";

pub fn tests() -> Vec<Test> {
    let tests = [
        guest_test!(a_report_has_the_grant_or_the_refusal_and_what_was_used).core(),
        guest_test!(a_report_overwrites_no_log_and_follows_no_other_users_link)
            .on(&[Hierarchy::V2]),
        guest_test!(a_report_does_not_blame_a_pods_init_container).on(&[Hierarchy::V2]),
        guest_test!(each_disturbance_is_named_in_a_report),
        guest_test!(audit_explains_throttling_in_the_shared_pool),
        guest_test!(a_servers_own_wake_ups_are_no_fault).on(&[Hierarchy::V2]).long(),
    ];
    tests.into_iter().map(|test| test.with(&[Driver::Systemd])).collect()
}

pub fn report_of(rest: &str) -> Value {
    let done = try_sh(&format!("exec cpuherd run -q --name job --report {FILE} {rest}"));
    let report: Value = serde_json::from_str(&read(FILE)).unwrap_or_else(|_| panic!("{done:?}"));
    assert_eq!(report["exitStatus"].as_i64(), done.status.map(i64::from), "{report:#}");
    report
}

/// The codes of the findings that are more than information.
pub fn blamed(report: &Value) -> Vec<&str> {
    let findings = report["findings"].as_array().unwrap().iter();
    let harmful = findings.filter(|one| one["severity"] != "info" && one["basis"] != "potential");
    harmful.map(|one| one["code"].as_str().unwrap()).collect()
}

pub fn quiet_run(isolation: &str) -> Value {
    report_of(&format!("--cpuset 6-7 --isolate {isolation} -- {WORK}"))
}

/// The findings for which [`disturbed_runs`] can plant a cause.
pub const DISTURBANCES: [&str; 5] =
    ["foreign-threads-ran", "sibling-busy", "irqs-routed", "quota-throttled", "memory-remote"];

pub fn disturbed_runs(lab: &Lab, code: &str, count: usize) -> Vec<Value> {
    let rival = |cpu, command| service(lab, "rival", "", &format!("taskset -c {cpu} {command}"));
    let quota = lab.by_version(
        "echo 20000 >/sys/fs/cgroup/cpu$(sed -n s/.*:cpu,.*://p /proc/self/cgroup)/../cpu.cfs_quota_us",
        "echo 20000 >/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/../cpu.max",
    );
    let irqs = "grep -e -requests /proc/interrupts | cut -d: -f1";
    let route = |list| {
        format!("for irq in $({irqs}); do echo {list} >/proc/irq/$irq/smp_affinity_list; done")
    };
    let rest = match code {
        "foreign-threads-ran" => {
            rival(6, SPIN);
            format!("--isolate workloads -- {WORK}")
        }
        "sibling-busy" => {
            rival(7, SPIN);
            format!("-- {WORK}")
        }
        "irqs-routed" => {
            rival(1, "sh -c 'while :; do : </run/job/cmd; done'");
            sh(&route("6"));
            format!("-- {WORK}")
        }
        "quota-throttled" => {
            write("/tmp/throttled", &format!("{quota}; {WORK}"));
            "-- sh /tmp/throttled".to_owned()
        }
        _ => "-- numactl --membind 0 timeout 1 dd if=/dev/zero of=/dev/null bs=40M".to_owned(),
    };
    let reports = (0..count).map(|_| report_of(&format!("--cpuset 6 {rest}"))).collect();
    try_sh(&format!("{}; systemctl stop rival", route("0-7")));
    reports
}

fn a_report_has_the_grant_or_the_refusal_and_what_was_used(setup: Setup) {
    let lab = Lab::new(setup);
    let command = "sh -c 'dd if=/dev/zero of=/dev/null bs=32M count=1; sleep 0.5; exit 3'";
    let report = report_of(&format!("--cpuset 6-7 --memory 128Mi -- {command}"));
    let number = |key: &str| report[key].as_f64().unwrap();
    assert_eq!((&report["admitted"], &report["exitStatus"]), (&true.into(), &3.into()));
    assert_eq!(report["containers"]["main"]["cpus"], "6-7");
    assert!(number("wallSeconds") >= 0.5 && number("cpuSeconds") > 0.0, "{report:#}");
    assert!((32e6..128e6).contains(&number("peakMemoryBytes")), "{report:#}");
    assert!(
        report["verdict"] != "unknown" && number("seconds") >= number("wallSeconds"),
        "{report:#}"
    );
    assert_eq!(report_of("--cpus 0.5 -- true")["verdict"], "exposed");
    assert_eq!(report_of("-- sh -c 'kill -9 $$'")["signal"], 9);

    let refused = report_of("--cpus 8 -- true");
    assert_eq!((&refused["admitted"], &refused["exitStatus"]), (&false.into(), &125.into()));
    assert!(refused["reason"].is_string() && refused["message"].is_string(), "{refused:#}");
    assert_eq!(report_of("--user absent -- true")["admitted"], false);
    let resized = report_of("--cpus 1 -- sh -c 'cpuherd resize job --cpus 2; sleep 2'");
    assert_eq!((&resized["exitStatus"], &resized["verdict"]), (&0.into(), &"unknown".into()));
    let unwritable = lab.cpuherd("run --cpus 1 --report /absent/report -- echo ran");
    assert_eq!((unwritable.status, &*unwritable.stdout), (Some(125), ""));
    assert_has(&unwritable.stderr, &["cannot write the report /absent/report"]);
}

fn a_report_overwrites_no_log_and_follows_no_other_users_link(setup: Setup) {
    let lab = Lab::new(setup);
    lab.afterwards("rm -r /srv/job");
    sh("mkdir -p /srv/job; cd /srv/job; echo before >log; ln -s log link; chown -h tester link");
    let refused = lab.cpuherd("run --report /srv/job/link -- true");
    assert_has(&refused.stderr, &["another user's link"]);
    sh("cpuherd run -q --report /dev/stdout -- echo during >>/srv/job/log");
    assert!(read("/srv/job/log").starts_with("before\nduring\n{"));
}

fn a_report_does_not_blame_a_pods_init_container(setup: Setup) {
    let _lab = Lab::new(setup);
    let container = |name, script| {
        format!(
            "[{{name: {name}, command: [sh, -c, \"{script}\"], resources: {{limits: {{cpu: 2, memory: 64Mi}}}}}}]"
        )
    };
    let (init, main) =
        (container("init", format!("{WORK}; true")), container("main", "sleep 0.2".to_owned()));
    let spec = format!("{{initContainers: {init}, containers: {main}}}");
    write(
        "/tmp/pod.yaml",
        &format!("apiVersion: v1\nkind: Pod\nmetadata: {{name: job}}\nspec: {spec}\n"),
    );
    let report = report_of("-f /tmp/pod.yaml");
    let number = |key: &str| report[key].as_f64().unwrap();
    assert!(number("seconds") > 0.0 && number("seconds") < number("wallSeconds"), "{report:#}");
}

/// How often is the benchmark's question.
fn each_disturbance_is_named_in_a_report(setup: Setup) {
    let lab = Lab::new(setup);
    for code in DISTURBANCES {
        wait_until(&format!("a report names {code}"), || {
            let report = &disturbed_runs(&lab, code, 1)[0];
            report["verdict"] == "noisy" && blamed(report).contains(&code)
        });
    }
}

fn audit_explains_throttling_in_the_shared_pool(setup: Setup) {
    let lab = Lab::new(setup);
    lab.start_command("web", "--cpus 0.1", SPIN);
    service(&lab, "batch", "-p CPUQuota=10%", SPIN);
    for (name, remedy) in [("web", "cpuherd resize"), ("batch", "CPUQuota=")] {
        let audit = || lab.cpuherd(&format!("audit {name} --duration 1"));
        wait_until("it is named", || audit().status == Some(1));
        let parts =
            ["in the shared pool", "[quota-throttled]", "may run for 10ms in every 100ms", remedy];
        assert_has(&audit().stdout, &parts);
    }
    assert_has(&lab.cpuherd("audit absent").stderr, &["no workload, pod, container or unit"]);
}

fn a_servers_own_wake_ups_are_no_fault(setup: Setup) {
    let lab = Lab::new(setup);
    lab.start_command("redis", "--cpuset 6-7 --isolate full", "redis-server --port 7000");
    wait_until("it serves", || try_sh("redis-cli -p 7000 ping").stdout == "PONG");
    service(&lab, "load", "", "redis-benchmark -p 7000 -c 1 -t ping -l");
    let report: Value = serde_json::from_str(&lab.cpuherd("audit redis -o json").stdout).unwrap();
    let cpus = report["holders"][0]["cpus"].as_array().unwrap();
    let ipis: f64 = cpus.iter().map(|cpu| cpu["ipisPerSecond"].as_f64().unwrap()).sum();
    assert!(ipis > 100.0 && !blamed(&report).contains(&"cross-cpu-interrupts"), "{report:#}");
}
