//! The commands that wait for room: a file for each in the state folder, named in order of arrival.
//!
//! The name says whose it is, so the file of a process that was killed counts for nothing. No lock
//! is involved, since anyone who may read a file could hold that.

use std::fs::{self, File, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cpuherd_model::{Bytes, Pid, Quantity};
use cpuherd_node::Fault;
use serde::{Deserialize, Serialize};

use crate::masks::threads;
use crate::{Root, StateDir};

const PREFIX: &str = "waiting-";

/// What a waiter has asked for, for `status` to show.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct WaitingFor {
    pub name: String,
    pub cpus: Option<Quantity>,
    pub memory: Option<Bytes>,
}

#[derive(Clone, Debug)]
pub struct Waiter {
    pub pid: Pid,
    pub waited: Duration,
    pub wants: WaitingFor,
    /// It was suspended, as by Ctrl-Z. It keeps its place, and holds nobody up.
    pub is_stopped: bool,
}

/// This process's place in the queue, which it leaves when this is dropped.
#[derive(Debug)]
pub struct QueuePlace {
    state: StateDir,
    file: PathBuf,
}

fn since_boot() -> Duration {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    now.try_into().unwrap_or_default()
}

/// What the name tells, if the process is still alive.
fn owner(root: &Root, file: &Path) -> Option<Waiter> {
    let mut parts = file.file_name()?.to_str()?.strip_prefix(PREFIX)?.split('-');
    let mut number = || parts.next()?.parse::<u64>().ok();
    let (arrived, pid) = (Duration::from_nanos(number()?), Pid(number()?.try_into().ok()?));
    let stat = threads::stat(root, pid).filter(|stat| !matches!(stat.state, 'Z' | 'X'))?;
    let (waited, is_stopped) = (since_boot().saturating_sub(arrived), stat.state == 'T');
    let found = Waiter { pid, waited, wants: WaitingFor::default(), is_stopped };
    (Some(stat.starttime) == number()).then_some(found)
}

impl StateDir {
    fn queue_files(&self) -> Vec<PathBuf> {
        let is_waiters = |path: &PathBuf| {
            path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(PREFIX))
        };
        let mut files: Vec<_> = self.entries().filter(is_waiters).collect();
        files.sort();
        files
    }

    /// In order of arrival.
    pub fn waiters(&self, root: &Root) -> Vec<Waiter> {
        let read = |file: PathBuf| {
            let waiter = owner(root, &file)?;
            // It may be about to be written.
            let wants = serde_json::from_slice(&fs::read(file).ok()?).unwrap_or_default();
            Some(Waiter { wants, ..waiter })
        };
        self.queue_files().into_iter().filter_map(read).collect()
    }

    pub fn is_waiting(&self, root: &Root, name: &str) -> bool {
        self.waiters(root).iter().any(|waiter| waiter.wants.name == name)
    }

    pub(crate) fn remove_dead_waiters(&self) {
        let dead = self.queue_files().into_iter().filter(|it| owner(&Root::host(), it).is_none());
        dead.for_each(|file| drop(fs::remove_file(file)));
    }

    pub fn join_queue(&self, wants: &WaitingFor) -> Result<QueuePlace, Fault> {
        let pid = Pid(std::process::id());
        let own = threads::identify(&Root::host(), pid)
            .ok_or_else(|| Fault::new("cannot wait: /proc does not show this process"))?;
        let name = format!("{PREFIX}{:020}-{pid}-{}", since_boot().as_nanos(), own.started);
        let place = QueuePlace { state: self.clone(), file: self.path().join(name) };
        let write = || {
            let mut file = File::create_new(&place.file)?;
            file.set_permissions(Permissions::from_mode(0o644))?;
            file.write_all(&serde_json::to_vec(wants)?)
        };
        loop {
            self.create()?;
            match write() {
                // The last workload has just ended, and taken the folder with it.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(Fault::io("write", &place.file, &error)),
                Ok(()) => return Ok(place),
            }
        }
    }
}

impl QueuePlace {
    /// The processes that came earlier and still wait, in order.
    pub fn ahead(&self) -> Vec<Pid> {
        let earlier = self.state.queue_files().into_iter().filter(|file| *file < self.file);
        let waiters = earlier.filter_map(|file| owner(&Root::host(), &file));
        waiters.filter(|waiter| !waiter.is_stopped).map(|waiter| waiter.pid).collect()
    }

    pub fn leave(&self) {
        let _ = fs::remove_file(&self.file);
        self.state.tidy();
    }
}

impl Drop for QueuePlace {
    fn drop(&mut self) {
        self.leave();
    }
}
