//! Cpuset partitions: no gap, no change to anyone's settings, and no CPU lost.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use cpuherd_fixtures::{Rng, any_of};
use cpuherd_model::CpuSet;

use super::host::{has_partitions, intruders, main_process, service};
use crate::harness::{Driver, Setup, Test, guest_test};
use crate::lab::{Lab, allowed, assert_has, cpus, set_online};
use crate::lived_in::services::{self, IMAGE};
use crate::shell::{read, sh, try_sh, wait_until, write};

const DEADLINE: &str = "chrt -d -T 1000000 -P 10000000 0 true";

pub fn tests() -> Vec<Test> {
    let by_default = [
        guest_test!(a_partition_follows_resizes_and_hotplug_and_is_mended),
        guest_test!(masks_stand_in_for_a_partition_that_the_kernel_refuses),
        guest_test!(one_that_ends_while_another_starts_narrows_no_kernel_thread),
        guest_test!(a_few_newcomers_never_see_an_exclusive_cpu),
        guest_test!(a_hundred_newcomers_never_see_an_exclusive_cpu).long(),
        guest_test!(a_thousand_raced_grants_lose_no_cpu).long(),
    ];
    let by_default = by_default.into_iter().map(|test| test.with(&[Driver::Systemd]));
    let all =
        by_default.chain([guest_test!(a_partition_changes_no_setting_and_ends_with_its_workload)]);
    all.map(|test| test.only_if(has_partitions)).collect()
}

fn left_to_the_host() -> String {
    read("/sys/fs/cgroup/cpuset.cpus.effective")
}

fn a_partition_changes_no_setting_and_ends_with_its_workload(setup: Setup) {
    let lab = Lab::new(setup);
    let listed =
        || sh("cat /sys/fs/cgroup/{system.slice,init.scope}/cpuset.cpus 2>/dev/null | xargs");
    let before = listed();
    let one = lab.start("one", "--cpuset 2 --isolate full");
    lab.start("two", "--cpuset 4-5");
    assert_eq!(["one", "two"].map(|name| lab.container(name)["partition"].clone()), ["root"; 2]);
    assert_eq!(lab.status()["workloads"][0]["isolatedBy"], "partition");
    assert_has(&sh("cpuherd status"), &["full (partition)", "host (partition)"]);
    assert_eq!((left_to_the_host(), listed()), ("0-1,6-7".to_owned(), before));
    assert_eq!(intruders(&cpus("2-3"), one), [""; 0]);
    assert_eq!(allowed(sh("pgrep -x kswapd1").parse().unwrap()), cpus("6-7"));
    write(
        lab.control(&lab.cgroup("one").with_file_name("idle"), "cpuset.cpus.partition"),
        "member",
    );
    wait_until("its sibling is idle again", || left_to_the_host() == "0-1,6-7");
    sh(DEADLINE);
    for count in [1, 2] {
        sh(&format!("cpuherd run --cpus {count} -- {DEADLINE}"));
    }

    sh(&format!("kill -9 $(ps -o ppid= -p {one}); kill {one}"));
    wait_until("its CPUs are back", || left_to_the_host() == "0-3,6-7");
    sh("cpuherd stop two");
    assert_eq!(left_to_the_host(), "0-7");
    assert_eq!(allowed(sh("pgrep -x kswapd1").parse().unwrap()), cpus("4-7"));
}

