//! Which processes a cgroup has, and moving them into it.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use cpuherd_engine::cgroup::{CgroupPath, CgroupVersion};
use cpuherd_model::Pid;
use cpuherd_node::Fault;
use rustix::io::Errno;

use super::Hierarchies;
use super::control::{field, read_file, write_file};
use super::folders::subtree;

const PROCS: &str = "cgroup.procs";

/// A task of another PID namespace is listed as 0, and is left out.
pub(super) fn ids(listed: &str) -> BTreeSet<Pid> {
    listed.lines().filter_map(|line| line.parse().ok()).filter(|&id| id != 0).map(Pid).collect()
}

/// The processes in one folder.
fn own_processes(folder: &Path) -> Result<BTreeSet<Pid>, Fault> {
    let listed = match read_file(&folder.join(PROCS)) {
        // A threaded cgroup cannot be asked: its processes are listed by an ancestor.
        Err(_)
            if read_file(&folder.join("cgroup.type"))?
                .is_some_and(|kind| kind.trim() == "threaded") =>
        {
            None
        }
        listed => listed?,
    };
    Ok(ids(&listed.unwrap_or_default()))
}

/// The processes in a folder and below it.
pub(crate) fn processes_in(folder: PathBuf) -> Result<BTreeSet<Pid>, Fault> {
    let mut processes = BTreeSet::new();
    for folder in subtree(folder)? {
        processes.append(&mut own_processes(&folder)?);
    }
    Ok(processes)
}

/// A process that has ended meanwhile is no error.
pub(crate) fn attach(folder: &Path, processes: impl IntoIterator<Item = Pid>) -> Result<(), Fault> {
    processes.into_iter().try_for_each(|pid| {
        match write_file(&folder.join(PROCS), &pid.to_string()) {
            Err(fault) if fault.errno() != Some(Errno::SRCH) => Err(fault),
            _ => Ok(()),
        }
    })
}

impl Hierarchies {
    pub fn processes(&self, cgroup: &CgroupPath) -> Result<BTreeSet<Pid>, Fault> {
        self.tracking()
            .map_or(Ok(BTreeSet::new()), |hierarchy| processes_in(hierarchy.folder(cgroup)))
    }

    pub fn is_populated(&self, cgroup: &CgroupPath) -> Result<bool, Fault> {
        match self.tracking() {
            Some(unified) if unified.version == CgroupVersion::V2 => {
                let events = read_file(&unified.folder(cgroup).join("cgroup.events"))?;
                Ok(events.is_some_and(|events| field(&events, "populated") == Some(1)))
            }
            _ => Ok(!self.processes(cgroup)?.is_empty()),
        }
    }

    pub fn misplaced_tasks(&self, cgroup: &CgroupPath) -> Result<Vec<Pid>, Fault> {
        let Some((tracking, others)) = self.all.split_last() else { return Ok(Vec::new()) };
        if tracking.version == CgroupVersion::V2 {
            return Ok(own_processes(&tracking.folder(cgroup))?.into_iter().collect());
        }
        let members = self.processes(cgroup)?;
        let mut misplaced_tasks = BTreeSet::new();
        for hierarchy in
            others.iter().filter(|one| !members.is_empty() && !one.controllers.is_empty())
        {
            misplaced_tasks.extend(&members - &processes_in(hierarchy.folder(cgroup))?);
        }
        // One that ended between the readings is not misplaced.
        Ok(if misplaced_tasks.is_empty() {
            Vec::new()
        } else {
            (&misplaced_tasks & &self.processes(cgroup)?).into_iter().collect()
        })
    }

    /// On v1, a process stays where it is in each hierarchy that already has it below `cgroup`.
    pub fn attach(&self, cgroup: &CgroupPath, processes: &[Pid]) -> Result<(), Fault> {
        self.all.iter().try_for_each(|hierarchy| {
            let folder = hierarchy.folder(cgroup);
            let there =
                if self.all.len() > 1 { processes_in(folder.clone())? } else { BTreeSet::new() };
            attach(&folder, processes.iter().copied().filter(|pid| !there.contains(pid)))
        })
    }

    /// The files to which a new process writes `0`, in this order, to join `cgroup`.
    pub fn entrances(&self, cgroup: &CgroupPath) -> Result<Vec<File>, Fault> {
        let open = |path: PathBuf| {
            let opened = File::options().write(true).open(&path);
            opened.map_err(|error| Fault::io("open", path, &error))
        };
        self.all.iter().map(|hierarchy| open(hierarchy.folder(cgroup).join(PROCS))).collect()
    }

    /// Kills all of a cgroup at once, if the kernel can (v2, since Linux 5.14).
    pub fn kill_at_once(&self, cgroup: &CgroupPath) -> bool {
        self.tracking().is_some_and(|hierarchy| {
            write_file(&hierarchy.folder(cgroup).join("cgroup.kill"), "1").is_ok()
        })
    }
}
