//! Each cause alone on a quiet node, and then several in order of harm.

use std::time::Duration;

use cpuherd_audit::Fix;
use cpuherd_audit::sample::{IdleState, IrqSource, Power, QuotaUsage, ThreadKind};
use cpuherd_model::{Bytes, CpuId, NodeId};

use crate::node::{DB, Node, cpus, ms};

fn quota(node: &mut Node, allowance: u64, periods: u64, throttled: u64) {
    for cpu in 4..7 {
        node.process("postgres", DB, "4-6", cpu, 100);
    }
    let set = QuotaUsage { allowance: ms(allowance), period: ms(100), ..QuotaUsage::default() };
    let [then, now] = node.holdings();
    then.quotas.insert("/cpuherd".to_owned(), set);
    let tripped = QuotaUsage { throttled_periods: periods, throttled: ms(throttled), ..set };
    now.quotas.insert("/cpuherd".to_owned(), tripped);
}

fn memory(node: &mut Node, mib: [u64; 2]) {
    node.holdings()[1].memory = (0..).map(NodeId).zip(mib.map(|mib| Bytes(mib << 20))).collect();
}

fn power(node: &mut Node, governor: &str, exit_micros: u64) {
    for (sample, entries) in [(&mut node.before, 0), (&mut node.after, 1000)] {
        let exit_latency = Duration::from_micros(exit_micros);
        let idle_states = vec![IdleState { name: "C6".to_owned(), exit_latency, entries }];
        sample.power.insert(CpuId(4), Power { governor: Some(governor.to_owned()), idle_states });
    }
}

/// Two of its threads take turns on CPU 4.
fn crowd(node: &mut Node, allowed: &str) {
    node.after.processes.clear();
    node.before.processes.clear();
    for _ in 0..2 {
        node.process("postgres", DB, allowed, 4, 500)[1].waited = ms(500);
    }
}

/// Why the row is there, what it plants, and the one finding that follows, if any.
type Row = (&'static str, fn(&mut Node), &'static str);

#[track_caller]
fn check(rows: &[Row]) {
    for (why, plant, expected) in rows {
        let mut node = Node::quiet();
        plant(&mut node);
        assert_eq!(node.found().join("; "), *expected, "{why}");
    }
}

#[test]
fn a_sibling_counts_only_if_it_is_somebody_elses() {
    check(&[
        ("busy", |node| _ = node.process("x", "/x", "7", 7, 1000), "error sibling-busy 6 30%"),
        (
            "open but idle",
            |node| _ = node.process("x", "/x", "7", 7, 10),
            "info sibling-shared 6 0%",
        ),
        ("its own", |node| _ = node.process("x", DB, "5", 5, 1000), ""),
    ]);
}

#[test]
fn interrupts_cost_by_their_rate_or_by_their_time() {
    let soft = |node: &mut Node| {
        node.irq("30", 5, 100, true);
        node.spend(5, 300, |times| &mut times.interrupts);
    };
    let threaded = |node: &mut Node| {
        node.irq("30", 5, 0, true);
        node.kernel_thread("irq/30-eth0", ThreadKind::Handler(30), "5", 5, 20);
    };
    check(&[
        ("silent", |node| node.irq("30", 5, 0, true), "info irqs-routed 5 0%"),
        ("lively", |node| node.irq("30", 5, 1000, true), "warning irqs-routed 5 0.5%"),
        ("a storm", |node| node.irq("30", 5, 40_000, true), "error irqs-routed 5 20%"),
        ("few, with much to do", soft, "error irqs-routed 5 30%"),
        ("with a thread", threaded, "warning irqs-routed 5 2.0%"),
        ("elsewhere", |node| node.irq("30", 7, 40_000, true), ""),
        (
            "its counter was reset",
            |node| node.irq("30", 5, u32::MAX - 9, true),
            "info irqs-routed 5 0%",
        ),
        (
            "more is borne for a reboot",
            |node| node.irq("30", 5, 1000, false),
            "info irqs-managed 5 0.5%",
        ),
        ("a few wake-ups", |node| node.interrupt("RES", IrqSource::Peer, 5, 99), ""),
        (
            "many",
            |node| node.interrupt("TLB", IrqSource::Peer, 5, 4000),
            "warning cross-cpu-interrupts 5 2.0%",
        ),
        ("a stopped tick", |node| node.interrupt("LOC", IrqSource::Timer, 5, 2), ""),
        (
            "one that goes on",
            |node| node.interrupt("LOC", IrqSource::Timer, 5, 1000),
            "info timer-tick 5 0.5%",
        ),
        ("no nohz_full", |node| node.after.tickless_cpus = cpus("6"), "info timer-tick 4-5 0%"),
    ]);
}

