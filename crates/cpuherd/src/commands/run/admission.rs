//! Has a job admitted: at once, when its turn comes, or with `--best-effort` to what there is.

use anyhow::bail;
use cpuherd_engine::CallerLimits;
use cpuherd_host::Linux;
use cpuherd_node::{Failure, Host, Request, SettingsOffer};

use super::arguments::Arguments;
use super::job::{Job, Refused};
use super::pause::Pause;
use super::queue::{Queue, refuse_overtaking};
use super::sandbox::WorkloadSandbox;
use super::{best_effort, kubernetes, orphan};
use crate::live::{Live, explain_barrier};
use crate::output;

const OR_BEST_EFFORT: &str = "Or add --best-effort to go ahead on CPU affinity alone.";

pub fn move_in(
    job: &Job,
    mut live: Live,
    offer: Option<&SettingsOffer>,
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
    check_cgroup_config(&mut live, &linux)?;
    kubernetes::check(job, &live, &linux, arguments.force)?;
    let mut queue = match arguments.wait {
        Some(limit) => Some(Queue::join(job, &live, limit, arguments.quiet)?),
        None if arguments.force => None,
        None => refuse_overtaking(job, &live, &linux).map(|()| None)?,
    };
    // A detached workload is meant to outlast its caller, and to be free of its limits.
    let caller = if arguments.detach { CallerLimits::default() } else { linux.caller_limits() };
    let unit = linux.caller_unit().filter(|_| !arguments.detach);
    let mut found = Some(linux);
    let failure = loop {
        if let Some(queue) = &mut queue {
            queue.wait_for_turn(job, &live, offer)?;
            // The node may have been taken down and set up again meanwhile.
            found = None;
        }
        let linux = found.take().map_or_else(|| live.open(), Ok)?;
        let pause = Pause::start(|containers| {
            // There is nobody left to tell.
            let _ = orphan::watch(live.clone(), &linux, unit.as_ref(), containers);
        })?;
        let admission = job.admission(pause.pid(), offer.cloned(), caller);
        let mut linux = Some(linux).filter(|linux| !live.is_overruled(linux));
        let answer = live.ask_in_passing(&admission, &mut linux, None);
        match (answer, &mut queue) {
            (Ok(outcome), _) => return WorkloadSandbox::admitted(live, linux, outcome, pause),
            (Err(Failure::Refused(refusal)), Some(queue)) => {
                drop(pause);
                queue.note(refusal);
            }
            (Err(failure), _) => break failure,
        }
    };
    match failure {
        Failure::Unfit(fault) => instead(&live, fault.to_string()),
        Failure::Refused(refusal) => match best_effort::only_one_cpu(job, &live.open()?.machine()?)
        {
            Some(why) => instead(&live, why),
            None => Err(Refused::of(job, refusal).into()),
        },
        Failure::Invalid(fault) => Err(fault.into()),
        Failure::Fault(fault) => {
            live.reclaim_quietly();
            Err(fault.into())
        }
    }
}

fn check_cgroup_config(live: &mut Live, linux: &Linux) -> anyhow::Result<()> {
    if !live.is_overruled(linux) {
        return Ok(());
    }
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
    Ok(())
}
