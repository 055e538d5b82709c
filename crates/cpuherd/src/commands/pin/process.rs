//! Pins a process that shares its cgroup with others, by making a workload of it.
//!
//! A cpuset holds for a whole cgroup, so the process has to leave. It keeps its unit's limits on
//! memory and tasks, and goes back when it is unpinned.

use anyhow::{Context, bail, ensure};
use cpuherd_engine::cgroup::CgroupPath;
use cpuherd_engine::isolation::ThreadId;
use cpuherd_engine::{Ledger, Size, StartedFrom, Workload};
use cpuherd_host::{Invocation, Linux};
use cpuherd_model::{Launch, MilliCpu, Pid, PlacementHints, Pod};
use cpuherd_node::{Admit, Failure, Host, Outcome, Request, Resize, SettingsOffer};

use super::arguments::Arguments;
use super::target::name_of_process;
use crate::commands::run::{LEFTOVER_GRACE, Pause, orphan, ticket};
use crate::live::Live;
use crate::output;
use crate::terminate::KillSet;

fn container(linux: &Linux, workload: &Workload) -> CgroupPath {
    linux.platform().layout.container(workload, &workload.request.containers[0])
}

/// The workload that `pid` was made into.
pub fn adopted(ledger: &Ledger, pid: Pid) -> Option<&Workload> {
    let is_its = |it: &&Workload| it.owner.adopted.as_ref().is_some_and(|it| it.process.id == pid);
    ledger.allocations.commands.iter().find(is_its)
}

pub fn pin(
    live: &mut Live,
    (process, cgroup): (ThreadId, &CgroupPath),
    (count, hints): (u32, PlacementHints),
    offer: Option<SettingsOffer>,
    arguments: &Arguments,
) -> anyhow::Result<Result<Outcome, Failure>> {
    let (node, view) = live.view()?;
    let (linux, pid, force) = (node.into_host(), process.id, arguments.force);
    let size = Size { cpus: Some(MilliCpu::from_cpus(count as usize)), memory: None };
    let pod = size.command(&name_of_process(pid));
    let pod = Pod {
        hints: PlacementHints { exclusive: true, prefers_whole_cores: true, ..hints },
        ..pod
    };
    if let Some(old) = adopted(&view.ledger, pid) {
        let place = |hints: &PlacementHints| {
            (
                hints.cpus.clone(),
                hints.nodes.clone(),
                hints.near.clone(),
                hints.core_type,
                hints.isolation,
            )
        };
        ensure!(
            place(&old.request.hints) == place(&pod.hints),
            "process {pid} is pinned already, and only its number of CPUs can change\nUnpin it first."
        );
        let resize = Resize { workload: old.name().to_owned(), container: None, size, force };
        let request = Request::Resize(resize);
        return Ok(if arguments.dry_run { live.rehearse(request) } else { live.ask(&request) });
    }
    if let Some(why) = view.ledger.why_not_pin(cgroup, &linux.platform().layout, false) {
        bail!("cannot pin process {pid}: {why}");
    }
    let origin = linux.as_it_is(process, cgroup)?;
    let admission = |pause| {
        Request::Admit(Box::new(Admit {
            pod,
            origin: StartedFrom::Command,
            name_is_a_hint: true,
            grace_seconds: Launch::DEFAULT_GRACE.as_secs(),
            pause,
            ticket: ticket(pause),
            offer,
            caller: linux.limits_over(pid),
            force,
            adopted: Some(origin),
        }))
    };
    if arguments.dry_run {
        return Ok(live.rehearse(admission(Pid(std::process::id()))));
    }
    let service = linux.unit_of(pid).and_then(Invocation::of_service);
    let pause = Pause::start(|containers| {
        // There is nobody left to tell.
        let _ = orphan::watch(live.clone(), &linux, service.as_ref(), containers);
    })?;
    let outcome = match live.ask(&admission(pause.pid())) {
        Ok(outcome) => outcome,
        Err(failure) => {
            drop(pause);
            live.reclaim_quietly();
            return Ok(Err(failure));
        }
    };
    let workload = outcome.workload.as_ref().context("the workload ended as it was admitted")?;
    let in_force = live.open()?;
    let home = container(&in_force, workload);
    pause.tell(std::slice::from_ref(&home));
    if let Err(fault) = in_force.adopt(process, &home) {
        drop(pause);
        unpin(live, &in_force, std::slice::from_ref(workload), &Request::Reconcile)??;
        bail!(fault);
    }
    // From here on it waits for the end of the process, and then gives the CPUs back.
    pause.abandon();
    Ok(Ok(outcome))
}

/// Puts the processes of those `workloads` that were adopted back, and then has `request` served.
pub fn unpin(
    live: &mut Live,
    linux: &Linux,
    workloads: &[Workload],
    request: &Request,
) -> anyhow::Result<Result<Outcome, Failure>> {
    let adopted = || workloads.iter().filter_map(|it| Some((it, it.owner.adopted.as_ref()?)));
    for (workload, origin) in adopted() {
        if !linux.give_back(origin, &container(linux, workload))? {
            output::notice(format_args!(
                "the cgroup that process {} came from has gone, so it is now in the root cgroup, \
                 without that one's limits",
                origin.process.id
            ));
        }
        // Just after `pin`, the pause process has yet to leave.
        KillSet::new(linux, [linux.platform().layout.pod(workload)])
            .wait_until_empty(LEFTOVER_GRACE)?;
    }
    let result = live.change(request.clone(), false);
    adopted().for_each(|(_, origin)| linux.restore_affinities(origin));
    Ok(result)
}
