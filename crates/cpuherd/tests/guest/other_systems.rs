//! What other distributions and kernels do differently, as far as the guest can be made to do it.

use crate::harness::{Driver, Hierarchy, Setup, Test, guest_test};
use crate::isolation::host::service;
use crate::lab::{Lab, allowed, assert_has, cpus};
use crate::shell::{read, sh, try_sh, wait_until, write};

pub fn tests() -> Vec<Test> {
    let tests = [
        guest_test!(huge_pages_fit_where_they_count_as_memory).on(&[Hierarchy::V2]),
        guest_test!(kernel_threads_born_during_isolation_get_every_cpu).core(),
        guest_test!(a_kernel_thread_that_is_bound_once_it_is_on_record_is_forgotten)
            .on(&[Hierarchy::V1])
            .core(),
        guest_test!(a_core_dump_handler_is_no_kernel_thread),
        guest_test!(an_irqbalance_without_a_socket_is_named),
        guest_test!(a_watcher_that_systemd_cannot_execute_is_a_failure),
        guest_test!(another_programs_cgroup2_mount_is_left_alone).on(&[Hierarchy::V1]).core(),
    ];
    tests.into_iter().map(|test| test.with(&[Driver::Systemd])).collect()
}

/// As systemd mounts it from 259.
fn huge_pages_fit_where_they_count_as_memory(setup: Setup) {
    let lab = Lab::new(setup);
    let remount = "mount --options-mode ignore -o remount,nosuid,nodev,noexec,nsdelegate,memory_recursiveprot";
    lab.afterwards(&format!(
        "umount /tmp/huge; echo 0 >/proc/sys/vm/nr_hugepages; {remount} /sys/fs/cgroup"
    ));
    sh(&format!(
        "{remount},memory_hugetlb_accounting /sys/fs/cgroup
         echo 64 >/proc/sys/vm/nr_hugepages; mount -m -t hugetlbfs none /tmp/huge"
    ));
    let script = "fallocate -l 64M /tmp/huge/a; cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)
                  cat memory.current memory.max; rm /tmp/huge/a";
    let shown = sh(&format!("cpuherd run --memory 32Mi --hugepages 2Mi=64Mi -- sh -ec '{script}'"));
    let mebibytes: Vec<_> = shown.lines().map(|it| it.parse::<u64>().unwrap() >> 20).collect();
    assert!(mebibytes[0] >= 64 && mebibytes[1] == 96, "{mebibytes:?}");

    lab.start("db", "--memory 32Mi --hugepages 2Mi=64Mi");
    sh("rm /run/cpuherd/state.json; cpuherd reload");
    assert_eq!(lab.container("db")["memoryLimit"], 32 << 20);
    assert_eq!(read(lab.memory_limit(&lab.cgroup("db"))), (96 << 20).to_string());
    sh("cpuherd stop db");
}

fn kernel_threads_born_during_isolation_get_every_cpu(setup: Setup) {
    let lab = Lab::new(setup);
    lab.afterwards("modprobe -r jfs");
    let kswapd = sh("pgrep -x kswapd0").parse().unwrap();
    // The first leaves `kthreadd` what `kswapd0` has by itself, and the second leaves it one CPU.
    for taken in ["4-7", "1-7"] {
        lab.start("owner", &format!("--cpuset {taken}"));
        sh("modprobe jfs; cpuherd stop owner");
        wait_until("its `run` has ended", || try_sh("pgrep ^cpuherd").status == Some(1));
        let born = sh("pgrep '^jfs(IO|Commit|Sync)'");
        for id in born.lines().chain(["2"]) {
            assert_eq!(allowed(id.parse().unwrap()), cpus("0-7"), "{id}, after {taken}");
        }
        assert_eq!(allowed(kswapd), cpus("0-3"));
        sh("modprobe -r jfs");
    }
}

