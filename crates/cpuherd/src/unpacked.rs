//! Snapshots that `--root` names, unpacked where only the caller can read them.
//!
//! They are read as a node is, through the file system, and so need a folder. It is in memory where
//! that is possible. A second process removes it if this one is killed.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::{env, io};

use cpuherd_host::NodeSnapshot;
use tempfile::TempDir;

const PREFIX: &str = "cpuherd-snapshot-";
const IN_MEMORY: &str = "/dev/shm";
/// The name under which cpuherd starts itself to remove a folder.
const CLEANER: &str = "cpuherd-clean-up";

static FOLDERS: Mutex<BTreeMap<PathBuf, PrivateFolder>> = Mutex::new(BTreeMap::new());

/// The folder with the content of `archive`. It lasts until [`remove_all`].
pub fn folder(archive: &Path) -> io::Result<PathBuf> {
    let mut folders = FOLDERS.lock().unwrap_or_else(PoisonError::into_inner);
    if !folders.contains_key(archive) {
        let snapshot = NodeSnapshot::read(archive)?;
        let unpack_in = |parent: &Path| {
            let folder = PrivateFolder::new(parent)?;
            snapshot.unpack(folder.folder.path()).map(|()| folder)
        };
        // A container's /dev/shm may be too small.
        let in_memory = env::var_os("TMPDIR").is_none().then(|| unpack_in(Path::new(IN_MEMORY)));
        let folder =
            in_memory.and_then(Result::ok).map_or_else(|| unpack_in(&env::temp_dir()), Ok)?;
        folders.insert(archive.to_owned(), folder);
    }
    Ok(folders[archive].folder.path().to_owned())
}

pub fn remove_all() {
    FOLDERS.lock().unwrap_or_else(PoisonError::into_inner).clear();
}

/// If this process was started to remove a folder, does that and returns true.
pub fn run_as_cleaner() -> bool {
    if env::args_os().next().is_none_or(|name| name != CLEANER) {
        return false;
    }
    let is_ours = |folder: &PathBuf| {
        folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with(PREFIX))
    };
    if let Some(folder) = env::current_dir().ok().filter(is_ours) {
        // The pipe ends when its writer does, however that comes about.
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        let _ = fs::remove_dir_all(folder);
    }
    true
}

struct PrivateFolder {
    folder: TempDir,
    /// `None` if it could not be started. The folder is then still private, and removed on exit.
    cleaner: Option<Child>,
}

impl PrivateFolder {
    fn new(parent: &Path) -> io::Result<Self> {
        let mut builder = tempfile::Builder::new();
        let folder =
            builder.prefix(PREFIX).permissions(Permissions::from_mode(0o700)).tempdir_in(parent)?;
        let mut cleaner = Command::new("/proc/self/exe");
        // In a process group of its own, Ctrl-C does not reach it.
        cleaner.arg0(CLEANER).current_dir(folder.path()).process_group(0);
        cleaner.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self { cleaner: cleaner.spawn().ok(), folder })
    }
}

impl Drop for PrivateFolder {
    fn drop(&mut self) {
        // Waiting closes its pipe first.
        let _ = self.cleaner.as_mut().map(Child::wait);
    }
}
