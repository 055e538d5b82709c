//! Ends the processes of a cgroup: SIGTERM, a time of grace, then SIGKILL.

use std::time::{Duration, Instant};

use cpuherd_engine::cgroup::CgroupPath;
use cpuherd_host::Linux;
use cpuherd_model::Pid;
use cpuherd_node::{Fault, Host};
use nix::libc::{SIGCONT, SIGKILL, SIGTERM};

use cpuherd_host::signals;

/// A process that outlives SIGKILL this long is stuck in the kernel.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

/// Cgroups whose processes are to end. One that is removed and made again is no longer among them.
pub struct KillSet<'a> {
    linux: &'a Linux,
    members: Vec<(CgroupPath, Option<u64>)>,
}

impl<'a> KillSet<'a> {
    pub fn new(linux: &'a Linux, paths: impl IntoIterator<Item = CgroupPath>) -> Self {
        let with_identity = |path| {
            let identity = linux.identity(&path);
            (path, identity)
        };
        Self { linux, members: paths.into_iter().map(with_identity).collect() }
    }

    fn present(&self) -> impl Iterator<Item = &CgroupPath> {
        let members = self.members.iter();
        members
            .filter(|(path, identity)| self.linux.identity(path) == *identity)
            .map(|(path, _)| path)
    }

    pub fn processes(&self) -> Result<Vec<Pid>, Fault> {
        let each = self.present().map(|path| self.linux.processes(path));
        Ok(each.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect())
    }

    /// Waits until they hold no process, and says whether that came about in time.
    pub fn wait_until_empty(&self, timeout: Duration) -> Result<bool, Fault> {
        let start = Instant::now();
        while self
            .present()
            .try_fold(false, |any, path| Ok::<_, Fault>(any || self.linux.is_populated(path)?))?
        {
            if start.elapsed() >= timeout {
                return Ok(false);
            }
            std::thread::sleep(
                (start.elapsed() / 8).clamp(Duration::from_micros(200), Duration::from_millis(50)),
            );
        }
        Ok(true)
    }

    /// Spares the caller, which may itself have been started in the workload.
    fn signal(&self, path: &CgroupPath, number: i32) -> Result<(), Fault> {
        let processes = self.linux.processes(path)?.into_iter();
        processes
            .filter(|&pid| pid != Pid(std::process::id()))
            .for_each(|pid| signals::send(pid, number));
        Ok(())
    }

    pub fn terminate(&self, grace: Duration) -> Result<(), Fault> {
        for path in self.present().filter(|_| !grace.is_zero()) {
            self.signal(path, SIGTERM)?;
            // A stopped process has to run to act on that.
            self.signal(path, SIGCONT)?;
        }
        let (start, mut timeout) = (Instant::now(), grace);
        while !self.wait_until_empty(timeout)? {
            if start.elapsed() > grace.saturating_add(KILL_TIMEOUT) {
                let folders: Vec<_> =
                    self.present().map(|path| self.linux.locate(path, None)).collect();
                return Err(Fault::new(format_args!(
                    "a process in {} does not end on SIGKILL",
                    folders.join(" or ")
                ))
                .with_remedy("It is stuck in the kernel, and keeps what it holds until it ends."));
            }
            for path in self.present().filter(|path| !self.linux.kill_at_once(path)) {
                self.signal(path, SIGKILL)?;
            }
            timeout = Duration::from_millis(100);
        }
        Ok(())
    }
}
