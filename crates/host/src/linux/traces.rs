//! Finds and clears what narrowing a v2 cgroup leaves beside its value.

use std::collections::BTreeSet;

use cpuherd_engine::cgroup::{CgroupPath, CgroupVersion, Controller, Knob, Value};
use cpuherd_engine::isolation::{AsFound, Mask};
use cpuherd_model::CpuSet;
use cpuherd_node::{Fault, Host, Leftovers};

use super::Linux;
use crate::kernel::Kernel;
use crate::systemd::{
    Systemd, UnitFiles, forget_value, has_filtered_scopes, remove_last_drop_in, saved_allowed_cpus,
};

fn is_of_kind(cgroup: &CgroupPath, kinds: &[&str]) -> bool {
    cgroup.name().rsplit_once('.').is_some_and(|(_, kind)| kinds.contains(&kind))
}

impl Linux {
    fn lists_cpus(&self, cgroup: &CgroupPath) -> bool {
        matches!(self.read(cgroup, Knob::Cpus), Ok(Some(Value::Cpus(cpus))) if !cpus.is_empty())
    }

    pub(super) fn read_as_found(&self, mask: &Mask, own: &CpuSet) -> Option<AsFound> {
        let cgroup = mask.cgroup()?.clone();
        let is_from_files = matches!(mask, Mask::Unit(_))
            && saved_allowed_cpus(&self.root, cgroup.unit()).is_none();
        let (from_files, listed_cpus) =
            (is_from_files.then(|| own.clone()), self.lists_cpus(&cgroup));
        Some(AsFound { cgroup, from_files, listed_cpus })
    }

    pub(super) fn clear_traces(&self, found: &[AsFound]) -> Result<(), Fault> {
        for AsFound { cgroup, from_files, .. } in found {
            let unit = cgroup.unit();
            remove_last_drop_in(&self.root, unit);
            // With another value, the drop-in is its owner's by now.
            if from_files.is_some() && saved_allowed_cpus(&self.root, unit) == *from_files {
                forget_value(&self.root, unit, Knob::Cpus, CgroupVersion::V2);
            }
        }
        let cgroups: Vec<_> = found.iter().map(|one| one.cgroup.clone()).collect();
        let left = self.find_leftovers(&cgroups);
        if left.awaiting_reload.is_empty()
            || !self.reload_would_clear(&left)
            || !self.reload_is_harmless(&left)
        {
            return Ok(());
        }
        self.reload_systemd_for(&left)
    }

    /// Has systemd read its files again, which clears what it can of isolation's traces.
    pub fn reload_systemd(&self) -> Result<(), Fault> {
        self.reload_systemd_for(&self.all_leftovers(&[]))
    }

    fn reload_systemd_for(&self, left: &Leftovers) -> Result<(), Fault> {
        let slices: BTreeSet<_> =
            left.listing_every_cpu.iter().filter_map(CgroupPath::parent).collect();
        let reload = |systemd: &Systemd| {
            systemd.reload()?;
            slices.iter().try_for_each(|slice| systemd.review_controllers(slice.unit()))
        };
        self.with_systemd(reload).map_err(|error| error.to_fault("reload", "its units"))
    }

    /// A reload rebuilds containers' device filters, without what a hook has injected. And it puts
    /// into force whatever someone is editing.
    fn reload_is_harmless(&self, left: &Leftovers) -> bool {
        let is_edited = |unit: &CgroupPath| {
            !left.awaiting_reload.contains(unit)
                && self.with_systemd(|systemd| systemd.needs_reload(unit.unit())).unwrap_or(true)
        };
        !has_filtered_scopes(&self.root) && !self.host_units().iter().any(is_edited)
    }

    /// A cpuset that cannot be emptied goes only with its controller. Otherwise a reload logs that.
    fn reload_would_clear(&self, left: &Leftovers) -> bool {
        let keeps_controller = |cgroup: CgroupPath| {
            self.cgroups.subtree_control(&cgroup).contains(&Controller::Cpuset)
                || (self.lists_cpus(&cgroup) && !left.listing_every_cpu.contains(&cgroup))
        };
        left.listing_every_cpu.is_empty()
            || Kernel::running().empties_populated_cpusets()
            || !self.cpusets().is_ok_and(|it| it.children(&CgroupPath::ROOT).any(keeps_controller))
    }

    /// Those in any unit, and in `others`. Elsewhere a list of every CPU may be its owner's choice.
    pub fn all_leftovers(&self, others: &[CgroupPath]) -> Leftovers {
        let all: BTreeSet<_> =
            self.host_units().into_iter().chain(others.iter().cloned()).collect();
        self.find_leftovers(&Vec::from_iter(all))
    }

    pub(super) fn find_leftovers(&self, cgroups: &[CgroupPath]) -> Leftovers {
        let mut left = Leftovers::default();
        let v2 = self.cpusets().ok().filter(|cpusets| cpusets.version == CgroupVersion::V2);
        let Some(cpusets) = v2 else { return left };
        let has_systemd = self.platform.has_systemd;
        for cgroup in cgroups {
            let is_open = self.lists_cpus(cgroup)
                && cpusets.cpus_listed(&self.root, cgroup) == Ok(Some(CpuSet::new()));
            if is_open && UnitFiles::allowed_cpus(&self.root, cgroup.unit()).is_empty() {
                left.listing_every_cpu.push(cgroup.clone());
            }
            // systemd answers only root, and forgets a unit that does not run.
            if has_systemd
                && self.is_populated(cgroup) == Ok(true)
                && self
                    .with_systemd(|it| it.misses_a_drop_in(&self.root, cgroup.unit()))
                    .unwrap_or(false)
            {
                left.awaiting_reload.push(cgroup.clone());
            }
        }
        left
    }

    /// The cgroups of the system's units, less cpuherd's own and the kubelet's.
    fn host_units(&self) -> Vec<CgroupPath> {
        let Some(cpusets) = self.cpusets().ok().filter(|_| self.platform.has_systemd) else {
            return Vec::new();
        };
        let skipped: Vec<_> = self.kubelets_tops().chain([self.platform.layout.top()]).collect();
        let (mut units, mut slices) = (Vec::new(), vec![CgroupPath::ROOT]);
        while let Some(slice) = slices.pop() {
            for child in cpusets.children(&slice).filter(|child| !skipped.contains(child)) {
                slices.extend(is_of_kind(&child, &["slice"]).then(|| child.clone()));
                let kinds = ["slice", "service", "scope", "mount", "socket", "swap"];
                units.extend(is_of_kind(&child, &kinds).then_some(child));
            }
        }
        units
    }
}
