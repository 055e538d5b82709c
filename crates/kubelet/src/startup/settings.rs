//! The kubelet's objections to its settings: those that cpuherd shares, and its own.

use cpuherd_input::{Problem, SettingsReport};
use cpuherd_model::{CpuPolicy, Machine, Settings, TopologyPolicy};
use serde_json::Value;

use super::releases::{self, CPU_OPTIONS, Life, Stage, TOPOLOGY_OPTIONS};
use super::types;
use crate::Version;

const CPU_OPTIONS_KEY: &str = "cpuManagerPolicyOptions";
const TOPOLOGY_OPTIONS_KEY: &str = "topologyManagerPolicyOptions";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Objection {
    pub topic: Topic,
    pub problem: Problem,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    CpuPolicy,
    CpuOption,
    NoCpuReserved,
    ReservedCpus,
    ReservedCpusWithCgroup,
    Reservation,
    Eviction,
    Enforcement,
    RootCgroup,
    TopologyPolicy,
    NumaNodes,
    MemoryPolicy,
    ReservedMemory,
    UnknownGate,
    LockedGate,
    Other,
}

/// Everything in `configuration`, of which `report` is the reading, that `version` would exit over.
pub fn objections(
    configuration: &Value,
    report: &SettingsReport,
    machine: Option<&Machine>,
    version: Version,
) -> Vec<Objection> {
    let settings = &report.settings;
    let shared = report.problems(machine).into_iter().map(|problem| {
        let topic = topic_of(&problem.key, report.invalid.contains(&problem));
        Objection { topic, problem }
    });
    let mut found: Vec<_> = shared.collect();
    let mut own: Vec<_> = types::problems(configuration).into_iter().map(of_type).collect();
    own.extend(reserved_cpus(configuration, settings));
    own.extend(soft_eviction(configuration));
    own.extend(removed_gates(settings, version));
    own.extend(quota_period(settings, version));
    own.extend(gated_options(configuration, settings, version));
    own.extend(machine.into_iter().flat_map(|machine| machine_shape(settings, machine)));
    own.retain(|new| !found.iter().any(|old| old.problem.key == new.problem.key));
    found.append(&mut own);
    found
}

/// A file with a value of the wrong type does not load, even if something overrides that value.
pub fn type_objection(key: &str, value: &Value) -> Option<Objection> {
    types::problem(key, value).map(of_type)
}

fn of_type(problem: Problem) -> Objection {
    Objection { topic: topic_of(&problem.key, true), problem }
}

/// A value that is `unreadable` is at fault itself. Otherwise it lacks something elsewhere.
fn topic_of(key: &str, unreadable: bool) -> Topic {
    match key.split(['.', '[']).next().unwrap_or(key) {
        "cpuManagerPolicy" if unreadable => Topic::CpuPolicy,
        "cpuManagerPolicy" => Topic::NoCpuReserved,
        CPU_OPTIONS_KEY => Topic::CpuOption,
        "reservedSystemCPUs" => Topic::ReservedCpus,
        "kubeReserved" | "systemReserved" => Topic::Reservation,
        "evictionHard" | "evictionSoft" | "evictionMinimumReclaim" => Topic::Eviction,
        "enforceNodeAllocatable" | "cgroupsPerQOS" => Topic::Enforcement,
        "kubeReservedCgroup" | "systemReservedCgroup" if !unreadable => Topic::RootCgroup,
        "topologyManagerPolicy" | "topologyManagerScope" | TOPOLOGY_OPTIONS_KEY => {
            Topic::TopologyPolicy
        }
        "memoryManagerPolicy" if unreadable => Topic::MemoryPolicy,
        "memoryManagerPolicy" | "reservedMemory" => Topic::ReservedMemory,
        _ => Topic::Other,
    }
}

fn object(
    topic: Topic,
    key: &str,
    cause: impl Into<String>,
    remedy: impl Into<String>,
) -> Objection {
    let (key, cause, remedy) = (key.to_owned(), cause.into(), remedy.into());
    Objection { topic, problem: Problem { key, cause, remedy, ..Problem::default() } }
}

fn keys<'a>(configuration: &'a Value, key: &str) -> impl Iterator<Item = &'a String> {
    configuration[key].as_object().into_iter().flat_map(|entries| entries.keys())
}

fn reserved_cpus(configuration: &Value, settings: &Settings) -> Vec<Objection> {
    const KEY: &str = "reservedSystemCPUs";
    let mut found = Vec::new();
    let cpus = &settings.reserved_cpus;
    if configuration[KEY].as_str().is_some_and(|list| list.contains(char::is_whitespace)) {
        let cause = "the kubelet allows no spaces in it";
        found.push(object(Topic::ReservedCpus, KEY, cause, format!("write \"{cpus}\"")));
    }
    let cgroups = [
        ("systemReservedCgroup", &settings.system_reserved_cgroup),
        ("kubeReservedCgroup", &settings.kube_reserved_cgroup),
    ];
    for (key, _) in cgroups.iter().filter(|(_, cgroup)| cgroup.is_some() && !cpus.is_empty()) {
        let remedy = format!("set {key} to \"\", or reserve an amount of CPU in place of the list");
        let cause = format!("it cannot be combined with {KEY}");
        found.push(object(Topic::ReservedCpusWithCgroup, key, cause, remedy));
    }
    found
}

