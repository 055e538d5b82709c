//! `cpuherd run`: starts a command or a pod on what it was granted, and looks after it.

mod accounts;
mod best_effort;
mod clients;
mod detach;
mod dry_run;
mod escapes;
mod grant;
mod job;
mod kubernetes;
mod new_cgroups;
mod orphan;
mod pause;
mod sandbox;
mod spawn;
mod supervise;
mod user;

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{anyhow, bail, ensure};
use clap::Args;
use cpuherd_engine::CallerLimits;
use cpuherd_model::{CoreType, CpuSet, Quantity, Resource};
use cpuherd_node::{Failure, Host, Offer, Request};

use self::detach::Detached;
use self::job::Job;
use self::pause::Pause;
use self::sandbox::Sandbox;
use self::spawn::Spawner;
use self::supervise::{Ending, supervise};
use crate::cli::{Common, Status};
use crate::isolation::IsolateFlag;
use crate::live::{Checked, Live, checked_settings, explain_barrier, require_this_host};
use crate::size::SizeFlags;
use crate::{load, output, signals};

/// cpuherd failed or refused. The next two are `env`'s.
pub const FAILED: Status = Status(125);
const CANNOT_EXECUTE: Status = Status(126);
const NOT_FOUND: Status = Status(127);

const OR_BEST_EFFORT: &str = "Or add --best-effort to go ahead on CPU affinity alone.";

/// Run a command or a pod on CPUs of its own, within its limits
#[derive(Debug, Args)]
#[expect(clippy::struct_excessive_bools, reason = "each is a flag")]
#[command(after_help = "It exits as the command did, or with 125 if cpuherd failed or refused.

Examples:
  sudo cpuherd run --cpus 1 --memory 256Mi -- ./server
  sudo cpuherd run --name db --cpus 4 --near eth0 --detach -- postgres -D data
  sudo cpuherd run --cpus 2 --isolate full -- ./benchmark
  sudo cpuherd run -f pod.yaml")]
pub struct Arguments {
    /// The name to show in `status` [default: the command's, or the pod's]
    #[arg(long)]
    name: Option<String>,

    #[command(flatten)]
    size: SizeFlags,

    /// Exactly these CPUs, such as 2-3,8; with --cpus, that many of them
    #[arg(long, value_name = "LIST")]
    cpuset: Option<CpuSet>,

    /// Huge pages that it may use, such as 2Mi=1Gi; it gets none otherwise
    #[arg(long, value_name = "SIZE=AMOUNT", value_parser = job::huge_pages)]
    hugepages: Vec<(Resource, Quantity)>,

    /// Stay on the NUMA node of a network interface, block device or PCI address
    #[arg(long, value_name = "DEVICE")]
    near: Vec<String>,

    /// On a hybrid machine, this kind of core; 0 is the fastest
    #[arg(long, value_name = "RANK", value_parser = |rank: &str| rank.parse().map(CoreType))]
    core_type: Option<CoreType>,

    #[command(flatten)]
    isolation: IsolateFlag,

    /// Run the containers of a pod manifest as host processes; - is standard input
    #[arg(short, long, value_name = "POD", conflicts_with_all = ["size", "hugepages"])]
    file: Option<PathBuf>,

    /// Run as this user [default: the caller of sudo, or the caller]
    #[arg(long, value_name = "USER[:GROUP]")]
    user: Option<String>,

    /// Return once it has started, and leave it running
    #[arg(short, long)]
    detach: bool,

    /// Show what it would get, and start nothing
    #[arg(long)]
    dry_run: bool,

    /// Where limits cannot be enforced, go ahead on CPU affinity alone
    #[arg(long)]
    best_effort: bool,

    /// Take CPUs that others count on: all of those that a unit, a container or a process has
    /// chosen, or any on a Kubernetes node
    #[arg(long)]
    force: bool,

    /// Leave out the line that says what was granted
    #[arg(short, long)]
    quiet: bool,

    /// The command; with -f, for each container that has none
    #[arg(value_name = "COMMAND", trailing_var_arg = true, required_unless_present_any = ["file", "dry_run"])]
    command: Vec<OsString>,
}

