//! The settings that say how workloads are placed and limited.

use std::time::Duration;

use cpuherd_model::{
    CpuOptions, CpuPolicy, Driver, MemoryPolicy, MemoryReservation, Micros, Settings, SwapBehavior,
    ThrottlingFactor, TopologyPolicy, TopologyScope,
};

use super::{Dialect, parse_duration, parse_switch, set};
use crate::field::Field;
use crate::spelling::advice;

pub const CLOSEST: &str = "prefer-closest-numa-nodes";
pub const MEMORY_QOS: [&str; 2] = ["memoryThrottlingFactor", "memoryReservationPolicy"];
pub const MOST_NODES: &str = "max-allowable-numa-nodes";

pub(super) fn read(top: Field, owner: Dialect, settings: &mut Settings) {
    cpus(top, settings);
    topology(top, owner, settings);
    memory(top, settings);
    set(&mut settings.cgroup_driver, top, "cgroupDriver", |field| {
        field.one_of(&[("cgroupfs", Driver::Cgroupfs), ("systemd", Driver::Systemd)]).map(Some)
    });
    settings.cgroup_root = top.text_at("cgroupRoot").map(str::to_owned);
    // To the kubelet, a zero is a value that was left out.
    set(&mut settings.max_pods, top, "maxPods", |field| field.integer().filter(|&pods| pods > 0));
    set(&mut settings.pods_per_core, top, "podsPerCore", Field::integer);
    set(&mut settings.pod_pids_limit, top, "podPidsLimit", |field| {
        Some(u64::try_from(field.integer::<i64>()?).ok().filter(|&pids| pids > 0))
    });
    let gate = |(name, on): (&str, Field)| Some((name.to_owned(), on.flag()?));
    settings.feature_gates = top.entries_at("featureGates").filter_map(gate).collect();
    memory_qos(top, owner, settings);
}

/// A kubelet's dump has a factor whether or not the gate is on. In cpuherd's own file, a key is enough.
pub(super) fn has_memory_qos(top: Field, owner: Dialect, settings: &Settings) -> bool {
    let is_named = || MEMORY_QOS.iter().any(|key| top.get(key).is_some());
    let gate = settings.feature_gates.get("MemoryQoS").copied();
    gate.unwrap_or_else(|| owner == Dialect::Cpuherd && is_named())
}

fn memory_qos(top: Field, owner: Dialect, settings: &mut Settings) {
    if !has_memory_qos(top, owner, settings) {
        return;
    }
    let [factor, policy] = MEMORY_QOS;
    if settings.feature_gates.contains_key("MemoryQoS") {
        settings.memory_throttling_factor = Some(ThrottlingFactor::DEFAULT);
    }
    set(&mut settings.memory_throttling_factor, top, factor, |field| {
        let text = field.text()?;
        let factor = text.parse().ok().filter(|&factor| factor > 0.0 && factor <= 1.0);
        if factor.is_none() {
            field.reject(
                format!("{text:?} is not above 0 and at most 1"),
                "write a number such as 0.9",
            );
        }
        factor.map(ThrottlingFactor).map(Some)
    });
    set(&mut settings.memory_reservation, top, policy, |field| {
        field.one_of(&[
            ("None", MemoryReservation::None),
            ("TieredReservation", MemoryReservation::Tiered),
        ])
    });
}

fn cpus(top: Field, settings: &mut Settings) {
    set(&mut settings.cpu_policy, top, "cpuManagerPolicy", |field| {
        field.one_of(&[("none", CpuPolicy::None), ("static", CpuPolicy::Static)])
    });
    for (name, field) in top.entries_at("cpuManagerPolicyOptions") {
        let mut switches = cpu_switches(&mut settings.cpu_options);
        if let Some((_, on)) = switches.iter_mut().find(|(known, _)| *known == name) {
            **on = switch(field).unwrap_or(false);
        } else {
            field.reject("unknown option", advice(name, switches.map(|(known, _)| known)));
        }
    }
    set(&mut settings.cpu_quota, top, "cpuCFSQuota", Field::flag);
    set(&mut settings.cpu_quota_period, top, "cpuCFSQuotaPeriod", |field| {
        let (text, allowed) = (field.text()?, Duration::from_millis(1)..=Duration::from_secs(1));
        let Some(period) = parse_duration(text).filter(|period| allowed.contains(period)) else {
            field.reject(format!("{text:?} is not a time from 1ms to 1s"), "the default is 100ms");
            return None;
        };
        period.as_micros().try_into().ok().map(Micros)
    });
}

