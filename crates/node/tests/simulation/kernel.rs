//! A kernel that refuses what Linux refuses. The guest's `refusals` tests confirm each rule.

use std::collections::{BTreeMap, BTreeSet};

use cpuherd_engine::cgroup::{CgroupVersion, Controller, Controllers, Knob, Value};
use cpuherd_model::{CpuId, CpuSet, Id, IdSet, Machine, NodeSet, Pid};

use crate::hierarchy::{Errno, Hierarchy, lineage, parent, refuse_if};

#[derive(Clone, Debug)]
pub struct Kernel {
    pub version: CgroupVersion,
    /// Its bounds are the cpuset of the cgroup root.
    pub machine: Machine,
    pub root_is_real: bool,
    pub accounts_swap: bool,
    /// The online CPUs after each hotplug.
    pub hotplugs: Vec<CpuSet>,
    /// v2 has one. v1 has two: the controllers that systemd leaves alone, then the others.
    pub hierarchies: Vec<Hierarchy>,
    /// Every live process, and the memory that it cannot give back.
    pub processes: BTreeMap<Pid, u64>,
    /// The invalid partitions that still withhold their CPUs, and how often that has come about.
    pub leaking: BTreeSet<String>,
    pub warnings: usize,
}

/// Whether `limit` allows more than `other` does.
fn exceeds(limit: &Value, other: &Value) -> bool {
    let fraction = |value: &Value| match *value {
        Value::Number(number) => (u128::from(number), 1),
        Value::Bandwidth { quota, period } => (quota.0.into(), period.0.into()),
        _ => (1, 0),
    };
    let ((a, per_a), (b, per_b)) = (fraction(limit), fraction(other));
    a * per_b > b * per_a
}

impl Kernel {
    /// The hierarchy that tells whose a process is.
    pub fn tracking(&self) -> &Hierarchy {
        self.hierarchies.last().unwrap()
    }

    fn index_of(&self, knob: Knob) -> Option<usize> {
        self.hierarchies.iter().position(|one| one.controllers.contains(&knob.controller()))
    }

    /// On v2, the controllers whose files a cgroup has.
    fn available(&self, path: &str) -> &Controllers {
        let unified = self.tracking();
        parent(path).map_or(&unified.controllers, |parent| &unified.cgroups[parent].subtree_control)
    }

    /// `None` if there is no such file.
    pub fn read(&self, path: &str, knob: Knob) -> Option<Value> {
        let cgroup = self.hierarchies[self.index_of(knob)?].cgroups.get(path)?;
        let is_missing = match self.version {
            CgroupVersion::V1 => knob.is_only_on_v2(),
            CgroupVersion::V2 => {
                !self.available(path).contains(&knob.controller())
                    || (path.is_empty() && self.root_is_real)
            }
        };
        if is_missing || (knob == Knob::Swap && !self.accounts_swap) {
            return None;
        }
        Some(match (path, knob) {
            ("", Knob::Cpus) => Value::Cpus(self.machine.usable_cpus()),
            ("", Knob::Mems) => Value::Mems(self.machine.bounds.nodes.clone().unwrap()),
            _ => cgroup.values.get(&knob).cloned().unwrap_or_else(|| knob.initial(self.version)),
        })
    }

    pub fn write(&mut self, path: &str, knob: Knob, value: &Value) -> Result<(), Errno> {
        let old = self.read(path, knob).ok_or(Errno::NoEntry)?;
        refuse_if(path.is_empty() && self.root_is_real, Errno::Invalid)?;
        match (self.version, value) {
            (CgroupVersion::V1, Value::Cpus(cpus)) => {
                let online = self.machine.cpus_where(|cpu| cpu.online);
                refuse_if(!cpus.is_subset(&online), Errno::Invalid)?;
                self.check_v1_set(path, knob, cpus, Value::cpus)?;
            }
            (CgroupVersion::V1, Value::Mems(mems)) => {
                self.check_v1_set(path, knob, mems, Value::mems)?;
            }
            (CgroupVersion::V1, _) => self.check_v1_limit(path, knob, value)?,
            (CgroupVersion::V2, Value::Cpus(cpus)) if knob == Knob::Exclusive => {
                self.check_exclusive_list(path, cpus)?;
            }
            (CgroupVersion::V2, Value::Cpus(_) | Value::Mems(_)) => {
                let empties = *value == knob.initial(CgroupVersion::V2) && *value != old;
                refuse_if(empties && self.tracking().is_populated(path), Errno::NoSpace)?;
            }
            (CgroupVersion::V2, _) => {}
        }
        let (index, is_initial) =
            (self.index_of(knob).unwrap(), *value == knob.initial(self.version));
        let values = &mut self.hierarchies[index].cgroups.get_mut(path).unwrap().values;
        values.remove(&knob);
        values.extend((!is_initial).then(|| (knob, value.clone())));
        if self.version == CgroupVersion::V2 && !path.is_empty() && old != *value {
            self.update_partitions(path, knob);
        }
        Ok(())
    }

