//! A real kubelet with pinned pods is broken again and again, diagnosed, and repaired.
//!
//! `lab/test --long repair:: break=empty break=policy` runs only those breaks.

use std::panic::catch_unwind;
use std::time::{Duration, Instant};

use rustix::fs::{XattrFlags, getxattr, setxattr};
use serde_json::Value;

use crate::harness::{Driver, Hierarchy, Setup, Test, guest_test};
use crate::lab::{Lab, assert_has, cpus};
use crate::shell::{read, sh, try_sh, wait_until, write};

const SETTINGS: &str = "/etc/kubernetes/conf.d/50.conf";
const CPU_FILE: &str = "/var/lib/kubelet/cpu_manager_state";
const MEMORY_FILE: &str = "/var/lib/kubelet/memory_manager_state";
const UNIT: &str = "/etc/systemd/system/kubelet.service";
const SPARE_CPU: &str = "/sys/devices/system/cpu/cpu7/online";
const HUGE_PAGES: &str = "/sys/devices/system/node/node1/hugepages/hugepages-2048kB/nr_hugepages";
/// Asking the kubelet takes seconds under emulation, so most commands are told.
const VERSION: &str = "--kubelet-version 1.34";

const STATIC: &str = "apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cpuManagerPolicy: static
cpuManagerReconcilePeriod: 2s
reservedSystemCPUs: '0'
kubeReserved: {memory: 156Mi}
memoryManagerPolicy: Static
reservedMemory: [{numaNode: 0, limits: {memory: 256Mi}}]
";
const STRICT: &str = "cpuManagerPolicyOptions: {strict-cpu-reservation: 'true'}\n";

