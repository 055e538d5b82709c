//! The guest's own processes, as the host that has to keep off.

use std::fs;

use cpuherd_model::CpuSet;

use crate::harness::{Hierarchy, booted_hierarchy};
use crate::lab::{Lab, cpus};
use crate::shell::{read, sh, wait_until, write};

/// Stops itself, and spins once it is continued.
pub const SPIN: &str = "kill -STOP $$; while :; do :; done";

pub fn kernel_is_from(major: u32, minor: u32) -> bool {
    let release = read("/proc/sys/kernel/osrelease");
    release.split('.').take(2).map(|number| number.parse::<u32>().unwrap()).ge([major, minor])
}

/// Whether a command's CPUs become a partition in this guest.
pub fn has_partitions() -> bool {
    booted_hierarchy() == Some(Hierarchy::V2) && kernel_is_from(6, 12)
}

/// A host service with one process bound to each CPU. They start out stopped.
pub struct Spinners(pub Vec<u32>);

impl Spinners {
    pub fn start(lab: &Lab) -> Self {
        write("/tmp/spin", SPIN);
        write(
            "/tmp/spin-all",
            "for cpu in 0 1 2 3 4 5 6 7; do taskset -c $cpu sh /tmp/spin & done; wait",
        );
        let parent = service(lab, "noise", "-p KillSignal=KILL", "sh /tmp/spin-all");
        wait_until("all are ready", || sh(&format!("pgrep -c -r T -P {parent} || true")) == "8");
        let children = read(format!("/proc/{parent}/task/{parent}/children"));
        Self(children.split(' ').map(|pid| pid.parse().unwrap()).collect())
    }

    pub fn signal(&self, name: &str) {
        let pids: Vec<_> = self.0.iter().map(u32::to_string).collect();
        sh(&format!("kill -{name} {}", pids.join(" ")));
    }
}

/// Starts a transient service, and returns its process.
pub fn service(lab: &Lab, name: &str, flags: &str, command: &str) -> u32 {
    lab.afterwards(&format!("systemctl stop {name}.service"));
    sh(&format!("systemd-run -q --collect -u {name} {flags} {command}"));
    main_process(name)
}

pub fn main_process(service: &str) -> u32 {
    sh(&format!("systemctl show -P MainPID {service}.service")).parse().unwrap()
}

/// The threads, other than the kernel's and `owner`, that may run on any of `taken`.
pub fn intruders(taken: &CpuSet, owner: u32) -> Vec<String> {
    let processes = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    let programs = processes.filter(|process| process.join("exe").read_link().is_ok());
    let threads =
        programs.flat_map(|process| fs::read_dir(process.join("task")).into_iter().flatten());
    let statuses =
        threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("status")).ok());
    let intruder = |status: String| {
        let field = |key| status.lines().find_map(|line| line.strip_prefix(key)).unwrap().trim();
        let (pid, list) = (field("Tgid:"), field("Cpus_allowed_list:"));
        (pid != owner.to_string() && !cpus(list).is_disjoint(taken))
            .then(|| format!("{} ({pid}) on {list}", field("Name:")))
    };
    statuses.filter_map(intruder).collect()
}
