//! What takes many containers, or exact control over their steps.

use cpuherd_model::CpuSet;

use super::on_v1;
use super::rig::cri::{Class, Sandbox};
use super::rig::{Kind, Node, all_cpus, await_some, await_that, daemon, numa_nodes, pool, settles};
use crate::harness::Test;
use crate::lab::{allowed, assert_has, cpus};
use crate::shell::{read, sh, try_sh, write};

/// More than the seven that are not reserved.
const TOO_MANY: Class = Class::Guaranteed(8000);

pub fn tests() -> Vec<Test> {
    vec![
        node_test!(shared_containers_have_left_before_each_of_20_starts, Kind::Runtime),
        node_test!(an_unplaceable_container_fails_unless_its_pod_is_static, Kind::Runtime),
        node_test!(an_unplaceable_container_shares_by_setting, Kind::Runtime),
        node_test!(a_pod_chooses_whole_cores_and_numa_strictness, Kind::Runtime),
        node_test!(a_stopped_container_lends_its_cpus_and_keeps_its_claim, Kind::Runtime),
        node_test!(a_container_created_in_the_daemons_absence_is_pinned, Kind::Runtime),
        node_test!(a_pod_may_ask_for_the_host_to_keep_off, Kind::Runtime),
        node_test!(a_stop_that_cannot_be_recorded_is_not_lost, Kind::Runtime),
        node_test!(reservations_that_cannot_be_recorded_are_tried_again, Kind::Runtime),
        node_test!(calls_are_answered_within_2_s_while_systemd_is_stopped, Kind::Runtime),
        on_v1(node_test!(shared_containers_have_left_before_each_of_20_starts, Kind::Runtime)),
    ]
}

/// The owner is `grep`, with no shell before it. Each pod starts it twice: on CPUs that are new to
/// it, and on those that it has lent to the pool.
fn shared_containers_have_left_before_each_of_20_starts(node: &Node) {
    let pods = Class::SHARED.map(|(name, class)| Sandbox::new(node, name, class));
    let shared = pods.each_ref().map(|pod| pod.run("main"));
    let files = shared.each_ref().map(|container| format!("/proc/{}/status", container.pid));
    let mut look = vec!["grep", "-h", "Cpus_allowed_list", "/proc/self/status"];
    look.extend(files.iter().map(String::as_str));

    for (round, count) in (1..=4).cycle().take(10).enumerate() {
        let owner = Sandbox::new(node, &format!("owner-{round}"), Class::Guaranteed(count * 1000));
        for start in ["first", "second"] {
            for container in &shared {
                container.assert_on(&all_cpus());
            }
            let lines = owner.output(&look, 1 + shared.len());
            let seen: Vec<CpuSet> =
                lines.iter().map(|line| cpus(line.split_once(':').unwrap().1)).collect();
            assert_eq!(seen[0].len(), count, "{start} start of pod {round}: {seen:?}");
            assert_eq!(seen[1..], vec![pool(&[&seen[0]]); 3], "{start} start of pod {round}");
        }
    }
    daemon::assert_untroubled();
}

