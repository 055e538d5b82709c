//! How the cost of native placement grows with the machine and with the number of events.
//!
//! Both figures are ratios of CPU time from one run, so they say little about the computer that
//! runs them. The exit status is 1 if one misses its target.

use std::hint::black_box;
use std::process::ExitCode;
use std::time::Duration;

use cpuherd_engine::{Native, Placement};
use cpuherd_fixtures::{Hardware, Rng, any_of, gib, guaranteed, one_in};
use cpuherd_model::{
    MemoryPolicy, Pod, PodKey, Quantity, Resource, ResourceList, Role, Settings, TopologyPolicy,
    TopologyScope,
};

use rustix::time::{ClockId, clock_gettime};

const LARGE_MACHINE_TARGET: f64 = 10.0;
const MANY_EVENTS_TARGET: f64 = 12.0;
const PODS: usize = 1000;
const ROUNDS: usize = 3;

/// Nodes of 16 CPUs, four to a socket.
fn hardware(nodes: u32) -> Hardware {
    Hardware { sockets: nodes / 4, nodes: 4, caches: 2, cores: 4, threads: 2, node_memory: gib(32) }
}

/// Pods of one to three containers, some of them larger than a node.
fn pods(count: usize) -> Vec<Pod> {
    let rng = &mut Rng::with_seed(1);
    let pod = |at| {
        let containers = any_of(rng, &[1, 1, 2, 3]);
        let container = |position| {
            let cpus = any_of(rng, &[1, 1, 2, 2, 3, 4, 4, 6, 8, 12, 20]);
            let mut limits = ResourceList::default();
            limits.set(Resource::Cpu, Quantity::whole(cpus));
            limits.set(Resource::Memory, gib(rng.u64(1..=2 * cpus)));
            let is_init = position + 1 < containers && one_in(rng, 3);
            (if is_init { Role::Init } else { Role::App }, limits)
        };
        guaranteed(&format!("p{at}"), (0..containers).map(container))
    };
    (0..count).map(pod).collect()
}

/// Offers each pod to a node that is kept about three quarters full, refusals included.
fn churn(empty: &Native, cpus: usize, pods: &[Pod]) -> Duration {
    let (mut native, rng) = (empty.clone(), &mut Rng::with_seed(2));
    let mut running: Vec<PodKey> = Vec::new();
    let start = cpu_time();
    for pod in pods {
        if black_box(native.admit(pod)).is_ok() {
            running.push(pod.key());
        }
        while native.shared_cpus().len() * 4 < cpus {
            native.release(&running.swap_remove(rng.usize(..running.len())));
        }
    }
    cpu_time().saturating_sub(start)
}

/// Unlike the time of day, it stands still while other programs have the CPU.
fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// The microseconds per pod of each run, at its fastest: a busy computer only ever adds time.
fn measure<const N: usize>(settings: &Settings, runs: [(u32, &[Pod]); N]) -> [f64; N] {
    let mut fastest = [f64::INFINITY; N];
    for _ in 0..ROUNDS {
        for ((nodes, pods), fastest) in runs.iter().zip(&mut fastest) {
            let machine = hardware(*nodes).build();
            let empty = Native::new(&machine, settings);
            let seconds = churn(&empty, machine.cpus.len(), pods).as_secs_f64();
            *fastest =
                fastest.min(seconds * 1e6 / f64::from(u32::try_from(pods.len()).unwrap_or(1)));
        }
    }
    fastest
}

fn main() -> ExitCode {
    use TopologyPolicy::{BestEffort, Restricted, SingleNumaNode};
    use TopologyScope::{Container, Pod};
    let cases = [
        ("none", TopologyPolicy::None, Container, MemoryPolicy::None),
        ("best-effort, pod scope", BestEffort, Pod, MemoryPolicy::None),
        ("restricted, Static memory", Restricted, Container, MemoryPolicy::Static),
        ("restricted, pod scope, Static", Restricted, Pod, MemoryPolicy::Static),
        ("single-numa-node, Static", SingleNumaNode, Container, MemoryPolicy::Static),
    ];
    let pods = pods(10 * PODS);
    let mut all_met = true;
    println!(
        "{:30} {:>12} {:>12} {:>9} {:>11}",
        "", "128 CPUs", "1024 CPUs", "ratio", "10x events"
    );
    for (name, topology_policy, topology_scope, memory_policy) in cases {
        let settings =
            Settings { topology_policy, topology_scope, memory_policy, ..Settings::default() };
        let [few, small, large] = measure(&settings, [(8, &pods[..PODS]), (8, &pods), (64, &pods)]);
        let (by_machine, by_events) = (large / small, 10.0 * small / few);
        println!("{name:30} {small:>9.1} µs {large:>9.1} µs {by_machine:>9.1} {by_events:>11.1}");
        all_met &= by_machine <= LARGE_MACHINE_TARGET && by_events <= MANY_EVENTS_TARGET;
    }
    println!("{:56} {LARGE_MACHINE_TARGET:>9.1} {MANY_EVENTS_TARGET:>11.1}", "at most");
    if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
