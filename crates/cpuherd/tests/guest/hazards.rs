//! Four of the five failures that break the kubelet; the fifth is in `nested`.
//!
//! Each test first shows that the hazard is present on this kernel and this systemd.

use std::fs;
use std::path::Path;

use crate::harness::{Driver, Hierarchy, Setup, Test, guest_test};
use crate::lab::{Lab, STATE, allowed, assert_has, cpus};
use crate::shell::{read, sh, try_sh, wait_until, write};

const V1: &[Hierarchy] = &[Hierarchy::V1, Hierarchy::Hybrid];

pub fn tests() -> Vec<Test> {
    vec![
        guest_test!(the_pool_moves_under_child_cgroups_without_touching_devices).core().on(V1),
        guest_test!(the_pool_moves_under_child_cgroups_on_v2).on(&[Hierarchy::V2]),
        guest_test!(a_kubelet_does_not_survive_a_policy_change)
            .with(&[Driver::Systemd])
            .on(&[Hierarchy::V2])
            .long(),
        guest_test!(settings_change_both_ways_running_or_stopped),
        guest_test!(controllers_and_values_outlast_systemds_reloads).on(&[Hierarchy::V2]),
        guest_test!(values_outlast_systemds_reloads_on_v1).on(V1),
        guest_test!(runs_outlast_systemds_executing_itself_anew).with(&[Driver::Systemd]),
        guest_test!(the_real_root_is_never_limited),
    ]
}

