//! The node's lock, which belongs to the cgroup root and not to a state folder.
//!
//! It is a `flock` on an empty cgroup that only root can open: any user could lock, and so hold
//! up, a folder or file that cgroupfs already has. The cgroup goes when cpuherd's others do.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;

use cpuherd_engine::cgroup::{CgroupPath, Controller};
use cpuherd_node::{CgroupConfig, Fault};
use rustix::fs::{XattrFlags, fgetxattr, fsetxattr, removexattr, setxattr};

use super::folders::{attribute, make_folder};
use super::{Hierarchies, Hierarchy};
use crate::Blocker;

const NAME: &str = ".cpuherd-lock";
const STATE_DIR: &str = "trusted.cpuherd.state-dir";
const ISOLATION: &str = "trusted.cpuherd.isolation";
const CGROUP_CONFIG: &str = "trusted.cpuherd.site";

#[derive(Debug)]
pub struct Lock {
    file: File,
    folder: PathBuf,
    /// While this exists, the node is in use.
    top: PathBuf,
    /// Folders made only to hold cpuherd's.
    made: Vec<PathBuf>,
    is_kept: bool,
}

impl Hierarchies {
    /// The lock is in the cpuset hierarchy, since CPUs are what it guards.
    fn home_of_lock(&self) -> Option<&Hierarchy> {
        self.of(Controller::Cpuset).or(self.tracking())
    }

    /// The config of the cgroups beside the lock. On v1 they may be under another root in each
    /// hierarchy, which a later caller could not work out once the state file is lost.
    pub fn noted_cgroup_config(&self) -> Option<CgroupConfig> {
        CgroupConfig::decode(&self.noted(CGROUP_CONFIG)?)
    }

    fn noted(&self, name: &str) -> Option<Vec<u8>> {
        attribute(&self.home_of_lock()?.root.join(NAME), name)
    }

    pub fn isolation_note(&self) -> Option<Vec<u8>> {
        self.noted(ISOLATION)
    }

    /// No note is better than one that is out of date.
    pub fn set_isolation_note(&self, note: Option<&[u8]>) {
        let Some(lock) = self.home_of_lock().map(|home| home.root.join(NAME)) else { return };
        if note.is_none_or(|note| setxattr(&lock, ISOLATION, note, XattrFlags::empty()).is_err()) {
            let _ = removexattr(&lock, ISOLATION);
        }
    }

    /// Waits for the lock, for as long as `keep_waiting` does not fail.
    pub fn lock(
        &self,
        top: &CgroupPath,
        made: &[PathBuf],
        mut keep_waiting: impl FnMut(Blocker) -> Result<(), Fault>,
    ) -> Result<Lock, Fault> {
        let hierarchy =
            self.home_of_lock().ok_or_else(|| Fault::new("no cgroup filesystem is mounted"))?;
        let folder = hierarchy.root.join(NAME);
        loop {
            // Its holder may remove the folder at any moment before this has locked it.
            if !folder.exists() {
                make_folder(&folder, 0o700).or_else(|_| make_folder(&folder, 0o700))?;
            }
            let locked = match File::open(&folder) {
                Ok(file) => flock(file, &mut keep_waiting)?,
                error => error,
            };
            let current = locked.and_then(|file| {
                Ok((file.metadata()?.ino() == fs::metadata(&folder)?.ino()).then_some(file))
            });
            match current {
                Ok(Some(file)) => {
                    let (top, made) = (hierarchy.folder(top), made.to_vec());
                    return Ok(Lock { file, folder, top, made, is_kept: false });
                }
                Err(error)
                    if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Interrupted) =>
                {
                    return Err(Fault::io("lock", folder, &error));
                }
                Ok(None) | Err(_) => {}
            }
        }
    }
}

/// `flock` has no time-out, and polling would lose its place in the kernel's queue. So a thread
/// waits. If that is abandoned, it releases the lock as soon as it gets it.
fn flock(
    file: File,
    mut keep_waiting: impl FnMut(Blocker) -> Result<(), Fault>,
) -> Result<io::Result<File>, Fault> {
    if file.try_lock().is_ok() {
        return Ok(Ok(file));
    }
    let (sender, locked) = mpsc::channel();
    // A duplicate shares its lock with the original.
    let waiter = (file.try_clone())
        .and_then(|same| thread::Builder::new().spawn(move || drop(sender.send(same.lock()))));
    let waiter = match waiter {
        Ok(waiter) => waiter,
        Err(error) => return Ok(Err(error)),
    };
    loop {
        if let Ok(result) = locked.recv_timeout(Blocker::INTERVAL) {
            // `run` goes on to fork, and to block signals in its only thread.
            let _ = waiter.join();
            return Ok(result.map(|()| file));
        }
        keep_waiting(Blocker::of_lock(&file))?;
    }
}

impl Lock {
    /// Leaves the lock's cgroup and its notes, for a ledger that holds only others' cgroups.
    pub fn keep(&mut self) {
        self.is_kept = true;
    }

    pub(crate) fn note_cgroup_config(&self, cgroup_config: &CgroupConfig) {
        if let Some(json) = cgroup_config.encode() {
            let _ = fsetxattr(&self.file, CGROUP_CONFIG, &json, XattrFlags::empty());
        }
    }

    /// The state folder that holds this root's ledger, if one has been noted.
    pub fn state_dir(&self) -> Option<PathBuf> {
        let mut path = [0; 4096];
        let length = fgetxattr(&self.file, STATE_DIR, &mut path[..]).ok()?;
        Some(OsStr::from_bytes(&path[..length]).into())
    }

    /// A user namespace cannot set the attribute. There, a second state folder reads the first
    /// one's workloads back from their cgroups, which also keeps their CPUs from being booked.
    pub(crate) fn note_state_dir(&self, path: &Path) {
        if self.state_dir().as_deref() != Some(path) {
            let _ =
                fsetxattr(&self.file, STATE_DIR, path.as_os_str().as_bytes(), XattrFlags::empty());
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if !self.is_kept && !self.top.exists() {
            // Whoever next needs them makes them again; one that is in use refuses to go.
            for folder in std::iter::once(&self.folder).chain(self.made.iter().rev()) {
                let _ = fs::remove_dir(folder);
            }
        }
    }
}
