//! `--best-effort`: CPUs chosen as usual, held by affinity alone, and a list of what that lacks.

use anyhow::Context;
use cpuherd_engine::{Grant, Grants, Native, Workload, exclusive_cpus};
use cpuherd_host::noise::own_cpus;
use cpuherd_host::{Root, read_machine};
use cpuherd_model::{ForeignPins, Machine, Resource};
use cpuherd_node::{Isolated, foreign_pins};

use super::job::Job;
use super::sandbox::WorkloadSandbox;
use crate::live::Live;
use crate::output;

/// Why a job that wants exclusive CPUs can never have them here, if that is so.
pub fn only_one_cpu(job: &Job, machine: &Machine) -> Option<String> {
    let cpus = machine.usable_cpus();
    let wants_its_own =
        job.pod.containers.iter().any(|container| container.resources.requests.cpu().0 > 0);
    (cpus.len() == 1 && wants_its_own).then(|| {
        let more = if machine.cpus_where(|cpu| cpu.online).len() > 1 {
            "Allow a second one, as in `docker run --cpuset-cpus 0-1`"
        } else {
            "Add a second one"
        };
        format!(
            "there is only CPU {cpus} here, and it is kept for the host, so none is left to give\n\
             {more}, or ask for a share of this one with --cpus 0.5."
        )
    })
}

/// `why` says what is missing, and how to get it.
pub fn sandbox(job: &Job, live: &Live, why: &str) -> anyhow::Result<WorkloadSandbox> {
    let (ledger, pins) = live.view().map_or_else(
        |_| Default::default(),
        |(node, view)| {
            (view.ledger.clone(), foreign_pins(node.host(), &view.ledger, &view.machine))
        },
    );
    let allowed = own_cpus().context("cannot tell which CPUs this process may use")?;
    // It keeps off the CPUs that others hold, unless it is confined to one of those already.
    let free =
        Some(&allowed - &ledger.granted_cpus()).filter(|free| !free.is_empty()).unwrap_or(allowed);
    let mut machine = read_machine(&Root::host())?;
    machine.bounds.cpus = Some(free.clone());
    // Affinity moves nobody, so their CPUs are only the last choice.
    machine.foreign_pins = ForeignPins { is_forced: true, ..pins };

    let planned = Native::new(&machine, &ledger.settings)
        .plan(&job.pod)
        .map(|admission| admission.grants)
        .unwrap_or_default();
    let wished = Some(&job.pod.hints.cpus & &free).filter(|wished| !wished.is_empty());
    let mut lacking = Vec::new();
    let grant = |container: &cpuherd_model::Container| {
        let count = exclusive_cpus(&job.pod, container, &ledger.settings);
        let spare = || wished.as_ref().unwrap_or(&free).iter().rev().take(count).collect();
        let cpus = planned.get(&container.name).map_or_else(spare, |grant| grant.cpus.clone());
        (container.name.clone(), Grant { cpus, ..Grant::default() })
    };
    let grants: Grants = job.pod.containers.iter().map(grant).collect();

    let asks = |wanted: fn(&Resource) -> bool| {
        let lists = job
            .pod
            .containers
            .iter()
            .map(|container| &container.resources)
            .chain([&job.pod.resources]);
        lists.flat_map(|asked| asked.limits.iter()).any(|(resource, _)| wanted(resource))
    };
    let is_pinned = grants.values().any(Grant::is_exclusive);
    lacking.extend(is_pinned.then_some("keeping others off its CPUs"));
    lacking.extend(
        (asks(|resource| *resource == Resource::Cpu) && !grants.values().all(Grant::is_exclusive))
            .then_some("the CPU limit"),
    );
    lacking.extend(asks(|resource| *resource == Resource::Memory).then_some("the memory limit"));
    lacking.extend(
        asks(|resource| matches!(resource, Resource::HugePages(_)))
            .then_some("the huge page limit"),
    );
    lacking.push("CPU weight, swap and OOM score");
    output::notice(format_args!(
        "going ahead on CPU affinity alone: {why}\nNot enforced: {}.",
        lacking.join("; ")
    ));

    let workload = Workload::new(job.pod.clone(), job.origin, grants, &ledger.settings);
    Ok(WorkloadSandbox {
        workload,
        settings: ledger.settings,
        shared_cpus: free,
        machine,
        isolated: Isolated::default(),
        cgroups: None,
    })
}