fn an_unplaceable_container_fails_unless_its_pod_is_static(node: &Node) {
    let refusal = Sandbox::new(node, "large", TOO_MANY).create("main").unwrap_err();
    assert_has(&refusal, &["cpuherd: ", "CPU"]);
    assert!(daemon::metric(r#"cpuherd_events_total{code="refused"}"#) >= 1.0);

    let source = [("kubernetes.io/config.source", "file")];
    assert_runs_degraded(&Sandbox::annotated(node, "static", TOO_MANY, &source), "default/static");
}

/// PID 1 ignores a SIGSTOP from its own namespace, so the freezer stops it.
fn calls_are_answered_within_2_s_while_systemd_is_stopped(node: &Node) {
    const FREEZE: &str = "/sys/fs/cgroup/init.scope/cgroup.freeze";
    let pods = [Class::Guaranteed(2000), Class::BestEffort];
    let [owner, other] = pods.map(|class| Sandbox::new(node, "waiting", class));
    let shared = other.run("early");
    let connections = || daemon::log().matches("synchronized with").count();
    let set_timeout = |from, to| {
        format!(
            r#"sed -i '/request_timeout/s/"{from}"/"{to}"/' /etc/containerd/config.toml
               systemctl restart lab-containerd"#
        )
    };
    let before = connections();
    node.afterwards(&format!("echo 0 >{FREEZE}; {}", set_timeout("2s", "20s")));
    sh(&set_timeout("20s", "2s"));
    await_that("the daemon has reconnected", || connections() > before && daemon::is_ready());

    let before = connections();
    write(FREEZE, "1");
    let answers = [owner.create("main"), other.create("late")];
    write(FREEZE, "0");
    let [refusal, late] = answers;
    assert_has(&refusal.unwrap_err(), &["cpuherd: ", "in time"]);
    let late = other.start(&late.unwrap());
    let own = owner.start(&await_some("it is created", || owner.create("main").ok()));
    let own = own.assert_started_pinned(2);
    for container in [shared, late] {
        container.assert_on(&pool(&[&own]));
    }
    assert_eq!(connections(), before, "the runtime dropped the plugin");
    assert_has(&daemon::log(), &["the default answer"]);
}

fn an_unplaceable_container_shares_by_setting(node: &Node) {
    daemon::run_with("kubernetes: {whenUnplaceable: share}\n");
    assert_runs_degraded(&Sandbox::new(node, "sharing", TOO_MANY), "default/sharing");
}

#[track_caller]
fn assert_runs_degraded(pod: &Sandbox, name: &str) {
    let container = pod.run("main");
    assert_eq!((container.cpus(), container.quotas()[0]), (all_cpus(), Some(800_000)));
    assert_eq!(container.variable("CPUHERD_EXCLUSIVE_CPUS"), None);
    daemon::assert_metric(r#"cpuherd_containers{state="degraded"}"#, 1);
    assert_has(&daemon::log(), &[name]);
}

fn a_pod_chooses_whole_cores_and_numa_strictness(node: &Node) {
    let pod = |name, count: usize, key, value| {
        let key = format!("cpuherd.io/{key}");
        Sandbox::annotated(node, name, Class::Guaranteed(count * 1000), &[(&key, value)])
    };
    let refused = [
        ("half-a-core", 3, "whole-cores", "true"),
        ("over-a-node", 5, "numa", "single-numa-node"),
        ("over-its-request", 1, "exclusive-cpus", "main=2"),
    ];
    for (name, count, key, value) in refused {
        let answer = pod(name, count, key, value).create("main");
        assert!(answer.as_ref().is_err_and(|why| why.contains("cpuherd: ")), "{name}: {answer:?}");
    }

    // The same five CPUs are no trouble for a pod that is less strict.
    pod("lenient", 5, "numa", "best-effort").run("main").assert_started_pinned(5);
    let own = pod("strict", 4, "numa", "single-numa-node").run("main").assert_started_pinned(4);
    assert_eq!(own, numa_nodes()[1]);
    let own = pod("whole", 6, "whole-cores", "true").run("main").assert_started_pinned(6);
    assert_eq!(own, cpus("2-7"), "the reserved CPU's sibling is half a core");
}

fn a_stopped_container_lends_its_cpus_and_keeps_its_claim(node: &Node) {
    let pool_pod = Sandbox::new(node, "pool", Class::BestEffort);
    let shared = pool_pod.run("main");
    let owner = Sandbox::new(node, "owner", Class::Guaranteed(4000));
    let first = owner.run("main");
    let own = first.assert_started_pinned(4);
    first.finish();
    shared.assert_on(&all_cpus());

    let rival = Sandbox::new(node, "rival", Class::Guaranteed(4000));
    assert_has(&rival.create("main").unwrap_err(), &["cpuherd: "]);
    assert_eq!(owner.run("main").assert_started_pinned(4), own);
    assert_eq!(shared.cpus(), pool(&[&own]));

    drop(owner);
    rival.run("main").assert_started_pinned(4);
}

fn a_pod_may_ask_for_the_host_to_keep_off(node: &Node) {
    let plain = Sandbox::new(node, "plain", Class::Guaranteed(2000));
    plain.run("main").assert_started_pinned(2);
    assert_eq!(allowed(1), all_cpus(), "beside a kubelet the host is confined only on request");

    let wish = [("cpuherd.io/isolate", "full")];
    let strict = Sandbox::annotated(node, "strict", Class::Guaranteed(2000), &wish);
    let own = strict.run("main").assert_started_pinned(2);
    assert_eq!(allowed(1), pool(&[&own]));
    let workqueues = || read("/sys/devices/virtual/workqueue/cpumask");
    assert_ne!(workqueues(), "ff");
    let audit = |pod| try_sh(&format!("cpuherd audit --duration 0.5 default/{pod}/main")).stdout;
    assert_has(&audit("plain"), &["[foreign-threads-"]);
    let of_strict = audit("strict");
    assert!(
        of_strict.contains(&own.to_string()) && !of_strict.contains("[foreign-"),
        "{of_strict}"
    );

    drop(strict);
    settles("the host's CPUs", || (allowed(1), workqueues()), &(all_cpus(), "ff".to_owned()));
    daemon::assert_untroubled();
}

/// It has no cgroup yet when the daemon synchronizes, and its creation is never announced.
fn a_container_created_in_the_daemons_absence_is_pinned(node: &Node) {
    daemon::kill();
    let pod = Sandbox::new(node, "early", Class::Guaranteed(2000));
    let id = pod.create("main").unwrap();
    daemon::run_with(daemon::USUAL);
    pod.start(&id).assert_pinned(2);
}

/// The daemon cannot write its state file while `act` runs, nor until it has heard of the result.
fn with_read_only_state(node: &Node, act: impl FnOnce()) {
    let mend = "umount -l /run/cpuherd";
    node.afterwards(mend);
    sh("mount --bind -o ro /run/cpuherd /run/cpuherd");
    act();
    // It answers the runtime only after it has dealt with what came before.
    drop(Sandbox::new(node, "later", Class::BestEffort));
    sh(mend);
}

fn a_stop_that_cannot_be_recorded_is_not_lost(node: &Node) {
    let pods = [("pool", Class::BestEffort), ("owner", Class::Guaranteed(2000))];
    let pods = pods.map(|(name, class)| Sandbox::new(node, name, class));
    let [shared, owner] = pods.each_ref().map(|pod| pod.run("main"));
    shared.assert_on(&pool(&[&owner.assert_started_pinned(2)]));
    let stops = || daemon::metric(r#"cpuherd_nri_seconds_count{event="stop"}"#);
    let before = stops();
    with_read_only_state(node, || {
        owner.finish();
        await_that("the runtime has told of the stop", || stops() > before);
    });
    shared.assert_on(&all_cpus());
    // Its counts of failures are not the next test's.
    daemon::kill();
}

fn reservations_that_cannot_be_recorded_are_tried_again(node: &Node) {
    const SETTINGS: &str = "/var/lib/kubelet/config.yaml";
    const CHECKPOINT: &str = "/var/lib/kubelet/cpu_manager_state";
    node.afterwards(&format!("mv /tmp/config.yaml {SETTINGS}; rm {CHECKPOINT}"));
    with_read_only_state(node, || {
        sh(&format!("cp {SETTINGS} /tmp/; sed -i \"/^reservedSystemCPUs/s/'1'/0-5/\" {SETTINGS}"));
        write(CHECKPOINT, r#"{"policyName": "none"}"#);
    });
    let pod = Sandbox::new(node, "next", Class::Guaranteed(2000));
    assert_eq!(pod.run("main").assert_started_pinned(2), cpus("6-7"));
    drop(pod);
    daemon::kill();
}
