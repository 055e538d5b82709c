//! Contradictions among settings, and between them and a machine.
//!
//! Only what would stop cpuherd is here. The kubelet's feature gates and its limit on NUMA nodes
//! belong to its own start-up verdict.

use std::path::{Component, Path};

use cpuherd_model::{
    Bytes, CpuPolicy, Enforcement, Machine, MemoryPolicy, NodeSet, Quantity, Resource, Settings,
    Threshold, TopologyPolicy,
};

use super::policies::cpu_option_names;
use super::reservations::ENFORCEMENTS;
use crate::Problem;

const CPU_RESERVATIONS: &[&str] = &["reservedSystemCPUs", "kubeReserved", "systemReserved"];
const MEMORY_RESERVATIONS: &[&str] =
    &["reservedMemory", "kubeReserved", "systemReserved", "evictionHard"];
const OPTIONS: &str = "cpuManagerPolicyOptions";
const ENFORCE: &str = "enforceNodeAllocatable";

/// Every contradiction, each with the value that would be right.
///
/// It leaves out the checks that rest on an `unread` key: they would judge a default.
pub fn contradictions(
    settings: &Settings,
    machine: Option<&Machine>,
    unread: &[&str],
) -> Vec<Problem> {
    let are_read = |keys: &[&str]| !keys.iter().any(|key| unread.contains(key));
    let mut problems = conflicting_options(settings);
    if are_read(&["cpuManagerPolicy"]) {
        problems.extend(options_without_policy(settings));
    }
    if are_read(CPU_RESERVATIONS) {
        problems.extend(static_without_reservation(settings));
    }
    if are_read(MEMORY_RESERVATIONS) {
        problems.extend(reserved_memory_sum(settings, machine));
    }
    problems.extend(enforcement(settings));
    if let Some(machine) = machine {
        let misfits = (reserved_cpus(settings, machine).into_iter())
            .chain(reserved_total_memory(settings, machine))
            .chain(reserved_nodes(settings, machine));
        problems.extend(misfits.map(|problem| Problem { depends_on_machine: true, ..problem }));
    }
    problems
}

fn options_without_policy(settings: &Settings) -> Option<Problem> {
    let chosen = cpu_option_names(settings.cpu_options);
    (settings.cpu_policy == CpuPolicy::None && !chosen.is_empty()).then(|| {
        let cause = format!("the CPU policy none takes no options, but has {}", chosen.join(", "));
        Problem::new(OPTIONS, cause, "set cpuManagerPolicy: static, or remove the options")
    })
}

pub fn conflicting_options(settings: &Settings) -> Vec<Problem> {
    const OPPOSITES: [(&str, &str); 4] = [
        ("distribute-cpus-across-cores", "full-pcpus-only"),
        ("distribute-cpus-across-cores", "distribute-cpus-across-numa"),
        ("distribute-cpus-across-cores", "prefer-align-cpus-by-uncorecache"),
        ("distribute-cpus-across-numa", "prefer-align-cpus-by-uncorecache"),
    ];
    let chosen = cpu_option_names(settings.cpu_options);
    let mut problems = Vec::new();
    for (one, other) in OPPOSITES {
        if chosen.contains(&one) && chosen.contains(&other) {
            let cause = format!("it cannot be combined with {other}");
            problems.push(Problem::new(
                &format!("{OPTIONS}.{one}"),
                cause,
                "remove one of the two",
            ));
        }
    }
    if settings.cpu_options.align_by_socket
        && settings.topology_policy == TopologyPolicy::SingleNumaNode
    {
        problems.push(Problem::new(
            &format!("{OPTIONS}.align-by-socket"),
            "it cannot be combined with the topology policy single-numa-node",
            "remove the option, or set topologyManagerPolicy: restricted",
        ));
    }
    problems
}

fn reserved(settings: &Settings, resource: &Resource) -> Quantity {
    settings.kube_reserved.amount(resource) + settings.system_reserved.amount(resource)
}

