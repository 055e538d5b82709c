//! Nodes inside containers: two side by side, unconfigured, each within its own cgroup and cpuset.

use std::path::Path;

use cpuherd_model::CpuSet;
use serde_json::Value;

use crate::harness::{Driver, Hierarchy, Setup, Test, guest_test};
use crate::lab::{Lab, assert_has, cpus, own_cgroups};
use crate::shell::{Done, read, sh, try_sh, wait_until, write};

/// The dash makes systemd put `\x2d` in a machine's cgroup.
const NODES: [(&str, &str); 2] = [("node-a", "0-3"), ("node-b", "4-7")];
const V1: &[Hierarchy] = &[Hierarchy::V1, Hierarchy::Hybrid];

pub fn tests() -> Vec<Test> {
    vec![
        guest_test!(booted_machines).with(&[Driver::Systemd]),
        guest_test!(cgroup_namespaces_without_systemd).with(&[Driver::Cgroupfs]),
        guest_test!(a_missing_controller_is_named_with_the_level_where_it_stops)
            .on(&[Hierarchy::V2])
            .with(&[Driver::Cgroupfs]),
        guest_test!(an_unmounted_controller_is_named).on(V1).with(&[Driver::Cgroupfs]),
    ]
}

#[track_caller]
fn succeeded(done: Done) -> String {
    assert_eq!(done.status, Some(0), "{}\n{}", done.stdout, done.stderr);
    done.stdout
}

/// Runs a shared and a pinned workload in each node at once. `inside` runs a script in one, and
/// `home` is what the host calls its cgroup.
fn side_by_side(inside: impl Fn(&str, &str) -> Done, home: impl Fn(&str) -> String, driver: &str) {
    for (node, _) in NODES {
        succeeded(inside(node, "cpuherd run --name shared --detach -- sleep 8888 >/dev/null"));
    }
    for (node, list) in NODES {
        let pinned = "cpuherd run -q --cpus 2 --memory 64Mi -- sh -c 'grep -h Cpus_allowed_list /proc/self/status; cpuherd status -o json'";
        let seen = succeeded(inside(node, pinned));
        let (own, status) = seen.split_once('\n').unwrap();
        let (own, status): (CpuSet, Value) = (
            cpus(own.trim_start_matches("Cpus_allowed_list:")),
            serde_json::from_str(status).unwrap(),
        );
        assert!(own.len() == 2 && own.is_subset(&cpus(list)), "{node} gave {own}");
        assert_eq!(status["cgroupDriver"], driver);
        let level = if driver == "systemd" { "host" } else { "workloads" };
        assert_eq!(status["workloads"][1]["isolation"], level);
        let masks = "/proc/irq/default_smp_affinity /sys/devices/virtual/workqueue/cpumask";
        let full = inside(node, &format!("cpuherd run --cpus 2 --isolate full -- cat {masks}"));
        assert_has(&full.stderr, &["they belong to the whole machine"]);
        assert_eq!(succeeded(full), "ff\nff");
        assert_eq!(status["workloads"].as_array().unwrap().len(), 2, "{status:#}");
        assert_eq!(
            status["workloads"][0]["containers"]["main"]["cpus"],
            (&cpus(list) - &own).to_string()
        );
        assert_has(&inside(node, "cpuherd run --cpus 4 -- true").stderr, &["was refused"]);
    }
    let homes = sh(
        "for pid in $(pgrep -fx 'sleep 8888'); do grep -E '^0::|:memory:' /proc/$pid/cgroup | head -1; done",
    );
    for ((node, _), line) in NODES.iter().zip(homes.lines()) {
        assert_has(line, &[&format!(":{}/cpuherd", home(node))]);
    }
    assert_eq!(homes.lines().count(), 2);
    for (node, _) in NODES {
        succeeded(inside(node, "cpuherd stop shared"));
    }
    wait_until("nothing is left", || {
        sh("find /sys/fs/cgroup -name '*cpuherd*' 2>/dev/null || true").is_empty()
    });
}

