//! Other people's cpusets and cpuherd's auxiliary cpusets, which on v1 exist in the cpuset
//! hierarchy alone.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::Duration;

use cpuherd_engine::cgroup::{CgroupPath, CgroupVersion, Knob, Value};
use cpuherd_engine::isolation::AffinityOrigin;
use cpuherd_model::{CpuSet, Pid};
use cpuherd_node::{Affinity, Fault};
use rustix::fs::{XattrFlags, removexattr, setxattr};
use rustix::io::Errno;

use super::Hierarchy;
use super::control::{is_gone, read_file, write_file, write_if_present};
use super::folders::{attribute, make_folder, subfolders, subtree};
use super::processes::{attach, ids};
use crate::kernel::Kernel;
use crate::masks::{online_cpus, possible_cpus, threads};
use crate::{Root, affinity};

/// What is forked while an auxiliary cpuset is being emptied is left in it, and is taken in the
/// next round.
const MOST_ROUNDS: usize = 200;
const EXIT_PAUSE: Duration = Duration::from_millis(5);
const PLACEHOLDER: &str = "trusted.cpuherd.placeholder";

fn ids_in(file: &Path) -> Result<BTreeSet<Pid>, Fault> {
    Ok(ids(&read_file(file)?.unwrap_or_default()))
}