/// Each option, by its name in `cpuManagerPolicyOptions`.
pub fn cpu_switches(options: &mut CpuOptions) -> [(&'static str, &mut bool); 6] {
    [
        ("full-pcpus-only", &mut options.full_pcpus_only),
        ("distribute-cpus-across-numa", &mut options.distribute_cpus_across_numa),
        ("distribute-cpus-across-cores", &mut options.distribute_cpus_across_cores),
        ("align-by-socket", &mut options.align_by_socket),
        ("strict-cpu-reservation", &mut options.strict_cpu_reservation),
        ("prefer-align-cpus-by-uncorecache", &mut options.prefer_align_cpus_by_uncorecache),
    ]
}

/// The names of the options that are on.
pub fn cpu_option_names(mut options: CpuOptions) -> Vec<&'static str> {
    cpu_switches(&mut options).into_iter().filter(|(_, on)| **on).map(|(name, _)| name).collect()
}

fn topology(top: Field, owner: Dialect, settings: &mut Settings) {
    let inherits_policy = owner == Dialect::Cpuherd
        && top.peek("kubernetes").is_some()
        && top.peek("topologyManagerPolicy").is_none();
    set(&mut settings.topology_policy, top, "topologyManagerPolicy", |field| {
        field.one_of(&TopologyPolicy::NAMES)
    });
    set(&mut settings.topology_scope, top, "topologyManagerScope", |field| {
        field.one_of(&[("container", TopologyScope::Container), ("pod", TopologyScope::Pod)])
    });
    for (name, field) in top.entries_at("topologyManagerPolicyOptions") {
        match name {
            // The kubelet does not even look at them.
            _ if settings.topology_policy == TopologyPolicy::None && !inherits_policy => field
                .warn(
                    "topology options have no effect while topologyManagerPolicy is none",
                    "set a policy, or remove them",
                ),
            CLOSEST => settings.prefer_closest_numa_nodes = switch(field).unwrap_or(false),
            MOST_NODES => match field.integer() {
                Some(nodes @ 8..) => settings.max_allowable_numa_nodes = nodes,
                Some(nodes) => field.reject(format!("{nodes} is too few"), "write 8 or more"),
                None => {}
            },
            _ => field.reject("unknown option", advice(name, [CLOSEST, MOST_NODES])),
        }
    }
}

fn memory(top: Field, settings: &mut Settings) {
    set(&mut settings.memory_policy, top, "memoryManagerPolicy", |field| {
        field.one_of(&[("None", MemoryPolicy::None), ("Static", MemoryPolicy::Static)])
    });
    set(&mut settings.single_process_oom_kill, top, "singleProcessOOMKill", Field::flag);
    let Some(swap) = top.get("memorySwap") else { return };
    for (key, field, _) in swap.unknown_keys(&["swapBehavior"]) {
        field.warn(format!("{key} is unknown, and is ignored"), "use swapBehavior");
    }
    set(&mut settings.swap, swap, "swapBehavior", |field| {
        field
            .one_of(&[("NoSwap", SwapBehavior::NoSwap), ("LimitedSwap", SwapBehavior::LimitedSwap)])
    });
}

fn switch(field: Field) -> Option<bool> {
    let text = field.text()?;
    parse_switch(text).or_else(|| {
        field.reject(format!("{text:?} is not a switch"), r#"write "true" or "false""#);
        None
    })
}
