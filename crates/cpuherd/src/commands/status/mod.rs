//! `cpuherd status`: who holds each CPU, and why each container is or is not pinned.

mod text;
mod watch;

use std::num::NonZeroUsize;
use std::time::Duration;

use clap::Args;
use cpuherd_engine::cgroup::{CgroupPath, Version};
use cpuherd_engine::{Ledger, Placement};
use cpuherd_host::Linux;
use cpuherd_model::{CpuId, CpuSet, Driver};
use cpuherd_node::{Host, Request, View};
use serde::Serialize;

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
    shared_cpus: &'a CpuSet,
    #[serde(rename = "reservedCPUs")]
    reserved_cpus: &'a CpuSet,
    #[serde(rename = "idleCPUs")]
    idle_cpus: &'a CpuSet,
    workloads: Vec<WorkloadReport>,
    units: Vec<UnitReport>,
    cgroup_root: Option<String>,
    cgroup_version: Option<Version>,
    cgroup_driver: Option<Driver>,
    settings_file: Option<&'a std::path::Path>,
    /// What the kernel has yet to be told.
    differences: &'a [String],
}

pub fn execute(arguments: &Arguments, common: &Common) -> anyhow::Result<Status> {
    if arguments.watch {
        return watch::execute(arguments, common);
    }
    if common.topology.is_some() {
        return show(common, &empty_node(common)?, None);
    }
    let mut live = Live::as_it_stands(common)?;
    let (mut node, mut view) = match live.view() {
        Err(fault) if common.root.is_some() => {
            output::notice(format_args!("no workloads can be shown: {}", fault.cause));
            return show(common, &empty_node(common)?, None);
        }
        seen => seen?,
    };
    if view.has_remains && live.require_write_access(common).is_ok() {
        if let Err(failure) = live.ask(&Request::Reconcile) {
            output::notice(failure);
        }
        (node, view) = live.view()?;
    }
    if view.ledger.kubernetes.is_none() && node.host().has_pods() {
        output::notice("the kubelet's pods are not shown; `cpuherd audit` finds those it pinned");
    }
    show(common, &view, Some(node.host()))
}

fn empty_node(common: &Common) -> anyhow::Result<View> {
    let (machine, file) = (load::machine(common)?, load::settings(common)?);
    let mut ledger =
        Ledger { settings: file.settings, settings_file: file.path, ..Ledger::default() };
    let shared_cpus = ledger.settle(&machine).0.shared_cpus();
    Ok(View { machine, ledger, shared_cpus, has_remains: false, differences: Vec::new() })
}

/// All that the ledger holds, with the CPUs of its grants, whatever the cpusets have.
pub fn as_granted(view: &View, linux: &Linux) -> Vec<WorkloadReport> {
    let units = UnitReport::all(&view.ledger, &view.machine, Some(linux), false);
    let mut all = commands_and_pods(view, Some(linux), false);
    all.extend(units.into_iter().map(WorkloadReport::from));
    all
}

fn commands_and_pods(view: &View, linux: Option<&Linux>, is_live: bool) -> Vec<WorkloadReport> {
    let View { ledger, shared_cpus, .. } = view;
    let setting = Setting { settings: &ledger.settings, shared_cpus, linux, is_live };
    let commands = ledger.workloads.iter().map(|workload| {
        WorkloadReport::new(workload, setting).under(ledger.isolation_of(&workload.pod))
    });
    commands.chain(WorkloadReport::of_pods(ledger, setting)).collect()
}

fn show(common: &Common, view: &View, linux: Option<&Linux>) -> anyhow::Result<Status> {
    let View { machine, ledger, shared_cpus, differences, .. } = view;
    let report = Report {
        shared_cpus,
        reserved_cpus: &ledger.reserved_cpus,
        workloads: commands_and_pods(view, linux, true),
        units: UnitReport::all(ledger, machine, linux, true),
        idle_cpus: &ledger.isolation.idle_cpus,
        cgroup_root: linux.map(|linux| linux.cgroup_name(&CgroupPath::ROOT)),
        cgroup_version: linux.map(|linux| linux.platform().version),
        cgroup_driver: linux.map(|linux| linux.platform().driver()),
        settings_file: ledger.settings_file.as_deref(),
        differences,
    };
    output::answer(common.output, &report, || text::report(&report, machine))?;
    Ok(Status::YES)
}

/// How both maps mark a CPU that nobody holds.
fn mark(cpu: CpuId, idle: &CpuSet, reserved: &CpuSet, shared: &CpuSet) -> char {
    let kinds = [('i', idle), ('r', reserved), ('.', shared)];
    kinds.into_iter().find(|(_, cpus)| cpus.contains(cpu)).map_or('-', |(mark, _)| mark)
}
