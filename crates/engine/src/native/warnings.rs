//! What the owner of an admitted pod should know about its place.

use cpuherd_model::{NodeSet, Resource};

use super::demand::Demand;
use super::vacancy::Vacancy;
use crate::{Grant, Grants};

pub fn about(vacancy: &Vacancy, demands: &[Demand], grants: &Grants) -> Vec<String> {
    let (layout, hints) = (&vacancy.native.layout, vacancy.hints);
    let mut warnings = Vec::new();
    let particular = !hints.cpus.is_empty() || !hints.near.is_empty() || hints.core_type.is_some();
    if particular && demands.iter().all(|demand| demand.cpus == 0) {
        let warning = "it runs in the shared pool, so its choice of CPUs, core type or device has no \
                       effect; ask for a whole number of CPUs under the static policy";
        warnings.push(warning.to_owned());
    } else if !hints.near.is_empty() && vacancy.near.is_empty() {
        warnings.push(format!("it cannot be near NUMA node {}, which is unknown", hints.near));
    }
    for demand in demands.iter().filter(|demand| demand.more_cpus() > 0) {
        let Some(grant) = grants.get(demand.name) else { continue };
        let (name, cpus) = (demand.name, &grant.cpus);
        warnings.extend(remote_memory(vacancy, demand, grant));
        if !vacancy.near.is_empty() && cpus.is_disjoint(&layout.cpus_in(&vacancy.near)) {
            warnings.push(format!(
                "{name} runs on NUMA node {}: there was no room beside its device, on node {}",
                layout.machine.nodes_of(cpus),
                hints.near
            ));
        }
        let isolated = cpus & &layout.isolated;
        if demand.cpus > 1 && !isolated.is_empty() {
            warnings.push(format!(
                "{name} has kernel-isolated CPUs ({isolated}), where nothing balances threads; it \
                 must pin each thread itself"
            ));
        }
        let on_fastest = layout.core_types.values().next().is_none_or(|fast| cpus.is_subset(fast));
        if !on_fastest && hints.core_type.is_none() && hints.cpus.is_empty() {
            warnings.push(format!("{name} runs on slower cores: too few of the fastest were free"));
        }
    }
    warnings
}

/// Where the topology policy lets memory or huge pages lie away from a container's CPUs.
fn remote_memory(vacancy: &Vacancy, demand: &Demand, grant: &Grant) -> Option<String> {
    let layout = &vacancy.native.layout;
    let (home, nodes) = (layout.zones_of(&grant.cpus), layout.machine.nodes_of(&grant.cpus));
    let what = if demand.pins_memory {
        let remote = &grant.booked.keys().copied().collect::<NodeSet>() - &nodes;
        // Beside CPUs that have no memory of their own, every node is remote.
        let has_memory = home.iter().any(|&zone| layout.zones[zone].has_memory);
        (has_memory && !remote.is_empty()).then(|| format!("memory on node {remote}"))?
    } else {
        let mut kinds = demand.memory.iter().zip(vacancy.memory.needs(&demand.memory));
        let ((kind, _), _) = kinds.find(|((kind, _), need)| {
            matches!(kind, Resource::HugePages(_))
                && !need.is_met_by(&home)
                && need.is_met_by(&layout.all_zones())
        })?;
        format!("{kind} on another node")
    };
    Some(format!("{} runs on NUMA node {nodes}, and has {what}", demand.name))
}