/// Makes a v1 cpuset, which systemd does not do for its machines.
fn v1_cpuset(node: &str, list: &str) -> String {
    format!(
        "cd /sys/fs/cgroup/cpuset; mkdir -p {node}; echo {list} >{node}/cpuset.cpus; echo 0-1 >{node}/cpuset.mems; echo $$ >{node}/cgroup.procs; cd /"
    )
}

fn booted_machines(setup: Setup) {
    let lab = Lab::new(setup);
    lab.afterwards(
        "machinectl terminate node-a node-b; timeout 60 pidwait -x systemd-nspawn
        systemctl stop machine.slice systemd-machined; rmdir /sys/fs/cgroup/cpuset/node-?",
    );
    for (node, list) in NODES {
        let confine = lab.by_version(v1_cpuset(node, list), String::new());
        sh(&format!(
            "{confine}
            setsid -f systemd-nspawn -q -M {node} -D / --volatile=yes --private-network --console=passive --property=AllowedCPUs={list} \
            -b systemd.firstboot=off systemd.unit=basic.target systemd.wants=dbus.service systemd.mask=ldconfig.service \
            systemd.mask=systemd-hwdb-update.service systemd.mask=systemd-journal-catalog-update.service \
            {} >/tmp/{node}.log 2>&1",
            lab.by_version("SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1", "")
        ));
    }
    let inside = |node: &str, script: &str| {
        write("/usr/local/bin/in-machine", script);
        try_sh(&format!(
            "timeout 100 systemd-run -M {node} -q --wait -p KillMode=process sh -c 'sh /usr/local/bin/in-machine >/run/out 2>/run/err' || status=$?
            cd /proc/$(machinectl show -P Leader {node})/root/run; cat out; cat err >&2; exit ${{status:-0}}"
        ))
    };
    let scope = |node: &str| format!("/machine.slice/machine-{}.scope", node.replace('-', "\\x2d"));
    for (node, _) in NODES {
        wait_until("the machine has booted", || inside(node, "true").status == Some(0));
        // What the kubelet stumbles over: a controller or its folder is missing, and the name is odd.
        let home = Path::new(&scope(node)).to_owned();
        if lab.is_v2() {
            assert!(
                !read(lab.file(&home, "", "payload/cgroup.controllers")).contains("hugetlb"),
                "the hazard is gone"
            );
        } else {
            assert!(
                lab.file(&home, "memory", "").exists() && !lab.file(&home, "cpuset", "").exists(),
                "the hazard is gone"
            );
            let refused = inside(node, "cpuherd run --cpus 1 -- true");
            assert_has(&refused.stderr, &["read-only", "mount -o remount"]);
            // The change that it asks for, made from outside.
            let remedy = refused.stderr.lines().find(|line| line.contains("nsenter")).unwrap();
            sh(&remedy.replace("MACHINE", node));
        }
    }
    side_by_side(inside, |node| scope(node) + lab.by_version("", "/payload"), "systemd");
}

/// Starts a process in a cgroup namespace of its own, with no systemd in sight, whose root it sits in.
fn namespace(lab: &Lab, node: &str, properties: &str, confine: &str) {
    lab.afterwards(&format!("systemctl stop {node}.service; rmdir /sys/fs/cgroup/cpuset/{node}"));
    let mount = lab.by_version(
        "mount -t tmpfs none $c; for one in cpuset cpu,cpuacct memory pids; do mount -m -t cgroup -o $one none $c/$one; done",
        "mount -t cgroup2 none $c",
    );
    write(format!("/tmp/{node}.sh"), &format!(
        "{confine}
        exec unshare -Cm sh -ec 'c=/sys/fs/cgroup; umount -R $c; {mount}
            mount -t tmpfs -o mode=755 none /run; mount -t tmpfs none /etc/cpuherd; exec sh -c \"while :; do sleep 99 & wait; done\" {node}-ready'"
    ));
    sh(&format!(
        "systemd-run -q --collect -u {node} -p KillSignal=KILL {properties} sh /tmp/{node}.sh"
    ));
    wait_until("the namespace is ready", || {
        try_sh(&format!("pgrep -f '^sh -c while.*{node}-ready$'")).status == Some(0)
    });
}

