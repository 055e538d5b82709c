//! Whose a thread is, and where its time went.

use cpuherd_audit::sample::Unseen;
use cpuherd_audit::{Manager, Members, Subject, Verdict, audit};
use cpuherd_model::{CpuId, CpuSet, Isolation};

use crate::node::{DB, Node, cpus, ms};

const CRON: &str = "/system.slice/cron.service";
const ALLOWED: &str = "warning foreign-threads-allowed 4-6 0%";
const SIBLING_OPEN: &str = "info sibling-shared 6 0%";

#[test]
fn a_busy_workload_alone_on_its_cpus_is_quiet() {
    let mut node = Node::quiet();
    node.process("postgres", &format!("{DB}/worker"), "4-6", 5, 1000);
    node.process("pause", "/kubepods/web/sandbox", "4-6", 4, 0);
    node.process("cron", CRON, "0-3", 0, 1000);
    assert_eq!((node.found(), node.report().verdict), (vec![], Verdict::Quiet));
}

#[test]
fn a_thread_that_may_run_exposes_and_one_that_did_disturbs() {
    let mut node = Node::quiet();
    node.process("cron", CRON, "0-5", 5, 0);
    assert_eq!(node.verdicts(), ["exposed", "exposed", "quiet"]);
    assert!(!node.report().has_errors());

    node.process("backup", &format!("{DB}-2"), "5", 5, 400);
    assert_eq!(node.found()[0], "error foreign-threads-ran 5 40%");
    assert_eq!(node.verdicts(), ["exposed", "noisy", "quiet"]);
    assert_eq!(
        node.noise("foreign-threads-ran").finding.evidence,
        ["backup (pid 102, in /cpuherd/db-2) ran 40% of the time, on CPU 5"]
    );
}

#[test]
fn a_thread_that_was_seen_on_two_cpus_is_split_between_them() {
    let mut node = Node::quiet();
    let [then, now] = node.process("make", CRON, "0-7", 5, 300);
    (then.last_cpu, now.ran) = (CpuId(0), now.ran + ms(300));
    assert_eq!(node.found()[..2], ["error foreign-threads-ran 5 30%", ALLOWED][..]);
}

#[test]
fn a_roaming_thread_is_not_blamed_for_more_than_the_cpus_ran() {
    let mut node = Node::quiet();
    node.process("make", CRON, "0-7", 5, 0)[1].ran += ms(900);
    assert_eq!(node.found(), ["warning foreign-threads-ran 5 2.0%", ALLOWED, SIBLING_OPEN]);
}

#[test]
fn a_new_thread_counts_in_full_and_one_that_was_just_let_in_does_not() {
    let harm = |started| {
        let mut node = Node::quiet();
        let [_, now] = node.process("cron", CRON, "5", 5, 80);
        // Its id is that of an earlier thread.
        (now.started, now.ran) = (ms(started), ms(80));
        node.found()[0].clone()
    };
    assert_eq!(harm(100_500), "error foreign-threads-ran 5 8.0%");
    assert_eq!(harm(50_000), "warning foreign-threads-allowed 5 0%");
}

#[test]
fn time_that_no_thread_accounts_for_is_foreign_unless_the_cgroup_used_it() {
    let found = |used: u64| {
        let mut node = Node::quiet();
        node.process("cron", CRON, "0-6", 0, 0);
        node.spend(6, 700, |times| &mut times.threads);
        let [then, now] = node.holdings();
        (then.usage, now.usage) = (Some(ms(5)), Some(ms(5 + used)));
        node.found()
    };
    assert_eq!(found(200), ["error foreign-threads-ran 6 50%", ALLOWED]);
    assert_eq!(found(680), [ALLOWED]);
}

#[test]
fn cpus_that_nobody_holds_belong_to_whatever_is_confined_to_them() {
    let mut node = Node::quiet();
    node.subjects[0].members = Members::Confined;
    node.process("trader", CRON, "5", 5, 1000);
    assert_eq!(node.found(), [""; 0]);
    node.process("cron", CRON, "0-6", 4, 100);
    assert_eq!(node.found(), ["error foreign-threads-ran 4 10%", ALLOWED]);
}

#[test]
fn a_container_is_known_by_its_name_from_any_cgroup_namespace() {
    let scope = "cri-containerd-3b6aaff339bada95.scope";
    let mut node = Node::quiet();
    node.after.processes.clear();
    node.subjects[0].members = Members::Cgroup(format!("/kubepods.slice/pod.slice/{scope}"));
    node.process("postgres", &format!("/../../pod.slice/{scope}"), "4-6", 4, 900);
    assert_eq!(node.found(), [""; 0]);
}

#[test]
fn an_init_container_is_no_stranger_to_the_container_that_waits_for_it() {
    let mut node = Node::quiet();
    let members = Members::Cgroup("/cpuherd/app".to_owned());
    node.subjects.push(Subject::new("app".to_owned(), cpus("4-5"), members, Manager::Run));
    assert_eq!((node.found(), node.report().holders.len()), (vec![], 1));
}

#[test]
fn the_remedy_suits_whoever_gave_the_cpus() {
    let mut node = Node::quiet();
    node.process("cron", CRON, "0-7", 0, 0);
    for (manager, words) in
        [(Manager::Run, "run --isolate host"), (Manager::Kubelet, "AllowedCPUs=0-3,7")]
    {
        node.subjects[0].manager = manager;
        let remedy = node.noise("foreign-threads-allowed").finding.remedy;
        assert!(remedy.contains(words), "{remedy}");
    }
    node.subjects[0].isolation = Isolation::Full;
    assert!(node.noise("foreign-threads-allowed").finding.remedy.contains("cpuherd reload"));
}

#[test]
fn what_could_not_be_seen_is_not_called_quiet() {
    for (is_essential, verdict) in [(true, Verdict::Unknown), (false, Verdict::Quiet)] {
        let mut node = Node::quiet();
        node.after.unseen.push(Unseen { what: "something".to_owned(), is_essential });
        assert_eq!(node.report().verdict, verdict);
        assert_eq!(node.noise("checks-skipped").finding.evidence, ["something"]);
    }
}

#[test]
fn a_window_of_no_length_or_a_negative_one_measures_nothing() {
    let mut node = Node::quiet();
    node.process("cron", CRON, "0-7", 5, 500);
    for (before, after) in [(&node.after, &node.after), (&node.after, &node.before)] {
        let report = audit(&node.machine, &node.subjects, &CpuSet::new(), before, after);
        assert_eq!(report.verdict, Verdict::Exposed);
        assert!(report.findings.iter().all(|noise| noise.harm.0 == 0.0), "{report:#?}");
    }
}
