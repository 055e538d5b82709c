//! Moves a running process and its descendants into a workload's cgroup, and back.

use std::collections::BTreeSet;
use std::path::Path;

use cpuherd_engine::Adopted;
use cpuherd_engine::cgroup::{CgroupPath, Knob, Layout};
use cpuherd_engine::isolation::{INIT, ThreadId};
use cpuherd_model::{CpuSet, Pid};
use cpuherd_node::Fault;

use super::Linux;
use crate::cgroup::{attach, processes_in};
use crate::masks::{possible_cpus, threads};
use crate::{affinity, memberships};

/// A process may fork while it is being moved, and its child is then found in the next round.
const MOST_ROUNDS: usize = 100;
/// In the id of a container, under every engine.
const ID_DIGITS: usize = 64;

impl Linux {
    /// Fails unless `pid` is a process of some program.
    pub fn identify_process(&self, pid: Pid) -> Result<ThreadId, Fault> {
        let is_alive =
            threads::stat(&self.root, pid).is_some_and(|it| it.state != 'Z' || it.num_threads > 1);
        let found =
            threads::identify(&self.root, pid).zip(threads::name_and_process(&self.root, pid));
        let why_not = match found.filter(|_| is_alive) {
            None => format!("there is no process {pid}"),
            Some((_, (_, process))) if process != pid => {
                return Err(Fault::new(format_args!("{pid} is a thread"))
                    .with_remedy(format_args!("Its process is {process}.")));
            }
            Some(_) if pid == INIT => {
                "PID 1 cannot be pinned: all else descends from it".to_owned()
            }
            Some(_) if threads::is_kernels(&self.root, pid) => format!("{pid} is a kernel thread"),
            Some((process, _)) => return Ok(process),
        };
        Err(Fault::new(why_not))
    }

    /// One that shares the host's processes is known by the id in its cgroup's name.
    pub fn is_in_container(&self, process: Pid, cgroup: &CgroupPath) -> bool {
        let mut numbers = cgroup.as_str().split(|c: char| !c.is_ascii_hexdigit());
        let namespace = |of: &str| self.root.read_link(format!("/proc/{of}/ns/pid")).ok();
        namespace(&process.to_string()) != namespace("self")
            || numbers.any(|it| it.len() == ID_DIGITS)
    }

    /// Those processes in and below `cgroup` that are `top` or descend from it, apart from the caller.
    pub fn family_in(&self, cgroup: &CgroupPath, top: ThreadId) -> Result<BTreeSet<Pid>, Fault> {
        let mut all = self.processes_of(cgroup)?;
        all.remove(&Pid(std::process::id()));
        all.retain(|&pid| pid == top.id || threads::ancestors(&self.root, pid).any(|it| it == top));
        Ok(all)
    }

    fn threads_of(&self, processes: &BTreeSet<Pid>) -> impl Iterator<Item = Pid> {
        let names = processes.iter().flat_map(|pid| self.root.list(format!("/proc/{pid}/task")));
        names.flatten().filter_map(|name| name.parse().ok()).map(Pid)
    }

    /// What is needed to put the family of `process`, which is in `cgroup`, back as it is now.
    pub fn as_it_is(&self, process: ThreadId, cgroup: &CgroupPath) -> Result<Adopted, Fault> {
        let lines = memberships(&self.root, &process.id.to_string()).map_err(Fault::new)?;
        let cgroups = self.cgroups.all.iter().filter_map(|hierarchy| {
            let line = lines.iter().find(|line| line.is_of(&hierarchy.name))?;
            Some((hierarchy.name.clone(), line.path.clone()))
        });
        let cpusets = self.cpusets()?;
        let cpuset = cpusets.cgroup_of(&self.root, &process.id.to_string()).unwrap_or_default();
        let allowed: CpuSet = cpusets.effective(&cpuset, Knob::Cpus).unwrap_or_default();
        let own_affinity = |id| {
            let cpus = affinity::of(id).filter(|cpus| !allowed.is_subset(cpus))?;
            Some((threads::identify(&self.root, id)?, cpus))
        };
        let family = self.family_in(cgroup, process)?;
        let affinities = self.threads_of(&family).filter_map(own_affinity).collect();
        Ok(Adopted { process, cgroups: cgroups.collect(), affinities })
    }

    /// Moves the family of `top` to a cgroup, and lets its threads use all of that.
    pub fn adopt(&self, top: ThreadId, to: &CgroupPath) -> Result<(), Fault> {
        // Isolation may just have moved it out of the root cgroup.
        let from = self.cgroup_of(top.id).filter(|_| threads::is_alive(&self.root, top));
        let from = &from.ok_or_else(|| Fault::new(format_args!("process {} has ended", top.id)))?;
        let mut moved = BTreeSet::new();
        for _ in 0..MOST_ROUNDS {
            let mut family = self.family_in(from, top)?;
            // A child that is in a cgroup of its own is someone else's to place.
            family
                .retain(|&pid| !moved.contains(&pid) && self.cgroup_of(pid).as_ref() == Some(from));
            if family.is_empty() {
                break;
            }
            self.cgroups.attach(to, &family.iter().copied().collect::<Vec<_>>())?;
            moved.append(&mut family);
        }
        let every_cpu = possible_cpus(&self.root).unwrap_or_default();
        for thread in self.threads_of(&self.processes(to)?) {
            // It may have ended.
            let _ = affinity::set(thread, &every_cpu);
        }
        Ok(())
    }

    /// Moves all that is in `from` to where the process came from. If that has gone, as after a
    /// logout, they go to the cgroup root, and this returns false.
    pub fn give_back(&self, adopted: &Adopted, from: &CgroupPath) -> Result<bool, Fault> {
        let mut is_back = true;
        for _ in 0..MOST_ROUNDS {
            // On v1, an adoption that failed may have moved them in only some hierarchies.
            let mut processes = BTreeSet::new();
            for hierarchy in &self.cgroups.all {
                processes.append(&mut processes_in(hierarchy.folder(from))?);
            }
            if processes.is_empty() {
                break;
            }
            for hierarchy in &self.cgroups.all {
                let home = adopted.cgroups.get(&hierarchy.name);
                let home =
                    home.and_then(|it| self.around.mounts.showing(&hierarchy.name, it)?.folder(it));
                let move_to = |folder: &Path| attach(folder, processes.iter().copied());
                if home.is_none_or(|home| move_to(&home).is_err()) {
                    // An auxiliary cpuset comes and goes, and is nobody's loss.
                    is_back &= self.cgroups.of_units().is_none_or(|it| it.name != hierarchy.name);
                    move_to(&hierarchy.root.join(Layout::INIT_LEAF))
                        .or_else(|_| move_to(&hierarchy.root))?;
                }
            }
        }
        Ok(is_back)
    }

    /// The CPUs that they had may be among the workload's, so those have to be back first.
    pub fn restore_affinities(&self, adopted: &Adopted) {
        let alive = adopted.affinities.iter().filter(|(it, _)| threads::is_alive(&self.root, *it));
        for (thread, cpus) in alive {
            // They may be offline, or someone else's by now.
            let _ = affinity::set(thread.id, cpus);
        }
    }
}
