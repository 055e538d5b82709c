//! `cpuherd wait`: how a detached workload ended.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::Args;
use cpuherd_engine::cgroup::CgroupPath;
use cpuherd_engine::check_name;
use cpuherd_host::{ExitFile, Linux};
use cpuherd_node::{Host, no_such_workload};
use serde_json::json;

use crate::live::{Live, require_this_host};
use crate::options::{Common, Format, Status};
use crate::output;
use crate::terminate::KillSet;

/// Wait for a detached workload to end, and exit as it did
#[derive(Debug, Args)]
#[command(
    after_help = "It also answers after the workload has ended, until another takes its name.
It exits with 125 if it cannot tell.

Example:
  cpuherd wait build"
)]
pub struct Arguments {
    /// The workload, as `cpuherd status` names it
    name: String,
}

/// A workload that runs, or that was detached and has ended.
pub struct Awaited {
    pub linux: Linux,
    exit: Option<ExitFile>,
    /// Its cgroup, while it runs.
    pod: Option<CgroupPath>,
}

impl Awaited {
    pub fn find(name: &str, common: &Common) -> anyhow::Result<Self> {
        require_this_host(common)?;
        let (node, view) = Live::as_it_stands(common)?.view()?;
        let (linux, running) = (node.into_host(), view.ledger.workload(name));
        let is_queued = || linux.state_dir().is_waiting(linux.root(), name);
        ensure!(running.is_some() || !is_queued(), "{name} has not started: it waits for room");
        let exit =
            check_name(name).map_or(Ok(None), |()| ExitFile::open(linux.state_dir(), name))?;
        let exit = exit.filter(|exit| {
            running.is_none_or(|it| it.owner.ticket.is_none_or(|it| Some(it) == exit.ticket()))
        });
        if exit.is_none() && running.is_none() {
            bail!(no_such_workload(&view.ledger, name));
        }
        let pod = running.map(|workload| linux.platform().layout.pod(workload));
        Ok(Self { linux, exit, pod })
    }

    pub fn is_running(&self) -> bool {
        self.pod.is_some()
    }

    pub fn is_detached(&self) -> bool {
        self.exit.is_some()
    }

    /// Waits until it has ended. There is no status unless a detached `run` saw that.
    pub fn wait(&self) -> anyhow::Result<Option<Status>> {
        let pod = KillSet::new(&self.linux, self.pod.clone());
        let status = self.exit.as_ref().map(ExitFile::wait).transpose()?.flatten();
        if status.is_none() {
            pod.wait_until_empty(Duration::MAX)?;
        }
        Ok(status.map(Status))
    }
}

pub fn execute(Arguments { name }: &Arguments, common: &Common) -> anyhow::Result<Status> {
    let workload = Awaited::find(name, common)?;
    let status = workload.wait()?.with_context(|| {
        let why =
            if workload.is_detached() { "its `run` was killed" } else { "it was not detached" };
        format!("{name} has ended, but its exit status is not known: {why}")
    })?;
    if common.output == Format::Json {
        output::answer(common.output, &json!({"name": name, "exitStatus": status.0}), String::new)?;
    }
    Ok(status)
}
