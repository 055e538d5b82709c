//! Reads workloads back from their cgroups, when no ledger knows them.
//!
//! Every pin and every container's limits come back. What only a manifest says, such as a
//! Burstable memory request, does not, so the values that depend on it are left as they stand.

use cpuherd_model::{
    Bytes, Container, CpuSet, Machine, MilliCpu, Pod, Quantity, Requirements, Resource, Role,
    Shares, Wishes,
};

use super::tree::all_mems;
use super::{CgroupPath, Knob, Layout, Platform, Snapshot, Value, Version};
use crate::{Grant, Grants, Ledger, Level, Origin, Size, Workload};

/// The workloads that have processes but no entry in `ledger`.
pub fn unknown_workloads(
    ledger: &Ledger,
    snapshot: &Snapshot,
    machine: &Machine,
    platform: &Platform,
) -> Vec<Workload> {
    let layout = &platform.layout;
    let mut found = Vec::<Workload>::new();
    for level in Level::ALL {
        for (path, observed) in snapshot.children(&layout.level(level)) {
            let Some(name) = layout.workload_in(path.name()) else { continue };
            let is_known = ledger.workloads.iter().chain(&found).any(|known| known.name() == name);
            if observed.is_populated && !is_known {
                let (pod, grants) = rebuild(name, path, level, snapshot, machine, platform);
                let is_command = grants.keys().eq([Size::CONTAINER]);
                let origin = if is_command { Origin::Command } else { Origin::Manifest };
                let workload = Workload::new(pod, origin, grants, &ledger.settings);
                found.push(Workload { level, rebuilt: true, ..workload });
            }
        }
    }
    found
}

fn rebuild(
    name: &str,
    path: &CgroupPath,
    level: Level,
    snapshot: &Snapshot,
    machine: &Machine,
    platform: &Platform,
) -> (Pod, Grants) {
    // The pause process is always in the shared pool, so a cpuset apart from it is a pin.
    let pool = snapshot.cpus(&path.join(Layout::PAUSE)).filter(|pool| !pool.is_empty());
    let all_mems = all_mems(machine);
    let mut pod = Pod { name: name.to_owned(), ..Pod::default() };
    let mut grants = Grants::new();
    for (leaf, _) in snapshot.children(path) {
        let Some((role, name)) = Layout::container_in(leaf.name()) else { continue };
        let cpus =
            snapshot.cpus(leaf).filter(|cpus| pool.is_some_and(|pool| cpus.is_disjoint(pool)));
        let mems = snapshot
            .value(leaf, Knob::Mems)
            .and_then(Value::mems)
            .filter(|&mems| *mems != all_mems);
        let grant = Grant {
            cpus: cpus.cloned().unwrap_or_default(),
            mems: mems.cloned().unwrap_or_default(),
            ..Grant::default()
        };
        let resources = resources(leaf, &grant.cpus, level, snapshot, platform);
        pod.containers.push(Container { name: name.to_owned(), role, resources });
        grants.insert(name.to_owned(), grant);
    }
    pod.containers.sort_by_key(|container| {
        [Role::Init, Role::Sidecar, Role::App].map(|role| role != container.role)
    });
    pod.wishes =
        Wishes { exclusive: grants.values().any(Grant::is_exclusive), ..Wishes::default() };
    (pod, grants)
}

fn resources(
    leaf: &CgroupPath,
    pin: &CpuSet,
    level: Level,
    snapshot: &Snapshot,
    platform: &Platform,
) -> Requirements {
    let number = |knob| snapshot.value(leaf, knob).and_then(Value::number);
    let cpu_limit = match snapshot.value(leaf, Knob::Quota) {
        _ if !pin.is_empty() => Some(MilliCpu(pin.len() as u64 * 1000)),
        Some(&Value::Bandwidth { quota, period }) => {
            Some(MilliCpu(quota.0.saturating_mul(1000).div_ceil(period.0.max(1))))
        }
        _ => None,
    };
    // A weight stands for a range of requests. The limit is taken if it is one of them.
    let weight = snapshot.value(leaf, Knob::Weight);
    let shares = number(Knob::Weight).map_or(Shares::MIN, |weight| match platform.version {
        Version::V1 => Shares(weight),
        Version::V2 => Shares::from_weight(weight),
    });
    let request = cpu_limit
        .filter(|limit| !pin.is_empty() || weight == Some(&platform.weight(limit.to_shares())))
        .unwrap_or(if shares <= Shares::MIN { MilliCpu(0) } else { shares.to_request() });

    let mut resources = Requirements::default();
    resources.requests.set(Resource::Cpu, request);
    if let Some(limit) = cpu_limit {
        resources.limits.set(Resource::Cpu, limit);
    }
    if let Some(limit) = number(Knob::Memory).map(Bytes) {
        resources.limits.set(Resource::Memory, limit);
        let request = if level == Level::Top { limit.into() } else { Quantity::ZERO };
        resources.requests.set(Resource::Memory, request);
    }
    resources
}