type Break = (&'static str, fn(&Node));

/// Each starts from the same healthy node.
const BREAKS: [Break; 13] = [
    ("empty", |node| node.breaks("cpu-checkpoint-unreadable", &[], || write(CPU_FILE, ""))),
    ("policy", the_policy_changes_both_ways),
    ("drop-in", the_drop_in_mends_or_stands_aside),
    ("debug-pod", all_of_it_works_under_another_root),
    ("reservation", a_pin_becomes_reserved),
    ("offline", |node| node.breaks("cpus-changed", &[], || write(SPARE_CPU, "0"))),
    ("memory-totals", |node| node.breaks("memory-totals-changed", &[], || write(HUGE_PAGES, "8"))),
    ("memory-policy", |node| {
        node.breaks("memory-policy-changed", &[], || edit("Policy: Static", "Policy: None"));
    }),
    ("strict", |node| {
        let damage = || write(SETTINGS, &format!("{STATIC}{STRICT}"));
        node.breaks("cpu-strict-reservation-changed", &[], damage);
    }),
    ("truncated", |node| {
        node.breaks("cpu-checkpoint-unreadable", &[], || write(CPU_FILE, &read(CPU_FILE)[..70]));
    }),
    ("checksum", |node| {
        let damage = || write(CPU_FILE, &read(CPU_FILE).replace("sum\":", "sum\":1"));
        node.breaks("cpu-checkpoint-checksum", &[], damage);
    }),
    ("memory-empty", |node| {
        node.breaks("memory-checkpoint-unreadable", &[], || write(MEMORY_FILE, ""));
    }),
    ("both-empty", |node| {
        let damage = || [CPU_FILE, MEMORY_FILE].into_iter().for_each(|file| write(file, ""));
        node.breaks("cpu-checkpoint-unreadable", &[], damage);
    }),
];

pub fn tests() -> Vec<Test> {
    vec![
        guest_test!(each_break_is_named_and_mended)
            .on(&[Hierarchy::V2])
            .with(&[Driver::Systemd])
            .long(),
        guest_test!(lost_files_and_policy_changes_on_v1)
            .on(&[Hierarchy::V1])
            .with(&[Driver::Cgroupfs])
            .long(),
        guest_test!(a_file_keeps_its_owner_mode_and_label).with(&[Driver::Systemd]),
        guest_test!(an_interrupted_repair_leaves_the_kubelet_running)
            .on(&[Hierarchy::V2])
            .with(&[Driver::Systemd]),
        guest_test!(status_is_the_same_on_a_snapshot).core(),
    ]
}

fn each_break_is_named_and_mended(setup: Setup) {
    try_breaks(setup, &BREAKS.map(|(name, _)| name));
}

fn lost_files_and_policy_changes_on_v1(setup: Setup) {
    try_breaks(setup, &["both-empty", "policy", "debug-pod"]);
}

fn status_is_the_same_on_a_snapshot(setup: Setup) {
    let lab = Lab::new(setup);
    lab.start("pinned", "--cpus 2 --memory 64Mi");
    lab.start("shared", "--cpus 0.5");
    sh("cpuherd snapshot /tmp/own.tar.gz");
    let (live, saved) = (lab.status(), cpuherd("status --root /tmp/own.tar.gz").1);
    assert_eq!(live["workloads"].as_array().map(Vec::len), Some(2));
    for key in ["workloads", "sharedCPUs", "reservedCPUs", "cgroupDriver", "differences"] {
        assert_eq!(saved[key], live[key], "{key}");
    }
}

/// Only root can give a file away or label it.
fn a_file_keeps_its_owner_mode_and_label(_: Setup) {
    const LABEL: (&str, &[u8]) = ("security.selinux", b"system_u:object_r:kubelet_var_lib_t:s0\0");
    let root = tempfile::tempdir_in("/var/tmp").unwrap();
    let (root, header) = (root.path().display(), STATIC.split("cpuManager").next().unwrap());
    let file = format!("{root}{CPU_FILE}");
    sh(&format!("install -D -o 12 -g 34 -m 640 /dev/null {file}"));
    write(format!("{root}/var/lib/kubelet/config.yaml"), header);
    setxattr(&file, LABEL.0, LABEL.1, XattrFlags::empty()).unwrap();

    for (flags, changed) in [("", ""), ("--undo", ""), ("", ".cpuherd-1")] {
        assert_eq!(cpuherd(&format!("repair --yes --root {root} {flags}")).1["applied"], true);
        let (file, mut label) = (format!("{file}{changed}"), [0; 64]);
        let length = getxattr(&file, LABEL.0, &mut label[..]).unwrap();
        assert_eq!(&label[..length], LABEL.1, "{flags} {file}");
        assert_eq!(sh(&format!("stat -c '%u:%g %a' {file}")), "12:34 640", "{flags} {file}");
    }
}

/// The kubelet is a script that takes until it is told to stop. An ordinary user is in the way.
fn an_interrupted_repair_leaves_the_kubelet_running(_: Setup) {
    sh(&format!(
        "install -D /dev/null {CPU_FILE}; cp /bin/sleep /tmp/k3s-server
         printf '#!/bin/sh\\nexec sleep 999' | install /dev/stdin /tmp/kubelet"
    ));
    write("/var/lib/kubelet/config.yaml", STATIC.split("cpuManager").next().unwrap());
    write(
        UNIT,
        "[Service]\nExecStart=/tmp/kubelet --config /var/lib/kubelet/config.yaml\nExecStop=cat /tmp/go\n",
    );
    let state = || sh("systemctl show -P ActiveState kubelet");
    let result = catch_unwind(|| {
        sh("mkfifo /tmp/go; systemctl daemon-reload; systemctl start kubelet
            systemd-run -u in-the-way --uid tester flock /var/lib/kubelet /tmp/k3s-server 999");
        for signal in ["TERM", "KILL"] {
            write(CPU_FILE, "");
            let repair = format!("cpuherd repair --yes --restart {VERSION}");
            let pid = sh(&format!("{repair} &>/dev/null & echo $!"));
            wait_until("the kubelet is stopping", || state() == "deactivating");
            sh(&format!("kill -{signal} {pid}; echo >/tmp/go"));
            if signal == "KILL" {
                wait_until("the kubelet has stopped", || state() == "inactive");
                // As the timer does in a while.
                sh("systemctl is-active cpuherd-repair-recovery.timer
                    systemctl start cpuherd-repair-recovery.service");
            }
            wait_until("the kubelet runs again", || state() == "active");
            assert_eq!(read(CPU_FILE).contains("none"), signal == "TERM");
        }
    });
    try_sh(&format!(
        "set +e; rm /tmp/{{go,kubelet,k3s-server}}
         systemctl stop in-the-way cpuherd-repair-recovery.timer kubelet
         rm -r {UNIT} /var/lib/kubelet; systemctl daemon-reload; systemctl reset-failed"
    ));
    result.unwrap();
}

/// Goes on after a failure, since a node takes minutes to start.
fn try_breaks(setup: Setup, usual: &[&str]) {
    let filters = std::env::var("FILTERS").unwrap_or_default();
    let picked: Vec<_> =
        filters.split(' ').filter_map(|word| word.strip_prefix("break=")).collect();
    let named = |name: &&str| match BREAKS.into_iter().find(|(known, _)| known == name) {
        Some(found) => found,
        None => panic!("there is no break {name}"),
    };
    let breaks: Vec<_> =
        if picked.is_empty() { usual } else { &picked }.iter().map(named).collect();

    let (node, mut failed) = (Node::start(setup), Vec::new());
    for (name, body) in breaks {
        let start = Instant::now();
        let passed = catch_unwind(|| {
            node.restore();
            body(&node);
        });
        let verdict = if passed.is_ok() { "ok" } else { "FAILED" };
        println!("break={name}: {verdict} in {} s", start.elapsed().as_secs());
        failed.extend(passed.err().map(|_| name));
    }
    assert!(failed.is_empty(), "{failed:?}");
}

fn edit(from: &str, to: &str) {
    write(SETTINGS, &format!("{}\n", read(SETTINGS)).replace(from, to));
}

fn a_pin_becomes_reserved(node: &Node) {
    let [taken, _] = node.pins();
    node.breaks("cpu-reservation-changed", &["one"], || {
        edit("CPUs: '0'", &format!("CPUs: '0,{taken}'"));
    });
    wait_until("the container has left the reserved CPU", || node.cpusets()[0] != taken);
}

fn the_policy_changes_both_ways(node: &Node) {
    let before = (read(CPU_FILE), node.cpusets());
    node.breaks("cpu-policy-changed", &["one", "two"], || {
        edit("Policy: static", "Policy: none");
        sh(&format!("cpuherd repair --yes --allow-moves {VERSION}; cpuherd repair --undo --yes"));
        assert_eq!((read(CPU_FILE), node.cpusets()), before, "--undo puts it all back");
    });
    sh("systemctl daemon-reload");
    assert_eq!(node.cpusets(), ["0-7"; 3], "the stale cpusets are cleared for good");

    node.mend("cpu-policy-changed", &[], || edit("Policy: none", "Policy: static"));
    let count = |list: String| cpus(&list).len();
    wait_until("the kubelet has pinned both pods", || node.pins().map(count) == [1, 2]);
}

fn the_drop_in_mends_or_stands_aside(node: &Node) {
    edit("Policy: static", "Policy: none");
    sh(&format!("cp -r packaging/systemd/kubelet.service.d {UNIT}.d"));
    node.restart();
    assert_eq!(node.cpusets(), ["0-7"; 3], "{}", journal());

    sh(&format!("sed -i 's/--before-start/--no-such-flag/' {UNIT}.d/*"));
    node.restart();
    assert_has(&sh("systemctl show -P ExecStartPre kubelet"), &["status=2"]);
}

/// As in a privileged pod that has the node's files at /host, and a network of its own.
fn all_of_it_works_under_another_root(node: &Node) {
    let in_pod = |arguments: &str| {
        let command = format!("cpuherd {arguments} {VERSION} --root /host -o json");
        let script = format!("mkdir -p /host; mount --rbind / /host; {command}");
        let done = try_sh(&format!("unshare --mount --net sh -ec '{script}'"));
        serde_json::from_str::<Value>(&done.stdout).unwrap_or_else(|_| panic!("{done:?}"))
    };
    let pins = node.pins();
    crash(|| write(CPU_FILE, ""));
    assert_eq!(in_pod("doctor"), cpuherd(&format!("doctor {VERSION}")).1);
    assert_eq!(in_pod("repair --yes")["applied"], false, "it must not race a crash loop");
    let repair = in_pod("repair --yes --restart");
    assert_eq!(repair["kubeletHealthy"], true, "{repair:#}");
    node.assert_pods_run();
    assert_eq!(node.pins(), pins);
}

fn crash(damage: impl FnOnce()) {
    sh("systemctl stop kubelet");
    damage();
    sh("systemctl start kubelet");
    wait_until("the kubelet has exited", || {
        sh("sleep 1; systemctl show -P SubState kubelet") == "auto-restart"
    });
}

/// A node with two pinned pods and a shared one. Dropping it leaves the guest as it was.
struct Node {
    /// Each pod's container: its cgroup, its process, and its CPUs at first.
    containers: Vec<(String, String, String)>,
    /// Each file that a break changes, as it was at first.
    files: Vec<(&'static str, String)>,
}

impl Node {
    const PODS: [&str; 3] = ["one", "two", "shared"];

    fn start(setup: Setup) -> Self {
        let mut node = Self { containers: Vec::new(), files: Vec::new() };
        let container = |name: &str, command: &str, cpus: u32| {
            let resources = if cpus == 0 {
                String::new()
            } else {
                format!("limits: {{cpu: {cpus}, memory: 64M}}")
            };
            format!(
                "[{{name: {name}, image: 'localhost/busybox:lab', command: [{command}], resources: {{{resources}}}}}]"
            )
        };
        for (name, cpus) in Self::PODS.into_iter().zip([1, 2, 0]) {
            let init =
                if name == "two" { container("init", "'true'", cpus) } else { "[]".to_owned() };
            let main = container("main", "sleep, '9999'", cpus);
            let spec = format!("{{hostNetwork: true, initContainers: {init}, containers: {main}}}");
            write(
                format!("/tmp/{name}.yaml"),
                &format!("apiVersion: v1\nkind: Pod\nmetadata: {{name: {name}}}\nspec: {spec}\n"),
            );
        }
        write("/tmp/static.yaml", STATIC);
        try_sh("ip link del lab0");
        sh(&format!(
            "DRIVER={} node up /tmp/static.yaml; node pod /tmp/{{one,two,shared}}.yaml",
            setup.driver.name()
        ));
        for pod in Self::PODS {
            let controller = if setup.hierarchy == Hierarchy::V2 { "" } else { "cpuset" };
            let cgroup = sh(&format!("node cgroup {pod} main {controller}"));
            let [process, cpus] =
                ["cgroup.procs", "cpuset.cpus"].map(|file| read(format!("{cgroup}/{file}")));
            node.containers.push((cgroup, process, cpus));
        }
        assert_healthy(&same_on_a_snapshot("healthy"));

        // After one failure it waits in its crash loop, and spares the emulator.
        let command = "/usr/local/bin/kubelet --config /etc/kubernetes/kubelet.yaml --config-dir /etc/kubernetes/conf.d";
        write(
            UNIT,
            &format!(
                "[Service]\nEnvironment=GOMAXPROCS=2\nExecStart={command}\nRestart=always\nRestartSec=1h\n"
            ),
        );
        sh("systemctl stop lab-kubelet; systemctl daemon-reload");
        node.files = [SETTINGS, CPU_FILE, MEMORY_FILE].map(|file| (file, read(file))).into();
        node
    }

    /// Stops the kubelet, and puts everything back as it was at first.
    fn restore(&self) {
        sh(&format!(
            "systemctl stop kubelet; echo 1 >{SPARE_CPU}; echo 0 >{HUGE_PAGES}
             if [ -d {UNIT}.d ]; then rm -r {UNIT}.d; systemctl daemon-reload; fi"
        ));
        for (file, text) in &self.files {
            write(file, text);
        }
        for ((cgroup, _, first), now) in self.containers.iter().zip(self.cpusets()) {
            match cgroup.rsplit('/').next().filter(|name| name.contains(".scope")) {
                _ if *first == now => {}
                Some(scope) => {
                    sh(&format!("systemctl set-property --runtime {scope} AllowedCPUs={first}"));
                }
                None => write(format!("{cgroup}/cpuset.cpus"), first),
            }
        }
    }

    fn cpusets(&self) -> [String; 3] {
        std::array::from_fn(|pod| read(format!("{}/cpuset.cpus", self.containers[pod].0)))
    }

    fn pins(&self) -> [String; 2] {
        let [one, two, _] = self.cpusets();
        [one, two]
    }

    /// Only the pods in `moved` may lose their CPUs, and none may restart.
    fn breaks(&self, code: &str, moved: &[&str], damage: impl FnOnce()) {
        let before = self.pins();
        self.mend(code, moved, damage);
        for ((pod, before), after) in Self::PODS.iter().zip(before).zip(self.pins()) {
            assert!(
                before == after || moved.contains(pod),
                "{code}: {pod} went from {before} to {after}"
            );
        }
    }

    fn mend(&self, code: &str, moved: &[&str], damage: impl FnOnce()) {
        crash(damage);
        let report = same_on_a_snapshot(code);
        let first = &report["findings"][0];
        assert_eq!(
            (&report["kubeletStarts"], &first["code"]),
            (&false.into(), &code.into()),
            "{report:#}"
        );
        assert!(first["evidence"].to_string().contains("\"log"), "the journal agrees: {report:#}");

        let (status, raced) = cpuherd(&format!("repair --yes --allow-moves {VERSION}"));
        assert_eq!(
            (status, &raced["applied"]),
            (1, &false.into()),
            "it must not race a crash loop: {raced:#}"
        );
        let mut named: Vec<_> = raced["moves"]
            .as_array()
            .unwrap()
            .iter()
            .map(|one| one["container"].as_str().unwrap())
            .collect();
        named.sort_unstable();
        assert_eq!(
            named,
            moved.iter().map(|pod| format!("default/{pod}-lab/main")).collect::<Vec<_>>(),
            "{raced:#}"
        );

        let consent = if moved.is_empty() { "" } else { "--allow-moves" };
        let (status, repair) = cpuherd(&format!("repair --yes --restart {VERSION} {consent}"));
        assert_eq!(
            (status, &repair["kubeletHealthy"]),
            (0, &true.into()),
            "{repair:#}\n{}",
            journal()
        );
        self.assert_pods_run();
        assert_healthy(&cpuherd(&format!("doctor {VERSION}")).1);
    }

    fn restart(&self) {
        sh("systemctl daemon-reload; systemctl restart kubelet");
        self.assert_pods_run();
    }

    fn assert_pods_run(&self) {
        let phases = "sleep 1; curl -fsS 127.0.0.1:10255/pods | jq -r '[.items[].status.phase] | join(\" \")'";
        wait_until("the kubelet has admitted the pods again", || {
            let phases = try_sh(phases).stdout;
            let has_exited = sh("systemctl show -P SubState kubelet") != "running";
            assert!(!has_exited && !phases.contains("Failed"), "{phases}\n{}", journal());
            phases == "Running Running Running"
        });
        // Time for a round of reconciling, in which it would move them.
        std::thread::sleep(Duration::from_secs(3));
        for (cgroup, process, _) in &self.containers {
            assert_eq!(&read(format!("{cgroup}/cgroup.procs")), process, "{cgroup} was restarted");
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        try_sh(&format!(
            "set +e
             systemctl stop kubelet lab-kubelet
             for id in $(ctr -n k8s.io tasks ls -q); do ctr -n k8s.io tasks rm -f $id; done
             ctr -n k8s.io containers rm $(ctr -n k8s.io containers ls -q)
             systemctl stop lab-containerd kubepods.slice
             kill $(pidof containerd-shim-runc-v2)
             find /sys/fs/cgroup/{{,*/}}kubepods* -depth -type d -delete
             umount $(findmnt -rno TARGET | grep -E '^/(run/containerd|var/lib/kubelet)/')
             rm -rf {UNIT}{{,.d}} /etc/kubernetes /var/lib/{{kubelet,containerd}} /run/containerd /var/log/{{containers,pods,kubelet.log}}
             systemctl daemon-reload; systemctl reset-failed; ip link del lab0
             echo 1 >{SPARE_CPU}; echo 0 >{HUGE_PAGES}"
        ));
    }
}

#[track_caller]
fn cpuherd(arguments: &str) -> (i32, Value) {
    let done = try_sh(&format!("cpuherd {arguments} -o json"));
    let answer =
        serde_json::from_str(&done.stdout).unwrap_or_else(|_| panic!("{arguments}: {done:?}"));
    (done.status.unwrap(), answer)
}

fn journal() -> String {
    sh("journalctl -u kubelet -n 30 --no-pager")
}

/// The node's diagnosis, which its snapshot must repeat. That stays in the shared folder.
fn same_on_a_snapshot(name: &str) -> Value {
    let live = cpuherd(&format!("doctor {VERSION}"));
    sh(&format!("cpuherd snapshot {name}.tar.gz"));
    assert_eq!(cpuherd(&format!("doctor --root {name}.tar.gz")), live);
    live.1
}

#[track_caller]
fn assert_healthy(report: &Value) {
    let all_info =
        report["findings"].as_array().unwrap().iter().all(|finding| finding["severity"] == "info");
    assert!(report["kubeletStarts"] == true && all_info, "{report:#}");
}
