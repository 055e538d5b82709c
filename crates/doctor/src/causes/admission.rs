//! The scheduler places a pod by the node's totals, and the node rejects it.

use cpuherd_kubelet::checkpoint::CpuState;
use cpuherd_model::{CpuSet, NodeId};

use crate::case::Case;
use crate::{Code, Finding};

pub(super) fn findings(case: &Case) -> Vec<Finding> {
    case.cpu_state().and_then(|state| leaked(case, state)).into_iter().collect()
}

/// The kubelet never frees the CPUs of an init container before its pod ends.
fn leaked(case: &Case, state: &CpuState) -> Option<Finding> {
    let in_use: CpuSet =
        case.containers().filter_map(|one| state.pins.get(&one.owner()?)).collect();
    let idle = state.pins.iter().filter_map(|(owner, cpus)| {
        let pod_runs = case
            .containers()
            .any(|one| one.name.is_some() && Some(one.pod_uid.as_str()) == owner.pod_uid());
        let unused = Some(cpus - &in_use).filter(|unused| pod_runs && !unused.is_empty())?;
        Some(format!("{} is not running, and keeps {unused:#}", case.name_of(owner)))
    });
    Finding::info(
        Code::InitCpusLeaked,
        "containers that have finished keep CPUs which the scheduler counts as free",
    )
    .remedy("Give init containers a fractional CPU limit, so that they run in the shared pool.")
    .if_seen(idle)
}

/// What is free on each NUMA node, and so the largest container that would fit.
pub(super) fn room(case: &Case) -> Vec<String> {
    let (Some(state), Some(machine)) = (case.cpu_state(), case.machine_for_cpus()) else {
        return Vec::new();
    };
    let (free, cores) = (&state.shared - &case.reserved, machine.cores());
    let free_on = |node: NodeId| &free & &machine.cpus_where(|cpu| cpu.numa == Some(node));
    let describe = |node: NodeId| {
        let cpus = free_on(node);
        let whole = cores.iter().filter(|core| core.is_subset(&cpus)).count();
        let memory = case.memory_file.as_ref().and_then(|file| file.state.nodes.get(&node));
        let memory = memory.and_then(|of| {
            let tied = if of.cells.len() > 1 {
                ", only for pods that span its group of nodes"
            } else {
                ""
            };
            Some(format!(", and {} of memory{tied}", of.tables.get("memory")?.free))
        });
        format!(
            "free on NUMA node {node}: {} CPUs, {whole} whole cores{}",
            cpus.len(),
            memory.unwrap_or_default()
        )
    };
    let nodes = machine.nodes_of(&machine.usable_cpus());
    let most = nodes.iter().map(|node| free_on(node).len()).max().unwrap_or(0);
    let largest = format!(
        "the largest container that fits has {most} CPUs on one node, or {} across nodes",
        free.len()
    );
    std::iter::once(largest).chain(nodes.iter().map(describe)).collect()
}
