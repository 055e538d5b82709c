//! Isolation: the host keeps off exclusive CPUs, and afterwards has all that it had before.

mod balancer;
pub mod host;
mod partitions;

use std::collections::BTreeMap;
use std::fs;

use cpuherd_model::CpuSet;

use self::balancer::Balancer;
use self::host::{Spinners, has_partitions, intruders, service};
use crate::harness::{Driver, Hierarchy, Setup, Test, guest_test};
use crate::lab::{Lab, STATE, allowed, assert_has, cpus};
use crate::shell::{read, sh, wait_until, write};

const OWN_LIST: &str = "grep -h Cpus_allowed_list /proc/self/status";

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        guest_test!(the_host_keeps_off_by_default_and_so_do_newcomers)
            .core()
            .with(&[Driver::Systemd]),
        guest_test!(a_host_that_spins_on_every_cpu_gets_none_of_the_workloads)
            .core()
            .with(&[Driver::Systemd]),
        guest_test!(after_a_kill_and_a_reset_everything_is_allowed_what_it_was).core(),
        guest_test!(a_lost_state_file_does_not_leave_the_host_narrowed).with(&[Driver::Cgroupfs]),
        guest_test!(the_daemon_sees_what_others_set_on_a_stopped_slice)
            .on(&[Hierarchy::V2])
            .with(&[Driver::Systemd]),
        guest_test!(the_daemon_confines_newcomers_and_follows_its_settings)
            .with(&[Driver::Systemd]),
    ];
    tests.extend(partitions::tests());
    tests
}

fn lists(text: &str) -> Vec<String> {
    text.lines().map(|line| line.trim_start_matches("Cpus_allowed_list:\t").to_owned()).collect()
}

/// A top-level slice on v2, or a cpuset on v1, with a process in it. Returns that process.
fn tenant(lab: &Lab, name: &str, list: Option<&str>) -> u32 {
    if lab.is_v2() {
        lab.afterwards(&format!(
            "systemctl stop {name}.slice; rm -rf /run/systemd/system.control/{name}.slice.d"
        ));
        list.inspect(|list| limit(lab, name, list));
        return service(lab, name, &format!("--slice {name}"), "sleep 9999");
    }
    let cpuset = format!("/sys/fs/cgroup/cpuset/{name}");
    lab.afterwards(&format!("rmdir {cpuset}/inner {cpuset}"));
    let pid = service(lab, name, "", "sleep 9999");
    // As container runtimes do, the inner one copies its parent.
    sh(&format!(
        "mkdir {cpuset}; cd {cpuset}; echo 0-1 >cpuset.mems; echo 1 >cgroup.clone_children
        echo {} >cpuset.cpus; mkdir inner; echo {pid} >inner/cgroup.procs",
        list.unwrap_or("0-7")
    ));
    pid
}

/// Narrows a tenant, as its owner would.
fn limit(lab: &Lab, name: &str, list: &str) {
    sh(&lab.by_version(
        format!("cd /sys/fs/cgroup/cpuset/{name}; echo {list} >inner/cpuset.cpus; echo {list} >cpuset.cpus"),
        format!("systemctl set-property --runtime {name}.slice AllowedCPUs={list}"),
    ));
}

fn the_host_keeps_off_by_default_and_so_do_newcomers(setup: Setup) {
    let lab = Lab::new(setup);
    lab.afterwards("systemctl stop machine.slice");
    let first_act = |flags: &str| {
        let files = format!("/proc/1/status /proc/{}/status", std::process::id());
        lists(&sh(&format!("cpuherd run --cpuset 2-3 {flags} -- {OWN_LIST} {files}")))
    };
    assert_eq!(first_act("--isolate workloads"), ["2-3", "0-7", "0-7"]);
    assert_eq!(first_act(""), ["2-3", "0-1,4-7", "0-1,4-7"]);
    assert_eq!(allowed(1), cpus("0-7"));

    let pinned = lab.start("db", "--cpuset 2-3");
    assert_eq!(intruders(&cpus("2-3"), pinned), [""; 0]);
    let compactor = sh("pgrep -x kcompactd0").parse().unwrap();
    assert_eq!(allowed(compactor), cpus("0-1"));
    let in_a_machine = sh(&format!("systemd-run -q --scope --slice machine {OWN_LIST}"));
    assert_eq!(lists(&in_a_machine), ["0-1,4-7"]);
    let late = tenant(&lab, "late", None);
    wait_until("a new top-level cgroup is confined", || allowed(late) == cpus("0-1,4-7"));
    sh("cpuherd stop db");
    assert_eq!([1, late, compactor].map(allowed), ["0-7", "0-7", "0-3"].map(cpus));
    assert_eq!(
        sh(
            "find /run/systemd/system.control /run/systemd/transient -name 50-AllowedCPUs.conf 2>/dev/null || true"
        ),
        ""
    );
}

