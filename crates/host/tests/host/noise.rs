//! Samples of trees made for the purpose, and of this machine's own `/proc`.

use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use cpuherd_audit::sample::{IrqSource, Sample, ThreadKind};
use cpuherd_audit::{Manager, Members, Subject};
use cpuherd_host::noise::{self, Observer};
use cpuherd_host::{Root, read_machine};
use cpuherd_model::{Bytes, CpuId, CpuSet, NodeId, Pid};

use crate::Tree;

const USER: u32 = 0x40_0000;
const KERNEL: u32 = 0x20_0040;
const BOUND: u32 = KERNEL | 0x400_0000;
const WORKER: u32 = BOUND | 0x20;
const V2: &str = "1 0 0:2 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw";

fn subject(cpus: CpuSet, members: Members) -> [Subject; 1] {
    [Subject::new("db".to_owned(), cpus, members, Manager::Run)]
}

/// Four CPUs on two nodes, with PID 1 and `kthreadd` on the first.
fn node() -> Tree {
    let tree = Tree::new();
    tree.file("/sys/devices/system/cpu/online", "0-3").file("/proc/1/mountinfo", V2);
    tree.file("/sys/devices/system/node/node0/cpulist", "0-1");
    tree.file("/sys/devices/system/node/node1/cpulist", "2-3");
    tree.file("/proc/stat", "cpu  9 9 9 9\ncpu0 9 9 9 9\ncpu2 100 20 3 400 50 6 7 8 0 0\nintr 5");
    process(&tree, 1, "systemd", USER, "0").file("/proc/1/stat", "1 (systemd)");
    tree.file("/proc/2/stat", "2 (kthreadd)");
    tree
}

fn process<'a>(tree: &'a Tree, pid: u32, name: &str, flags: u32, allowed: &str) -> &'a Tree {
    let (task, zeros) = (format!("/proc/{pid}/task/{pid}"), "0 ".repeat(16));
    let stat =
        format!("{pid} ({name}) R 1 1 1 0 -1 {flags} 0 0 0 0 30 12 0 0 20 0 1 0 700 {zeros}2 0 0");
    tree.file(&format!("{task}/stat"), stat).file(&format!("{task}/schedstat"), "5000 70 3");
    tree.file(
        &format!("{task}/status"),
        format!("Cpus_allowed:\tf\nCpus_allowed_list:\t{allowed}"),
    );
    tree.file(&format!("/proc/{pid}/comm"), name).file(&format!("/proc/{pid}/cgroup"), "0::/pod/db")
}

fn sample(tree: &Tree) -> Sample {
    let (root, db) =
        (tree.root(), subject("2-3".parse().unwrap(), Members::Cgroup("/pod/db".into())));
    noise::sample(&root, &read_machine(&root).unwrap(), &db, Observer::Command).unwrap()
}

#[test]
fn threads_are_read_whatever_their_names_and_sorted_by_what_moves_them() {
    let tree = node();
    let threads = [
        ("a) R (b\n", USER, "2-3", ThreadKind::User),
        ("irq/9-fake", USER, "2", ThreadKind::User),
        ("irq/9-acpi", BOUND, "2", ThreadKind::Handler(9)),
        ("kswapd0", KERNEL, "0-3", ThreadKind::Kernel),
        ("kworker/2:1", WORKER, "2", ThreadKind::PerCpu),
        ("kworker/u8:1", WORKER, "2", ThreadKind::Unbound),
    ];
    for (pid, (name, flags, allowed, _)) in (10..).zip(threads) {
        process(&tree, pid, name, flags, allowed);
    }
    // These ended while they were read.
    process(&tree, 20, "gone", USER, "2").file("/proc/20/task/20/stat", "");
    tree.file("/proc/21/task/21/status", "Cpus_allowed_list:\t2").file("/proc/22/comm", "gone");

    let sample = sample(&tree);
    let kinds: Vec<_> = sample.processes.iter().map(|one| one.threads[0].kind).collect();
    assert_eq!(kinds, threads.map(|(.., kind)| kind));
    let first = &sample.processes[0].threads[0];
    let times = [first.started, first.ran, first.waited].map(|time| time.as_nanos());
    assert_eq!((first.last_cpu, times), (CpuId(2), [7_000_000_000, 5000, 70]));
    let times = sample.counters.times[&CpuId(2)];
    let times = [times.threads, times.interrupts, times.stolen, times.idle];
    assert_eq!(times.map(|time| time.as_millis()), [1230, 130, 80, 4500]);
}

#[test]
fn interrupts_go_by_the_columns_heads_on_any_architecture() {
    let tree = node();
    let table = "    CPU0  CPU2  CPU3
  9:  1  2  0  IO-APIC  9-fasteoi  acpi, i801_smbus
 11:  1  2  3  GICv3  27 Level  arch_timer
 30:  1  2  3  PCI-MSIX-0000:01:00.0  1-edge  nvme0q3
 31:  1  2  3  PCI-MSIX-0000:02:00.0  1-edge  queue
IPI0:  1  2  3  Rescheduling interrupts
ERR:  0";
    tree.file("/proc/interrupts", table);
    for (irq, effective) in [(9, "2"), (30, ""), (31, "0")] {
        tree.file(&format!("/proc/irq/{irq}/smp_affinity_list"), "2-3");
        tree.file(&format!("/proc/irq/{irq}/effective_affinity_list"), effective);
    }
    let read_only = PermissionsExt::from_mode(0o444);
    std::fs::set_permissions(tree.place("/proc/irq/31/smp_affinity_list"), read_only).unwrap();

    let Sample { counters, routes, .. } = sample(&tree);
    let sources: Vec<_> = counters.interrupts.values().map(|one| one.source).collect();
    assert_eq!(
        sources,
        [
            IrqSource::Timer,
            IrqSource::Device,
            IrqSource::Device,
            IrqSource::Device,
            IrqSource::Peer
        ]
    );
    let shared = &counters.interrupts["9"];
    assert_eq!((&*shared.name, &shared.counts), ("acpi, i801_smbus", &[(CpuId(2), 2)].into()));
    let routes: Vec<_> =
        routes.iter().map(|(irq, to)| format!("{irq} {} {}", to.cpus, to.is_movable)).collect();
    assert_eq!(routes, ["30 2-3 false", "31 2-3 false", "9 2 true"]);
}

