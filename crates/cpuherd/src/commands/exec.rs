//! `cpuherd exec`: runs another command in a workload that is running.

use std::ffi::OsString;

use anyhow::{Context, bail, ensure};
use clap::Args;
use cpuherd_model::Entrypoint;
use cpuherd_node::no_such_workload;

use super::run::{Confinement, ProcessFlags, Spawner};
use crate::live::Live;
use crate::load;
use crate::options::{Common, Status};

/// Run a command on a running workload's CPUs, within its limits
#[derive(Debug, Args)]
#[command(
    after_help = "The command takes cpuherd's place, and ends with the workload at the latest.

Example:
  sudo cpuherd run --name shield --cpus 2 --detach -- sleep infinity
  sudo cpuherd exec shield -- ./benchmark"
)]
pub struct Arguments {
    /// The workload, as `cpuherd status` names it
    name: String,

    /// The container, if the workload has several
    #[arg(short, long, value_name = "NAME")]
    container: Option<String>,

    #[command(flatten)]
    process: ProcessFlags,

    /// The command
    #[arg(value_name = "COMMAND", trailing_var_arg = true, required = true)]
    command: Vec<OsString>,
}

pub fn execute(arguments: &Arguments, common: &Common) -> anyhow::Result<Status> {
    let Arguments { name, container, process, command } = arguments;
    let spawner = Spawner::new(process)?;
    let live = Live::as_it_stands(common)?;
    live.require_write_access(common)?;
    ensure!(load::root(common)?.is_host(), "`exec` takes no --root; run it on the host itself");
    let (node, view) = live.view()?;
    let workload =
        view.ledger.workload(name).with_context(|| no_such_workload(&view.ledger, name))?;
    let all: Vec<_> =
        workload.running().map(|(one, _)| one).filter(|one| one.role.stays()).collect();
    let mut matching = all.iter().filter(|one| container.as_ref().is_none_or(|it| *it == one.name));
    let (Some(container), None) = (matching.next(), matching.next()) else {
        let names: Vec<_> = all.iter().map(|one| one.name.as_str()).collect();
        bail!("name one of the containers of {name} with --container: {}", names.join(", "));
    };
    let confinement = Confinement::in_cgroup(
        node.host(),
        (workload, container),
        &view.ledger.settings,
        &view.machine,
    )?;
    let process = Entrypoint { command: command.clone(), ..Entrypoint::default() };
    Ok(spawner.exec(name, &process, confinement))
}