fn a_partition_follows_resizes_and_hotplug_and_is_mended(setup: Setup) {
    let lab = Lab::new(setup);
    let pid = lab.start("db", "--cpus 0.5");
    let holds = |count: usize| {
        assert_eq!(lab.container("db")["partition"], "root");
        assert_eq!(allowed(pid).len(), count);
        let online = cpus(&read("/sys/devices/system/cpu/online"));
        assert_eq!(cpus(&left_to_the_host()), &online - &allowed(pid));
    };
    for count in [3, 1, 2] {
        sh(&format!("cpuherd resize db --cpus {count}"));
        holds(count);
    }
    write(lab.control(&lab.cgroup("db"), "cpuset.cpus.partition"), "member");
    wait_until("`run` has mended what a resize made", || {
        lab.container("db")["partition"] == "root"
    });
    for lost in [1, 2] {
        let gone: Vec<_> = allowed(pid).iter().take(lost).collect();
        // The kernel may keep the last CPU of a root domain online, so each loss is mended in turn.
        for cpu in &gone {
            set_online(cpu, false);
            sh("cpuherd reload");
        }
        holds(2);
        for cpu in &gone {
            set_online(cpu, true);
        }
        holds(2);
    }
    sh("cpuherd resize db --cpus 1");
    let only = allowed(pid);
    set_online(&only, false);
    wait_until("`run` has moved it", || {
        allowed(pid).len() == 1 && lab.container("db")["partition"] == "root"
    });
    holds(1);
    set_online(&only, true);
    sh("cpuherd resize db --cpus 2");

    let leaf = PathBuf::from(format!("/sys/fs/cgroup{}", lab.cgroup("db").display()));
    sh("pkill -9 ^cpuherd");
    write(leaf.join("cpuset.cpus.partition"), "member");
    assert_has(&sh("cpuherd status"), &["host (not in force)"]);
    lab.start_daemon();
    for (file, value) in
        [("cpuset.cpus.partition", "member"), ("../../cpuset.cpus.exclusive", "\n")]
    {
        write(leaf.join(file), value);
        wait_until("it is mended", || read(leaf.join("cpuset.cpus.partition")) == "root");
        holds(2);
    }
    lab.await_log("cpuset.cpus.partition to member; it is root again");
}

fn masks_stand_in_for_a_partition_that_the_kernel_refuses(setup: Setup) {
    let lab = Lab::new(setup);
    lab.afterwards(
        "systemctl stop small.slice; systemctl revert small.slice; systemctl daemon-reload",
    );
    sh("systemctl set-property --runtime small.slice AllowedCPUs=2");
    let tenant = service(&lab, "small", "--slice small", "sleep 9999");
    let swappers = ["0", "1"].map(|node| sh(&format!("pgrep -x kswapd{node}")).parse().unwrap());
    lab.start("first", "--cpuset 4-7");
    let second = lab.start("second", "--cpuset 2-3");
    let status = lab.status();
    let mechanisms = [0, 1].map(|at| status["workloads"][at]["isolatedBy"].clone());
    assert_eq!(mechanisms, ["partition", "masks"]);
    assert_eq!(intruders(&cpus("2-3"), second), [""; 0]);
    assert_eq!(swappers.map(allowed), [cpus("0-1"), cpus("0-1")]);
    sh("cpuherd stop second; cpuherd stop first");
    assert_eq!([1, 2, tenant].map(allowed), ["0-7", "0-7", "2"].map(cpus));
    assert_eq!(swappers.map(allowed), [cpus("0-3"), cpus("4-7")]);
}

fn kernel_threads() -> [CpuSet; 3] {
    ["kthreadd", "kswapd0", "kswapd1"]
        .map(|it| allowed(sh(&format!("pgrep -x {it}")).parse().unwrap()))
}

