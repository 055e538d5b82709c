//! `audit` and `status --watch` on a folder. Its counters stand still, so nothing did any harm.

use crate::cpuherd;
use crate::node::{Node, PINNED, troubles};

const QUICKLY: &str = "--duration 100ms";

/// A kubelet's node, whose pinned container is alone on CPUs 2-3.
fn node() -> Node {
    let node = Node::healthy();
    node.put("proc/stat", "cpu2 1 0 1 9 0 0 0 0\ncpu3 1 0 1 9 0 0 0 0")
        .put("proc/interrupts", " CPU2 CPU3\nLOC: 5 5 Local timer interrupts")
        .put("proc/1/mountinfo", "1 0 0:2 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw")
        .put("proc/1/stat", "1 (init)")
        .put("proc/2/stat", "2 (kthreadd)")
        .put("sys/devices/virtual/workqueue/cpumask", "03");
    thread(&node, 1, "init", "/", "0-1");
    thread(&node, 50, "postgres", PINNED.strip_prefix("sys/fs/cgroup").unwrap(), "2-3");
    node
}

fn thread(node: &Node, pid: u32, name: &str, cgroup: &str, allowed: &str) {
    node.process(pid, name)
        .put(&format!("proc/{pid}/cgroup"), &format!("0::{cgroup}"))
        .put(
            &format!("proc/{pid}/task/{pid}/stat"),
            &format!("{pid} ({name}) S{}", " 0".repeat(49)),
        )
        .put(&format!("proc/{pid}/task/{pid}/status"), &format!("Cpus_allowed_list:\t{allowed}"));
}

#[test]
fn a_quiet_container_gets_a_quiet_answer() {
    let outcome = node().run(&format!("audit {QUICKLY}"), "");
    let (_, answer) = outcome.stdout.split_once(" s, ").unwrap();
    assert_eq!(answer, "CPUs 2-3 were quiet.\n\n--all shows 1 more: timer-tick.\n");
    assert_eq!((outcome.status, &*outcome.stderr), (0, ""));
}

#[test]
fn a_kubelets_container_is_found_by_any_part_of_its_name() {
    let node = node();
    thread(&node, 60, "cron\x1b[2J", "/system.slice/cron.service", "0-7");
    for name in ["shop", "shop/db", "shop/db/main", "--cpus=3"] {
        let report = node.json(&format!("audit {QUICKLY} {name}"));
        assert_eq!(troubles(&report), ["warning foreign-threads-allowed"], "{report:#}");
        let finding = &report["findings"][0];
        let said = [&report["verdict"], &finding["holder"], &finding["cpus"], &finding["fix"]];
        assert_eq!(said, ["exposed", "shop/db/main", "2-3", "now"]);
    }
    let text = node.run(&format!("audit {QUICKLY}"), "").stdout;
    assert!(text.contains("1 thread in /system.slice: cron\\u{1b}[2J"), "{text}");
}

#[test]
fn a_cgroup_can_be_named_as_the_owner_of_any_cpus() {
    let node = node();
    thread(&node, 60, "trader", "/system.slice/trader.service", "6");
    let report =
        node.json(&format!("audit {QUICKLY} --cpus 6-7 --cgroup system.slice/trader.service/"));
    assert_eq!(troubles(&report), ["warning affinity-narrow"], "{report:#}");
}

#[test]
fn remedies_allow_for_the_holders_that_are_not_audited() {
    let node = node();
    thread(&node, 60, "cron", "/system.slice/cron.service", "0-7");
    let report = node.json(&format!("audit {QUICKLY} --cpuset 6-7"));
    for remedy in ["AllowedCPUs=0-1,4-5`", "nohz_full=2-3,6-7."] {
        assert!(report.to_string().contains(remedy), "{report:#}");
    }
}

#[test]
fn bad_usage_is_refused_with_the_reason() {
    let node = node();
    let cases = [
        ("audit sho", "Those that hold exclusive CPUs: shop/db/main"),
        ("audit --cpus 6-9", "CPUs 8-9, but only 0-7 are online"),
        ("audit --cpus=", "names no CPU"),
        ("audit --cpus 6 --cgroup /typo", "no process of the cgroup /typo"),
        ("audit --duration 0", "from 100ms"),
        ("audit --jitter", "takes no --root"),
        ("audit --even-if-held --cpus 2", "--jitter"),
        ("status --watch -o json", "leave it out"),
    ];
    for (command, words) in cases {
        let outcome = node.run(command, "");
        assert!(
            outcome.status == 2 && outcome.stderr.contains(words),
            "{command}: {}",
            outcome.stderr
        );
    }
    let outcome = Node::healthy().run("audit", "");
    assert!(outcome.status == 2 && outcome.stderr.contains("proc/stat"), "{}", outcome.stderr);
    assert_eq!(cpuherd(&["audit", "--topology", "x.json"], "").status, 2);
}

#[test]
fn into_a_pipe_the_watch_prints_plain_maps() {
    let maps = node().run("status --watch --count 2 --interval 100ms", "");
    assert_eq!(maps.stdout.matches("0:r_  1:._").count(), 2, "{}{}", maps.stdout, maps.stderr);
    assert!(!maps.stdout.contains('\x1b'));
}