    fn check_v1_set<T: Id>(
        &self,
        path: &str,
        knob: Knob,
        set: &IdSet<T>,
        members: fn(&Value) -> Option<&IdSet<T>>,
    ) -> Result<(), Errno> {
        let cpuset = &self.hierarchies[0];
        let of = |path: &str| members(&self.read(path, knob).unwrap()).unwrap().clone();
        refuse_if(cpuset.children(path).any(|child| !of(child).is_subset(set)), Errno::Busy)?;
        refuse_if(parent(path).is_some_and(|parent| !set.is_subset(&of(parent))), Errno::Access)?;
        refuse_if(set.is_empty() && cpuset.is_populated(path), Errno::NoSpace)
    }

    fn check_v1_limit(&self, path: &str, knob: Knob, value: &Value) -> Result<(), Errno> {
        let limit = |path: &str, knob| self.read(path, knob).unwrap_or(Value::Max);
        let is_outgrown = || exceeds(&Value::Number(self.memory_in_use(path)), value);
        match knob {
            Knob::Quota if *value != Value::Max => {
                let quota = |path| Some(limit(path, knob)).filter(|quota| *quota != Value::Max);
                let mut above = lineage(path).skip(1).filter_map(quota);
                let mut below = self.tracking().subtree(path).skip(1).filter_map(|one| quota(one));
                let is_misfit = above.any(|above| exceeds(value, &above))
                    || below.any(|below| exceeds(&below, value));
                refuse_if(is_misfit, Errno::Invalid)
            }
            Knob::Memory => refuse_if(exceeds(value, &limit(path, Knob::Swap)), Errno::Invalid)
                .and(refuse_if(is_outgrown(), Errno::Busy)),
            Knob::Swap => refuse_if(exceeds(&limit(path, Knob::Memory), value), Errno::Invalid),
            _ => Ok(()),
        }
    }

    pub fn memory_in_use(&self, path: &str) -> u64 {
        self.tracking().processes_within(path).map(|pid| self.processes[&pid]).sum()
    }

    /// A cgroup that uses more than its limit. v2 accepts such a limit, and kills.
    pub fn out_of_memory(&self) -> Option<&String> {
        let is_over = |path, limit| exceeds(&Value::Number(self.memory_in_use(path)), limit);
        let mut cgroups = self.tracking().cgroups.iter();
        cgroups
            .find_map(|(path, one)| is_over(path, one.values.get(&Knob::Memory)?).then_some(path))
    }

    pub fn attach(&mut self, hierarchy: usize, path: &str, pid: Pid) -> Result<(), Errno> {
        let cgroup = self.hierarchies[hierarchy].cgroups.get(path).ok_or(Errno::NoEntry)?;
        refuse_if(!cgroup.subtree_control.is_empty() && !self.is_real_root(path), Errno::Busy)?;
        if (self.version, hierarchy) == (CgroupVersion::V1, 0) {
            let is_empty =
                |knob: Knob| self.read(path, knob) == Some(knob.initial(CgroupVersion::V1));
            refuse_if(is_empty(Knob::Cpus) || is_empty(Knob::Mems), Errno::NoSpace)?;
        }
        if self.processes.contains_key(&pid) {
            self.hierarchies[hierarchy].members.insert(pid, path.to_owned());
        }
        Ok(())
    }

    fn is_real_root(&self, path: &str) -> bool {
        path.is_empty() && self.root_is_real
    }

    pub fn enable_controllers(
        &mut self,
        path: &str,
        controllers: &Controllers,
    ) -> Result<(), Errno> {
        let unified = self.tracking();
        refuse_if(
            !unified.has(path) || !controllers.is_subset(self.available(path)),
            Errno::NoEntry,
        )?;
        let has_processes = unified.processes_at(path).next().is_some();
        refuse_if(has_processes && !self.is_real_root(path), Errno::Busy)?;
        self.hierarchies[0].cgroups.get_mut(path).unwrap().subtree_control.extend(controllers);
        Ok(())
    }