/// The kernel gives an `isolated` partition's CPUs back to the root first, and to its threads a while
/// later. No process changes its cgroup meanwhile, which could deadlock the kernel.
fn one_that_ends_while_another_starts_narrows_no_kernel_thread(setup: Setup) {
    let lab = Lab::new(setup);
    lab.afterwards("rmdir /sys/fs/cgroup/rt{/leaf,}");
    lab.start("db", "--cpus 2");
    sh("cd /sys/fs/cgroup; mkdir rt rt/leaf
        echo +cpuset >rt/cgroup.subtree_control
        for file in rt{,/leaf}/cpuset.cpus{,.exclusive}; do echo 7 >$file; done");
    let other = "/sys/fs/cgroup/rt/leaf/cpuset.cpus.partition";
    let own = lab.control(&lab.cgroup("db"), "cpuset.cpus.exclusive");
    sh("cpuherd resize db --cpus 0.5");
    let before = kernel_threads();
    for round in 0..10 {
        write(other, "isolated");
        assert_eq!(left_to_the_host(), "0-6");
        thread::scope(|scope| {
            let resize = scope.spawn(|| sh("cpuherd resize db --cpus 1"));
            // Its next step makes the partition.
            while !resize.is_finished() && read(&own).is_empty() {}
            write(other, "member");
        });
        assert_eq!(lab.container("db")["partition"], "root");
        sh("cpuherd resize db --cpus 0.5");
        assert_eq!(kernel_threads(), before, "in round {round}");
    }
}

fn a_few_newcomers_never_see_an_exclusive_cpu(setup: Setup) {
    newcomers(setup, 4);
}

fn a_hundred_newcomers_never_see_an_exclusive_cpu(setup: Setup) {
    newcomers(setup, 100);
}

/// Every other service is in a new top-level slice.
fn newcomers(setup: Setup, count: usize) {
    let lab = Lab::new(setup);
    lab.afterwards("cpuherd reset --yes; systemctl stop 'new*.slice'");
    let assert_none_sees = |stem: &str| {
        for number in 0..count {
            let slice =
                if number % 2 == 0 { "system".to_owned() } else { format!("{stem}{number}") };
            let first_act = "grep Cpus_allowed_list /proc/self/status";
            let seen = sh(&format!("systemd-run -q --wait --pipe --slice {slice} {first_act}"));
            assert_eq!(seen, "Cpus_allowed_list:\t0-1,4-7", "in {slice}");
        }
    };
    lab.start("db", "--cpuset 2-3");
    assert_none_sees("newrun");
    sh("cpuherd stop db");

    service(&lab, "db", "-p Type=exec", "sleep 9999");
    let own_choice = service(&lab, "old", "-p Type=exec", "taskset -c 0-1,4-7 sleep 9999");
    // Without the watcher, nothing can hide a late start.
    sh("cpuherd pin --unit db --cpuset 2-3; systemctl stop cpuherd-watcher");
    assert_none_sees("newpin");
    let late = service(&lab, "late", "-p Type=exec", "sleep 9999");
    sh("systemctl restart db");
    assert_eq!(allowed(main_process("db")), cpus("2-3"));
    sh("cpuherd pin --unit db --cpuset 1-3");
    assert_eq!([main_process("db"), late].map(allowed), ["1-3", "0,4-7"].map(cpus));
    sh("cpuherd unpin --unit db");
    assert_eq!([1, main_process("db"), late].map(allowed), ["0-7"; 3].map(cpus));
    assert_eq!(allowed(own_choice), cpus("0-1,4-7"));
}

fn a_thousand_raced_grants_lose_no_cpu(setup: Setup) {
    let lab = Lab::new(setup);
    services::docker(&lab);
    lab.afterwards(
        "systemctl stop rival.slice; systemctl revert rival.slice; systemctl daemon-reload",
    );
    service(&lab, "rival", "--slice rival", "sleep 9999");
    sh(&format!("docker run -d --name rival --network none {IMAGE}"));
    let warnings = || sh("dmesg | grep -e WARNING: -e BUG: || true");
    let (before, threads, is_over) = (warnings(), kernel_threads(), AtomicBool::new(false));
    let race = |mut rng: Rng| {
        while !is_over.load(Ordering::Relaxed) {
            let (list, cpu) = (any_of(&mut rng, &["2", "2-3", "1-5", "0-7"]), rng.u32(1..8));
            let online = format!("/sys/devices/system/cpu/cpu{cpu}/online");
            try_sh(&match rng.u32(..8) {
                0 => format!("docker update --cpuset-cpus {list} rival"),
                1..3 => format!("systemctl set-property --runtime rival.slice AllowedCPUs={list}"),
                3..5 => format!("echo 0 >{online}; sleep 0.2; echo 1 >{online}"),
                5 => "pkill -9 -x cpuherd".to_owned(),
                6 => "pkill -9 ^cpuherd".to_owned(),
                _ => "echo 1 >/sys/fs/cgroup/cpuherd.slice/cgroup.kill".to_owned(),
            });
            thread::sleep(Duration::from_millis(rng.u64(..1500)));
        }
    };
    let granted = thread::scope(|scope| {
        scope.spawn(|| race(Rng::with_seed(1)));
        let mut rng = Rng::with_seed(2);
        let mut grant = |_: &usize| {
            let size = any_of(&mut rng, &["--cpus 1", "--cpus 2", "--cpuset 2-3"]);
            lab.cpuherd(&format!("run -q {size} -- true")).status == Some(0)
        };
        let granted = (0..1000).filter(&mut grant).count();
        is_over.store(true, Ordering::Relaxed);
        granted
    });
    println!("{granted} of 1,000 commands ran to their end");
    assert!(granted > 500);
    wait_until("cpuherd has gone", || try_sh("pgrep ^cpuherd").status == Some(1));
    assert_eq!(left_to_the_host(), "0-7");
    assert_eq!(read("/sys/fs/cgroup/cpuset.cpus.isolated"), "");
    sh("cpuherd reset --yes");
    assert_eq!((allowed(1), kernel_threads(), warnings()), (cpus("0-7"), threads, before));
}
