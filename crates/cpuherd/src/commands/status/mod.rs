//! `cpuherd status`: who holds each CPU, and why each container is or is not pinned.

mod kubelet;
mod owners;
mod text;
mod watch;

use std::num::NonZeroUsize;
use std::time::Duration;

use clap::Args;
use cpuherd_engine::Ledger;
use cpuherd_engine::cgroup::{CgroupPath, Version};
use cpuherd_host::Linux;
use cpuherd_model::{CpuSet, Driver, ForeignPin, Machine};
use cpuherd_node::{Host, Request, View, foreign_pins};
use serde::Serialize;

use self::kubelet::Kubelet;
use self::owners::{Owners, kubelet_decides};
use super::pin::report::UnitReport;
use crate::cli::{Common, Status};
use crate::live::Live;
use crate::report::{Setting, WorkloadReport};
use crate::{duration, load, output};

/// Show who holds each CPU, and why each container is or is not pinned
#[derive(Debug, Args)]
#[command(after_help = "Examples:
  cpuherd status
  cpuherd status --watch
  cpuherd status -o json | jq -r .sharedCPUs")]
pub struct Arguments {
    /// Keep a live map of owners, load, interrupts and throttling on the screen
    #[arg(short, long)]
    watch: bool,

    /// How often --watch looks
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = duration::parse, requires = "watch")]
    interval: Duration,

    /// Print this many maps, one below the other, and exit
    #[arg(long, value_name = "N", requires = "watch")]
    count: Option<NonZeroUsize>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct Report<'a> {
    #[serde(rename = "sharedCPUs")]
    shared_cpus: Option<&'a CpuSet>,
    #[serde(rename = "reservedCPUs")]
    reserved_cpus: Option<&'a CpuSet>,
    #[serde(rename = "idleCPUs")]
    idle_cpus: &'a CpuSet,
    workloads: &'a [WorkloadReport],
    units: Vec<UnitReport>,
    foreign_pins: &'a [ForeignPin],
    cgroup_root: Option<String>,
    cgroup_version: Option<Version>,
    cgroup_driver: Option<Driver>,
    settings_file: Option<&'a std::path::Path>,
    /// What the kernel has yet to be told.
    differences: &'a [String],
    /// What is not known, and where a kubelet's containers are not as it assigned them.
    notes: &'a [String],
    #[serde(skip)]
    has_kubelet: bool,
}

pub fn execute(arguments: &Arguments, common: &Common) -> anyhow::Result<Status> {
    if arguments.watch {
        return watch::execute(arguments, common);
    }
    if common.topology.is_some() && common.root.is_none() {
        let (machine, file) = (load::machine(common)?, load::settings(common)?);
        let ledger = Ledger { settings: file.settings, ..Ledger::default() };
        let owners = Owners::of_empty_node(&machine, ledger);
        let report = Report { settings_file: file.path.as_deref(), ..Report::new(&owners) };
        return show(common, &report, &owners, &machine);
    }
    let (root, mut live) = (load::root(common)?, Live::as_it_stands(common)?);
    let (mut node, mut view) = match live.view() {
        Err(fault) if common.root.is_some() => {
            let machine = load::machine(common)?;
            let mut owners = Owners::unknown(&machine);
            owners.notes.push(format!("cpuherd's workloads cannot be shown: {}", fault.cause));
            if kubelet_decides(&root, None, false) {
                owners.add(&Kubelet::read(&root, &machine), &machine, None);
            }
            return show(common, &Report::new(&owners), &owners, &machine);
        }
        seen => seen?,
    };
    if view.has_remains && live.require_write_access(common).is_ok() {
        if let Err(failure) = live.ask(&Request::Reconcile) {
            output::notice(failure);
        }
        (node, view) = live.view()?;
    }
    let (View { machine, ledger, differences, .. }, linux) = (&view, node.host());
    let mut owners = Owners::of_ledger(&view, commands_and_pods(&view, linux, true));
    owners.add_foreign(foreign_pins(linux, ledger, machine).pins);
    if kubelet_decides(&root, Some(ledger), linux.has_pods()) {
        owners.add(&Kubelet::read(&root, machine), machine, Some(ledger));
    }
    let report = Report {
        units: UnitReport::all(ledger, machine, Some(linux), true),
        cgroup_root: Some(linux.cgroup_name(&CgroupPath::ROOT)),
        cgroup_version: Some(linux.platform().version),
        cgroup_driver: Some(linux.platform().driver()),
        settings_file: ledger.settings_file.as_deref(),
        differences,
        ..Report::new(&owners)
    };
    show(common, &report, &owners, machine)
}

impl<'a> Report<'a> {
    fn new(Owners { pools, workloads, foreign_pins, notes, has_kubelet }: &'a Owners) -> Self {
        Self {
            shared_cpus: pools.shared.as_ref(),
            reserved_cpus: pools.reserved.as_ref(),
            idle_cpus: &pools.idle,
            workloads,
            units: Vec::new(),
            foreign_pins,
            cgroup_root: None,
            cgroup_version: None,
            cgroup_driver: None,
            settings_file: None,
            differences: &[],
            notes,
            has_kubelet: *has_kubelet,
        }
    }
}

/// All that the ledger holds, with the CPUs of its grants, whatever the cpusets have.
pub fn as_granted(view: &View, linux: &Linux) -> Vec<WorkloadReport> {
    let units = UnitReport::all(&view.ledger, &view.machine, Some(linux), false);
    let mut all = commands_and_pods(view, linux, false);
    all.extend(units.into_iter().map(WorkloadReport::from));
    all
}

fn commands_and_pods(view: &View, linux: &Linux, is_live: bool) -> Vec<WorkloadReport> {
    let View { ledger, shared_cpus, .. } = view;
    let setting = Setting { settings: &ledger.settings, shared_cpus, linux: Some(linux), is_live };
    let commands = ledger.workloads.iter().map(|workload| {
        WorkloadReport::new(workload, setting).under(ledger.isolation_of(&workload.pod))
    });
    commands.chain(WorkloadReport::of_pods(ledger, setting)).collect()
}

fn show(
    common: &Common,
    report: &Report<'_>,
    owners: &Owners,
    machine: &Machine,
) -> anyhow::Result<Status> {
    output::answer(common.output, report, || text::report(report, &owners.pools, machine))?;
    Ok(Status::YES)
}