/// The key of the larger of the two reservations.
fn main_reservation(settings: &Settings, resource: &Resource) -> String {
    let kube = settings.kube_reserved.amount(resource) > settings.system_reserved.amount(resource);
    format!("{}.{resource}", if kube { "kubeReserved" } else { "systemReserved" })
}

fn static_without_reservation(settings: &Settings) -> Option<Problem> {
    let none = settings.reserved_cpus.is_empty() && reserved(settings, &Resource::Cpu).is_zero();
    (settings.cpu_policy == CpuPolicy::Static && none).then(|| {
        Problem::new(
            "cpuManagerPolicy",
            "static needs a CPU reservation, so that the shared pool is never empty",
            r#"set reservedSystemCPUs: "0", or a cpu above zero in systemReserved or kubeReserved"#,
        )
    })
}

/// `None` for a share of a machine that is not known.
#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_precision_loss,
    clippy::cast_sign_loss,
    reason = "the kubelet's own arithmetic, so that both agree to the byte"
)]
fn eviction_margin(settings: &Settings, machine: Option<&Machine>) -> Option<Quantity> {
    Some(match settings.eviction_memory {
        None => Quantity::ZERO,
        Some(Threshold::Amount(amount)) => amount,
        Some(Threshold::Share(share)) => {
            Quantity::whole((machine?.memory().0 as f64 * f64::from(share)) as u64)
        }
    })
}

fn reserved_memory_sum(settings: &Settings, machine: Option<&Machine>) -> Option<Problem> {
    if settings.memory_policy != MemoryPolicy::Static {
        return None;
    }
    let margin = eviction_margin(settings, machine)?;
    let due = reserved(settings, &Resource::Memory) + margin;
    let amounts = settings.reserved_memory.values();
    let sum: Quantity = amounts.map(|amounts| amounts.amount(&Resource::Memory)).sum();
    if due.is_zero() && sum.is_zero() {
        return Some(Problem::new(
            "memoryManagerPolicy",
            "Static needs some memory to be reserved",
            "set systemReserved.memory, and the same amount in reservedMemory",
        ));
    }
    let cause = format!(
        "it adds up to {sum}, but must equal kubeReserved ({}) + systemReserved ({}) + the hard \
         eviction threshold ({margin})",
        settings.kube_reserved.amount(&Resource::Memory),
        settings.system_reserved.amount(&Resource::Memory),
    );
    let remedy = if settings.reserved_memory.is_empty() {
        let node = machine.and_then(|machine| machine.memory_nodes().first()).map_or(0, |id| id.0);
        format!("set reservedMemory: [{{numaNode: {node}, limits: {{memory: {due}}}}}]")
    } else {
        format!("make its memory add up to {due}")
    };
    (sum != due).then(|| Problem {
        depends_on_machine: matches!(settings.eviction_memory, Some(Threshold::Share(_))),
        ..Problem::new("reservedMemory", cause, remedy)
    })
}

fn enforcement(settings: &Settings) -> Vec<Problem> {
    let enforced = |wanted: &[Enforcement]| -> Vec<&str> {
        let is_on = |value| wanted.contains(&value) && settings.enforce.contains(&value);
        let on = ENFORCEMENTS.iter().filter(|(_, value)| value.is_some_and(is_on));
        on.map(|&(name, _)| name).collect()
    };
    let system = enforced(&[Enforcement::SystemReserved, Enforcement::SystemReservedCompressible]);
    let kube = enforced(&[Enforcement::KubeReserved, Enforcement::KubeReservedCompressible]);
    let reservations = [
        (system, "systemReservedCgroup", &settings.system_reserved_cgroup, "/system.slice"),
        (kube, "kubeReservedCgroup", &settings.kube_reserved_cgroup, "/runtime.slice"),
    ];

    let mut problems = Vec::new();
    if !settings.cgroups_per_qos && settings.enforce.contains(&Enforcement::Pods) {
        problems.push(Problem::new(
            ENFORCE,
            "pods (the default) is enforced on a cgroup that cgroupsPerQOS: false does not make",
            "set enforceNodeAllocatable: [], or cgroupsPerQOS: true",
        ));
    }
    for (names, key, cgroup, example) in reservations {
        let Some(name) = names.first() else { continue };
        if let [both, forms] = names[..] {
            let cause = format!("{both} and {forms} exclude each other");
            problems.push(Problem::new(ENFORCE, cause, "keep one: the second limits only CPU"));
        }
        let remedy = format!("set {key} to the daemons' cgroup, such as {example}, or drop {name}");
        let parts = || cgroup.iter().flat_map(|path| Path::new(path).components());
        let (key, cause) = match cgroup {
            None => (ENFORCE, format!("{name} is enforced, but no {key} says where")),
            Some(_) if parts().any(|part| part == Component::ParentDir) => {
                (key, "a path with `..` could lead anywhere".into())
            }
            Some(path) if path == "-.slice" || !parts().any(is_a_name) => {
                (key, "this is the root cgroup, which cannot be limited".into())
            }
            Some(_) => continue,
        };
        problems.push(Problem::new(key, cause, remedy));
    }
    problems
}

