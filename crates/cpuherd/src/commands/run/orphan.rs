//! What the pause process does when a foreground `run` has been killed.
//!
//! The workload has left its caller's unit, so systemd does not end it with that unit. The pause
//! process does, and gives its CPUs back. While the unit lives, so does the workload.

use std::time::Duration;

use cpuherd_engine::cgroup::CgroupPath;
use cpuherd_host::{Invocation, Services};
use cpuherd_model::Pid;
use cpuherd_node::Fault;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{PidfdFlags, pidfd_open};

use super::sandbox::LEFTOVER_GRACE;
use crate::live::Live;
use crate::terminate::KillSet;
use cpuherd_host::signals;

/// For kernels without pidfds, and for a process that moves to another cgroup.
const LONGEST_WAIT: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };

pub fn watch(mut live: Live, caller: &Invocation, containers: &[CgroupPath]) -> Result<(), Fault> {
    let linux = live.open()?;
    let workload = KillSet::new(&linux, containers.iter().cloned());
    // Outside, this process does not keep the workload's cgroup alive. If systemd refuses, as during
    // a shutdown, the next command gives the CPUs back.
    let own = Pid(std::process::id());
    let has_left = Services::connect(linux.root())
        .and_then(|services| services.start_own_scope(own, &caller.unit))
        .is_ok();
    signals::release();
    while let Some(&of_workload) = workload.processes()?.first() {
        match caller.processes()?.first() {
            Some(&of_caller) => wait_for_either([of_workload, of_caller]),
            None => workload.terminate(LEFTOVER_GRACE)?,
        }
    }
    if has_left {
        live.reclaim_quietly();
        linux.state_dir().tidy();
    }
    Ok(())
}

/// Returns when one of them has ended, or after a while.
fn wait_for_either(processes: [Pid; 2]) {
    let open = |pid: Pid| {
        let pid = rustix::process::Pid::from_raw(pid.0.cast_signed());
        pidfd_open(pid.ok_or(rustix::io::Errno::SRCH)?, PidfdFlags::empty())
    };
    let opened = processes.map(open);
    if !opened.iter().any(|one| matches!(one, Err(rustix::io::Errno::SRCH))) {
        let ends = opened.iter().flatten().map(|pidfd| PollFd::new(pidfd, PollFlags::IN));
        // An interruption only means looking again.
        let _ = poll(&mut ends.collect::<Vec<_>>(), Some(&LONGEST_WAIT));
    }
    // One that is exiting stays listed for a moment.
    std::thread::sleep(Duration::from_millis(10));
}
