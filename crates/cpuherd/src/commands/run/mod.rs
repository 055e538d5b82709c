//! `cpuherd run`: starts a command or a pod on what it was granted, and looks after it.

mod accounts;
mod arguments;
mod best_effort;
mod clients;
mod detach;
mod dry_run;
mod escapes;
mod exit;
mod grant;
mod job;
mod kubernetes;
mod orphan;
mod pause;
mod sandbox;
mod spawn;
mod supervise;
mod user;
mod watch;

use anyhow::{anyhow, bail, ensure};
use cpuherd_engine::CallerLimits;
use cpuherd_node::{Failure, Host, Request, SettingsOffer};

pub use self::arguments::Arguments;
use self::detach::Detached;
pub use self::exit::FAILED;
use self::job::Job;
use self::pause::Pause;
use self::sandbox::WorkloadSandbox;
use self::spawn::Spawner;
use self::supervise::{Ending, supervise};
pub use self::watch::announce_resize;
use crate::live::{Live, connect, explain_barrier, require_this_host};
use crate::options::{Common, Status};
use crate::{load, output};
use cpuherd_host::signals;

const OR_BEST_EFFORT: &str = "Or add --best-effort to go ahead on CPU affinity alone.";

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

/// Has the job admitted, or with `--best-effort` finds it what there is.
fn move_in(
    job: &Job,
    mut live: Live,
    offer: Option<SettingsOffer>,
    arguments: &Arguments,
) -> anyhow::Result<WorkloadSandbox> {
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
        // There is nobody left to tell.
        let _ = orphan::watch(live.clone(), &linux, unit.as_ref(), containers);
    })?;
    let admission = job.admission(pause.pid(), offer, caller);
    let mut linux = Some(linux).filter(|linux| !live.is_overruled(linux));
    let failure = match live.ask_in_passing(&admission, &mut linux, None) {
        Ok(outcome) => return WorkloadSandbox::admitted(live, linux, outcome, pause),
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
    sandbox: &WorkloadSandbox,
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