    /// The children lose the controllers' files, and what was written to them.
    pub fn disable_controllers(
        &mut self,
        path: &str,
        controllers: &Controllers,
    ) -> Result<(), Errno> {
        let unified = &mut self.hierarchies[0];
        refuse_if(!unified.has(path), Errno::NoEntry)?;
        let uses =
            |child: &String| !unified.cgroups[child].subtree_control.is_disjoint(controllers);
        refuse_if(unified.children(path).any(uses), Errno::Busy)?;
        for (other, cgroup) in &mut unified.cgroups {
            if other == path {
                cgroup.subtree_control.retain(|one| !controllers.contains(one));
            } else if parent(other) == Some(path) {
                cgroup.values.retain(|knob, _| !controllers.contains(&knob.controller()));
            }
        }
        Ok(())
    }

    pub fn exit(&mut self, pid: Pid) {
        self.processes.remove(&pid);
        self.hierarchies.iter_mut().for_each(|hierarchy| drop(hierarchy.members.remove(&pid)));
    }

    /// Takes a CPU offline or brings it back, unless it is the cgroup root's last.
    pub fn toggle(&mut self, id: CpuId) {
        if self.machine.usable_cpus().iter().eq([id]) {
            return;
        }
        let cpu = self.machine.cpus.iter_mut().find(|cpu| cpu.id == id).unwrap();
        cpu.online ^= true;
        let is_online = cpu.online;
        self.hotplugs.push(self.machine.usable_cpus());
        self.end_partitions_without_cpus();
        if is_online || self.version == CgroupVersion::V2 {
            return;
        }
        // v1 cpusets lose it for good, and one that is left empty has its tasks thrown upwards.
        self.machine.bounds.cpus.iter_mut().for_each(|cpus| cpus.remove(id));
        let Hierarchy { cgroups, members, .. } = &mut self.hierarchies[0];
        for cgroup in cgroups.values_mut() {
            cgroup.values.retain(|_, value| {
                let Value::Cpus(cpus) = value else { return true };
                cpus.remove(id);
                !cpus.is_empty()
            });
        }
        for home in members.values_mut() {
            let has_cpus = |path: &&str| cgroups[*path].values.contains_key(&Knob::Cpus);
            let refuge = lineage(home).find(has_cpus).unwrap_or_default().to_owned();
            *home = refuge;
        }
    }

    fn effective<T: Id>(
        &self,
        path: &str,
        top: &str,
        knob: Knob,
        members: fn(&Value) -> Option<&IdSet<T>>,
        all: IdSet<T>,
    ) -> IdSet<T> {
        let Some(parent) = parent(path).filter(|_| path != top) else { return all };
        let room = self.effective(parent, top, knob, members, all);
        let cgroup = self.hierarchies[0].cgroups.get(path);
        let own = cgroup.and_then(|cgroup| members(cgroup.values.get(&knob)?));
        let within = own.map(|own| own & &room).unwrap_or_default();
        // A v2 cpuset that would have nothing gets all that its parent has.
        if within.is_empty() && self.version == CgroupVersion::V2 { room } else { within }
    }

    pub fn effective_cpus(&self, path: &str) -> CpuSet {
        let (online, withheld) = (self.machine.usable_cpus(), self.withheld(|_| true));
        let mut lineage = lineage(path).filter(|_| !withheld.is_empty());
        match lineage.find(|one| self.partition(one).is_valid()) {
            Some(top) => self.effective(
                path,
                top,
                Knob::Cpus,
                Value::cpus,
                &self.exclusive_cpus(top) & &online,
            ),
            None => self.effective(path, "", Knob::Cpus, Value::cpus, &online - &withheld),
        }
    }

    pub fn effective_mems(&self, path: &str) -> NodeSet {
        self.effective(
            path,
            "",
            Knob::Mems,
            Value::mems,
            self.machine.bounds.nodes.clone().unwrap(),
        )
    }

    /// Where a process may run, if it is below the cgroup root.
    pub fn cpus_of(&self, pid: Pid) -> Option<CpuSet> {
        self.hierarchies[0].members.get(&pid).map(|home| self.effective_cpus(home))
    }

    pub fn offers(&self, controller: Controller) -> bool {
        self.hierarchies.iter().any(|one| one.controllers.contains(&controller))
    }
}
