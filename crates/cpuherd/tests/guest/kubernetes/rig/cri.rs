//! Pods made through containerd's CRI as a kubelet would make them, only sooner and step by step.
//!
//! The field numbers are those of `runtime.v1`, in Kubernetes' `cri-api`.

use std::cell::Cell;
use std::fs;
use std::sync::atomic::{AtomicU32, Ordering};

use super::container::{IMAGE, SCRIPT};
use super::grpc::{self, Message, message};
use super::{Container, KUBELET_SETTINGS, Node, await_some};
use crate::harness::Driver;
use crate::shell::{sh, try_sh, write};

const LOGS: &str = "/var/log/pods";
const PERIOD: usize = 100_000;
const MEMORY: usize = 64 << 20;

/// A pod's class, with the request of each of its containers in millicores.
#[derive(Clone, Copy, Debug)]
pub enum Class {
    BestEffort,
    Burstable(usize),
    Guaranteed(usize),
}

/// It is removed when it is dropped.
pub struct Sandbox {
    name: String,
    class: Class,
    id: String,
    config: Message,
    /// The kubelet's labels, by which others know the pod.
    labels: [(&'static str, String); 3],
    remove_cgroup: String,
    attempts: Cell<usize>,
}

/// Leaves what a kubelet that has run leaves: its settings, and the cgroups of the classes.
pub fn prepare(driver: Driver) {
    sh("mkdir -p /etc/kubernetes /var/lib/kubelet");
    let settings = format!("{KUBELET_SETTINGS}cgroupDriver: {}\n", driver.name());
    write("/var/lib/kubelet/config.yaml", &settings);
    sh(match driver {
        Driver::Systemd => {
            "systemctl start kubepods-{burstable,besteffort}.slice
             systemctl set-property --runtime kubepods.slice AllowedCPUs=0-7"
        }
        Driver::Cgroupfs => {
            "cd /sys/fs/cgroup; mkdir -p {cpu,cpuset,memory,pids}/kubepods/{burstable,besteffort}
             for level in cpuset/kubepods/{,burstable,besteffort}; do
                 echo 0-7 >$level/cpuset.cpus; echo 0-1 >$level/cpuset.mems
             done"
        }
    });
}

fn call(method: &str, request: &Message) -> Result<String, String> {
    let method = format!("runtime.v1.RuntimeService/{method}");
    grpc::call("/run/containerd/containerd.sock", &method, request)
}

/// The node's network and processes: there is no pod network, and containers look at each other.
fn namespaces() -> Message {
    const NODE: usize = 2;
    message().number(1, NODE).number(2, NODE)
}

impl Class {
    /// One of each that runs in the shared pool, with a name for its pod.
    pub const SHARED: [(&str, Self); 3] = [
        ("besteffort", Self::BestEffort),
        ("burstable", Self::Burstable(50)),
        ("fractional", Self::Guaranteed(900)),
    ];

    fn level(self) -> Option<&'static str> {
        match self {
            Self::BestEffort => Some("besteffort"),
            Self::Burstable(_) => Some("burstable"),
            Self::Guaranteed(_) => None,
        }
    }

    fn resources(self) -> Message {
        let period = message().number(1, PERIOD);
        match self {
            Self::BestEffort => period.number(3, 2),
            Self::Burstable(millis) => period.number(3, millis * 1024 / 1000),
            Self::Guaranteed(millis) => period
                .number(2, millis * PERIOD / 1000)
                .number(3, millis * 1024 / 1000)
                .number(4, MEMORY),
        }
    }
}

impl Sandbox {
    pub fn new(node: &Node, name: &str, class: Class) -> Self {
        Self::annotated(node, name, class, &[])
    }