fn is_a_name(part: Component) -> bool {
    matches!(part, Component::Normal(name) if name != "-.slice")
}

fn reserved_cpus(settings: &Settings, machine: &Machine) -> Option<Problem> {
    let usable = machine.usable_cpus();
    if settings.reserved_cpus.is_empty() {
        let (wanted, count) = (reserved(settings, &Resource::Cpu), usable.len() as u64);
        return (wanted > Quantity::whole(count)).then(|| {
            Problem::new(
                &main_reservation(settings, &Resource::Cpu),
                format!("{} CPUs are reserved in all, but there are {count}", wanted.to_millis()),
                format!("reserve less than {count}"),
            )
        });
    }
    let missing = &settings.reserved_cpus - &usable;
    let mut right = &settings.reserved_cpus & &usable;
    if right.is_empty() {
        right.extend(usable.first());
    }
    (!missing.is_empty()).then(|| {
        Problem::new(
            "reservedSystemCPUs",
            format!("it names {missing}, but the usable CPUs are {usable}"),
            format!(r#"set it to "{right}", or to others of those"#),
        )
    })
}

fn reserved_total_memory(settings: &Settings, machine: &Machine) -> Option<Problem> {
    let (capacity, margin) = (machine.memory(), eviction_margin(settings, Some(machine))?);
    let wanted = reserved(settings, &Resource::Memory);
    let key = if margin > wanted {
        "evictionHard.memory.available".into()
    } else {
        main_reservation(settings, &Resource::Memory)
    };
    let wanted = (wanted + margin).to_bytes();
    // A capacity of zero is one that is not known.
    (capacity > Bytes(0) && wanted > capacity).then(|| {
        Problem::new(
            &key,
            format!("reservations and the eviction threshold take {wanted}, of {capacity} in all"),
            format!("keep their sum below {capacity}"),
        )
    })
}

fn reserved_nodes(settings: &Settings, machine: &Machine) -> Vec<Problem> {
    let mut problems = Vec::new();
    if settings.memory_policy != MemoryPolicy::Static {
        return problems;
    }
    let mut misfit = |cause, remedy| problems.push(Problem::new("reservedMemory", cause, remedy));
    for (&id, amounts) in &settings.reserved_memory {
        let Some(node) = machine.numa.iter().find(|node| node.id == id) else {
            let nodes: NodeSet = machine.numa.iter().map(|node| node.id).collect();
            misfit(
                format!("there is no NUMA node {id}"),
                format!("use one of the nodes [{nodes}]"),
            );
            continue;
        };
        for (resource, amount) in amounts.iter() {
            let held = match resource {
                Resource::HugePages(size) => {
                    Some(Bytes(node.hugepages.get(size).map_or(0, |n| n.saturating_mul(size.0))))
                }
                _ => node.memory_bytes,
            };
            if let Some(held) = held.filter(|&held| amount.to_bytes() > held) {
                let cause =
                    format!("it takes {amount} of {resource} on node {id}, which has {held}");
                misfit(cause, format!("reserve at most {held} there"));
            }
        }
    }
    problems
}
