//! The settings that say what is kept back from workloads, and where that is enforced.

use std::collections::{BTreeMap, BTreeSet};

use cpuherd_model::{Enforcement, NodeId, Quantity, Resource, ResourceList, Settings, Threshold};

use super::{Dialect, set};
use crate::field::Field;
use crate::spelling::advice;
use crate::syntax::SyntaxValue;

const RESERVABLE: [&str; 4] = ["cpu", "memory", "ephemeral-storage", "pid"];
const MEMORY_SIGNAL: &str = "memory.available";
const SIGNALS: [&str; 9] = [
    MEMORY_SIGNAL,
    "allocatableMemory.available",
    "nodefs.available",
    "nodefs.inodesFree",
    "imagefs.available",
    "imagefs.inodesFree",
    "containerfs.available",
    "containerfs.inodesFree",
    "pid.available",
];
pub const ENFORCEMENTS: &[(&str, Option<Enforcement>)] = &[
    ("pods", Some(Enforcement::Pods)),
    ("system-reserved", Some(Enforcement::SystemReserved)),
    ("system-reserved-compressible", Some(Enforcement::SystemReservedCompressible)),
    ("kube-reserved", Some(Enforcement::KubeReserved)),
    ("kube-reserved-compressible", Some(Enforcement::KubeReservedCompressible)),
    ("none", None),
];

pub fn read(top: Field, owner: Dialect, settings: &mut Settings) {
    let by_default = settings.system_reserved.get(&Resource::Cpu);
    set(&mut settings.reserved_cpus, top, "reservedSystemCPUs", |field| {
        if let SyntaxValue::List(_) = field.value() {
            field.reject("this is text, not a YAML list", r#"write it as in "0-3,8""#);
            return None;
        }
        field.parse()
    });
    settings.kube_reserved = reservation(top, "kubeReserved");
    settings.system_reserved = reservation(top, "systemReserved");
    let names_cpu = |amounts: &ResourceList| amounts.get(&Resource::Cpu).is_some();
    let reserves_cpu = !settings.reserved_cpus.is_empty()
        || names_cpu(&settings.kube_reserved)
        || names_cpu(&settings.system_reserved);
    if let Some(cpu) = by_default.filter(|_| !reserves_cpu) {
        settings.system_reserved.set(Resource::Cpu, cpu);
    }
    settings.reserved_memory = reserved_memory(top);
    eviction(top, settings);
    settings.qos_reserved_memory = top.get("qosReserved").and_then(qos_reserved);

    set(&mut settings.cgroups_per_qos, top, "cgroupsPerQOS", Field::flag);
    if owner == Dialect::Cpuherd && !settings.cgroups_per_qos {
        settings.enforce.clear();
    }
    set(&mut settings.enforce, top, "enforceNodeAllocatable", |list| Some(enforcement(list)));
    settings.kube_reserved_cgroup = top.text_at("kubeReservedCgroup").map(str::to_owned);
    settings.system_reserved_cgroup = top.text_at("systemReservedCgroup").map(str::to_owned);
}

fn reservation(top: Field, key: &str) -> ResourceList {
    let amount = |(name, field): (&str, Field)| {
        if !RESERVABLE.contains(&name) {
            field.reject(format!("{name} cannot be reserved"), advice(name, RESERVABLE));
            return None;
        }
        Some((name.parse().ok()?, field.parse()?))
    };
    top.entries_at(key).filter_map(amount).collect()
}

fn reserved_memory(top: Field) -> BTreeMap<NodeId, ResourceList> {
    let mut nodes = BTreeMap::<NodeId, ResourceList>::new();
    for entry in top.items_at("reservedMemory") {
        for (key, field, _) in entry.unknown_keys(&["numaNode", "limits"]) {
            field.warn(
                format!("{key} is unknown, and is ignored"),
                advice(key, ["numaNode", "limits"]),
            );
        }
        let Some(node) = entry.get("numaNode").map_or(Some(0), Field::integer::<u16>) else {
            continue;
        };
        let amounts = nodes.entry(NodeId(node.into())).or_default();
        for (name, field) in entry.entries_at("limits") {
            let resource = name.parse().ok().filter(Resource::is_memory);
            match (resource, field.parse::<Quantity>()) {
                (None, _) => field.reject("this is not memory", "use memory or hugepages-SIZE"),
                (Some(resource), _) if amounts.get(&resource).is_some() => {
                    field.reject(format!("node {node} has {name} twice"), "keep one");
                }
                (_, Some(Quantity::ZERO)) => field.reject("a reservation of zero", "remove it"),
                (Some(resource), Some(amount)) => amounts.set(resource, amount),
                (_, None) => {}
            }
        }
    }
    nodes
}

/// Giving `evictionHard` at all drops its defaults, unless they are asked for.
fn eviction(top: Field, settings: &mut Settings) {
    let merges = top.get("mergeDefaultEvictionSettings").and_then(Field::flag) == Some(true);
    if top.get("evictionHard").is_some() && !merges {
        settings.eviction_memory = None;
    }
    for (signal, field) in top.entries_at("evictionHard") {
        if !SIGNALS.contains(&signal) {
            field.reject("unknown eviction signal", advice(signal, SIGNALS));
            continue;
        }
        let threshold = threshold(field);
        if signal == MEMORY_SIGNAL {
            settings.eviction_memory = threshold;
        }
    }
}

/// `0%` and `100%` switch a threshold off.
fn threshold(field: Field) -> Option<Threshold> {
    let text = field.text()?;
    let Some(percent) = text.strip_suffix('%') else {
        let amount: Quantity = field.parse()?;
        if amount.is_zero() {
            field.reject("a threshold must be above zero", "write 0% to switch it off");
        }
        return Some(Threshold::Amount(amount));
    };
    let percent = percent.parse::<f32>().ok().filter(|percent| (0.0..=100.0).contains(percent));
    if percent.is_none() {
        field.reject(format!("{text:?} is not a percentage"), "write one from 0% to 100%");
    }
    percent
        .filter(|_| !matches!(text, "0%" | "100%"))
        .map(|percent| Threshold::Share(percent / 100.0))
}

fn qos_reserved(amounts: Field) -> Option<u8> {
    amounts.allow_only(&["memory"]);
    let field = amounts.get("memory")?;
    let text = field.text()?;
    let percent = text.strip_suffix('%').and_then(|n| n.parse().ok()).filter(|&n| n <= 100);
    if percent.is_none() {
        field.reject(format!("{text:?} is not a whole percentage"), "write one from 0% to 100%");
    }
    percent
}

fn enforcement(list: Field) -> BTreeSet<Enforcement> {
    let chosen: Vec<_> = list.items().filter_map(|item| item.one_of(ENFORCEMENTS)).collect();
    if chosen.len() > 1 && chosen.contains(&None) {
        list.reject("none cannot stand beside other values", "remove none, or all the others");
    }
    chosen.into_iter().flatten().collect()
}
