//! Makes a repair's changes, after recording how to undo them.
//!
//! Repair number N leaves `FILE.cpuherd-N` beside each checkpoint that it replaces, and the list of
//! its changes as `cpuherd-repair-N.json`. An undo leaves `FILE.cpuherd-undone-M`, which is never
//! replaced or removed.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use atomic_write_file::AtomicWriteFile;
use cpuherd_doctor::RepairChange;
use cpuherd_engine::cgroup::{CgroupVersion, Knob, Value};
use cpuherd_model::CpuSet;
use rustix::fs::{XattrFlags, fgetxattr, flistxattr, fsetxattr};

use crate::systemd::Systemd;
use crate::{FileError, Root};

const RECORD: (&str, &str) = ("cpuherd-repair-", ".json");
/// Not the folder itself, which any user can lock.
const LOCK: &str = "cpuherd-repair.lock";
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
const REPAIRS_KEPT: usize = 10;
/// The kernel's limit for one extended attribute, and for the list of their names.
const LARGEST_ATTRIBUTE: usize = 64 << 10;

/// The repairs of one kubelet's folder.
pub struct Repairs<'a> {
    root: &'a Root,
    folder: &'a Path,
}

/// While it lasts, no other repair changes that folder.
pub struct RepairLock {
    _file: File,
}

/// The way back from the last repair.
pub struct Undo {
    number: u32,
    pub changes: Vec<RepairChange>,
}

impl<'a> Repairs<'a> {
    pub fn new(root: &'a Root, folder: &'a Path) -> Self {
        Self { root, folder }
    }

    /// Returns the backups. It changes nothing if a file is no longer as the changes expect.
    pub fn apply(
        &self,
        changes: &[RepairChange],
        _: &RepairLock,
    ) -> Result<Vec<PathBuf>, FileError> {
        let numbers = self.numbers();
        let number = numbers.last().map_or(1, |last| last.saturating_add(1));
        let backups = self.back_up(changes, &number.to_string())?;
        let record = serde_json::to_vec_pretty(changes).unwrap_or_default();
        self.replace(&self.record(number), &record, None)?;
        for change in changes {
            match change {
                RepairChange::Checkpoint { path, after, .. } => {
                    self.set(path, after.as_deref().map(str::as_bytes))?;
                }
                RepairChange::Cpuset { path, unit, after, .. } => {
                    self.set_cpus(path, unit.as_deref(), after)?;
                }
            }
        }
        numbers.iter().rev().skip(REPAIRS_KEPT - 1).for_each(|&old| self.forget(old));
        Ok(backups)
    }

    pub fn last(&self) -> Result<Option<Undo>, FileError> {
        let Some(&number) = self.numbers().last() else { return Ok(None) };
        let path = self.record(number);
        let changes: Vec<RepairChange> = serde_json::from_slice(&self.root.read(&path)?)
            .map_err(|error| self.root.error("read", &path, error.into()))?;
        let reverse = |change| {
            Ok(match change {
                RepairChange::Checkpoint { path, before, .. } => {
                    let now =
                        self.read(&path)?.map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
                    RepairChange::Checkpoint {
                        path,
                        reason: format!("undo repair {number}"),
                        before: now,
                        after: before,
                    }
                }
                RepairChange::Cpuset { path, container, unit, before, after } => {
                    RepairChange::Cpuset { path, container, unit, before: after, after: before }
                }
            })
        };
        Ok(Some(Undo {
            number,
            changes: changes.into_iter().rev().map(reverse).collect::<Result<_, _>>()?,
        }))
    }

    /// Returns the backups of what it replaced, which the kubelet may have added to since.
    pub fn undo(&self, undo: &Undo, _: &RepairLock) -> Result<Vec<PathBuf>, FileError> {
        // The backups have the very bytes, which need not have been text.
        let earlier = undo.changes.iter().map(|change| match change {
            RepairChange::Checkpoint { path, after: Some(_), .. } => {
                self.root.read(backup(path, &undo.number.to_string())).map(Some)
            }
            _ => Ok(None),
        });
        let earlier = earlier.collect::<Result<Vec<_>, _>>()?;
        let backups = self.back_up(&undo.changes, &self.unused_label())?;
        for (change, bytes) in undo.changes.iter().zip(earlier) {
            match change {
                RepairChange::Checkpoint { path, .. } => self.set(path, bytes.as_deref())?,
                RepairChange::Cpuset { path, unit, after, .. } => {
                    self.set_cpus(path, unit.as_deref(), after)?;
                }
            }
        }
        self.forget(undo.number);
        Ok(backups)
    }