#[test]
fn both_versions_of_cgroups_give_the_same_holding() {
    let v2 = node();
    process(&v2, 10, "db", USER, "2-3")
        .file("/sys/fs/cgroup/pod/cpu.max", "50000 100000")
        .file("/sys/fs/cgroup/pod/cpu.stat", "nr_throttled 4\nthrottled_usec 9000")
        .file("/sys/fs/cgroup/pod/db/cpu.max", "max 100000")
        .file("/sys/fs/cgroup/pod/db/cpu.stat", "usage_usec 7000")
        .file(
            "/sys/fs/cgroup/pod/db/memory.numa_stat",
            "anon N0=65536 N1=0\nanon_thp N0=5 N1=5\nfile N0=5 N1=5",
        )
        .file("/sys/fs/cgroup/pod/db/hugetlb.2MB.numa_stat", "total=2097152 N0=0 N1=2097152");
    let v1 = node();
    process(&v1, 10, "db", USER, "2-3")
        .file("/proc/1/mountinfo", "1 0 0:2 / /cpu rw - cgroup cgroup rw,cpu,cpuacct")
        .file("/proc/10/cgroup", "3:cpu,cpuacct:/pod/db\n2:memory:/\n1:name=systemd:/other")
        .file("/cpu/pod/cpu.cfs_quota_us", 50_000)
        .file("/cpu/pod/cpu.cfs_period_us", 100_000)
        .file("/cpu/pod/cpu.stat", "nr_throttled 4\nthrottled_time 9000000")
        .file("/cpu/pod/db/cpuacct.usage", 7_000_000)
        // It has no memory cgroup of its own, so its mappings tell.
        .file(
            "/proc/10/numa_maps",
            "1 default heap anon=16 N0=16 kernelpagesize_kB=4\n\
             2 default file=/bin/db mapped=5 N0=5 kernelpagesize_kB=4\n\
             3 default file=/anon_hugepage huge N1=1 kernelpagesize_kB=2048",
        );
    for tree in [v2, v1] {
        let holding = &sample(&tree).holdings["db"];
        let quota = holding.quotas["/pod"];
        let times = [holding.usage.unwrap(), quota.allowance, quota.period, quota.throttled];
        assert_eq!(times.map(|time| time.as_millis()), [7, 50, 100, 9]);
        assert_eq!((holding.quotas.len(), quota.throttled_periods), (1, 4));
        assert_eq!(holding.memory, [(NodeId(0), Bytes(65536)), (NodeId(1), Bytes(2 << 20))].into());
    }
}

#[test]
fn an_idle_state_counts_only_if_it_can_be_entered() {
    let tree = node();
    let cpu = "/sys/devices/system/cpu/cpu2";
    for (state, latency, disable) in [("state0", 2, 0), ("state1", 50, 1), ("state2", 170, 0)] {
        for (file, value) in
            [("latency", latency), ("disable", disable), ("usage", 7), ("name", latency)]
        {
            tree.file(&format!("{cpu}/cpuidle/{state}/{file}"), value);
        }
    }
    for (limit, expected) in [("0", "2 170"), ("100", "2"), ("n/a", "")] {
        tree.file(&format!("{cpu}/power/pm_qos_resume_latency_us"), limit);
        let power = &sample(&tree).power[&CpuId(2)];
        let names: Vec<_> = power.idle_states.iter().map(|state| state.name.as_str()).collect();
        assert_eq!(names.join(" "), expected, "{limit}");
    }
}

#[test]
fn it_says_when_it_is_shown_only_some_processes() {
    let tree = node();
    let blindness = || sample(&tree).unseen.remove(0).what;
    tree.file("/proc/2/stat", "2 (bash)");
    assert!(blindness().contains("PID namespace"));
    std::fs::remove_file(tree.place("/proc/1/stat")).unwrap();
    assert!(blindness().contains("hidepid"));
}

#[test]
fn a_real_thread_is_found_while_others_come_and_go() {
    let root = Root::host();
    let machine = read_machine(&root).unwrap();
    let all = subject(machine.usable_cpus(), Members::Confined);
    let (id, is_done) =
        (Pid(rustix::thread::gettid().as_raw_pid().cast_unsigned()), AtomicBool::new(false));
    let samples = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                thread::spawn(|| thread::sleep(Duration::from_micros(100))).join().unwrap();
            }
        });
        let samples = [(); 3].map(|()| noise::sample(&root, &machine, &all, Observer::Daemon));
        is_done.store(true, Ordering::Relaxed);
        samples
    });
    for sample in samples {
        let processes = sample.unwrap().processes;
        let own = processes.iter().flat_map(|one| &one.threads).find(|one| one.id == id).unwrap();
        assert_eq!((own.kind, own.is_runnable), (ThreadKind::User, true));
        assert_eq!(Some(&own.allowed), noise::own_cpus().as_ref());
    }
}