/// A worker is movable for a moment after its birth. That cannot be timed, so its record is planted.
fn a_kernel_thread_that_is_bound_once_it_is_on_record_is_forgotten(setup: Setup) {
    let lab = Lab::new(setup);
    lab.start("owner", "--cpuset 1-7");
    sh(r#"id=$(pgrep -x ksoftirqd/0); started=$(cut -d' ' -f22 /proc/$id/stat)
          jq --argjson id $id --argjson started $started '.ledger.isolation.masks +=
              [{mask: {kernelThread: {$id, $started}}, own: "0-7", given: "0"}]' \
              /run/cpuherd/state.json >/tmp/state.json
          mv /tmp/state.json /run/cpuherd/"#);
    let stopped = lab.cpuherd("stop owner");
    assert_eq!((stopped.status, stopped.stderr.as_str()), (Some(0), ""));
    wait_until("its `run` has ended", || try_sh("pgrep ^cpuherd").status == Some(1));
    lab.assert_nothing_is_left();
}

/// It is a child of `kthreadd`, in the root cgroup.
fn a_core_dump_handler_is_no_kernel_thread(setup: Setup) {
    const PATTERN: &str = "/proc/sys/kernel/core_pattern";
    let lab = Lab::new(setup);
    lab.afterwards(&format!("echo '{}' >{PATTERN}; kill $(</tmp/handler.pid)", read(PATTERN)));
    write("/tmp/handler", "echo $$ >/tmp/handler.pid; exec sleep 9999 <&-");
    write(PATTERN, "|/bin/sh /tmp/handler");
    try_sh("rm -f /tmp/handler.pid; sh -c 'kill -SEGV $$'");
    wait_until("the handler runs", || try_sh("test -s /tmp/handler.pid").status == Some(0));
    let handler = read("/tmp/handler.pid").parse().unwrap();
    assert_eq!(sh(&format!("ps -o ppid= {handler}")).trim(), "2");
    // Some kernels start it on one NUMA node.
    sh(&format!("taskset -cp 0-7 {handler}"));
    lab.start("owner", "--cpuset 2-3");
    assert_eq!(allowed(handler), cpus("0-1,4-7"));
}

fn an_irqbalance_without_a_socket_is_named(setup: Setup) {
    let lab = Lab::new(setup);
    let run = || lab.cpuherd("run --cpuset 2-3 --isolate full -- true").stderr;
    assert!(!run().contains("irqbalance"));
    // Only its unit makes the folder for the socket.
    let pid = service(&lab, "by-hand", "-p Type=exec", "/usr/sbin/irqbalance --foreground");
    assert_has(&run(), &[&format!("irqbalance (PID {pid}) has no socket"), "BANNED_CPULIST=2-3"]);
}

/// SELinux would deny it a program in a home folder. Here it cannot see the program.
fn a_watcher_that_systemd_cannot_execute_is_a_failure(setup: Setup) {
    let lab = Lab::new(setup);
    lab.afterwards("cpuherd reset --yes");
    service(&lab, "db", "", "sleep 9999");
    let pinned = try_sh(
        "unshare --mount sh -ec 'mount -t tmpfs none /mnt; cp /usr/local/bin/cpuherd /mnt
         /mnt/cpuherd pin --unit db --cpus 1'",
    );
    assert_ne!(pinned.status, Some(0));
    assert_has(&pinned.stderr, &["cpuherd-watcher.service", "may not execute /mnt/cpuherd"]);
    assert_eq!(sh("systemctl show -P ActiveState cpuherd-watcher"), "inactive");
}

/// As Cilium has.
fn another_programs_cgroup2_mount_is_left_alone(setup: Setup) {
    let lab = Lab::new(setup);
    lab.afterwards("umount /run/cilium");
    sh("mount -m -t cgroup2 none /run/cilium");
    let pid = lab.start("owner", "--cpuset 2-3");
    assert_eq!(allowed(pid), cpus("2-3"));
    assert_eq!(sh("find /run/cilium -name '*cpuherd*'"), "");
}