    pub fn lock(&self) -> Result<RepairLock, FileError> {
        let path = self.folder.join(LOCK);
        let (real, start) = (self.root.resolve(&path)?, Instant::now());
        let lock = || {
            let file = File::options().create(true).append(true).mode(0o600).open(real)?;
            loop {
                match file.try_lock() {
                    Ok(()) => return Ok(RepairLock { _file: file }),
                    Err(TryLockError::Error(cause)) => return Err(cause),
                    Err(TryLockError::WouldBlock) if start.elapsed() > LOCK_TIMEOUT => {
                        return Err(io::Error::other("another repair is running; wait for it"));
                    }
                    Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_TIMEOUT / 100),
                }
            }
        };
        lock().map_err(|cause| self.root.error("lock", &path, cause))
    }

    fn unused_label(&self) -> String {
        let names = self.root.list(self.folder).unwrap_or_default();
        let numbers = names.iter().filter_map(|name| name.split_once(".cpuherd-undone-"));
        let last = numbers.filter_map(|(_, number)| number.parse::<u32>().ok()).max();
        format!("undone-{}", last.map_or(1, |last| u64::from(last) + 1))
    }

    fn record(&self, number: u32) -> PathBuf {
        self.folder.join(format!("{}{number}{}", RECORD.0, RECORD.1))
    }

    /// Of the repairs on record, in order.
    fn numbers(&self) -> Vec<u32> {
        let number =
            |name: &String| name.strip_prefix(RECORD.0)?.strip_suffix(RECORD.1)?.parse().ok();
        let mut numbers: Vec<_> =
            self.root.list(self.folder).unwrap_or_default().iter().filter_map(number).collect();
        numbers.sort_unstable();
        numbers
    }

    fn forget(&self, number: u32) {
        let (names, ending) =
            (self.root.list(self.folder).unwrap_or_default(), format!(".cpuherd-{number}"));
        let backups =
            names.iter().filter(|name| name.ends_with(&ending)).map(|name| self.folder.join(name));
        // An old backup that stays does no harm.
        std::iter::once(self.record(number))
            .chain(backups)
            .for_each(|path| drop(self.set(&path, None)));
    }

    fn back_up(&self, changes: &[RepairChange], label: &str) -> Result<Vec<PathBuf>, FileError> {
        let mut backups = Vec::new();
        for change in changes {
            let RepairChange::Checkpoint { path, before, .. } = change else { continue };
            let bytes = self.read(path)?;
            if bytes.as_deref().map(String::from_utf8_lossy).as_deref() != before.as_deref() {
                return Err(self.root.error(
                    "replace",
                    path,
                    io::Error::other("it has just changed; run this again"),
                ));
            }
            if let Some(bytes) = bytes {
                self.replace(&backup(path, label), &bytes, Some(path))?;
                backups.push(backup(path, label));
            }
        }
        Ok(backups)
    }

    fn read(&self, path: &Path) -> Result<Option<Vec<u8>>, FileError> {
        self.root
            .read(path)
            .map(Some)
            .or_else(|error| if error.is_absent() { Ok(None) } else { Err(error) })
    }

    fn set(&self, path: &Path, content: Option<&[u8]>) -> Result<(), FileError> {
        match content {
            Some(bytes) => self.replace(path, bytes, Some(path)),
            None => match fs::remove_file(self.root.resolve(path)?) {
                Err(cause) if cause.kind() != ErrorKind::NotFound => {
                    Err(self.root.error("remove", path, cause))
                }
                _ => Ok(()),
            },
        }
    }

    /// One atomic write. The file gets the owner, mode and SELinux label of `like`, if that exists.
    fn replace(&self, path: &Path, content: &[u8], like: Option<&Path>) -> Result<(), FileError> {
        let (real, model) =
            (self.root.resolve(path)?, like.and_then(|like| self.root.open(like).ok()));
        let write = || {
            let mut file = AtomicWriteFile::open(&real)?;
            file.set_permissions(Permissions::from_mode(0o600))?;
            if let Some(model) = &model {
                let about = model.metadata()?;
                fchown(file.as_file(), Some(about.uid()), Some(about.gid()))?;
                file.set_permissions(about.permissions())?;
                copy_attributes(model, file.as_file())?;
            }
            file.write_all(content)?;
            file.commit()
        };
        write().map_err(|cause| self.root.error("write", path, cause))
    }

    fn set_cpus(&self, path: &Path, unit: Option<&str>, cpus: &CpuSet) -> Result<(), FileError> {
        // A container that has exited since needs nothing.
        if !self.root.exists(path) {
            return Ok(());
        }
        // systemd would put its own value back at the scope's next change.
        if let Some((unit, systemd)) =
            unit.and_then(|unit| Some((unit, Systemd::connect(self.root).ok()?)))
        {
            match systemd.set_values(
                unit,
                &[(Knob::Cpus, Value::Cpus(cpus.clone()))],
                CgroupVersion::V2,
            ) {
                Err(error) if !error.is("NoSuchUnit") => {
                    return Err(self.root.error(
                        "have systemd write",
                        path,
                        io::Error::other(error),
                    ));
                }
                _ => {}
            }
        }
        self.root
            .write(path, &format!("{cpus}\n"))
            .or_else(|error| if error.is_absent() { Ok(()) } else { Err(error) })
    }
}

fn backup(path: &Path, label: &str) -> PathBuf {
    path.with_added_extension(format!("cpuherd-{label}"))
}

fn copy_attributes(from: &File, to: &File) -> io::Result<()> {
    let (mut names, mut value) = (vec![0; LARGEST_ATTRIBUTE], vec![0; LARGEST_ATTRIBUTE]);
    let length = match flistxattr(from, &mut names[..]) {
        Err(rustix::io::Errno::NOTSUP) => 0,
        length => length?,
    };
    // These two sign the old content, and the kernel makes them anew.
    let is_copied =
        |name: &&[u8]| !name.is_empty() && ![&b"security.ima"[..], b"security.evm"].contains(name);
    for name in names[..length].split(|&byte| byte == 0).filter(is_copied) {
        let length = fgetxattr(from, name, &mut value[..])?;
        fsetxattr(to, name, &value[..length], XattrFlags::empty())?;
    }
    Ok(())
}