/// Joins the namespace's first process in its cgroups and namespaces, as `docker exec` does.
fn enter(node: &str, script: &str) -> Done {
    write("/tmp/enter.sh", script);
    try_sh(&format!(
        "first=$(pgrep -f '^sh -c while.*{node}-ready$')
        while IFS=: read -r _ names path; do
            folder=/sys/fs/cgroup/${{names#name=}}$path
            [ ! -d $folder ] || [ $path = / ] || echo $$ >$folder/cgroup.procs
        done </proc/$first/cgroup
        exec nsenter -C -m -t $first sh /tmp/enter.sh"
    ))
}

fn cgroup_namespaces_without_systemd(setup: Setup) {
    let lab = Lab::new(setup);
    if lab.is_v2() {
        // runc enables every controller above its containers, and systemd leaves this one on.
        write("/sys/fs/cgroup/system.slice/cgroup.subtree_control", "-hugetlb");
    }
    for (node, list) in NODES {
        let confine = lab.by_version(v1_cpuset(node, list), String::new());
        namespace(
            &lab,
            node,
            &format!("-p Delegate=yes -p AllowedCPUs={list} -p MemoryMax=512M"),
            &confine,
        );
        if lab.is_v2() {
            let by_hand = enter(node, "/bin/echo +memory >/sys/fs/cgroup/cgroup.subtree_control");
            assert_has(&by_hand.stderr, &["Device or resource busy"]);
        }
        assert_has(&enter(node, "cpuherd run --memory 600Mi -- true").stderr, &["was refused"]);
    }
    side_by_side(enter, |node| format!("/system.slice/{node}.service"), "cgroupfs");
    if lab.is_v2() {
        assert_eq!(
            succeeded(enter(
                "node-a",
                "cat /sys/fs/cgroup/cgroup.subtree_control /proc/self/cgroup"
            )),
            "0::/"
        );
    }
    let daemon = succeeded(enter(
        "node-a",
        "cpuherd daemon 2>/run/log & until grep -q ready /run/log; do sleep 0.1; done; kill $!; wait; cat /run/log",
    ));
    assert_has(&daemon, &["going without a controller", "hugetlb"]);
}

fn a_missing_controller_is_named_with_the_level_where_it_stops(setup: Setup) {
    let lab = Lab::new(setup);
    namespace(&lab, "node-a", "-p 'Delegate=memory pids'", "");
    let refused = enter("node-a", "cpuherd run --cpus 1 -- true");
    assert_eq!(refused.status, Some(125));
    assert_has(
        &refused.stderr,
        &["the cpuset controller stops outside this container", "Delegate=cpuset"],
    );
    let without = enter("node-a", "cpuherd run --memory 64Mi -- true");
    assert_eq!(without.status, Some(0), "{}", without.stderr);
    assert_has(&without.stderr, &["CPU weights are not enforced"]);

    lab.afterwards("rmdir /sys/fs/cgroup/outer/inner /sys/fs/cgroup/outer");
    sh("mkdir -p /sys/fs/cgroup/outer/inner");
    let refused = lab.cpuherd("run --cgroup-root /outer/inner --memory 64Mi -- true");
    assert_has(
        &refused.stderr,
        &[
            "the memory controller stops at /sys/fs/cgroup/outer,",
            "+memory to /sys/fs/cgroup/outer/cgroup.subtree_control",
        ],
    );
    assert_eq!(own_cgroups(), "");
}

fn an_unmounted_controller_is_named(setup: Setup) {
    let _lab = Lab::new(setup);
    let without = |controller: &str, flags: &str| {
        try_sh(&format!(
            "unshare -m sh -c 'umount /sys/fs/cgroup/{controller}; cpuherd run {flags} -- true'"
        ))
    };
    assert_has(
        &without("cpuset", "--cpus 1").stderr,
        &["the cpuset controller is not mounted", "mount -m -t cgroup -o cpuset"],
    );
    let goes_ahead = without("memory", "--cpus 1");
    assert_eq!(goes_ahead.status, Some(0), "{}", goes_ahead.stderr);
    assert_has(&goes_ahead.stderr, &["are not enforced", "memory controller"]);
}
