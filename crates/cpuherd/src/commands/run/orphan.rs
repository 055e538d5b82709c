//! What the pause process does when its `run` has been killed, or its `pin` has ended.
//!
//! It gives the CPUs back when the workload ends. And since a foreground workload has left its
//! caller's unit, systemd does not end it with that unit, so the pause process does.

use std::time::{Duration, Instant};

use cpuherd_engine::cgroup::CgroupPath;
use cpuherd_host::{Invocation, Linux, Lock, Services};
use cpuherd_model::Pid;
use cpuherd_node::{Fault, Host};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{PidfdFlags, pidfd_open};

use super::memory_guard::MemoryGuard;
use super::sandbox::LEFTOVER_GRACE;
use crate::live::Live;
use crate::terminate::KillSet;
use cpuherd_host::signals;

/// For kernels without pidfds, and for a process that moves to another cgroup.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// `linux` is the node as `run` found it, from its own cgroups.
pub fn watch(
    mut live: Live,
    linux: &Linux,
    caller: Option<&Invocation>,
    containers: &[CgroupPath],
) -> Result<(), Fault> {
    if containers.is_empty() && live.reach_daemon().is_some() {
        // It may still be admitting the workload, and serves this request after that one.
        live.reclaim_quietly();
    }
    let mut in_force = live.open()?;
    let has_left = leave_workload(linux, &mut in_force);
    let workload = KillSet::new(&in_force, containers.iter().cloned());
    signals::release();
    let mut guard = memory_guard(&live, &in_force, containers);
    while let Some(&of_workload) = workload.processes()?.first() {
        if guard.look_if_due(&in_force) {
            live.reclaim_quietly();
        }
        let until_look = guard.next_look().map(|due| due.saturating_duration_since(Instant::now()));
        let timeout = until_look.unwrap_or(LONGEST_WAIT).min(LONGEST_WAIT);
        if caller.map(Invocation::has_stopped).transpose()? == Some(true) {
            workload.terminate(LEFTOVER_GRACE)?;
        } else {
            let of_caller = caller.map(Invocation::processes).transpose()?.unwrap_or_default();
            wait_for_any(
                &of_caller.into_iter().take(1).chain([of_workload]).collect::<Vec<_>>(),
                timeout,
            );
        }
    }
    // systemd refuses a scope during a shutdown, and while `/run` is full.
    if has_left || linux.return_to_callers_cgroups() {
        // A process that is exiting is no longer listed, and still counts as in its cgroup.
        workload.wait_until_empty(LEFTOVER_GRACE)?;
        live.reclaim_quietly();
        in_force.state_dir().tidy();
    }
    Ok(())
}

fn memory_guard(live: &Live, linux: &Linux, containers: &[CgroupPath]) -> MemoryGuard {
    let commands =
        live.view().map(|(_, view)| view.ledger.allocations.commands).unwrap_or_default();
    let workload = commands.iter().find(|workload| {
        let pod = linux.platform().layout.pod(workload);
        containers.iter().any(|container| container.is_within(&pod))
    });
    MemoryGuard::new(workload.map(|workload| (workload, linux)))
}

/// Outside, this process does not keep the workload's cgroup alive. Returns whether it has left.
fn leave_workload(linux: &Linux, in_force: &mut Linux) -> bool {
    // On v1 it moves in one hierarchy after another, and a reconciliation would move it back in some.
    let mut lock = in_force.lock_within(LOCK_TIMEOUT);
    lock.iter_mut().for_each(Lock::keep);
    if !linux.platform().has_systemd {
        return linux.return_to_callers_cgroups();
    }
    start_own_scope(linux)
}

/// Moves this process to a scope of its own, and returns whether systemd did that.
pub fn start_own_scope(linux: &Linux) -> bool {
    let services = Services::connect(linux.root());
    services.and_then(|services| services.start_own_scope(Pid(std::process::id()))).is_ok()
}

/// Returns when one of them has ended, or after a while.
fn wait_for_any(processes: &[Pid], timeout: Duration) {
    let open = |pid: &Pid| {
        let pid = rustix::process::Pid::from_raw(pid.0.cast_signed());
        pidfd_open(pid.ok_or(rustix::io::Errno::SRCH)?, PidfdFlags::empty())
    };
    let opened: Vec<_> = processes.iter().map(open).collect();
    if !opened.iter().any(|one| matches!(one, Err(rustix::io::Errno::SRCH))) {
        let ends = opened.iter().flatten().map(|pidfd| PollFd::new(pidfd, PollFlags::IN));
        // An interruption only means looking again.
        let _ = poll(&mut ends.collect::<Vec<_>>(), Timespec::try_from(timeout).ok().as_ref());
    }
    // One that is exiting stays listed for a moment.
    std::thread::sleep(Duration::from_millis(10));
}