    pub fn annotated(node: &Node, name: &str, class: Class, annotations: &[(&str, &str)]) -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let uid =
            format!("{:06x}00-0000-4000-8000-000000000000", MADE.fetch_add(1, Ordering::Relaxed));
        let pod = format!("pod{uid}");
        let levels: Vec<_> = ["kubepods"].into_iter().chain(class.level()).chain([&*pod]).collect();
        let (parent, remove_cgroup) = match node.driver {
            Driver::Systemd => {
                let slice = |depth| {
                    let names = levels.iter().take(depth).map(|level| level.replace('-', "_"));
                    format!("{}.slice", names.collect::<Vec<_>>().join("-"))
                };
                let slices: Vec<_> = (1..=levels.len()).map(slice).collect();
                (slices.join("/"), format!("systemctl stop {}", slice(levels.len())))
            }
            Driver::Cgroupfs => {
                (levels.join("/"), format!("rmdir /sys/fs/cgroup/*/{}", levels.join("/")))
            }
        };

        let labels = [
            ("io.kubernetes.pod.name", name.to_owned()),
            ("io.kubernetes.pod.namespace", "default".to_owned()),
            ("io.kubernetes.pod.uid", uid.clone()),
        ];
        let linux = message()
            .text(1, &format!("/{parent}"))
            .nested(2, &message().nested(1, &namespaces()))
            .nested(5, &class.resources());
        let mut config = message()
            .nested(1, &message().text(1, name).text(2, &uid).text(3, "default"))
            .text(3, LOGS)
            .nested(8, &linux);
        for (key, value) in &labels {
            config = config.entry(6, key, value);
        }
        // Of two entries with one key, the last counts.
        for (key, value) in [("kubernetes.io/config.source", "api")].iter().chain(annotations) {
            config = config.entry(7, key, value);
        }
        fs::create_dir_all(LOGS).unwrap();
        let id = call("RunPodSandbox", &message().nested(1, &config)).unwrap();
        Self { name: name.to_owned(), class, id, config, labels, remove_cgroup, attempts: 0.into() }
    }

    fn log(&self) -> String {
        format!("{}-{}.log", self.id, self.attempts.get())
    }

    fn create_with(&self, name: &str, command: &[&str]) -> Result<String, String> {
        self.attempts.update(|attempts| attempts + 1);
        let linux = message()
            .nested(1, &self.class.resources())
            .nested(2, &message().nested(3, &namespaces()));
        let mut config = message()
            .nested(1, &message().text(1, name).number(2, self.attempts.get()))
            .nested(2, &message().text(1, IMAGE))
            .entry(9, "io.kubernetes.container.name", name)
            .text(11, &self.log())
            .nested(15, &linux);
        for word in command {
            config = config.text(3, word);
        }
        for (key, value) in &self.labels {
            config = config.entry(9, key, value);
        }
        call(
            "CreateContainer",
            &message().text(1, &self.id).nested(2, &config).nested(3, &self.config),
        )
    }

    /// Returns the id of a container that has yet to start, or why it was refused.
    pub fn create(&self, name: &str) -> Result<String, String> {
        self.create_with(name, &["sh", "-c", SCRIPT])
    }

    pub fn start(&self, id: &str) -> Container {
        call("StartContainer", &message().text(1, id)).unwrap();
        Container::await_id(&self.name, id)
    }

    #[track_caller]
    pub fn run(&self, name: &str) -> Container {
        self.start(&self.create(name).unwrap())
    }

    /// Runs a command as the container `main`, and returns so many lines of what it prints.
    pub fn output(&self, command: &[&str], count: usize) -> Vec<String> {
        let id = self.create_with("main", command).unwrap();
        call("StartContainer", &message().text(1, &id)).unwrap();
        await_some("the container has printed its lines", || {
            let log = fs::read_to_string(format!("{LOGS}/{}", self.log())).ok()?;
            let lines = log.lines().filter_map(|line| line.split_once(" F "));
            let lines: Vec<_> = lines.map(|(_, text)| text.to_owned()).collect();
            (lines.len() >= count).then_some(lines)
        })
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        for method in ["StopPodSandbox", "RemovePodSandbox"] {
            // containerd fails to stop a container that is just exiting. A kubelet tries again too.
            let attempt = || call(method, &message().text(1, &self.id));
            let done = attempt().or_else(|_| attempt()).or_else(|_| attempt());
            assert!(done.is_ok() || std::thread::panicking(), "{method}: {done:?}");
        }
        try_sh(&self.remove_cgroup);
    }
}
