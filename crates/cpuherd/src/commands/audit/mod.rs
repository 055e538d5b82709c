//! `cpuherd audit`: are exclusive CPUs quiet, and if not, what disturbs them?

mod histogram;
mod jitter;
pub mod subjects;
mod text;

use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use clap::Args;
use cpuherd_host::noise::{self, Observer};
use cpuherd_model::CpuSet;

use self::subjects::Holders;
use crate::cli::{Common, Status};
use crate::{duration, load, output};

/// Say whether exclusive CPUs are quiet, and what disturbs them
///
/// It watches the CPUs of cpuherd's workloads and of a kubelet's pinned containers, and changes
/// nothing. It exits 1 if something costs one of them 5% of its time.
#[derive(Debug, Args)]
#[command(after_help = "Examples:
  sudo cpuherd audit
  sudo cpuherd audit db --duration 30s
  cpuherd audit --cpus 4-7 --cgroup /system.slice/trader.service
  cpuherd audit --jitter --cpus 6")]
pub struct Arguments {
    /// Only these workloads, or these namespaces, pods or containers, as NAMESPACE/POD/CONTAINER
    #[arg(value_name = "NAME", conflicts_with_all = ["cpus", "jitter"])]
    names: Vec<String>,

    /// These CPUs by number, such as 4-7, whether or not a workload holds them
    #[arg(long, visible_alias = "cpuset", value_name = "LIST")]
    cpus: Option<CpuSet>,

    /// The cgroup that belongs on --cpus [default: the processes that may run nowhere else]
    #[arg(long, value_name = "PATH", requires = "cpus", conflicts_with = "jitter")]
    cgroup: Option<String>,

    /// How long to measure, such as 500ms or 1m
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = duration::parse)]
    duration: Duration,

    /// Also show quiet CPUs, and every finding in full
    #[arg(long, conflicts_with = "jitter")]
    all: bool,

    /// Spin on --cpus, or on a few free ones, and draw the gaps that the spinning thread sees
    #[arg(long)]
    jitter: bool,

    /// Let --jitter spin on a core that a workload holds, and so take time from it
    #[arg(long, requires = "jitter", requires = "cpus")]
    even_if_held: bool,
}

pub fn execute(arguments: &Arguments, common: &Common) -> anyhow::Result<Status> {
    if common.topology.is_some() {
        bail!("audit measures a running node, so it does not take --topology");
    }
    if common.root.as_deref().is_some_and(load::is_snapshot) {
        bail!("a snapshot holds no threads or counters; run audit on the node itself");
    }
    let (root, machine) = (load::root(common)?, load::machine(common)?);
    if let Some(cpus) = &arguments.cpus {
        let online = machine.cpus_where(|cpu| cpu.online);
        ensure!(!cpus.is_empty(), "--cpus names no CPU; write a list such as 0-3,8");
        let absent = cpus - &online;
        ensure!(cpus.is_subset(&online), "--cpus has {absent:#}, but only {online} are online");
    }
    let holders = Holders::find(common, &root, &machine)?;
    if arguments.jitter {
        return jitter::execute(arguments, common, &root, &machine, &holders);
    }

    let subjects = match &arguments.cpus {
        Some(cpus) => holders.on(cpus, arguments.cgroup.as_deref()),
        None => holders.named(&arguments.names)?,
    };
    let cpus: CpuSet = subjects.iter().map(|subject| &subject.cpus).collect();
    let (cores, held) = (machine.with_siblings(&cpus), holders.cpus());
    noise::step_aside(&[&(&cores | &held), &(&cpus | &held), &cpus]);
    let take = || {
        noise::sample(&root, &machine, &subjects, Observer::Command)
            .context("audit needs the node's /proc")
    };
    let start = Instant::now();
    let before = take()?;
    if let Some(cgroup) = &arguments.cgroup {
        let is_found = before.processes.iter().any(|one| subjects.iter().any(|it| it.owns(one)));
        ensure!(
            is_found,
            "no process of the cgroup {cgroup} may run on {cpus:#}; write it as /proc/PID/cgroup does"
        );
    }
    if !subjects.is_empty() {
        // The second sample takes as long as the first did.
        std::thread::sleep(arguments.duration.saturating_sub(start.elapsed()));
    }
    let mut after = take()?;
    // CPUs that were asked for by number are audited whoever else holds some.
    after.unseen.extend(holders.unseen(arguments.cpus.is_none()));
    let report = cpuherd_audit::audit(&machine, &subjects, &held, &before, &after);
    output::answer(common.output, &report, || text::report(&report, arguments.all))?;
    Ok(if report.has_errors() { Status::NO } else { Status::YES })
}