pub fn execute(arguments: &Arguments, common: &Common) -> anyhow::Result<Status> {
    // A caller that ignores SIGCHLD would have this process's children reaped unseen.
    signals::restore_default(nix::libc::SIGCHLD);
    let job = Job::new(arguments, common)?;
    let spawner = Spawner::new(user::choose(arguments.user.as_deref())?)?;
    let (live, offer) = connect(common)?;
    clients::refuse(&job, &live, offer.as_ref(), arguments)?;
    if arguments.dry_run {
        return dry_run::execute(&job, &live, offer, common);
    }
    require_this_host(common)?;
    ensure!(load::root(common)?.is_host(), "`run` takes no --root; run it on the host itself");
    // This and the pause process fork, which is safe only before the first thread.
    let detached = match arguments.detach.then(detach::fork).transpose()? {
        Some(detach::Side::Caller(status)) => return Ok(status),
        Some(detach::Side::Background(detached)) => Some(detached),
        None => None,
    };
    let sandbox = move_in(&job, live, offer, arguments)?;
    let ending = look_after(&job, &sandbox, spawner, detached, arguments, common);
    sandbox.leave();
    Ok(ending?.conclude())
}

/// The live node, and the settings to offer it.
pub fn connect(common: &Common) -> anyhow::Result<(Live, Option<Offer>)> {
    let is_explicit = common.config.is_some();
    let Checked { configuration, notices } = match checked_settings(common) {
        Ok(checked) => checked,
        Err(error) => {
            let live = Live::as_it_stands(common)?;
            if is_explicit || !live.open()?.is_in_use() {
                return Err(error);
            }
            output::notice(format_args!("{error:#}\nThe earlier settings stay in force."));
            return Ok((live, None));
        }
    };
    let live = Live::new(common, configuration.clone())?;
    if !notices.is_empty() && (common.topology.is_some() || !live.open()?.is_in_use()) {
        notices.iter().for_each(output::notice);
    }
    Ok((live, Some(Offer { configuration, is_explicit })))
}

/// Has the job admitted, or with `--best-effort` finds it what there is.
fn move_in(
    job: &Job,
    mut live: Live,
    offer: Option<Offer>,
    arguments: &Arguments,
) -> anyhow::Result<Sandbox> {
    let instead = |live: &Live, why: String| {
        if !arguments.best_effort {
            bail!("{why}\n{OR_BEST_EFFORT}");
        }
        best_effort::sandbox(job, live, &why)
    };
    let linux = match live.open() {
        Ok(linux) => linux,
        Err(fault) => return instead(&live, fault.to_string()),
    };
    if let Some(barrier) = linux.barrier() {
        return instead(&live, explain_barrier(&barrier));
    }
    if live.is_overruled(&linux) {
        // What is in force may be no more than the remains of a `run` that was killed.
        live.ask(&Request::Reconcile)?;
        let linux = live.open()?;
        if live.is_root_overruled(&linux) {
            bail!(
                "{} is in use for another cgroup root\nGive this root a ledger of its own with --state-dir.",
                linux.state_dir().path().display()
            );
        }
        if live.is_overruled(&linux) {
            output::notice("the cgroup driver stays as it is while workloads are running under it");
        }
    }
    kubernetes::check(job, &live, &linux, arguments.force)?;
    // A detached workload is meant to outlast its caller, and to be free of its limits.
    let caller = if arguments.detach { CallerLimits::default() } else { linux.caller_limits() };
    let unit = linux.caller_unit().filter(|_| !arguments.detach);
    let pause = Pause::start(|containers| {
        if let Some(unit) = &unit {
            // There is nobody left to tell.
            let _ = orphan::watch(live.clone(), unit, containers);
        }
    })?;
    let admission = job.admission(pause.pid(), offer, caller);
    let mut linux = Some(linux).filter(|linux| !live.is_overruled(linux));
    let failure = match live.ask_in_passing(&admission, &mut linux) {
        Ok(outcome) => return Sandbox::admitted(live, linux, outcome, pause),
        Err(failure) => failure,
    };
    drop(pause);
    match failure {
        Failure::Unfit(fault) => instead(&live, fault.to_string()),
        Failure::Refused(refusal) => match best_effort::only_one_cpu(job, &live.open()?.machine()?)
        {
            Some(why) => instead(&live, why),
            None => Err(anyhow!("{} was refused: {refusal}", job.pod.name)),
        },
        Failure::Invalid(fault) => Err(fault.into()),
        Failure::Fault(fault) => {
            live.reclaim_quietly();
            Err(fault.into())
        }
    }
}

fn look_after(
    job: &Job,
    sandbox: &Sandbox,
    mut spawner: Spawner,
    mut detached: Option<Detached>,
    arguments: &Arguments,
    common: &Common,
) -> anyhow::Result<Ending> {
    if !arguments.quiet {
        output::notice(grant::in_one_line(sandbox));
    }
    let log = match &mut detached {
        Some(detached) => detached.redirect(sandbox, common, &mut spawner)?,
        None => None,
    };
    let ending = supervise(job, sandbox, &spawner, || {
        detached.take().map_or(Ok(()), |detached| detached.let_go(sandbox, common))
    });
    if let Some(log) = log {
        detach::remove_if_empty(&log);
    }
    ending
}
