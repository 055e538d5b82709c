//! `cpuherd pin`: exclusive CPUs for something that someone else has started.

mod arguments;
pub mod process;
pub mod report;
pub mod target;

use std::env;
use std::path::absolute;

use anyhow::{Context, anyhow, bail, ensure};
use cpuherd_engine::PinnedUnit;
use cpuherd_host::{Linux, Root, Services, persistent_pins};
use cpuherd_model::{Bytes, NodeSet};
use cpuherd_node::{Failure, Host, Outcome, PinRequest, Request, RunMode};

pub use self::arguments::Arguments;
use self::report::UnitReport;
use self::target::PinTarget;
use crate::isolation::company;
use crate::live::{Live, connect};
use crate::options::{Common, Status};
use crate::output;

/// With less memory than this on any node, where it lies does not count.
const NOTABLE_MEMORY: Bytes = Bytes(16 << 20);

/// See [`cpuherd_daemon::watch_units`].
fn watch(common: &Common) -> anyhow::Result<Status> {
    let live = Live::as_it_stands(common)?;
    live.require_write_access(common)?;
    cpuherd_daemon::watch_units(live.node(live.open()?, RunMode::Command), live.opener())?;
    Ok(Status::YES)
}

pub fn execute(arguments: &Arguments, common: &Common) -> anyhow::Result<Status> {
    if arguments.watch {
        return watch(common);
    }
    let (count, mut hints) = arguments.claim(common)?;
    let (mut live, offer) = connect(common)?;
    let (services, linux) = (services(&live, common)?, live.open()?);
    let target = arguments.target.find(&linux, services.as_ref())?;
    hints.preferred_nodes = node_with_most_memory(&target, &linux)?;
    let (name, result) = match &target {
        PinTarget::InPlace(name, owner) => {
            let is_service = name.strip_suffix(".service").is_some();
            ensure!(
                is_service || !arguments.persist,
                "--persist is for services, and {name} is none"
            );
            ensure!(
                services.is_some() || linux.state_dir().has_daemon(),
                "without systemd, nothing would keep {name} on its CPUs\nStart `cpuherd daemon` first."
            );
            let unit = PinnedUnit::named(name, owner.clone(), count, hints);
            let request =
                Request::Pin(Box::new(PinRequest { unit, offer, force: arguments.force }));
            (
                name.clone(),
                if arguments.dry_run { live.rehearse(request) } else { live.ask(&request) },
            )
        }
        PinTarget::Process(id, cgroup) => {
            // The pause process would keep the connection open.
            drop(services);
            let result = process::pin(&mut live, (*id, cgroup), (count, hints), offer, arguments)?;
            (target::name_of_process(id.id), result)
        }
    };
    let outcome = match result {
        Err(Failure::Refused(refusal)) => {
            output::notice(format_args!("{name} was refused: {refusal}"));
            return Ok(Status::NO);
        }
        result => result?,
    };
    if let Some(unit) = outcome.unit.as_ref().filter(|_| !arguments.dry_run) {
        keep(unit, count, &live, arguments, common)?;
    }
    show(arguments, &name, &outcome, &live.open()?, common)?;
    Ok(if outcome.is_settled || arguments.dry_run { Status::YES } else { Status::NO })
}

/// The node's systemd, if it has one. It answers only root on its private socket.
pub fn services(live: &Live, common: &Common) -> anyhow::Result<Option<Services>> {
    live.require_write_access(common)?;
    let has_systemd = live.open()?.platform().has_systemd;
    Ok(has_systemd.then(|| Services::connect(&Root::host())).transpose()?)
}

fn node_with_most_memory(target: &PinTarget, linux: &Linux) -> anyhow::Result<NodeSet> {
    let memory = match target {
        PinTarget::InPlace(_, owner) => linux.memory_by_node(&owner.cgroup),
        PinTarget::Process(..) => linux.memory_of_processes(&target.processes(linux)?),
    };
    let most = memory.into_iter().max_by_key(|&(_, bytes)| bytes);
    Ok(most
        .filter(|&(_, bytes)| bytes >= NOTABLE_MEMORY)
        .map(|(node, _)| node)
        .into_iter()
        .collect())
}

/// Has systemd keep the pin: through restarts, and if it is persistent through boots.
fn keep(
    unit: &PinnedUnit,
    count: u32,
    live: &Live,
    arguments: &Arguments,
    common: &Common,
) -> anyhow::Result<()> {
    let Some(services) = services(live, common)? else { return Ok(()) };
    services.start_watcher(&own_command(common, ["pin", "--watch"].map(String::from))?)?;
    let was_persistent = persistent_pins(&Root::host()).contains(unit.name());
    if arguments.persist || was_persistent {
        let command = own_command(common, arguments.again(unit.name(), count))?;
        // systemd may have loaded the old command, and would run it when the service restarts.
        if services.persist(unit.name(), &command)? && was_persistent {
            services.reload()?;
        }
    }
    Ok(())
}

/// A command line for this program and this ledger, from any folder.
fn own_command(
    common: &Common,
    arguments: impl IntoIterator<Item = String>,
) -> anyhow::Result<Vec<String>> {
    let text = |path: std::path::PathBuf| {
        let not_text = |path| {
            anyhow!("systemd cannot be given {}: it is not UTF-8", std::ffi::OsStr::display(path))
        };
        path.to_str().map(String::from).ok_or_else(|| not_text(path.as_os_str()))
    };
    let mut command = vec![text(env::current_exe()?)?];
    command.extend(arguments);
    for (flag, path) in [("config", &common.config), ("state-dir", &common.state_dir)] {
        if let Some(path) = path {
            command.push(format!("--{flag}={}", text(absolute(path)?)?));
        }
    }
    Ok(command)
}

fn show(
    arguments: &Arguments,
    name: &str,
    outcome: &Outcome,
    linux: &Linux,
    common: &Common,
) -> anyhow::Result<()> {
    let (machine, level, is_live) = (linux.machine()?, outcome.isolated.level, !arguments.dry_run);
    let (cgroup, cpus) = match (&outcome.unit, &outcome.workload) {
        (Some(unit), _) => (unit.owner.cgroup.clone(), unit.exclusive_cpus()),
        (_, Some(workload)) => (linux.platform().layout.pod(workload), workload.exclusive_cpus()),
        _ => bail!("{name} went away as it was pinned"),
    };
    let home = machine.home_of(&cpus);
    if arguments.move_memory && is_live && !home.is_empty() && home != machine.memory_nodes() {
        let mut processes = linux.processes_of(&cgroup)?;
        // It would take the pages of cpuherd's own program along.
        processes.retain(|&pid| !linux.is_cpuherds(pid));
        Linux::move_memory(&processes, &machine.memory_nodes(), &home)
            .unwrap_or_else(output::notice);
    }
    let of_unit =
        outcome.unit.as_ref().map(|unit| UnitReport::new(unit, level, &machine, linux, is_live));
    let of_process =
        || Some(UnitReport::of_process(outcome.workload.as_ref()?, level, &machine, linux));
    let report = of_unit.or_else(of_process).context("nothing was pinned")?;
    report.drawbacks().for_each(output::notice);
    output::answer(common.output, &report, || {
        if arguments.dry_run {
            let changes = outcome.changes.iter().map(|change| format!("\n  {change}"));
            return [format!("{name} would get {cpus:#}")].into_iter().chain(changes).collect();
        }
        let company = company(&cpus, &outcome.isolated, &machine);
        format!("{name} gets {cpus:#}{}; {company}", report.term())
    })
}