#[test]
fn kernel_threads_are_told_apart_by_what_moves_them() {
    let worker = |node: &mut Node| {
        node.after.workqueue_cpus = Some(cpus("0-5"));
        node.kernel_thread("kworker/u16:1", ThreadKind::Unbound, "0-5", 4, 30);
    };
    check(&[
        ("a worker", worker, "warning unbound-work 4-5 3.0%"),
        (
            "a worker that seldom kept the holder waiting",
            |node| {
                node.after.workqueue_cpus = Some(cpus("0-5"));
                node.kernel_thread("kworker/u16:1", ThreadKind::Unbound, "0-5", 4, 30);
                let [_, now] = node.process("postgres", DB, "4-6", 5, 900);
                (now.timeslices, now.waited) = (3, ms(10));
            },
            "warning unbound-work 4-5 1.0%",
        ),
        (
            "kswapd",
            |node| node.kernel_thread("k", ThreadKind::Kernel, "4-7", 4, 90),
            "error kernel-threads 4-6 9.0%",
        ),
        (
            "asleep",
            |node| node.kernel_thread("k", ThreadKind::Kernel, "4-7", 4, 0),
            "info kernel-threads 4-6 0%",
        ),
        (
            "ksoftirqd",
            |node| node.kernel_thread("k", ThreadKind::PerCpu, "4", 4, 20),
            "warning per-cpu-kernel-work 4 2.0%",
        ),
        ("as on every CPU", |node| node.kernel_thread("k", ThreadKind::PerCpu, "4", 4, 0), ""),
    ]);
}

#[test]
fn a_quota_matters_if_it_tripped_or_can() {
    let alone = |node: &mut Node| {
        quota(node, 20, 10, 800);
        node.after.processes.truncate(2);
    };
    check(&[
        ("one thread on three CPUs", alone, "error quota-throttled 4-6 80%"),
        ("tripped", |node| quota(node, 50, 10, 1500), "error quota-throttled 4-6 50%"),
        (
            "its time is others' too",
            |node| quota(node, 900, 1, 3000),
            "error quota-throttled 4-6 10%",
        ),
        ("equal to the cpuset", |node| quota(node, 300, 0, 0), "warning quota-set 4-6 0%"),
        ("out of reach", |node| quota(node, 800, 0, 0), ""),
    ]);
}

#[test]
fn a_cpu_that_its_threads_cannot_reach_costs_the_time_that_they_waited() {
    let by_choice = |node: &mut Node| {
        crowd(node, "4");
        node.process("postgres", DB, "5", 5, 0);
        node.process("postgres", DB, "6", 6, 0);
    };
    let isolated = |node: &mut Node| {
        crowd(node, "4-6");
        node.machine.cpus[4..].iter_mut().for_each(|cpu| cpu.isolated = true);
    };
    let idle = |node: &mut Node| node.after.processes[0].threads[0].allowed = cpus("4-5");
    check(&[
        ("crowded", |node| crowd(node, "4"), "error affinity-narrow 5-6 50%"),
        ("idle", idle, "warning affinity-narrow 6 0%"),
        ("a thread on each", by_choice, ""),
        ("isolcpus", isolated, "error cpus-unbalanced 5-6 50%"),
    ]);
}

#[test]
fn memory_is_remote_only_if_there_is_much_of_it_and_a_home_for_it() {
    let homeless = |node: &mut Node| {
        memory(node, [512, 0]);
        node.machine.numa[1].memory_bytes = Some(Bytes(0));
    };
    check(&[
        ("half", |node| memory(node, [512, 512]), "error memory-remote 4-6 10%"),
        ("a little", |node| memory(node, [8, 0]), ""),
        ("a small part", |node| memory(node, [64, 8192]), ""),
        ("its node has none", homeless, ""),
    ]);
}

#[test]
fn power_saving_is_only_noted_and_steal_is_measured() {
    check(&[
        ("a governor", |node| power(node, "powersave", 2), "info governor-scales 4 0%"),
        ("deep sleep", |node| power(node, "performance", 170), "info idle-states-deep 4 17%"),
        ("neither", |node| power(node, "performance", 2), ""),
        ("steal", |node| node.spend(5, 80, |times| &mut times.stolen), "error steal-time 5 8.0%"),
        ("one count of it", |node| node.spend(5, 10, |times| &mut times.stolen), ""),
    ]);
}

#[test]
fn the_costliest_comes_first_and_each_says_what_it_takes() {
    let mut node = Node::quiet();
    node.irq("30", 4, 4000, false);
    node.spend(5, 80, |times| &mut times.stolen);
    quota(&mut node, 50, 10, 1500);
    let findings = node.report().findings;
    let ranked: Vec<_> = findings.iter().map(|one| (one.finding.code.name(), one.fix)).collect();
    assert_eq!(
        ranked,
        [
            ("quota-throttled", Fix::Now),
            ("steal-time", Fix::Immovable),
            ("irqs-managed", Fix::Boot)
        ]
    );
    assert!(findings[2].finding.remedy.contains("isolcpus=managed_irq,4-6"));
}
