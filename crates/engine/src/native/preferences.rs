//! What a command or a pin prefers: the node that has its memory, and cores that nobody else uses.
//!
//! A busy sibling costs less than a slower core, a remote device or remote memory. So a core of its
//! own is never bought with one of those.

use std::collections::BTreeSet;

use cpuherd_model::CpuSet;

use super::demand::Demand;
use super::vacancy::Vacancy;
use super::{search, siblings};
use crate::Grants;

/// A place on the nodes that the pod prefers, or else anywhere.
pub(super) fn place(vacancy: &Vacancy, demands: &[Demand]) -> Option<Grants> {
    let (layout, nodes) = (&vacancy.native.layout, &vacancy.hints.preferred_nodes);
    let is_free_to_choose = vacancy.near.is_empty() && demands.iter().all(|it| it.kept.is_empty());
    let beside_memory = (is_free_to_choose && !nodes.is_empty()).then(|| {
        let eligible = &vacancy.eligible & &layout.cpus_in(&layout.zones_of_nodes(nodes));
        on_own_cores(&Vacancy { eligible, ..vacancy.clone() }, demands)
    });
    beside_memory.flatten().or_else(|| on_own_cores(vacancy, demands))
}

/// The tightest place, or one on whole free cores if the pod prefers that and it is as good.
fn on_own_cores(vacancy: &Vacancy, demands: &[Demand]) -> Option<Grants> {
    let packed = search::place(vacancy, demands)?;
    let apart = vacancy.hints.prefers_whole_cores.then(|| apart(vacancy, demands, &packed));
    Some(apart.flatten().unwrap_or(packed))
}

fn apart(vacancy: &Vacancy, demands: &[Demand], packed: &Grants) -> Option<Grants> {
    let (layout, taken) = (&vacancy.native.layout, cpus_of(packed));
    let kind = |id| layout.machine.cpu(id).map(|cpu| (cpu.core_type, cpu.isolated));
    let kinds: BTreeSet<_> = taken.iter().map(kind).collect();
    let on_free_cores = siblings::on_free_cores(vacancy, demands);
    let eligible = on_free_cores.iter().filter(|&cpu| kinds.contains(&kind(cpu))).collect();
    let apart = search::place(&Vacancy { eligible, ..vacancy.clone() }, demands)?;
    let drawbacks = |cpus: &CpuSet| {
        let zones = layout.zones_of(cpus);
        let is_near = zones.iter().any(|zone| vacancy.near.contains(zone));
        let is_crowded = !demands.iter().all(|demand| vacancy.has_room(demand, &zones));
        [zones.len(), (!is_near).into(), is_crowded.into()]
    };
    let mut pairs = drawbacks(&cpus_of(&apart)).into_iter().zip(drawbacks(&taken));
    pairs.all(|(apart, packed)| apart <= packed).then_some(apart)
}

fn cpus_of(grants: &Grants) -> CpuSet {
    grants.values().map(|grant| &grant.cpus).collect()
}