fn soft_eviction(configuration: &Value) -> impl Iterator<Item = Objection> {
    let is_on = |signal: &&String| {
        !matches!(configuration["evictionSoft"][signal].as_str(), Some("0%" | "100%"))
    };
    let lacks_grace = |signal: &&String| configuration["evictionSoftGracePeriod"][signal].is_null();
    keys(configuration, "evictionSoft").filter(is_on).filter(lacks_grace).map(|signal| {
        let remedy = format!("add {signal}: 1m30s to evictionSoftGracePeriod");
        let key = format!("evictionSoft.{signal}");
        object(Topic::Eviction, &key, "a soft threshold needs a grace period", remedy)
    })
}

fn removed_gates(settings: &Settings, version: Version) -> impl Iterator<Item = Objection> {
    settings.feature_gates.iter().filter_map(move |(gate, &is_on)| {
        let reached = |release: Option<Version>| release.filter(|&release| version >= release);
        let removed = reached(releases::gate_removed_in(gate))
            .map(|release| format!("this gate was removed in {release}"));
        let locked = reached(releases::gate_locked_in(gate).filter(|_| !is_on))
            .map(|release| format!("since {release} this gate cannot be turned off"));
        let key = format!("featureGates.{gate}");
        let topic = if removed.is_some() { Topic::UnknownGate } else { Topic::LockedGate };
        Some(object(topic, &key, removed.or(locked)?, "remove it"))
    })
}

fn quota_period(settings: &Settings, version: Version) -> Option<Objection> {
    const GATE: &str = "CustomCPUCFSQuotaPeriod";
    const KNOWN_ALPHA_UNTIL: Version = Version(35);
    let is_custom = settings.cpu_quota_period != Settings::kubelet_defaults().cpu_quota_period;
    let lacks_gate =
        version <= KNOWN_ALPHA_UNTIL && settings.feature_gates.get(GATE) != Some(&true);
    (is_custom && lacks_gate).then(|| {
        let cause = format!("any period but 100ms needs the feature gate {GATE}");
        let remedy = format!("set featureGates.{GATE}: true, or remove the period");
        object(Topic::Other, "cpuCFSQuotaPeriod", cause, remedy)
    })
}

/// An option needs its gate even when it is set to false.
fn gated_options(configuration: &Value, settings: &Settings, version: Version) -> Vec<Objection> {
    let judge = |topic, key, manager: &str, lives: &[Life], name: &String| {
        let key = format!("{key}.{name}");
        let (level, by_default) = match releases::stage(lives, name, version)? {
            Stage::Stable => return None,
            Stage::Beta => ("Beta", true),
            Stage::Alpha => ("Alpha", false),
            Stage::NotUntil(first) => {
                let cause = format!("kubelet {version} does not know this option");
                return Some(object(
                    topic,
                    &key,
                    cause,
                    format!("remove it, or run {first} or later"),
                ));
            }
        };
        let gate = format!("{manager}Policy{level}Options");
        let cause = format!("in kubelet {version} it needs the feature gate {gate}");
        let remedy = format!("set featureGates.{gate}: true, or remove the option");
        let is_on = settings.feature_gates.get(&gate).copied().unwrap_or(by_default);
        (!is_on).then(|| object(topic, &key, cause, remedy))
    };
    let mut found = Vec::new();
    let cpu_options = keys(configuration, CPU_OPTIONS_KEY);
    if settings.cpu_policy == CpuPolicy::Static {
        let judge =
            |name| judge(Topic::CpuOption, CPU_OPTIONS_KEY, "CPUManager", CPU_OPTIONS, name);
        found.extend(cpu_options.filter_map(judge));
    } else if cpu_options.count() > 0
        && matches!(configuration["cpuManagerPolicy"].as_str(), None | Some("none"))
    {
        let cause = "the CPU policy none takes no options, not even ones set to false";
        found.push(object(Topic::CpuOption, CPU_OPTIONS_KEY, cause, "remove them"));
    }
    if settings.topology_policy != TopologyPolicy::None {
        let key = TOPOLOGY_OPTIONS_KEY;
        let judge =
            |name| judge(Topic::TopologyPolicy, key, "TopologyManager", TOPOLOGY_OPTIONS, name);
        found.extend(keys(configuration, key).filter_map(judge));
    }
    found
}

fn machine_shape(settings: &Settings, machine: &Machine) -> Vec<Objection> {
    let mut found = Vec::new();
    let (nodes, most) = (machine.numa.len(), settings.max_allowable_numa_nodes);
    if settings.topology_policy != TopologyPolicy::None && nodes > most {
        found.push(object(
            Topic::NumaNodes,
            "topologyManagerPolicy",
            format!("it allows {most} NUMA nodes, and this machine has {nodes}"),
            format!(
                "set it to none, or set {TOPOLOGY_OPTIONS_KEY}.max-allowable-numa-nodes: \"{nodes}\", \
                 though each node doubles the time that admission takes"
            ),
        ));
    }
    let online = machine.cpus.iter().filter(|cpu| cpu.online);
    let sockets = online.map(|cpu| cpu.socket).collect::<std::collections::BTreeSet<_>>().len();
    let with_cpus = machine.nodes_of(&machine.usable_cpus()).len().max(1);
    if settings.cpu_options.align_by_socket && sockets > with_cpus {
        found.push(object(
            Topic::CpuOption,
            &format!("{CPU_OPTIONS_KEY}.align-by-socket"),
            format!("this machine has more sockets ({sockets}) than NUMA nodes ({with_cpus})"),
            "remove the option",
        ));
    }
    found
}
