//! Reads where everything outside cpuherd's cgroups may run.

use std::collections::BTreeMap;

use cpuherd_engine::cgroup::{CgroupPath, CgroupVersion, Knob, Value};
use cpuherd_engine::isolation::INIT;
use cpuherd_engine::isolation::Reach;
use cpuherd_engine::{HostAffinities, NarrowThread};
use cpuherd_model::{CpuSet, Pid};
use cpuherd_node::HostMasks;

use super::Linux;
use crate::affinity;
use crate::cgroup::Hierarchy;
use crate::masks::{isolated_cpus, online_cpus, threads};
use crate::systemd::UnitFiles;

const NOHZ_FULL: &str = "/sys/devices/system/cpu/nohz_full";

/// A thread's affinity, and what its cpuset allows.
struct Narrow {
    cpus: CpuSet,
    allowed: CpuSet,
}

fn is_own(program: &str) -> bool {
    matches!(program, "cpuherd" | "cpuherd-pause")
}

impl Linux {
    pub fn is_cpuherds(&self, process: Pid) -> bool {
        self.root.read_text(format!("/proc/{process}/comm")).is_ok_and(|program| is_own(&program))
    }

    /// Anyone may read all of this. What goes away meanwhile is passed over.
    pub(super) fn read_affinities(&self, skipped: &[CgroupPath]) -> HostAffinities {
        let mut found = HostAffinities::default();
        let Some(cpusets) = self.cpusets().ok().filter(|_| self.root.has_our_processes()) else {
            return found;
        };
        found.nohz_full =
            self.root.read_text(NOHZ_FULL).ok().and_then(|it| it.parse().ok()).unwrap_or_default();
        let mut narrow = self.walk(cpusets, skipped, &mut found);
        found
            .inherited
            .extend(narrow.get(&INIT).map(|init| ("PID 1".to_owned(), init.cpus.clone())));
        if self.platform.has_systemd && self.reach() != Reach::Subtree {
            let UnitFiles { units, of_every_service } = UnitFiles::clone(&self.recent_unit_files());
            found.units = units;
            if cpusets.version == CgroupVersion::V1 {
                // systemd has no cpusets there, so the setting does nothing.
                found.units.values_mut().for_each(|unit| unit.allowed_cpus = CpuSet::new());
            }
            if !of_every_service.is_empty() {
                found.inherited.push(("every service".to_owned(), of_every_service.clone()));
            }
            found.of_every_service = of_every_service;
        }
        narrow.retain(|_, it| !found.inherited.iter().any(|(_, all)| all & &it.allowed == it.cpus));
        found.threads = narrow.into_iter().filter_map(|(id, it)| self.describe(id, it)).collect();
        found
    }

    /// Enters the cpusets in `found`, and returns the threads that have fewer CPUs than theirs.
    fn walk(
        &self,
        cpusets: &Hierarchy,
        skipped: &[CgroupPath],
        found: &mut HostAffinities,
    ) -> BTreeMap<Pid, Narrow> {
        let of_root = cpusets.effective(&CgroupPath::ROOT, Knob::Cpus).unwrap_or_default();
        let online = online_cpus(&self.root).unwrap_or_default();
        let has_partitions = cpusets.version == CgroupVersion::V2
            && online != of_root
            && !cpusets.cpus_of_root().is_some_and(|cpus| online.is_subset(&cpus));
        let isolated = isolated_cpus(&self.root);
        let (mut narrow, mut waiting) = (BTreeMap::new(), vec![(CgroupPath::ROOT, of_root)]);
        while let Some((cgroup, mut allowed)) = waiting.pop() {
            if cgroup != CgroupPath::ROOT {
                let listed = cpusets.read(&cgroup, Knob::Cpus).ok().flatten();
                let listed = listed.as_ref().and_then(Value::cpus).filter(|cpus| !cpus.is_empty());
                let is_partition = has_partitions && cpusets.is_partition(&cgroup);
                if listed.is_some() || is_partition {
                    allowed = cpusets.effective(&cgroup, Knob::Cpus).unwrap_or(allowed);
                }
                found.cpusets.extend(listed.map(|cpus| (cgroup.clone(), cpus.clone())));
                found.partitions.extend(is_partition.then(|| (cgroup.clone(), allowed.clone())));
            }
            // `isolcpus=` gives every process this one.
            let housekeeping = &allowed - &isolated;
            for id in cpusets.threads_of_programs(&self.root, &cgroup) {
                let is_narrow = |cpus: &CpuSet| !allowed.is_subset(cpus) && *cpus != housekeeping;
                let cpus = affinity::of(id).filter(is_narrow);
                narrow.extend(cpus.map(|cpus| (id, Narrow { cpus, allowed: allowed.clone() })));
            }
            let children = cpusets.children(&cgroup).filter(|child| !skipped.contains(child));
            waiting.extend(children.map(|child| (child, allowed.clone())));
        }
        narrow
    }

    /// `None` for a thread that has ended, or whose affinity is nobody's choice.
    fn describe(&self, id: Pid, Narrow { cpus, .. }: Narrow) -> Option<NarrowThread> {
        let (name, process) = threads::name_and_process(&self.root, id)?;
        let program = self.root.read_text(format!("/proc/{process}/comm")).ok()?;
        // The kernel keeps an `io_uring` worker on its node, and cpuherd steps aside to measure.
        if name.starts_with("iou-wrk") || is_own(&program) {
            return None;
        }
        let cgroup = self.cgroups.of_units()?.cgroup_of(&self.root, &id.to_string());
        Some(NarrowThread { cgroup: cgroup.unwrap_or_default(), process, program, cpus })
    }
}
