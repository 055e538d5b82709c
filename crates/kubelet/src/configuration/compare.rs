//! Compares settings by what they mean, and not by how they are spelt.

use std::collections::{BTreeMap, BTreeSet};

use cpuherd_input::{merged_settings, parse_duration, parse_switch};
use cpuherd_model::{CpuPolicy, CpuSet, MemoryPolicy, Quantity, Resource};
use serde_json::{Value, json};

/// How the keys of resource settings begin. Each needs a known default, since `/configz` spells them
/// out. That rules out `failCgroupV1`, whose default depends on the release.
const RESOURCE_PREFIXES: [&str; 17] = [
    "cgroup",
    "cpu",
    "enforceNodeAllocatable",
    "evictionHard",
    "failSwapOn",
    "featureGates",
    "kubeReserved",
    "maxPods",
    "memory",
    "mergeDefaultEviction",
    "podPidsLimit",
    "podsPerCore",
    "qosReserved",
    "reserved",
    "singleProcessOOMKill",
    "systemReserved",
    "topologyManager",
];

/// Whether the setting at `key` bears on CPUs, memory or cgroups.
pub fn is_about_resources(key: &str) -> bool {
    RESOURCE_PREFIXES.iter().any(|prefix| key.starts_with(prefix))
}

/// Each value by its path, such as `kubeReserved.cpu`. A list or an empty map is one value.
pub fn leaves(settings: &Value) -> BTreeMap<String, &Value> {
    let mut found = BTreeMap::new();
    for (key, value) in settings.as_object().into_iter().flatten() {
        match leaves(value) {
            inner if inner.is_empty() => drop(found.insert(key.clone(), value)),
            inner => {
                found.extend(inner.into_iter().map(|(path, leaf)| (format!("{key}.{path}"), leaf)));
            }
        }
    }
    found
}

/// One spelling for all that mean the same: `1024Mi` and `1Gi`, `0,1` and `0-1`, `60s` and `1m0s`.
/// `None` for a value that says nothing, as an absent one does.
pub fn comparable(key: &str, value: &Value) -> Option<String> {
    let text = match value {
        Value::Null => return None,
        Value::String(text) => text.clone(),
        Value::Object(entries) => {
            let entry =
                |(name, value): (&String, _)| Some(format!("{name}={}", comparable(key, value)?));
            entries.iter().filter_map(entry).collect::<Vec<_>>().join(",")
        }
        Value::Array(items) => {
            let mut items: Vec<_> = items.iter().filter_map(|item| comparable(key, item)).collect();
            if matches!(key, "enforceNodeAllocatable" | "reservedMemory") {
                items.retain(|item| item != "none");
                items.sort_unstable();
            }
            items.join(";")
        }
        other => other.to_string(),
    };
    let top = key.split('.').next().unwrap_or(key);
    let meaning = match top {
        "reservedSystemCPUs" => text.parse::<CpuSet>().ok().map(|cpus| cpus.to_string()),
        "cpuManagerPolicyOptions" | "topologyManagerPolicyOptions" => {
            parse_switch(&text).map(|on| if on { "true" } else { "" }.to_owned())
        }
        // `/configz` spells out defaults that a file leaves unsaid.
        "memoryThrottlingFactor" if text == "0.9" => return None,
        "mergeDefaultEvictionSettings" | "singleProcessOOMKill" if text == "false" => return None,
        "podsPerCore" if text == "0" => return None,
        "cgroupRoot" => Some(text.trim_end_matches('/').to_owned()),
        "kubeReserved"
        | "systemReserved"
        | "reservedMemory"
        | "evictionHard"
        | "evictionSoft"
        | "evictionMinimumReclaim" => {
            text.parse::<Quantity>().ok().map(|amount| amount.to_string())
        }
        _ => parse_duration(&text).map(|duration| format!("{duration:?}")),
    };
    Some(meaning.unwrap_or(text)).filter(|text| !text.is_empty())
}

/// Each setting that means something else in `new`, with both values.
pub fn differences(old: &Value, new: &Value) -> Vec<(String, Value, Value)> {
    let (old, new) = (leaves(old), leaves(new));
    let keys: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    let differs = |key: &String| {
        let [from, to] = [&old, &new].map(|side| side.get(key).copied().unwrap_or(&Value::Null));
        (comparable(key, from) != comparable(key, to))
            .then(|| (key.clone(), from.clone(), to.clone()))
    };
    keys.into_iter().filter_map(differs).collect()
}

/// A hash of just those settings that a plain restart of the kubelet cannot change: the ones that
/// its checkpoints must agree with, and the ones that say where pods' cgroups are.
///
/// Tools keep this value, so what goes into it for given settings must never change.
pub fn restart_hash(effective: &Value) -> String {
    let settings = merged_settings(effective).settings;
    let cpus = (settings.cpu_policy == CpuPolicy::Static).then(|| {
        let amount = settings.kube_reserved.amount(&Resource::Cpu)
            + settings.system_reserved.amount(&Resource::Cpu);
        let count = settings.reserved_cpus.is_empty().then(|| amount.to_count());
        json!([settings.reserved_cpus, count, settings.cpu_options.strict_cpu_reservation])
    });
    let memory =
        (settings.memory_policy == MemoryPolicy::Static).then_some(&settings.reserved_memory);
    let root = comparable("cgroupRoot", &effective["cgroupRoot"]);
    let driver = effective["cgroupDriver"].as_str().filter(|driver| !driver.is_empty());
    // By name, since a vendor's policy reads as none.
    let policies = [("cpuManagerPolicy", "none"), ("memoryManagerPolicy", "None")]
        .map(|(key, default)| effective[key].as_str().unwrap_or(default));
    let facts = json!([
        policies,
        cpus,
        memory,
        settings.cgroups_per_qos,
        root,
        driver.unwrap_or("cgroupfs")
    ]);
    // FNV-1a: it tells changes apart, and is not meant to withstand forgery.
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    format!("{:016x}", facts.to_string().bytes().fold(0xcbf2_9ce4_8422_2325, step))
}
