//! A real kubelet with pinned pods is broken again and again, diagnosed, and repaired.

use serde_json::Value;

use crate::harness::{Driver, Hierarchy, Setup, Test, guest_test};
use crate::shell::{read, sh, try_sh, wait_until, write};

const SETTINGS: &str = "/etc/kubernetes/conf.d/50.conf";
const CPU_FILE: &str = "/var/lib/kubelet/cpu_manager_state";
const MEMORY_FILE: &str = "/var/lib/kubelet/memory_manager_state";
const UNIT: &str = "/etc/systemd/system/kubelet.service";
const SPARE_CPU: &str = "/sys/devices/system/cpu/cpu7/online";
const HUGE_PAGES: &str = "/sys/devices/system/node/node1/hugepages/hugepages-2048kB/nr_hugepages";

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

pub fn tests() -> Vec<Test> {
    vec![
        guest_test!(eleven_breaks_are_named_and_mended)
            .on(&[Hierarchy::V2])
            .with(&[Driver::Systemd])
            .long(),
        guest_test!(a_lost_file_and_a_policy_change_on_v1)
            .on(&[Hierarchy::V1])
            .with(&[Driver::Cgroupfs])
            .long(),
    ]
}

fn eleven_breaks_are_named_and_mended(setup: Setup) {
    let node = Node::start(setup);
    let edit =
        |from: &str, to: &str| write(SETTINGS, &format!("{}\n", read(SETTINGS)).replace(from, to));

    node.breaks("cpu-checkpoint-unreadable", &[], || write(CPU_FILE, ""));
    node.breaks("cpu-checkpoint-unreadable", &[], || write(CPU_FILE, &read(CPU_FILE)[..70]));
    node.breaks("cpu-checkpoint-checksum", &[], || {
        write(CPU_FILE, &read(CPU_FILE).replace("\"checksum\":", "\"checksum\":1"));
    });
    node.breaks("cpu-strict-reservation-changed", &[], || {
        write(SETTINGS, &format!("{STATIC}{STRICT}"));
    });
    node.breaks("cpus-changed", &[], || write(SPARE_CPU, "0"));
    node.breaks("memory-totals-changed", &[], || write(HUGE_PAGES, "8"));
    node.breaks("memory-checkpoint-unreadable", &[], || write(MEMORY_FILE, ""));
    node.breaks("memory-policy-changed", &[], || edit("Policy: Static", "Policy: None"));

    let taken = node.cpus("one");
    node.breaks("cpu-reservation-changed", &["one"], || {
        edit("CPUs: '0'", &format!("CPUs: '0,{taken}'"));
    });
    wait_until("the container has left the reserved CPU", || node.cpus("one") != taken);

    node.breaks("cpu-policy-changed", &["one", "two"], || {
        edit(STRICT, "");
        edit("Policy: static", "Policy: none");
    });
    assert_eq!(Node::PODS.map(|pod| node.cpus(pod)), ["0-6"; 3], "the stale cpusets are cleared");
    node.breaks_and_pins("cpu-policy-changed", || edit("Policy: none", "Policy: static"));

    sh(&format!("cp -r packaging/systemd/kubelet.service.d {UNIT}.d; systemctl daemon-reload"));
    let pins = node.pins();
    write(SPARE_CPU, "1");
    node.restart();
    assert_eq!(node.pins(), pins, "the drop-in mends the checkpoint, and moves nothing");
    sh(&format!("sed -i 's/--before-start/--no-such-flag/' {UNIT}.d/*; systemctl daemon-reload"));
    node.restart();
}

fn a_lost_file_and_a_policy_change_on_v1(setup: Setup) {
    let node = Node::start(setup);
    node.breaks("cpu-checkpoint-unreadable", &[], || {
        write(CPU_FILE, "");
        write(MEMORY_FILE, "");
    });
    node.breaks("cpu-policy-changed", &["one", "two"], || {
        write(SETTINGS, &STATIC.replace("Policy: static", "Policy: none"));
    });
    assert_eq!(Node::PODS.map(|pod| node.cpus(pod)), ["0-7"; 3], "the stale cpusets are cleared");
}

