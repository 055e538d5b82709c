//! The one line in which `run` says what it granted, and who can still run there.

use cpuherd_engine::Grant;
use cpuherd_model::{Container, Quantity, Resource};

use super::sandbox::WorkloadSandbox;
use super::spawn::Spawner;
use crate::isolation;

pub fn in_one_line(sandbox: &WorkloadSandbox, spawner: &Spawner) -> String {
    let describe = |(container, grant)| {
        format!("{} gets {}", sandbox.title(container), share(sandbox, container, grant))
    };
    let staying = sandbox.workload.running().filter(|(container, _)| container.role.stays());
    let user = spawner.identity().map(|user| format!(", as {user}")).unwrap_or_default();
    format!("{}{user}; {}", staying.map(describe).collect::<Vec<_>>().join("; "), company(sandbox))
}

fn share(sandbox: &WorkloadSandbox, container: &Container, grant: &Grant) -> String {
    let limit = |resource| sandbox.workload.request.limit_of(container, resource);
    let is_enforced = sandbox.cgroups.is_some();
    let cpus = match limit(&Resource::Cpu) {
        _ if grant.is_exclusive() => format!("{:#}", grant.cpus),
        Some(limit) if is_enforced && sandbox.settings.cpu_quota => {
            format!("up to {limit} of shared {:#}", sandbox.shared_cpus)
        }
        _ => format!("shared {:#}", sandbox.shared_cpus),
    };
    let nodes = match sandbox.workload.mems_of(container, grant) {
        _ if sandbox.workload.request.hints.interleaves => " interleaved".to_owned(),
        mems if mems.is_empty() => String::new(),
        mems => format!(" on {mems:#}"),
    };
    let aside = if nodes.is_empty() { String::new() } else { format!(",{nodes}") };
    let asked = limit(&Resource::Memory).map(Quantity::to_bytes);
    match sandbox.workload.owner.caller.cap_memory(asked).filter(|_| is_enforced) {
        Some(limit) if Some(limit) == asked => format!("{cpus} and {limit}{nodes}"),
        Some(limit) => format!("{cpus} and {limit}, which is its caller's limit{aside}"),
        None if nodes.is_empty() => cpus,
        None => format!("{cpus} and memory{nodes}"),
    }
}

fn company(sandbox: &WorkloadSandbox) -> String {
    let own = sandbox.workload.exclusive_cpus();
    if sandbox.cgroups.is_none() {
        return "anything else can run there too".to_owned();
    }
    if own.is_empty() {
        return "other workloads and the host run there too".to_owned();
    }
    isolation::company(&own, &sandbox.isolated, &sandbox.machine)
}
