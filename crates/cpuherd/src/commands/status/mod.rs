//! `cpuherd status`: who holds each CPU, and why each container is or is not pinned.

mod watch;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::time::Duration;

use clap::Args;
use cpuherd_engine::cgroup::{CgroupPath, Version};
use cpuherd_engine::{Ledger, Placement};
use cpuherd_host::Linux;
use cpuherd_model::{CpuId, CpuSet, Driver, Machine};
use cpuherd_node::{Host, Request, View};
use serde::Serialize;

use super::pin::report::UnitReport;
use crate::cli::{Common, Status};
use crate::live::Live;
use crate::report::{Setting, WorkloadReport};
use crate::{duration, load, map, output};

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

    /// Print this many maps one below the other, as --watch does without end into a pipe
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
    show(common, &view, Some(node.host()))
}

fn empty_node(common: &Common) -> anyhow::Result<View> {
    let (machine, file) = (load::machine(common)?, load::settings(common)?);
    let mut ledger =
        Ledger { settings: file.settings, settings_file: file.path, ..Ledger::default() };
    let shared_cpus = ledger.settle(&machine).0.shared_cpus();
    Ok(View { machine, ledger, shared_cpus, has_remains: false, differences: Vec::new() })
}

/// All that the ledger holds. With `is_live`, CPUs are those of the cpusets and not of the grants.
pub fn workloads(view: &View, linux: Option<&Linux>, is_live: bool) -> Vec<WorkloadReport> {
    let units = UnitReport::all(&view.ledger, &view.machine, linux);
    let mut all = commands_and_pods(view, linux, is_live);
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
        units: UnitReport::all(ledger, machine, linux),
        idle_cpus: &ledger.isolation.idle_cpus,
        cgroup_root: linux.map(|linux| linux.cgroup_name(&CgroupPath::ROOT)),
        cgroup_version: linux.map(|linux| linux.platform().version),
        cgroup_driver: linux.map(|linux| linux.platform().driver()),
        settings_file: ledger.settings_file.as_deref(),
        differences,
    };
    output::answer(common.output, &report, || text(&report, machine))?;
    Ok(Status::YES)
}

/// A, B… Z, AA, AB…, as a spreadsheet names its columns.
fn letters(index: usize) -> String {
    let letter = ('A'..='Z').cycle().nth(index % 26).unwrap_or('A');
    let before = (index >= 26).then(|| letters(index / 26 - 1));
    format!("{}{letter}", before.unwrap_or_default())
}

fn text(report: &Report<'_>, machine: &Machine) -> String {
    let mut holders = BTreeMap::<CpuId, String>::new();
    let (mut rows, mut reasons, mut pinned) = (Vec::new(), Vec::new(), 0);
    for workload in &report.workloads {
        for (name, container) in &workload.containers {
            let title = workload.title(name);
            let mut key = ".".to_owned();
            if container.exclusive {
                key = letters(pinned);
                pinned += 1;
                holders.extend(
                    (&container.cpus - report.shared_cpus).iter().map(|cpu| (cpu, key.clone())),
                );
            } else {
                reasons.push(map::wrap(&format!("{title} is not pinned: {}", container.why)));
            }
            let or_dash = |value: Option<String>| value.unwrap_or_else(|| "-".to_owned());
            rows.push([
                key,
                title,
                workload.qos_class.to_string(),
                if container.exclusive { container.cpus.to_string() } else { "shared".to_owned() },
                container.mems.to_string(),
                or_dash(
                    container
                        .cpu_limit
                        .filter(|_| !container.exclusive)
                        .map(|limit| limit.to_string()),
                ),
                or_dash(container.memory_limit.map(|limit| limit.to_string())),
                or_dash(
                    workload.isolation.filter(|_| container.exclusive).map(|it| it.to_string()),
                ),
            ]);
        }
    }
    for (unit, key) in report.units.iter().zip((pinned..).map(letters)) {
        let own = if unit.degraded { CpuSet::new() } else { &unit.cpus - report.shared_cpus };
        holders.extend(own.iter().map(|cpu| (cpu, key.clone())));
        reasons.extend(unit.remarks().map(|remark| map::wrap(&remark)));
        let cpus = if unit.degraded { "shared".to_owned() } else { unit.cpus.to_string() };
        let (nodes, level) = (unit.nodes.to_string(), unit.isolation.to_string());
        rows.push([&key, &unit.name, "unit", &cpus, &nodes, "-", "-", &level].map(String::from));
    }
    let drawing = map::draw(machine, |cpu| {
        let mark = match holders.get(&cpu.id) {
            Some(key) => key,
            None if report.idle_cpus.contains(cpu.id) => "i",
            None if report.reserved_cpus.contains(cpu.id) => "r",
            None if report.shared_cpus.contains(cpu.id) => ".",
            None => "-",
        };
        format!("{}:{mark}", cpu.id)
    });
    let table = if rows.is_empty() {
        "No workload is running.".to_owned()
    } else {
        output::table(
            ["", "WORKLOAD", "QOS", "CPUS", "NODES", "CPU LIMIT", "MEMORY", "ISOLATION"],
            rows,
        )
    };
    let sections = [
        drawing,
        legend(report, machine, &holders),
        table,
        reasons.join("\n"),
        differences(report),
    ];
    sections
        .iter()
        .map(|section| section.trim_end())
        .filter(|section| !section.is_empty())
        .collect::<Vec<_>>()
        .join("\n\n")
}

fn legend(report: &Report<'_>, machine: &Machine, holders: &BTreeMap<CpuId, String>) -> String {
    let exclusive: CpuSet = holders.keys().copied().collect();
    let unused = &(&machine.cpus_where(|cpu| cpu.online) - &exclusive)
        - &(&(report.shared_cpus | report.reserved_cpus) | report.idle_cpus);
    let kinds = [
        ("A  exclusive", &exclusive),
        ("i  idle sibling", report.idle_cpus),
        (".  shared pool", report.shared_cpus),
        ("r  reserved", report.reserved_cpus),
        ("-  kernel-isolated or outside the cgroup root", &unused),
        ("   offline", &machine.cpus_where(|cpu| !cpu.online)),
    ];
    let present = kinds.iter().filter(|(_, cpus)| !cpus.is_empty());
    present.map(|(kind, cpus)| map::wrap(&format!("{kind}: {cpus}"))).collect::<Vec<_>>().join("\n")
}

fn differences(report: &Report<'_>) -> String {
    if report.differences.is_empty() {
        return String::new();
    }
    format!(
        "The kernel differs from the ledger. `cpuherd reload` will try to:\n  {}",
        report.differences.join("\n  ")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_do_not_run_out() {
        assert_eq!([0, 25, 26, 27, 701, 702].map(letters), ["A", "Z", "AA", "AB", "ZZ", "AAA"]);
    }
}
