//! The node's lock, which belongs to the cgroup root and not to a state folder.
//!
//! It is a `flock` on an empty cgroup that only root can open: any user could lock, and so hold
//! up, a folder or file that cgroupfs already has. The cgroup goes when cpuherd's others do.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cpuherd_engine::cgroup::{CgroupPath, Controller};
use cpuherd_node::{Fault, Site};
use rustix::fs::{XattrFlags, fgetxattr, fsetxattr, getxattr, removexattr, setxattr};

use super::folders::make_folder;
use super::{Hierarchies, Hierarchy};

const NAME: &str = ".cpuherd-lock";
const STATE_DIR: &str = "trusted.cpuherd.state-dir";
const ISOLATION: &str = "trusted.cpuherd.isolation";
const SITE: &str = "trusted.cpuherd.site";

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

    /// The site of the cgroups beside the lock. On v1 they may be under another root in each
    /// hierarchy, which a later caller could not work out once the state file is lost.
    pub fn noted_site(&self) -> Option<Site> {
        serde_json::from_slice(&self.noted(SITE)?).ok()
    }

    fn noted(&self, name: &str) -> Option<Vec<u8>> {
        let mut note = vec![0; 1 << 16];
        let length = getxattr(self.home_of_lock()?.root.join(NAME), name, &mut note[..]).ok()?;
        note.truncate(length);
        Some(note)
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

    /// Waits for the lock.
    pub fn lock(&self, top: &CgroupPath, made: &[PathBuf]) -> Result<Lock, Fault> {
        let hierarchy =
            self.home_of_lock().ok_or_else(|| Fault::new("no cgroup filesystem is mounted"))?;
        let folder = hierarchy.root.join(NAME);
        loop {
            // Its holder may remove the folder at any moment before this has locked it.
            if !folder.exists() {
                make_folder(&folder, 0o700).or_else(|_| make_folder(&folder, 0o700))?;
            }
            let locked = File::open(&folder).and_then(|file| {
                file.lock()?;
                Ok((file.metadata()?.ino() == fs::metadata(&folder)?.ino()).then_some(file))
            });
            match locked {
                Ok(Some(file)) => {
                    return Ok(Lock {
                        file,
                        folder,
                        top: hierarchy.folder(top),
                        made: made.to_vec(),
                        is_kept: false,
                    });
                }
                Err(error)
                    if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Interrupted) =>
                {
                    return Err(Fault::new(format_args!(
                        "cannot lock {}: {error}",
                        folder.display()
                    )));
                }
                Ok(None) | Err(_) => {}
            }
        }
    }
}

impl Lock {
    /// Leaves the lock's cgroup and its notes, for a ledger that holds only others' cgroups.
    pub fn keep(&mut self) {
        self.is_kept = true;
    }

    pub(crate) fn note_site(&self, site: &Site) {
        if let Ok(json) = serde_json::to_vec(site) {
            let _ = fsetxattr(&self.file, SITE, &json, XattrFlags::empty());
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
