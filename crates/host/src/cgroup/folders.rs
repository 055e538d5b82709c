//! Makes, lists and removes a cgroup in every hierarchy at once.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use cpuherd_engine::cgroup::{CgroupPath, CgroupVersion, Controller, Controllers};
use cpuherd_node::{Fault, Presence};

use super::control::{is_gone, read_file, write_file};
use super::hierarchy::controllers_in;
use super::processes::{attach, processes_in};
use super::{Hierarchies, Hierarchy};

/// A process that is no longer listed still holds its cgroup while it gives its memory back.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
const XATTR_SIZE_MAX: usize = 1 << 16;

/// An extended attribute of a cgroup's folder.
pub(super) fn attribute(folder: &Path, name: &str) -> Option<Vec<u8>> {
    let mut value = vec![0; XATTR_SIZE_MAX];
    let length = rustix::fs::getxattr(folder, name, &mut value[..]).ok()?;
    value.truncate(length);
    Some(value)
}

/// Makes a folder with exactly this mode, whatever the umask. One that exists is no error.
pub(crate) fn make_folder(folder: &Path, mode: u32) -> Result<(), Fault> {
    match DirBuilder::new().mode(mode).create(folder) {
        Ok(()) => fs::set_permissions(folder, Permissions::from_mode(mode)),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        Err(error) => Err(error),
    }
    .map_err(|error| Fault::io("create", folder, &error))
}

pub(super) fn subfolders(folder: &Path) -> Result<Vec<PathBuf>, Fault> {
    let list = || -> io::Result<Vec<_>> {
        let entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
        let folders =
            entries.iter().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        Ok(folders.map(fs::DirEntry::path).collect())
    };
    list().or_else(|error| {
        if is_gone(&error) { Ok(Vec::new()) } else { Err(Fault::io("list", folder, &error)) }
    })
}

/// A folder and all below it, parents first.
pub(super) fn subtree(folder: PathBuf) -> Result<Vec<PathBuf>, Fault> {
    let mut folders = vec![folder];
    let mut next = 0;
    while let Some(folder) = folders.get(next) {
        folders.extend(subfolders(folder)?);
        next += 1;
    }
    Ok(folders)
}

impl Hierarchy {
    fn remove(&self, cgroup: &CgroupPath) -> Result<(), Fault> {
        let deadline = Instant::now() + EXIT_TIMEOUT;
        for folder in subtree(self.folder(cgroup))?.iter().rev() {
            while let Err(error) = fs::remove_dir(folder) {
                if is_gone(&error) {
                    break;
                }
                if error.kind() != ErrorKind::ResourceBusy || Instant::now() > deadline {
                    return Err(Fault::io("remove", folder, &error));
                }
                std::thread::sleep(Duration::from_millis(2));
            }
        }
        Ok(())
    }

    /// Makes the cgroup root where only other v1 hierarchies have it. Returns what it made.
    pub fn make_root(&self) -> Result<Vec<PathBuf>, Fault> {
        let mut missing: Vec<_> = self
            .root_and_ancestors()
            .take_while(|folder| !folder.exists())
            .map(PathBuf::from)
            .collect();
        missing.reverse();
        for folder in &missing {
            make_folder(folder, 0o755)?;
            for file in ["cpuset.cpus", "cpuset.mems"]
                .iter()
                .filter(|_| self.controllers.contains(&Controller::Cpuset))
            {
                let of_parent = read_file(&folder.with_file_name(file))?.unwrap_or_default();
                write_file(&folder.join(file), &of_parent)?;
            }
        }
        Ok(missing)
    }
}

impl Hierarchies {
    pub fn presence(&self, cgroup: &CgroupPath) -> Presence {
        match self.all.iter().filter(|hierarchy| hierarchy.folder(cgroup).is_dir()).count() {
            0 => Presence::Absent,
            count if count == self.all.len() => Presence::Whole,
            _ => Presence::Partial,
        }
    }

    pub fn children(&self, cgroup: &CgroupPath) -> Result<Vec<String>, Fault> {
        let mut names = BTreeSet::new();
        for hierarchy in &self.all {
            let folders = subfolders(&hierarchy.folder(cgroup))?;
            names.extend(
                folders.iter().filter_map(|folder| Some(folder.file_name()?.to_str()?.to_owned())),
            );
        }
        Ok(names.into_iter().collect())
    }

    pub fn create(&self, cgroup: &CgroupPath) -> Result<(), Fault> {
        for hierarchy in &self.all {
            make_folder(&hierarchy.folder(cgroup), 0o755)?;
        }
        // Without this, which Linux 5.11 made the only choice, a limit does not bind what is below.
        if let Some(memory) =
            self.of(Controller::Memory).filter(|one| one.version == CgroupVersion::V1)
        {
            let file = memory.folder(cgroup).join("memory.use_hierarchy");
            if read_file(&file)?.is_some_and(|flag| flag.trim() == "0") {
                write_file(&file, "1")?;
            }
        }
        Ok(())
    }

    /// A process that was moved out of `cgroup` by hand on v1 may linger in its other hierarchies.
    /// It is no longer the workload's, so it goes to the root there.
    pub fn evict_stragglers(&self, cgroup: &CgroupPath) -> Result<(), Fault> {
        for hierarchy in self.all.iter().rev().skip(1) {
            attach(&hierarchy.root, processes_in(hierarchy.folder(cgroup))?)?;
        }
        Ok(())
    }

    pub fn remove(&self, cgroup: &CgroupPath) -> Result<(), Fault> {
        self.all.iter().try_for_each(|hierarchy| hierarchy.remove(cgroup))
    }

    fn subtree_control_file(&self, cgroup: &CgroupPath) -> Option<PathBuf> {
        let unified = self.tracking().filter(|hierarchy| hierarchy.version == CgroupVersion::V2)?;
        Some(unified.folder(cgroup).join("cgroup.subtree_control"))
    }

    pub fn subtree_control(&self, cgroup: &CgroupPath) -> Controllers {
        self.subtree_control_file(cgroup).map(|file| controllers_in(&file)).unwrap_or_default()
    }

    /// `sign` is `+` to enable controllers for a cgroup's children, or `-` to disable them.
    pub fn enable_controllers(
        &self,
        cgroup: &CgroupPath,
        sign: char,
        controllers: &Controllers,
    ) -> Result<(), Fault> {
        let words: Vec<_> =
            controllers.iter().map(|controller| format!("{sign}{controller}")).collect();
        self.subtree_control_file(cgroup).map_or(Ok(()), |file| write_file(&file, &words.join(" ")))
    }
}
