//! The process that cpuherd is waiting for, as a message names it.

use std::fmt;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use cpuherd_model::{OneLine, Pid};
use procfs_core::process::Stat;
use procfs_core::{FromRead, Locks};

use crate::Root;
use crate::masks::threads;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Blocker {
    /// `None` if it has ended, or is in another PID namespace.
    pub pid: Option<Pid>,
    name: String,
    /// By a signal, so it will not go on by itself.
    pub is_stopped: bool,
}

impl Blocker {
    /// How often a wait looks at its blocker.
    pub const INTERVAL: Duration = Duration::from_millis(500);

    pub fn new(pid: Pid) -> Self {
        let stat = threads::stat(&Root::host(), pid);
        let known =
            |stat: Stat| Self { pid: Some(pid), is_stopped: stat.state == 'T', name: stat.comm };
        stat.map(known).unwrap_or_default()
    }

    /// The holder of the `flock` on `file`.
    pub(crate) fn of_lock(file: &File) -> Self {
        let holder = || {
            let file = file.metadata().ok()?;
            let id = (rustix::fs::major(file.dev()), rustix::fs::minor(file.dev()), file.ino());
            // The kernel lists a holder before those that wait for it.
            let mut locks = Locks::from_file("/proc/locks").ok()?.0.into_iter();
            let lock = locks.find(|lock| (lock.devmaj, lock.devmin, lock.inode) == id)?;
            Some(Pid(lock.pid?.try_into().ok()?))
        };
        holder().map(Self::new).unwrap_or_default()
    }
}

impl fmt::Display for Blocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(pid) = self.pid else { return f.write_str("another process") };
        let state = if self.is_stopped { ", stopped" } else { "" };
        write!(f, "{} (process {pid}{state})", OneLine(&self.name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_holder_of_a_lock_is_found() {
        let file = tempfile::tempfile().unwrap();
        assert_eq!(Blocker::of_lock(&file).to_string(), "another process");
        file.lock().unwrap();
        let blocker = Blocker::of_lock(&file);
        assert_eq!((blocker.pid, blocker.is_stopped), (Some(Pid(std::process::id())), false));
    }
}
