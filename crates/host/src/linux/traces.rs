//! Finds and clears what narrowing a v2 cgroup leaves beside its value.

use std::collections::BTreeSet;

use cpuherd_engine::cgroup::{CgroupPath, CgroupVersion, Controller, Knob, Value};
use cpuherd_engine::isolation::{AsFound, Mask};
use cpuherd_model::CpuSet;
use cpuherd_node::{Fault, Host, Leftovers};

use super::Linux;
use crate::cgroup::Hierarchy;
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
            || !self.reload_is_harmless()
        {
            return Ok(());
        }
        self.reload_systemd_for(&left)
    }

    /// Has systemd read its files again, which clears what it can of isolation's traces.
    pub fn reload_systemd(&self) -> Result<(), Fault> {
        self.reload_systemd_for(&self.all_leftovers())
    }

    fn reload_systemd_for(&self, left: &Leftovers) -> Result<(), Fault> {
        let slices: BTreeSet<_> =
            left.listing_every_cpu.iter().filter_map(CgroupPath::parent).collect();
        let reload = |systemd: &Systemd| {
            systemd.reload()?;
            slices.iter().try_for_each(|slice| systemd.review_controllers(slice.unit()))
        };
        self.with_systemd(reload).map_err(|error| error.to_fault("reload", "its units"))?;
        if let Some(cpusets) = self.v2_cpusets() {
            left.listing_every_cpu.iter().for_each(|cgroup| cpusets.drop_outdated_mark(cgroup));
        }
        Ok(())
    }

    /// A reload rebuilds containers' device filters, without what a hook has injected. And it puts
    /// into force whatever someone is editing.
    fn reload_is_harmless(&self) -> bool {
        let is_edited = |unit: &CgroupPath| {
            let ask = |systemd: &Systemd| {
                Ok(systemd.needs_reload(unit.unit())?
                    && !systemd.misses_a_drop_in(&self.root, unit.unit())?)
            };
            self.with_systemd(ask).unwrap_or(true)
        };
        !has_filtered_scopes(&self.root)
            && !self.narrowable_cgroups().iter().filter(|it| self.is_unit(it)).any(is_edited)
    }

    /// A cpuset that cannot be emptied goes only with its controller. Otherwise a reload logs that.
    fn reload_would_clear(&self, left: &Leftovers) -> bool {
        let keeps_controller = |cgroup: CgroupPath| self.keeps_cpuset_controller(&cgroup, left);
        left.listing_every_cpu.is_empty()
            || Kernel::running().empties_populated_cpusets()
            || !self.cpusets().is_ok_and(|it| it.children(&CgroupPath::ROOT).any(keeps_controller))
    }

    /// A slice hands the controller down for as long as something in it needs that.
    fn keeps_cpuset_controller(&self, cgroup: &CgroupPath, left: &Leftovers) -> bool {
        let needs_it = |child: CgroupPath| {
            let is_delegated = || self.with_systemd(|it| it.delegates_cpuset(child.unit()));
            let mems = self.read(&child, Knob::Mems);
            self.keeps_cpuset_controller(&child, left)
                || matches!(mems, Ok(Some(Value::Mems(mems))) if !mems.is_empty())
                || is_delegated().unwrap_or(true)
        };
        let is_needed_below = || {
            !(self.platform.has_systemd && is_of_kind(cgroup, &["slice"]))
                || self.cpusets().is_ok_and(|cpusets| cpusets.children(cgroup).any(needs_it))
        };
        (self.lists_cpus(cgroup) && !left.listing_every_cpu.contains(cgroup))
            || (self.cgroups.subtree_control(cgroup).contains(&Controller::Cpuset)
                && is_needed_below())
    }

    /// In a cgroup that is no unit and has no mark, a list of every CPU is its owner's choice.
    pub fn all_leftovers(&self) -> Leftovers {
        let Some(cpusets) = self.v2_cpusets() else { return Leftovers::default() };
        let mut cgroups = self.narrowable_cgroups();
        cgroups.retain(|cgroup| self.is_unit(cgroup) || cpusets.placeholder(cgroup).is_some());
        cgroups.sort();
        self.find_leftovers(&cgroups)
    }

    /// See [`cpuherd_node::HostMasks::outdated_placeholders`].
    pub(super) fn find_outdated_placeholders(&self) -> Vec<(CgroupPath, CpuSet)> {
        // Masks always reach the top level, so most hosts are spared the rest.
        let has_marks = |cpusets: &&Hierarchy| {
            cpusets.children(&CgroupPath::ROOT).any(|top| cpusets.placeholder(&top).is_some())
        };
        let Some(cpusets) = self.v2_cpusets().filter(has_marks) else { return Vec::new() };
        let open = cpusets.open_cpus(&self.root).unwrap_or_default();
        let outdated = |cgroup: CgroupPath| {
            let listed = cpusets.placeholder(&cgroup).filter(|listed| !open.is_subset(listed))?;
            self.has_no_cpus_in_files(&cgroup).then_some((cgroup, listed))
        };
        self.narrowable_cgroups().into_iter().filter_map(outdated).collect()
    }

    pub(super) fn cpus_lacking_from(&self, listed: &CpuSet) -> CpuSet {
        self.machine().map(|machine| &machine.cpus_where(|_| true) - listed).unwrap_or_default()
    }

    fn v2_cpusets(&self) -> Option<&Hierarchy> {
        self.cpusets().ok().filter(|cpusets| cpusets.version == CgroupVersion::V2)
    }

    fn has_no_cpus_in_files(&self, cgroup: &CgroupPath) -> bool {
        UnitFiles::allowed_cpus(&self.root, cgroup.unit()).is_empty()
    }

    pub(super) fn find_leftovers(&self, cgroups: &[CgroupPath]) -> Leftovers {
        let mut left = Leftovers::default();
        let Some(cpusets) = self.v2_cpusets() else { return left };
        let has_systemd = self.platform.has_systemd;
        for cgroup in cgroups {
            let marked = cpusets.placeholder(cgroup);
            let is_open = self.lists_cpus(cgroup)
                && cpusets.cpus_listed(&self.root, cgroup) == Ok(Some(CpuSet::new()));
            if (is_open || marked.is_some()) && self.has_no_cpus_in_files(cgroup) {
                left.listing_every_cpu.push(cgroup.clone());
                left.lacking_cpus |=
                    &marked.map(|it| self.cpus_lacking_from(&it)).unwrap_or_default();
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

    fn is_unit(&self, cgroup: &CgroupPath) -> bool {
        self.platform.has_systemd
            && is_of_kind(cgroup, &["slice", "service", "scope", "mount", "socket", "swap"])
    }

    /// The children of the root and of every slice, less cpuherd's own and the kubelet's.
    fn narrowable_cgroups(&self) -> Vec<CgroupPath> {
        let Ok(cpusets) = self.cpusets() else { return Vec::new() };
        let skipped: Vec<_> = self.kubelets_tops().chain([self.platform.layout.top()]).collect();
        let (mut cgroups, mut slices) = (Vec::new(), vec![CgroupPath::ROOT]);
        while let Some(slice) = slices.pop() {
            for child in cpusets.children(&slice).filter(|child| !skipped.contains(child)) {
                slices.extend(is_of_kind(&child, &["slice"]).then(|| child.clone()));
                cgroups.push(child);
            }
        }
        cgroups
    }
}
