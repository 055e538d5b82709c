//! The native placement, through its public interface.
#![allow(clippy::unwrap_used, clippy::panic, reason = "helpers of tests")]

mod choices;
mod churn;
mod exhaustive;
mod foreign_pins;
mod kubernetes;
mod pinning;
mod referee;
mod refusals;
mod resizing;
mod settling;

use cpuherd_engine::{Grants, Native, Refusal};
use cpuherd_fixtures::{Hardware, guaranteed};
use cpuherd_model::{CoreType, CpuSet, Machine, Pod, Role, Settings};

/// A node and what runs on it, kept as the live node keeps it: settled before each decision.
#[derive(Clone, Debug)]
struct Node {
    machine: Machine,
    settings: Settings,
    reserved: CpuSet,
    running: Vec<(Pod, Grants)>,
}

impl Node {
    fn new(machine: Machine, settings: Settings) -> Self {
        Self { machine, settings, reserved: CpuSet::new(), running: Vec::new() }
    }

    fn settle(&mut self) -> Native {
        let running: Vec<_> = self.running.iter().map(|(pod, grants)| (pod, grants)).collect();
        let (native, settled) =
            Native::settle(&self.machine, &self.settings, &self.reserved, &running);
        self.running.iter_mut().zip(settled).for_each(|((_, grants), new)| *grants = new);
        self.reserved = cpuherd_engine::Placement::reserved_cpus(&native);
        native
    }

    fn start(&mut self, pod: &Pod) -> Result<Grants, Refusal> {
        let grants = self.settle().plan(pod)?.grants;
        self.running.push((pod.clone(), grants.clone()));
        Ok(grants)
    }

    /// Starts a command, and gives its CPUs.
    fn run(&mut self, limits: &str) -> String {
        let name = format!("p{}", self.running.len());
        self.start(&command(&name, limits)).unwrap()["c0"].cpus.to_string()
    }

    /// Starts a command on exactly the CPUs of each list.
    fn occupy(&mut self, lists: &str) {
        for list in lists.split_whitespace() {
            let mut pod = command(list, &format!("cpu={}", cpus(list).len()));
            pod.hints.cpus = cpus(list);
            self.start(&pod).unwrap();
            self.running.last_mut().unwrap().0.hints.cpus = CpuSet::new();
        }
    }

    fn finish_init_containers(&mut self, workload: usize) {
        let (pod, grants) = &mut self.running[workload];
        grants.retain(|name, _| pod.container(name).unwrap().role.stays());
    }

    /// The CPUs of each workload's first container, once settled.
    fn pins(&mut self) -> Vec<String> {
        self.settle();
        self.running.iter().map(|(_, grants)| grants["c0"].cpus.to_string()).collect()
    }

    fn set_online(&mut self, list: &str, online: bool) {
        let chosen = self.machine.cpus.iter_mut().filter(|cpu| cpus(list).contains(cpu.id));
        chosen.for_each(|cpu| cpu.online = online);
    }
}

fn cpus(list: &str) -> CpuSet {
    list.parse().unwrap()
}

fn pod(containers: &[(Role, &str)]) -> Pod {
    guaranteed("pod", containers.iter().map(|&(role, limits)| (role, limits.parse().unwrap())))
}

/// What `run --cpus` asks for.
fn command(name: &str, limits: &str) -> Pod {
    let mut pod = Pod { name: name.to_owned(), ..pod(&[(Role::App, limits)]) };
    pod.hints.exclusive = true;
    pod
}

/// CPUs 0-7 on node 0 and 8-15 on node 1, in pairs, with 16Gi each.
fn two_nodes() -> Machine {
    Hardware { sockets: 2, ..Hardware::default() }.build()
}

/// Fast pairs 0-7, and slow single threads 8-15.
fn hybrid() -> Machine {
    let mut machine = Hardware { cores: 16, threads: 1, ..Hardware::default() }.build();
    for cpu in &mut machine.cpus {
        let is_slow = cpu.id.0 >= 8;
        cpu.core_type = Some(CoreType(is_slow.into()));
        cpu.core.iter_mut().filter(|_| !is_slow).for_each(|core| core.0 /= 2);
    }
    machine
}

/// The default settings, with `changes` in the form of their JSON.
fn settings(changes: serde_json::Value) -> Settings {
    Settings { eviction_memory: None, ..serde_json::from_value(changes).unwrap() }
}

/// How many seeds a property test tries. `CPUHERD_SEEDS` asks for more.
fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..std::env::var("CPUHERD_SEEDS").map_or(usual, |count| count.parse().unwrap())
}