fn a_host_that_spins_on_every_cpu_gets_none_of_the_workloads(setup: Setup) {
    let lab = Lab::new(setup);
    let host = Spinners::start(&lab);
    let spinners = &host.0;
    let places = || spinners.iter().map(|&pid| allowed(pid).to_string()).collect::<Vec<_>>();
    // The CPU that it last ran on, and the clock ticks that it has had.
    let seen = |pid: u32| {
        let stat = read(format!("/proc/{pid}/stat"));
        let field = |number: usize| stat.split(' ').nth(number - 1).unwrap().to_owned();
        (cpus(&field(39)), field(14).parse::<u64>().unwrap())
    };
    let spin = || {
        let before: Vec<_> = spinners.iter().map(|&pid| seen(pid).1).collect();
        host.signal("CONT");
        wait_until("all have spun", || {
            spinners.iter().zip(&before).all(|(&pid, ticks)| seen(pid).1 > ticks + 5)
        });
        host.signal("STOP");
        spinners.iter().filter_map(|&pid| seen(pid).0.first()).collect::<CpuSet>()
    };
    assert_eq!(spin(), cpus("0-7"));
    let pinned = lab.start("db", "--cpuset 2-3 --isolate host");
    assert_eq!(spin(), cpus("0-1,4-7"));
    assert_eq!(intruders(&cpus("2-3"), pinned), [""; 0]);
    assert_eq!(places(), ["0", "1", "0-1,4-7", "0-1,4-7", "4", "5", "6", "7"]);
    sh("cpuherd stop db");
    assert_eq!(places(), ["0", "1", "2", "3", "4", "5", "6", "7"]);
}

/// What each IRQ, the workqueues and some threads are allowed.
fn masks(pids: &[u32]) -> BTreeMap<String, String> {
    let irqs = fs::read_dir("/proc/irq").unwrap().map(|entry| entry.unwrap().path());
    let files = irqs.map(|path| if path.is_dir() { path.join("smp_affinity_list") } else { path });
    let files = files.chain(["/sys/devices/virtual/workqueue/cpumask".into()]);
    let threads = pids.iter().map(|&pid| (format!("process {pid}"), allowed(pid).to_string()));
    files.map(|file| (file.display().to_string(), read(&file))).chain(threads).collect()
}

fn after_a_kill_and_a_reset_everything_is_allowed_what_it_was(setup: Setup) {
    let lab = Lab::new(setup);
    let balancer = Balancer::start();
    let [serial, clock] = [4, 8].map(|irq| format!("/proc/irq/{irq}/smp_affinity_list"));
    lab.afterwards(&format!("echo 0-7 >{serial}; echo 0-7 >{clock}"));
    write(&serial, "2");
    write(&clock, "0-7");
    let narrow = tenant(&lab, "narrow", Some("1-3"));
    let changing = tenant(&lab, "changing", None);
    let bound = service(&lab, "bound", "-p CPUAffinity=3-4", "sleep 9999");
    wait_until("it has its affinity", || allowed(bound) == cpus("3-4"));
    let swapper: u32 = sh("pgrep -x kswapd0").parse().unwrap();
    let watched = [1, 2, narrow, changing, bound, swapper];
    let mut before = masks(&watched);

    let started = lab.cpuherd("run --name db --cpuset 2 --isolate full --detach -- sleep 9999");
    assert_has(&started.stderr, &["the kernel refuses to move IRQs ", "nor on sibling CPU 3"]);
    let pinned =
        sh("cat /sys/fs/cgroup/{pids/,}cpuherd*/*db*/app-main/cgroup.procs 2>/dev/null || true");
    let pinned: u32 = pinned.parse().unwrap();
    assert_eq!(intruders(&cpus("2-3"), pinned), [""; 0]);
    let during = masks(&watched);
    let host = "0-1,4-7";
    assert_eq!(
        watched.map(|pid| &*during[&format!("process {pid}")]),
        [host, host, "1", host, "4", "0-1"]
    );
    assert_eq!([&during[&serial], &during[&clock]], [host, host]);
    assert_eq!(during["/proc/irq/default_smp_affinity"], "f3");
    assert_eq!(during["/sys/devices/virtual/workqueue/cpumask"], "f3");
    assert_eq!(balancer.orders(), ["settings cpus 2-3"]);
    let status = lab.status();
    assert_eq!([&status["idleCPUs"], &status["sharedCPUs"]], ["3", host]);
    assert_eq!(status["differences"], serde_json::json!([]));

    // What others set meanwhile is theirs to keep.
    write(&clock, "6");
    limit(&lab, "changing", "4-5");
    before.extend([(clock, "6".to_owned()), (format!("process {changing}"), "4-5".to_owned())]);
    sh(&format!("kill -9 $(ps -o ppid= -p {pinned})"));
    assert_has(&sh("cpuherd reset"), &["set /proc/irq/4/smp_affinity to 2", "Nothing was changed"]);
    assert_eq!(allowed(1), cpus(host));
    sh("cpuherd reset --yes");
    assert_eq!(masks(&watched), before);
    assert_eq!(balancer.orders(), ["settings cpus 2-3", "settings cpus NULL"]);
    assert_eq!(allowed(pinned), cpus("0-7"));
    if lab.is_v2() {
        let units = "system.slice init.scope machine.slice user.slice narrow.slice changing.slice";
        let properties = sh(&format!("systemctl show -p AllowedCPUs {units} | xargs"));
        let open = if has_partitions() { "" } else { "0-7" };
        assert_eq!(properties.replace("AllowedCPUs", ""), format!("={open} ={open} = = =1-3 =4-5"));
    } else {
        assert_eq!(read("/proc/1/cpuset"), "/");
    }
}

