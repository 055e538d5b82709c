//! A workload's pause process, which sleeps in its cgroup for as long as `run` lives.
//!
//! It keeps the cgroups in being before the first container, between containers, and after the
//! last until `run` has read how it ended. When `run` is killed, it leaves, so "this cgroup has no
//! process" is all that anyone needs to know to reclaim a workload.

use std::io::{self, BufReader, PipeWriter, Write};

use anyhow::Context;
use cpuherd_engine::cgroup::CgroupPath;
use cpuherd_model::Pid;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid};
use nix::unistd::{ForkResult, fork, setpgid};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

#[derive(Debug)]
pub struct Pause {
    pid: nix::unistd::Pid,
    /// The process waits for the end of this pipe. A container that is being started holds it too.
    lifeline: PipeWriter,
}

impl Pause {
    /// The caller has no other thread yet. If it is killed, the process calls `if_orphaned` with the
    /// cgroups that it was [told of](Self::tell), if any.
    #[expect(unsafe_code)]
    pub fn start(if_orphaned: impl FnOnce(&[CgroupPath])) -> anyhow::Result<Self> {
        let (end, lifeline) = io::pipe()?;
        // SAFETY: with one thread, the child may do whatever the parent could.
        match unsafe { fork() }.context("cannot start a process")? {
            ForkResult::Parent { child } => {
                // `timeout` and shells kill a whole process group.
                let _ = setpgid(child, child);
                Ok(Self { pid: child, lifeline })
            }
            ForkResult::Child => {
                let _ = SigSet::all().thread_block();
                let _ = rustix::thread::set_name(c"cpuherd-pause");
                // Else a pod at its limit would lose this before a Guaranteed container.
                let _ = std::fs::write("/proc/self/oom_score_adj", "-1000");
                drop(lifeline);
                // Whoever reads the workload's output must not have to wait for this process.
                if let Ok(null) = std::fs::File::options().read(true).write(true).open("/dev/null")
                {
                    let _ = (dup2_stdin(&null), dup2_stdout(&null), dup2_stderr(&null));
                }
                let told = serde_json::from_reader::<_, Vec<_>>(BufReader::new(end));
                if_orphaned(&told.unwrap_or_default());
                // SAFETY: this skips the clean-up that belongs to the parent.
                unsafe { nix::libc::_exit(0) }
            }
        }
    }

    /// Tells it the cgroups of the workload's containers, once.
    pub fn tell(&self, containers: &[CgroupPath]) {
        // It is gone only if `stop` has killed it.
        let _ = serde_json::to_vec(containers).map(|message| (&self.lifeline).write_all(&message));
    }

    /// Leaves it running when this process ends.
    pub fn abandon(self) {
        std::mem::forget(self);
    }

    pub fn pid(&self) -> Pid {
        Pid(self.pid.as_raw().cast_unsigned())
    }

    /// `cpuherd stop` kills it to say that no more containers are to start.
    pub fn is_alive(&self) -> bool {
        let just_look = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        waitid(Id::Pid(self.pid), just_look) == Ok(WaitStatus::StillAlive)
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        // Nothing else reaps it, so the pid is still its own.
        let _ = kill(self.pid, Signal::SIGKILL).and_then(|()| waitpid(self.pid, None));
    }
}
