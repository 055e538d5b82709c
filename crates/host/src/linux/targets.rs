//! Finds the cgroup of what a user names, and where its memory is.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use cpuherd_engine::cgroup::CgroupPath;
use cpuherd_model::{Bytes, NodeId, NodeSet, Pid};
use cpuherd_node::Fault;
use rustix::io::Errno;

use super::Linux;
use crate::{EngineContainer, NodeMask, noise};

impl Linux {
    /// By which systemd tells whose it is. `None` if it has ended, or is outside the cgroup root.
    pub fn cgroup_of(&self, process: Pid) -> Option<CgroupPath> {
        self.cgroups.of_units()?.cgroup_of(&self.root, &process.to_string())
    }

    /// The container may have made cgroups below it, as crun and systemd do.
    pub fn cgroup_of_container(&self, container: &EngineContainer) -> Option<CgroupPath> {
        let own = self.cgroup_of(container.process?)?;
        let upwards = [own.clone()].into_iter().chain(own.ancestors());
        upwards.filter(|cgroup| cgroup.name().contains(&container.id)).last()
    }

    /// `path` is a folder, or is written as `/proc/PID/cgroup` has it. It need not exist.
    pub fn cgroup_at(&self, path: &Path) -> Option<CgroupPath> {
        let mut folders = self.cgroups.all.iter().map(|hierarchy| hierarchy.root.as_path());
        let real = path.canonicalize().unwrap_or_default();
        let name = Path::new("/").join(path);
        let below = (folders.find_map(|folder| real.strip_prefix(folder).ok()))
            .or_else(|| name.strip_prefix(&self.cgroups.of_units()?.root_name).ok())?;
        below.components().collect::<std::path::PathBuf>().to_str()?.to_owned().try_into().ok()
    }

    /// Whether it exists where cpuherd could confine it: as a cpuset, or where units are tracked.
    pub fn has_cgroup(&self, cgroup: &CgroupPath) -> bool {
        self.is_started(cgroup) || self.cpusets().is_ok_and(|it| it.folder(cgroup).is_dir())
    }

    /// The cgroup of a unit that runs, a user's own included. systemd is not asked, so anyone may.
    pub fn find_unit(&self, name: &str) -> Option<CgroupPath> {
        let (units, service) = (self.cgroups.of_units()?, format!("{name}.service"));
        let mut level = vec![CgroupPath::ROOT];
        while !level.is_empty() {
            level = level.iter().flat_map(|cgroup| units.children(cgroup)).collect();
            let is_named =
                |it: &&CgroupPath| name.contains('.') && it.unit() == name || it.unit() == service;
            if let Some(found) = level.iter().find(is_named) {
                return Some(found.clone());
            }
        }
        None
    }

    /// The processes in and below a cgroup that is not cpuherd's.
    pub fn processes_of(&self, cgroup: &CgroupPath) -> Result<BTreeSet<Pid>, Fault> {
        let hierarchies = self.cgroups.of_units().into_iter().chain(self.cpusets().ok());
        let each = hierarchies.map(|it| crate::cgroup::processes_in(it.folder(cgroup)));
        Ok(each.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect())
    }

    /// From their page tables, without the files that they map.
    pub fn memory_of_processes(&self, processes: &BTreeSet<Pid>) -> Vec<(NodeId, Bytes)> {
        let mut memory = BTreeMap::new();
        for &process in processes {
            // One that has ended has none.
            let _ = noise::add_mappings(&self.root, process, &mut memory);
        }
        memory.into_iter().collect()
    }

    /// Moves what `processes` have on other nodes than `home`, as far as there is room.
    pub fn move_memory(
        processes: &BTreeSet<Pid>,
        all: &NodeSet,
        home: &NodeSet,
    ) -> Result<(), Fault> {
        let (from, to) = (NodeMask::new(&(all - home)), NodeMask::new(home));
        processes.iter().try_for_each(|&process| match from.migrate(process, &to) {
            // It has ended, or is ending.
            Err(error)
                if matches!(Errno::from_io_error(&error), Some(Errno::SRCH | Errno::INVAL)) =>
            {
                Ok(())
            }
            moved => moved.map_err(|error| {
                Fault::new(format_args!(
                    "cannot move the memory of process {process} to NUMA {home:#}: {error}"
                ))
            }),
        })
    }
}
