//! The folder that holds the ledger and the daemon's socket.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;
use cpuherd_node::{CgroupConfig, Fault, recorded_cgroup_config};

use crate::cgroup::make_folder;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StateDir(PathBuf);

fn fault(action: &str, path: &Path, error: &io::Error) -> Fault {
    let fault = Fault::io(action, path, error);
    match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => fault.with_remedy(
            "Free some space there. Until then running workloads are kept, and new ones refused.",
        ),
        ErrorKind::ReadOnlyFilesystem => {
            fault.with_remedy("Give a folder that can be written with --state-dir.")
        }
        _ => fault,
    }
}

impl StateDir {
    pub const DEFAULT: &str = "/run/cpuherd";

    /// `path` is absolute. The folder need not exist.
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The number rises whenever a message changes. A `run` that has outlived an upgrade then finds
    /// no daemon that it would misunderstand, and takes the lock instead.
    pub fn socket(&self) -> PathBuf {
        self.0.join("daemon-3.sock")
    }

    /// The sockets of daemons of any release, running or killed.
    pub fn sockets(&self) -> impl Iterator<Item = PathBuf> {
        let is_socket = |path: &PathBuf| {
            path.extension().is_some_and(|ending| ending == "sock")
                && path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"daemon"))
        };
        self.entries().filter(is_socket)
    }

    pub fn has_daemon(&self) -> bool {
        // Only root may connect, and for others the socket's refusal is the sign of a daemon.
        let mut attempts =
            self.sockets().map(|path| UnixStream::connect(path).map_err(|it| it.kind()));
        attempts.any(|attempt| matches!(attempt, Ok(_) | Err(ErrorKind::PermissionDenied)))
    }

    /// Where detached workloads' output goes. The default folder is in memory, where each page
    /// would count against its writer's limit for good, so its logs go to disk.
    pub fn logs(&self) -> PathBuf {
        if self.0 == Path::new(Self::DEFAULT) {
            "/var/log/cpuherd".into()
        } else {
            self.0.join("cpuherd-logs")
        }
    }

    pub fn recorded_cgroup_config(&self) -> Option<CgroupConfig> {
        recorded_cgroup_config(|file| self.read(file).ok()?)
    }

    /// Refuses a folder in which someone else could put a ledger for root to act on.
    pub fn check_owner(&self) -> Result<(), Fault> {
        match fs::metadata(&self.0) {
            Ok(folder) if folder.uid() != 0 || folder.mode() & 0o022 != 0 => {
                let path = self.0.display();
                Err(Fault::new(format_args!("the state folder {path} can be written by others than root"))
                    .with_remedy("Give one that is root's alone with --state-dir; cpuherd creates it if need be."))
            }
            _ => Ok(()),
        }
    }

    /// Everyone may read it, so that `status` needs no privileges.
    pub fn create(&self) -> Result<(), Fault> {
        let parent = self.0.parent().unwrap_or(&self.0);
        fs::create_dir_all(parent).map_err(|error| fault("create", parent, &error))?;
        make_folder(&self.0, 0o755)?;
        self.check_owner()
    }

    /// Removes the default folder once it is empty. One that the user named stays.
    pub fn tidy(&self) {
        self.remove_dead_waiters();
        if self.0 == Path::new(Self::DEFAULT) {
            let _ = fs::remove_dir(&self.0);
        }
    }

    pub(crate) fn read(&self, file: &str) -> Result<Option<Vec<u8>>, Fault> {
        let path = self.0.join(file);
        match fs::metadata(&path) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                Ok(None)
            }
            // Whatever else has the name reads as damaged, and so is set aside.
            Ok(found) if !found.is_file() => Ok(Some(Vec::new())),
            _ => match fs::read(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
                content => content.map(Some).map_err(|error| fault("read", &path, &error)),
            },
        }
    }

    pub(crate) fn write(&self, file: &str, content: &[u8]) -> Result<(), Fault> {
        self.create()?;
        let path = self.0.join(file);
        let write = || {
            let mut file = AtomicWriteFile::open(&path)?;
            file.set_permissions(Permissions::from_mode(0o644))?;
            file.write_all(content)?;
            file.commit()
        };
        write().map_err(|error| fault("write", &path, &error))
    }

    pub(crate) fn set_aside(&self, file: &str) -> Result<String, Fault> {
        let path = self.0.join(file);
        let mut names = (1..).map(|count| self.0.join(format!("{file}.unusable-{count}")));
        let aside = names.find(|name| !name.exists()).unwrap_or_default();
        fs::rename(&path, &aside).map_err(|error| fault("set aside", &path, &error))?;
        Ok(aside.display().to_string())
    }

    /// Removes a file, and any half-written copy of it that a killed writer left.
    pub(crate) fn remove(&self, file: &str) -> Result<(), Fault> {
        let temporary = format!(".{file}.");
        let is_it = |path: &PathBuf| {
            path.file_name()
                .and_then(|name| name.to_str())
                .is_some_and(|name| name == file || name.starts_with(&temporary))
        };
        for path in self.entries().filter(is_it) {
            fs::remove_file(&path).map_err(|error| fault("remove", &path, &error))?;
        }
        self.tidy();
        Ok(())
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = PathBuf> {
        fs::read_dir(&self.0).into_iter().flatten().flatten().map(|entry| entry.path())
    }
}