fn the_pool_moves_under_child_cgroups_without_touching_devices(setup: Setup) {
    let lab = Lab::new(setup);
    let devices = Path::new("/sys/fs/cgroup/devices/caller");
    // The workload's `run` is in it, and ends a moment after `stop`.
    lab.afterwards(
        "cd /sys/fs/cgroup/devices; rmdir caller/child
        for _ in $(seq 600); do rmdir caller && break; sleep 0.1; done",
    );
    sh(
        "cd /sys/fs/cgroup/devices; mkdir caller; echo a >caller/devices.deny; echo 'c 1:* rwm' >caller/devices.allow; mkdir caller/child",
    );
    assert!(fs::write(devices.join("devices.allow"), "a *:* rwm").is_err(), "the hazard is gone");

    sh("echo $$ >/sys/fs/cgroup/devices/caller/cgroup.procs
        cpuherd run --name nest --detach -- sh -c 'sleep 9999 & sleep 9999 & wait' >/dev/null");
    let cpuset = lab.file(&lab.cgroup("nest"), "cpuset", "");
    wait_until("its children have started", || {
        read(cpuset.join("cgroup.procs")).lines().count() == 3
    });
    let pids: Vec<u32> =
        read(cpuset.join("cgroup.procs")).lines().map(|pid| pid.parse().unwrap()).collect();
    for (child, list, pid) in [("all", "0-7", pids[1]), ("all/some", "5-6", pids[2])] {
        fs::create_dir(cpuset.join(child)).unwrap();
        write(cpuset.join(child).join("cpuset.mems"), "0-1");
        write(cpuset.join(child).join("cpuset.cpus"), list);
        write(cpuset.join(child).join("cgroup.procs"), &pid.to_string());
    }
    assert!(
        fs::write(cpuset.join("cpuset.cpus"), "0-5").is_err(),
        "a child no longer blocks its parent"
    );
    let access = || {
        (read(devices.join("devices.list")), sh(&format!("grep devices /proc/{}/cgroup", pids[0])))
    };
    let before = access();
    let lists = || pids.iter().map(|&pid| allowed(pid).to_string()).collect::<Vec<_>>();

    lab.start("one", "--cpuset 6");
    assert_eq!(lists(), ["0-5,7", "0-5,7", "5"]);
    lab.start("two", "--cpuset 5");
    assert_eq!(lists(), ["0-4,7", "0-4,7", "0-4,7"]);
    sh("cpuherd stop one two");
    assert_eq!(lists(), ["0-7", "0-7", "5-6"]);

    assert_eq!(
        sh(
            "strace -f -o /tmp/calls -s 999 -e trace=open,openat,sendmsg cpuherd run -q --cpuset 6 -- true 2>&1"
        ),
        ""
    );
    let calls = read("/tmp/calls");
    assert!(
        calls.contains("/some/cpuset.cpus")
            && !calls.contains("/devices.")
            && !calls.contains("Device"),
        "{calls}"
    );
    assert_eq!(access(), before);
    assert_eq!(before.0, "c 1:* rwm");
}

fn the_pool_moves_under_child_cgroups_on_v2(setup: Setup) {
    let lab = Lab::new(setup);
    let pid = lab.start("nest", "");
    let own = lab.file(&lab.cgroup("nest"), "", "");
    sh(&format!(
        "cd {}; mkdir child; echo {pid} >child/cgroup.procs; echo +cpuset >cgroup.subtree_control; echo 5-6 >child/cpuset.cpus",
        own.display()
    ));
    lab.start("one", "--cpuset 6");
    assert_eq!(allowed(pid), cpus("5"));
    lab.start("two", "--cpuset 5");
    assert_eq!(allowed(pid), cpus("0-4,7"));
    sh("cpuherd stop one two");
    assert_eq!(allowed(pid), cpus("5-6"));
}

fn a_kubelet_does_not_survive_a_policy_change(_: Setup) {
    let start = |settings: &str| {
        write(
            "/tmp/kubelet.yaml",
            &format!(
                "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n{settings}"
            ),
        );
        try_sh("node kubelet /tmp/kubelet.yaml")
    };
    sh("ip link del lab0 2>/dev/null || true; rm -rf /var/lib/kubelet/*_state; node containerd");
    let (first, second) = (
        start("cpuManagerPolicy: static\nkubeReserved: {cpu: '1'}"),
        start("cpuManagerPolicy: none"),
    );
    try_sh("node down");
    assert_eq!((first.status, second.status), (Some(0), Some(1)), "{}", first.stderr);
    assert_has(&second.stderr, &["differs from state checkpoint policy"]);
}

fn settings_change_both_ways_running_or_stopped(setup: Setup) {
    let lab = Lab::new(setup);
    let (shared, left, right) = (
        lab.start("shared", ""),
        lab.start("left", "--cpuset 1"),
        lab.start("right", "--cpuset 4-5"),
    );
    let lists = || [shared, left, right].map(|pid| allowed(pid).to_string());
    let right_cgroup = lab.cgroup("right");
    let quotas = || [lab.quota(&right_cgroup), lab.quota(right_cgroup.parent().unwrap())];
    let stages = [
        (
            "cpuManagerPolicyOptions: {full-pcpus-only: 'true', strict-cpu-reservation: 'true'}",
            ["2-3,6-7", "1", "4-5"],
        ),
        ("reservedSystemCPUs: '0,7'", ["0,2-3,6-7", "1", "4-5"]),
        ("cpuManagerPolicy: none", ["0-7", "0-7", "0-7"]),
        ("", ["0,2-3,6-7", "1", "4-5"]),
    ];
    for way in ["a running daemon", "a stopped daemon", "no daemon"] {
        if way == "a running daemon" {
            lab.start_daemon();
        }
        for (settings, expected) in stages {
            if way != "a running daemon" {
                lab.stop_daemon();
            }
            lab.configure(settings);
            match way {
                "a stopped daemon" => drop(lab.start_daemon()),
                "no daemon" => drop(sh("cpuherd reload")),
                _ => {}
            }
            let quota = Some(200_000).filter(|_| settings.ends_with("none"));
            wait_until(&format!("{settings:?} holds with {way}"), || {
                lists() == expected && quotas() == [quota; 2]
            });
        }
    }

    // A reservation that takes one of a pin's CPUs moves that one, and only when it is asked for.
    lab.configure("reservedSystemCPUs: '0,5'");
    assert_has(&sh("cpuherd reload --dry-run"), &["right/main moves from CPUs 4-5 to CPUs 4,"]);
    assert_has(&lab.cpuherd("run -- true").stderr, &["not in force", "right/main moves"]);
    assert_eq!(lists()[2], "4-5");
    sh("cpuherd reload");
    assert!(["4,6", "4,7"].contains(&lists()[2].as_str()) && lists()[1] == "1", "{:?}", lists());
}

/// Every value and enabled controller in and above a cgroup.
fn values_along(lab: &Lab, cgroup: &Path) -> Vec<String> {
    let v2 = [
        "cpuset.cpus.effective",
        "cpu.max",
        "cpu.weight",
        "memory.max",
        "memory.swap.max",
        "pids.max",
    ];
    let v1 = [
        "cpuset.cpus",
        "cpu.cfs_quota_us",
        "cpu.shares",
        "memory.limit_in_bytes",
        "memory.memsw.limit_in_bytes",
        "pids.max",
    ];
    let levels = cgroup.ancestors().filter(|level| level.parent().is_some());
    let files =
        levels.flat_map(|level| lab.by_version(v1, v2).map(|file| lab.control(level, file)));
    files.map(|file| format!("{}: {}", file.display(), read(&file))).collect()
}

fn disturb_systemd_under_both_policies(lab: &Lab) {
    lab.afterwards("systemctl stop other.slice cpuherd-guest.slice; systemctl revert other.slice");
    for policy in ["static", "none"] {
        lab.configure(&format!("cpuManagerPolicy: {policy}\npodPidsLimit: 500"));
        let pids = [
            lab.start("shared", "--cpus 333m --memory 50M"),
            lab.start("whole", "--cpus 2 --memory 64Mi"),
        ];
        let cgroups = [lab.cgroup("shared"), lab.cgroup("whole")];
        let state = || {
            (
                cgroups.each_ref().map(|cgroup| values_along(lab, cgroup)),
                pids.map(allowed),
                // systemd moves everyone in and out of blkio as it needs that, and cpuherd has no use for it.
                pids.map(|pid| sh(&format!("grep -v blkio /proc/{pid}/cgroup"))),
            )
        };
        let before = state();
        assert_eq!(before.1[1].len(), if policy == "static" { 2 } else { 8 });
        let mut disturbances = vec![
            "systemctl daemon-reload",
            "systemctl set-property --runtime other.slice IOWeight=50 CPUWeight=10; systemctl start other.slice",
            "systemctl daemon-reexec",
            "systemctl stop other.slice; systemctl revert other.slice",
        ];
        if lab.setup.driver == Driver::Systemd {
            disturbances.push("systemd-run -q --wait --slice cpuherd-guest.slice -p IOWeight=50 true; systemctl stop cpuherd-guest.slice");
            disturbances.push("for unit in $(systemctl list-units --plain --no-legend 'cpuherd*' | cut -d' ' -f1); do
                systemctl set-property --runtime $unit IOAccounting=yes; done");
        }
        for disturbance in disturbances {
            sh(disturbance);
            assert_eq!(state(), before, "policy {policy}, after: {disturbance}");
        }
        // `revert` has also taken isolation's property off the stopped slice.
        let mut differences = lab.status()["differences"].as_array().unwrap().clone();
        differences.retain(|one| !one.to_string().contains("AllowedCPUs of other.slice"));
        assert!(differences.is_empty(), "{differences:?}");
        sh("cpuherd stop --all");
    }
}

fn controllers_and_values_outlast_systemds_reloads(setup: Setup) {
    let lab = Lab::new(setup);
    assert_eq!(
        sh("systemctl show '*' -P DelegateControllers | grep -c cpuset || true"),
        "0",
        "a delegated unit would hide the hazard"
    );
    lab.afterwards("systemctl stop victim.slice; systemctl revert victim.slice victim-a.slice");
    // A slice that isolation gave back lists every CPU until then, which keeps the controller on.
    sh("systemctl daemon-reload");
    sh("systemctl start victim.slice; cd /sys/fs/cgroup; echo +cpuset >cgroup.subtree_control; echo 2-3 >victim.slice/cpuset.cpus
        systemctl set-property --runtime victim-a.slice IOWeight=50; systemctl start victim-a.slice");
    assert!(!Path::new("/sys/fs/cgroup/victim.slice/cpuset.cpus").exists(), "the hazard is gone");
    sh("systemctl stop victim.slice");
    disturb_systemd_under_both_policies(&lab);
}

fn values_outlast_systemds_reloads_on_v1(setup: Setup) {
    disturb_systemd_under_both_policies(&Lab::new(setup));
}

/// An upgrade of systemd does that, and it hangs up on everyone meanwhile.
fn runs_outlast_systemds_executing_itself_anew(setup: Setup) {
    let _lab = Lab::new(setup);
    sh("for round in 1 2 3; do systemctl daemon-reexec; sleep 0.5; done &
        while kill -0 $! 2>/dev/null; do cpuherd run -q --cpus 1 -- true; done; wait $!");
}

fn the_real_root_is_never_limited(setup: Setup) {
    let lab = Lab::with_settings(
        setup,
        "cgroupsPerQOS: false\nenforceNodeAllocatable: [pods, system-reserved, kube-reserved]\n\
         systemReserved: {cpu: '1', memory: 1Gi}\nsystemReservedCgroup: /\n\
         memoryManagerPolicy: Static\nreservedMemory: [{numaNode: 0, limits: {memory: 1Gi}}]",
    );
    assert!(
        fs::write(lab.memory_limit(Path::new("/")), "1073741824").is_err(),
        "the hazard is gone"
    );
    for (command, status) in [("run -- true", 125), ("daemon", 2)] {
        let done = try_sh(&format!(
            "strace -f -o /tmp/calls -e trace=mkdir,mkdirat,open,openat,connect cpuherd {command}"
        ));
        assert_eq!(done.status, Some(status), "{}", done.stderr);
        assert_has(
            &done.stderr,
            &[
                "cgroupsPerQOS",
                "systemReservedCgroup",
                "kubeReservedCgroup",
                "reservedMemory",
                "1124Mi",
            ],
        );
        let calls = read("/tmp/calls");
        assert!(
            !["O_WRONLY", "O_RDWR", "mkdir", "systemd/private"]
                .iter()
                .any(|write| calls.contains(write)),
            "{calls}"
        );
    }
    assert!(!Path::new(STATE).exists());

    lab.configure("systemReserved: {cpu: '1', memory: 1Gi, pid: '100'}");
    sh("strace -f -o /tmp/calls -e trace=open,openat cpuherd run --cpus 1 --memory 64Mi -- true");
    let calls = read("/tmp/calls");
    let written: Vec<_> = calls
        .lines()
        .filter(|call| call.contains("O_WRONLY") && call.contains("/sys/fs/cgroup"))
        .collect();
    assert!(written.len() > 3);
    assert!(
        written
            .iter()
            // On v1 the host's tasks go back to the root cpuset.
            .all(|call| ["/cpuherd", "cgroup.subtree_control", "/cpuset/tasks"]
                .iter()
                .any(|part| call.contains(part))),
        "{written:#?}"
    );
}
