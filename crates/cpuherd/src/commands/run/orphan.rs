//! What the pause process does when its `run` has been killed.
//!
//! It gives the CPUs back when the workload ends. And since a foreground workload has left its
//! caller's unit, systemd does not end it with that unit, so the pause process does.

use std::collections::BTreeSet;
use std::time::Duration;

use cpuherd_engine::cgroup::CgroupPath;
use cpuherd_host::{Invocation, Linux, Lock, Services};
use cpuherd_model::Pid;
use cpuherd_node::{Fault, Host};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{PidfdFlags, pidfd_open};

use super::sandbox::LEFTOVER_GRACE;
use crate::live::Live;
use crate::terminate::KillSet;
use cpuherd_host::signals;

/// For kernels without pidfds, and for a process that moves to another cgroup.
const LONGEST_WAIT: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };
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
    while let Some(&of_workload) = workload.processes()?.first() {
        match caller.map(Invocation::processes).transpose()?.as_ref().map(BTreeSet::first) {
            None => wait_for_any(&[of_workload]),
            Some(Some(&of_caller)) => wait_for_any(&[of_workload, of_caller]),
            Some(None) => workload.terminate(LEFTOVER_GRACE)?,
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

/// Outside, this process does not keep the workload's cgroup alive. Returns whether it has left.
fn leave_workload(linux: &Linux, in_force: &mut Linux) -> bool {
    // On v1 it moves in one hierarchy after another, and a reconciliation would move it back in some.
    let mut lock = in_force.lock_within(LOCK_TIMEOUT);
    lock.iter_mut().for_each(Lock::keep);
    if !linux.platform().has_systemd {
        return linux.return_to_callers_cgroups();
    }
    let services = Services::connect(linux.root());
    services.and_then(|services| services.start_own_scope(Pid(std::process::id()))).is_ok()
}

/// Returns when one of them has ended, or after a while.
fn wait_for_any(processes: &[Pid]) {
    let open = |pid: &Pid| {
        let pid = rustix::process::Pid::from_raw(pid.0.cast_signed());
        pidfd_open(pid.ok_or(rustix::io::Errno::SRCH)?, PidfdFlags::empty())
    };
    let opened: Vec<_> = processes.iter().map(open).collect();
    if !opened.iter().any(|one| matches!(one, Err(rustix::io::Errno::SRCH))) {
        let ends = opened.iter().flatten().map(|pidfd| PollFd::new(pidfd, PollFlags::IN));
        // An interruption only means looking again.
        let _ = poll(&mut ends.collect::<Vec<_>>(), Some(&LONGEST_WAIT));
    }
    // One that is exiting stays listed for a moment.
    std::thread::sleep(Duration::from_millis(10));
}