/// A node with two pinned pods and a shared one. Dropping it leaves the guest as it was.
struct Node {
    /// Each pod's container: its cgroup, and its process.
    containers: Vec<(String, String)>,
}

impl Node {
    const PODS: [&str; 3] = ["one", "two", "shared"];

    fn start(setup: Setup) -> Self {
        let mut node = Self { containers: Vec::new() };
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
            node.containers.push((cgroup.clone(), read(format!("{cgroup}/cgroup.procs"))));
        }
        assert_healthy(&same_on_a_snapshot());

        // After one failure it waits in its crash loop, and spares the emulator.
        let command = "/usr/local/bin/kubelet --config /etc/kubernetes/kubelet.yaml --config-dir /etc/kubernetes/conf.d";
        write(
            UNIT,
            &format!(
                "[Service]\nEnvironment=GOMAXPROCS=2\nExecStart={command}\nRestart=always\nRestartSec=1h\n"
            ),
        );
        sh("systemctl stop lab-kubelet; systemctl daemon-reload");
        node
    }

    fn cpus(&self, pod: &str) -> String {
        let (cgroup, _) =
            &self.containers[Self::PODS.iter().position(|&name| name == pod).unwrap()];
        read(format!("{cgroup}/cpuset.cpus"))
    }

    fn pins(&self) -> [String; 2] {
        ["one", "two"].map(|pod| self.cpus(pod))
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

    fn breaks_and_pins(&self, code: &str, damage: impl FnOnce()) {
        self.mend(code, &[], damage);
        let count = |list: String| list.parse::<cpuherd_model::CpuSet>().unwrap().len();
        wait_until("the kubelet has pinned both pods", || self.pins().map(count) == [1, 2]);
    }

    fn mend(&self, code: &str, moved: &[&str], damage: impl FnOnce()) {
        println!("breaking it: {code}");
        sh("systemctl stop kubelet");
        damage();
        sh("systemctl start kubelet");
        wait_until("the kubelet has exited", || {
            sh("sleep 1; systemctl show -P SubState kubelet") == "auto-restart"
        });

        let report = same_on_a_snapshot();
        let first = &report["findings"][0];
        assert_eq!(
            (&report["kubeletStarts"], &first["code"]),
            (&false.into(), &code.into()),
            "{report:#}"
        );
        assert!(first["evidence"].to_string().contains("\"log"), "the journal agrees: {report:#}");

        let (status, raced) = cpuherd("repair --yes --allow-moves --kubelet-version 1.34");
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
        let (status, repair) =
            cpuherd(&format!("repair --yes --restart --kubelet-version 1.34 {consent}"));
        assert_eq!(
            (status, &repair["kubeletHealthy"]),
            (0, &true.into()),
            "{repair:#}\n{}",
            journal()
        );
        self.assert_pods_run();
        assert_healthy(&cpuherd("doctor").1);
    }

    fn restart(&self) {
        sh("systemctl restart kubelet");
        self.assert_pods_run();
    }

    fn assert_pods_run(&self) {
        let phases = "sleep 1; curl -fsS 127.0.0.1:10255/pods | jq -r '[.items[].status.phase] | join(\" \")'";
        wait_until("the kubelet has admitted the pods again", || {
            let phases = try_sh(phases).stdout;
            assert!(!phases.contains("Failed"), "{}", journal());
            phases == "Running Running Running"
        });
        // Time for a round of reconciling, in which it would move them.
        std::thread::sleep(std::time::Duration::from_secs(3));
        for (cgroup, process) in &self.containers {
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

/// The node's diagnosis, which its snapshot must repeat.
fn same_on_a_snapshot() -> Value {
    let live = cpuherd("doctor");
    sh("cpuherd snapshot /tmp/node.tar.gz");
    assert_eq!(cpuherd("doctor --root /tmp/node.tar.gz"), live);
    live.1
}

#[track_caller]
fn assert_healthy(report: &Value) {
    let all_info =
        report["findings"].as_array().unwrap().iter().all(|finding| finding["severity"] == "info");
    assert!(report["kubeletStarts"] == true && all_info, "{report:#}");
}
