//! `cpuherd stop`: ends workloads and takes back what they held.

use std::time::{Duration, Instant};

use anyhow::bail;
use clap::Args;
use cpuherd_engine::Workload;
use cpuherd_engine::cgroup::Layout;
use cpuherd_host::{Linux, Waiter, signals};
use cpuherd_model::{Container, Role};
use cpuherd_node::{Cause, Fault, Host, Request, no_such_workload};
use nix::libc::{SIGCONT, SIGTERM};

use crate::live::Live;
use crate::options::{Common, Format, Status};
use crate::report::StopReport;
use crate::terminate::KillSet;
use crate::{duration, output};

/// Time for a workload's `run` to read how it ended, before its cgroups go.
const FAREWELL: Duration = Duration::from_secs(2);

/// End workloads and take back their CPUs and memory
#[derive(Debug, Args)]
#[command(after_help = "Examples:
  sudo cpuherd stop db
  sudo cpuherd stop --all --grace 5")]
pub struct Arguments {
    /// The workloads, as `cpuherd status` names them
    #[arg(value_name = "NAME", required_unless_present = "all", conflicts_with = "all")]
    names: Vec<String>,

    /// End every workload, and every job that waits for room
    #[arg(long)]
    all: bool,

    /// The time from SIGTERM to SIGKILL, such as 5s or 2m [default: the pod's own, or 30s]
    #[arg(long, value_name = "TIME", value_parser = duration::parse_any)]
    grace: Option<Duration>,
}

pub fn execute(arguments: &Arguments, common: &Common) -> anyhow::Result<Status> {
    let mut live = Live::as_it_stands(common)?;
    live.require_write_access(common)?;
    // This finds the ledger in force, whichever state folder was named.
    drop(live.access()?);
    let (node, view) = live.view()?;
    let is_chosen = |workload: &&Workload| {
        // A process that was only pinned is someone else's to end.
        (arguments.all && workload.owner.adopted.is_none())
            || arguments.names.iter().any(|name| name == workload.name())
    };
    let chosen: Vec<_> = view.ledger.allocations.commands.iter().filter(is_chosen).collect();
    let linux = node.host();
    let mut waiters = linux.state_dir().waiters(linux.root());
    waiters.retain(|waiter| arguments.all || arguments.names.contains(&waiter.wants.name));
    let is_unknown = |name: &&String| {
        view.ledger.workload(name).is_none() && waiters.iter().all(|it| it.wants.name != **name)
    };
    if let Some(name) = arguments.names.iter().find(is_unknown) {
        live.ask(&Request::Reconcile)?;
        let fault = no_such_workload(&view.ledger, name);
        let cause = Cause::Other(format!("{}, so nothing was stopped", fault.cause));
        bail!(Fault { cause, ..fault });
    }
    if let Some((name, it)) =
        chosen.iter().find_map(|it| Some((it.name(), it.owner.adopted.as_ref()?)))
    {
        bail!(
            "{name} was only pinned, so nothing was stopped\nUse `cpuherd unpin --pid {}`.",
            it.process.id
        );
    }
    // First, or they would start on the CPUs that the others free.
    cancel(linux, &waiters);
    let stopped = std::thread::scope(|scope| {
        let grace = |workload: &Workload| {
            arguments.grace.unwrap_or(Duration::from_secs(workload.owner.grace_seconds))
        };
        let spawn = |&workload| scope.spawn(move || stop(linux, workload, grace(workload)));
        let threads: Vec<_> = chosen.iter().map(spawn).collect();
        threads.into_iter().filter_map(|thread| thread.join().ok()).collect::<Result<(), Fault>>()
    });
    live.ask(&Request::Reconcile)?;
    stopped?;
    if common.output == Format::Json {
        let cancelled = waiters.iter().map(|waiter| waiter.wants.name.as_str());
        let stopped = chosen.iter().map(|workload| workload.name()).chain(cancelled).collect();
        output::answer(common.output, &StopReport { stopped }, String::new)?;
    }
    Ok(Status::YES)
}

fn cancel(linux: &Linux, waiters: &[Waiter]) {
    // The last goes first, so that none finds its turn has come.
    for waiter in waiters.iter().rev() {
        signals::send(waiter.pid, SIGTERM);
        signals::send(waiter.pid, SIGCONT);
    }
    let is_cancelled = |it: &Waiter| waiters.iter().any(|waiter| waiter.pid == it.pid);
    let start = Instant::now();
    while start.elapsed() < FAREWELL
        && linux.state_dir().waiters(linux.root()).iter().any(is_cancelled)
    {
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Sidecars are ended last, and in the reverse of their starting order, as in Kubernetes.
fn stop(linux: &Linux, workload: &Workload, grace: Duration) -> Result<(), Fault> {
    let (layout, start) = (&linux.platform().layout, Instant::now());
    let (sidecars, others): (Vec<_>, Vec<_>) = workload
        .running()
        .map(|(container, _)| container)
        .partition(|container| container.role == Role::Sidecar);
    let kill_set = |containers: &[&Container]| {
        KillSet::new(linux, containers.iter().map(|one| layout.container(workload, one)))
    };
    let pod = KillSet::new(linux, [layout.pod(workload)]);
    let pause = KillSet::new(linux, [layout.pod(workload).join(Layout::PAUSE)]);
    let (first, last) = (kill_set(&others), sidecars.rchunks(1).map(kill_set).collect::<Vec<_>>());
    let left = || grace.saturating_sub(start.elapsed());
    // Without its pause process, a `run` that is still starting containers starts no more.
    if others.iter().any(|container| container.role == Role::Init) {
        pause.terminate(Duration::ZERO)?;
    }
    first.terminate(grace)?;
    for sidecar in last {
        // A `run` that is still there ends its sidecars itself.
        if !pause.wait_until_empty(Duration::ZERO)? {
            sidecar.wait_until_empty(left())?;
        }
        sidecar.terminate(left())?;
    }
    pod.wait_until_empty(FAREWELL)?;
    pod.terminate(Duration::ZERO)
}