impl Hierarchy {
    /// On v1 the threads of one process may be in several cpusets, so each moves by itself.
    fn tasks_file(&self) -> &'static str {
        if self.version == CgroupVersion::V1 { "tasks" } else { "cgroup.procs" }
    }

    fn threads_file(&self) -> &'static str {
        if self.version == CgroupVersion::V1 { "tasks" } else { "cgroup.threads" }
    }

    /// Only the kernel's own root has kernel threads.
    fn user_ids(
        &self,
        root: &Root,
        cgroup: &CgroupPath,
        file: &str,
    ) -> Result<BTreeSet<Pid>, Fault> {
        let ids = ids_in(&self.folder(cgroup).join(file))?;
        Ok(if *cgroup == CgroupPath::ROOT { &ids - &threads::kernel_threads(root) } else { ids })
    }

    pub fn tasks(&self, root: &Root, cgroup: &CgroupPath) -> Result<BTreeSet<Pid>, Fault> {
        self.user_ids(root, cgroup, self.tasks_file())
    }

    pub fn threads_within(&self, cgroup: &CgroupPath) -> Result<BTreeSet<Pid>, Fault> {
        let mut threads = BTreeSet::new();
        for folder in subtree(self.folder(cgroup))? {
            threads.append(&mut ids_in(&folder.join(self.threads_file()))?);
        }
        Ok(threads)
    }

    /// One task that refuses does not keep the others from moving.
    pub fn move_tasks(&self, root: &Root, to: &CgroupPath, tasks: &[Pid]) -> Result<(), Fault> {
        let file = self.folder(to).join(self.tasks_file());
        let refusal = |&task: &Pid| {
            let error = write_file(&file, &task.to_string()).err()?;
            match error.errno() {
                Some(Errno::SRCH) => None,
                _ if threads::is_kernels(root, task) => None,
                // On some kernels an `io_uring` worker moves only with its whole process.
                Some(Errno::INVAL) => attach(&self.folder(to), [task]).err(),
                _ => Some(error),
            }
        };
        let refusals: Vec<_> = tasks.iter().filter_map(refusal).collect();
        refusals.into_iter().next().map_or(Ok(()), Err)
    }

    /// The CPUs of the cgroup root, with those that cpuherd's own partitions have taken from it.
    pub fn cpus_of_root(&self) -> Option<CpuSet> {
        let taken = || {
            let listed =
                self.own_top.as_ref().and_then(|top| self.read(top, Knob::Exclusive).ok()?);
            listed.as_ref().and_then(Value::cpus).cloned().unwrap_or_default()
        };
        // A partition may come or go between two readings, so its list is read on both sides.
        let before = taken();
        let left: CpuSet = self.effective(&CgroupPath::ROOT, Knob::Cpus)?;
        Some([before, left, taken()].iter().collect())
    }

    /// What a cpuset lists to limit nothing: every possible CPU but those of other people's
    /// partitions, which a sibling invalidates by listing one.
    pub fn open_cpus(&self, root: &Root) -> Result<CpuSet, Fault> {
        // Earlier kernels refuse a CPU that was not there at boot.
        let takes_absent_cpus =
            self.version == CgroupVersion::V1 || Kernel::running().lists_absent_cpus();
        let online = online_cpus(root);
        let possible = match &online {
            Some(online) if !takes_absent_cpus => online.clone(),
            _ => possible_cpus(root)?,
        };
        // The kernel's own root lacks only the CPUs of partitions.
        if self.version == CgroupVersion::V1 || !self.is_kernels_root(&self.root) {
            return Ok(possible);
        }
        let left = self.cpus_of_root().filter(|cpus| !cpus.is_empty());
        let partitioned = online.zip(left).map(|(online, left)| &online - &left);
        Ok(&possible - &partitioned.unwrap_or_default())
    }

    /// See [`cpuherd_node::HostMasks::read_mask`].
    pub fn cpus_listed(&self, root: &Root, cgroup: &CgroupPath) -> Result<Option<CpuSet>, Fault> {
        let Some(Value::Cpus(cpus)) = self.read(cgroup, Knob::Cpus)? else { return Ok(None) };
        let limits_nothing = self.version == CgroupVersion::V2
            && !cpus.is_empty()
            && self.open_cpus(root)?.is_subset(&cpus);
        Ok(Some(if limits_nothing { CpuSet::new() } else { cpus }))
    }

    /// A cgroup that has gone meanwhile is no error.
    pub fn list_cpus(&self, root: &Root, cgroup: &CgroupPath, cpus: &CpuSet) -> Result<(), Fault> {
        let file = self.file(cgroup, Knob::Cpus);
        match write_if_present(&file, &format!("{cpus}\n")) {
            // A cpuset that has tasks cannot be emptied.
            Err(_) if cpus.is_empty() => {
                let open = self.open_cpus(root)?;
                self.mark_placeholder(cgroup, &open);
                write_if_present(&file, &open.to_string())
            }
            written => written,
        }
    }

    /// Notes on a cpuset that it lists `cpus` only because it could not be emptied. The note is
    /// `trusted`, or the owner of a delegated cgroup could have its own limit lifted.
    pub fn mark_placeholder(&self, cgroup: &CgroupPath, cpus: &CpuSet) {
        let list = cpus.to_string();
        // A user namespace cannot set it.
        let _ = setxattr(self.folder(cgroup), PLACEHOLDER, list.as_bytes(), XattrFlags::empty());
    }

    /// What a cpuset lists, if that is still what [`Self::mark_placeholder`] noted.
    pub fn placeholder(&self, cgroup: &CgroupPath) -> Option<CpuSet> {
        let note = attribute(&self.folder(cgroup), PLACEHOLDER)?;
        let noted: CpuSet = str::from_utf8(&note).ok()?.parse().ok()?;
        (self.read(cgroup, Knob::Cpus).ok()??.cpus() == Some(&noted)).then_some(noted)
    }

    pub fn drop_outdated_mark(&self, cgroup: &CgroupPath) {
        if self.placeholder(cgroup).is_none() {
            let _ = removexattr(self.folder(cgroup), PLACEHOLDER);
        }
    }

    pub fn set_aux_cpuset(&self, aux_cpuset: &CgroupPath, cpus: &CpuSet) -> Result<(), Fault> {
        make_folder(&self.folder(aux_cpuset), 0o755)?;
        if self.version == CgroupVersion::V1
            && self.read(aux_cpuset, Knob::Mems)? == Some(Knob::Mems.initial(self.version))
        {
            let of_root = self.read(&CgroupPath::ROOT, Knob::Mems)?;
            of_root.map_or(Ok(()), |nodes| self.write(aux_cpuset, Knob::Mems, &nodes))?;
        }
        self.write(aux_cpuset, Knob::Cpus, &Value::Cpus(cpus.clone()))
    }

    pub fn remove_aux_cpuset(&self, root: &Root, aux_cpuset: &CgroupPath) -> Result<(), Fault> {
        let (folder, mut rounds) = (self.folder(aux_cpuset), 0);
        loop {
            let tasks: Vec<_> = self.tasks(root, aux_cpuset)?.into_iter().collect();
            self.move_tasks(root, &CgroupPath::ROOT, &tasks)?;
            match fs::remove_dir(&folder) {
                Err(error) if !is_gone(&error) && rounds == MOST_ROUNDS => {
                    return Err(Fault::io("remove", folder, &error));
                }
                // One that is exiting is no longer listed, and still holds the cpuset.
                Err(error) if !is_gone(&error) => std::thread::sleep(EXIT_PAUSE),
                _ => return Ok(()),
            }
            rounds += 1;
        }
    }

    pub fn is_partition(&self, cgroup: &CgroupPath) -> bool {
        let kind = read_file(&self.folder(cgroup).join("cpuset.cpus.partition")).ok().flatten();
        kind.is_some_and(|kind| matches!(kind.trim(), "root" | "isolated"))
    }

    /// None if they cannot be read.
    pub fn children(&self, cgroup: &CgroupPath) -> impl Iterator<Item = CgroupPath> {
        let folders = subfolders(&self.folder(cgroup)).unwrap_or_default().into_iter();
        folders.filter_map(|folder| Some(cgroup.join(folder.file_name()?.to_str()?)))
    }

    /// Like [`Self::user_threads`], less the programs that the kernel has started, and much cheaper.
    pub fn threads_of_programs(&self, root: &Root, cgroup: &CgroupPath) -> BTreeSet<Pid> {
        let ids = ids_in(&self.folder(cgroup).join(self.threads_file())).unwrap_or_default();
        if *cgroup == CgroupPath::ROOT { &ids - &threads::started_by_the_kernel(root) } else { ids }
    }

    /// The threads in a cgroup and not below it, other than the kernel's.
    fn user_threads(&self, root: &Root, cgroup: &CgroupPath) -> BTreeSet<Pid> {
        self.user_ids(root, cgroup, self.threads_file()).unwrap_or_default()
    }

    /// The threads in the cgroup root, and in or below `cgroups`, that are `wanted` by their id,
    /// their affinity and what their cpuset allows. What cannot be read is passed over.
    pub fn affinities(
        &self,
        root: &Root,
        cgroups: &[CgroupPath],
        wanted: impl Fn(Pid, &CpuSet, &CpuSet) -> bool,
    ) -> Vec<Affinity> {
        let (mut found, mut cgroups) = (Vec::new(), [cgroups, &[CgroupPath::ROOT]].concat());
        while let Some(cgroup) = cgroups.pop() {
            if cgroup != CgroupPath::ROOT {
                cgroups.extend(self.children(&cgroup));
            }
            let ids = self.user_threads(root, &cgroup);
            let bound = ids.first().and_then(|_| self.effective(&cgroup, Knob::Cpus));
            let Some(bound) = bound else { continue };
            found.extend(ids.into_iter().filter_map(|id| {
                let is_of_note = |cpus: &CpuSet| {
                    // One that is not within the cpuset has left it since the list was read.
                    cpus.is_subset(&bound) && wanted(id, cpus, &bound)
                };
                let cpus = affinity::of(id).filter(is_of_note)?;
                let (thread, origin) = (threads::identify(root, id)?, AffinityOrigin::default());
                Some(Affinity { thread, cpus, bound: bound.clone(), origin })
            }));
        }
        found
    }
}