fn a_lost_state_file_does_not_leave_the_host_narrowed(setup: Setup) {
    let lab = Lab::new(setup);
    let narrow = tenant(&lab, "narrow", Some("1-6"));
    lab.start("loose", "--cpuset 6 --isolate workloads");
    lab.start("db", "--cpuset 2-3");
    sh(&format!("rm {STATE}; cpuherd run -- true"));
    assert_eq!([1, narrow].map(allowed), [cpus("0-1,4-7"), cpus("1,4-6")]);
    sh(&format!("rm {STATE}; cpuherd stop db"));
    assert_eq!([1, narrow].map(allowed), [cpus("0-7"), cpus("1-6")]);
}

fn the_daemon_sees_what_others_set_on_a_stopped_slice(setup: Setup) {
    let lab = Lab::new(setup);
    lab.afterwards("systemctl stop machine.slice; systemctl revert machine.slice");
    sh("systemctl stop machine.slice");
    lab.start_daemon();
    // A pin has masks on every kernel.
    lab.afterwards("cpuherd reset --yes");
    service(&lab, "db", "", "sleep 9999");
    sh("cpuherd pin --unit db --cpuset 2-3");
    let after = |change: &str| {
        cpus(
            &sh(&format!("{change} >/dev/null; systemctl show -P AllowedCPUs machine.slice"))
                .replace(' ', ","),
        )
    };
    let set = "systemctl set-property machine.slice";
    assert_eq!(after("cpuherd reload"), cpus("0-1,4-7"));
    assert_eq!(after(&format!("{set} --runtime AllowedCPUs=0-5; cpuherd reload")), cpus("0-1,4-5"));
    // A value in /etc wins whenever systemd loads the slice anew, so this waits for its start.
    sh(&format!("{set} AllowedCPUs=1-4; cpuherd reload"));
    let guest = service(&lab, "guest", "--slice machine", "sleep 999");
    wait_until("the slice is confined", || allowed(guest) == cpus("1,4"));
    assert_eq!(after("cpuherd unpin --unit db"), cpus("1-4"));
}

fn the_daemon_confines_newcomers_and_follows_its_settings(setup: Setup) {
    let lab = Lab::with_settings(setup, "isolation: workloads");
    lab.start_daemon();
    let pinned = lab.start("db", "--cpuset 2-3");
    sh(&format!("kill -9 $(ps -o ppid= -p {pinned})"));
    assert_eq!(allowed(1), cpus("0-7"));
    lab.configure("isolation: host");
    wait_until("the host has left", || allowed(1) == cpus("0-1,4-7"));
    let late = tenant(&lab, "late", None);
    wait_until("a new top-level cgroup is confined", || allowed(late) == cpus("0-1,4-7"));
    sh(&format!("kill {pinned}"));
    wait_until("the host has regrown", || [1, late].map(allowed) == [cpus("0-7"), cpus("0-7")]);
}
