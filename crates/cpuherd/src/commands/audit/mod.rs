//! `cpuherd audit`: are exclusive CPUs quiet, and if not, what disturbs them?

mod arguments;
mod histogram;
mod jitter;
mod subjects;
mod text;

use std::time::Instant;

use anyhow::{Context, bail, ensure};
use cpuherd_host::noise::{self, Observer};
use cpuherd_model::CpuSet;

pub use self::arguments::Arguments;
use self::subjects::Holders;
use crate::options::{Common, Status};
use crate::{load, output};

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
    let cpus: CpuSet = subjects.iter().filter(|it| !it.is_shared).map(|it| &it.cpus).collect();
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
