//! `run --dry-run`: what a job would get, and the changes that it would take.

use cpuherd_engine::{Ledger, Placement, Refusal, Workload};
use cpuherd_model::{CpuSet, Machine};
use cpuherd_node::{Failure, Host, Isolated, Outcome, SettingsOffer};
use serde::Serialize;

use super::exit::FAILED;
use super::job::{Job, Refused};
use crate::live::Live;
use crate::options::{Common, Format, Status};
use crate::report::{Setting, WorkloadReport};
use crate::{load, output};

#[derive(Serialize)]
struct DryRunReport<'a> {
    admitted: bool,
    #[serde(flatten)]
    workload: WorkloadReport,
    #[serde(rename = "sharedCPUs")]
    shared_cpus: &'a CpuSet,
    changes: &'a [String],
}

pub fn execute(
    job: &Job,
    live: &Live,
    offer: Option<SettingsOffer>,
    common: &Common,
) -> anyhow::Result<Status> {
    let linux = common.topology.is_none().then(|| live.open()).transpose()?;
    let result = match &linux {
        Some(_) => live.rehearse(job.rehearsal(offer)),
        None => on_an_empty_node(job, &load::machine(common)?, offer),
    };
    let outcome = match result {
        Err(Failure::Refused(refusal)) => {
            let machine = linux.map(|linux| linux.machine()).transpose()?;
            return refused(job, &refusal, machine.as_ref(), common);
        }
        result => result?,
    };
    let Some(workload) = &outcome.workload else { return Ok(FAILED) };
    let Outcome { settings, shared_cpus, changes, .. } = &outcome;
    let setting = Setting { settings, shared_cpus, linux: linux.as_ref(), is_live: false };
    let report = DryRunReport {
        admitted: true,
        workload: WorkloadReport::new(workload, setting).under(outcome.isolated.level),
        shared_cpus,
        changes,
    };
    output::answer(common.output, &report, || {
        let containers = report.workload.containers.iter().map(|(name, container)| {
            let (title, cpus) = (format!("{}/{name}", report.workload.name), &container.cpus);
            if container.exclusive {
                format!("{title} would get {cpus:#} to itself")
            } else {
                format!("{title} would share {cpus:#}: {}", container.why)
            }
        });
        containers
            .chain(changes.iter().map(|change| format!("  {change}")))
            .collect::<Vec<_>>()
            .join("\n")
    })?;
    Ok(Status::YES)
}

fn on_an_empty_node(
    job: &Job,
    machine: &Machine,
    offer: Option<SettingsOffer>,
) -> Result<Outcome, Failure> {
    let settings = offer.map(|offer| offer.configuration.settings).unwrap_or_default();
    let mut ledger = Ledger { settings, ..Ledger::default() };
    let admission = ledger.settle(machine).0.plan(&job.pod)?;
    admission.warnings.iter().for_each(output::notice);
    let workload = Workload::new(job.pod.clone(), job.origin, admission.grants, &ledger.settings);
    ledger.allocations.commands.push(workload.clone());
    let shared_cpus = ledger.settle(machine).0.shared_cpus();
    Ok(Outcome {
        isolated: Isolated { level: ledger.isolation_of(&job.pod), ..Isolated::default() },
        workload: Some(workload),
        shared_cpus,
        settings: ledger.settings,
        ..Outcome::default()
    })
}

fn refused(
    job: &Job,
    refusal: &Refusal,
    machine: Option<&Machine>,
    common: &Common,
) -> anyhow::Result<Status> {
    let why = machine.and_then(|machine| super::best_effort::only_one_cpu(job, machine));
    output::notice(format_args!(
        "{} would be refused: {}",
        job.pod.name,
        why.unwrap_or_else(|| refusal.to_string())
    ));
    if common.output == Format::Json {
        let report = Refused::of(job, Box::new(refusal.clone())).to_json();
        output::answer(common.output, &report, String::new)?;
    }
    Ok(FAILED)
}
