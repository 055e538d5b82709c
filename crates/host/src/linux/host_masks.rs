//! The rest of a live node, as isolation sees and changes it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use cpuherd_engine::cgroup::{CgroupPath, CgroupVersion, Controller, Knob};
use cpuherd_engine::isolation::{AsFound, Mask, MaskChange, Reach, ThreadId};
use cpuherd_engine::{HostAffinities, Ledger, PinKind, UnitOwner};
use cpuherd_model::{CpuSet, NodeId, Pid};
use cpuherd_node::{Affinity, Fault, Host, HostMasks, Leftovers};

use super::Linux;
use crate::affinity;
use crate::cgroup::Hierarchy;
use crate::kernel::Kernel;
use crate::masks::{self, threads};
use crate::systemd::{
    BOOT_UNIT, forget_value, keep_through_reloads, remove_last_drop_in, saved_allowed_cpus,
};

/// systemd keeps this link while the unit runs, which covers a kubelet with its cgroups elsewhere.
const KUBELETS_UNIT: &str = "/run/systemd/units/invocation:kubelet.service";

impl Linux {
    pub(super) fn cpusets(&self) -> Result<&Hierarchy, Fault> {
        let cpusets = self.cgroups.of(Controller::Cpuset);
        cpusets.ok_or_else(|| self.explain_missing(Controller::Cpuset))
    }

    pub(super) fn isolate(&self, cgroup: &CgroupPath, change: &MaskChange) -> Result<(), Fault> {
        let (mask, cpus) = match change {
            MaskChange::Move(tasks) => {
                return self.cpusets()?.move_tasks(&self.root, cgroup, tasks);
            }
            MaskChange::SetInherited { since, earlier, to } => {
                return self.set_inherited(*since, earlier, to);
            }
            MaskChange::RemoveDropIn => {
                remove_last_drop_in(&self.root, cgroup.unit());
                return Ok(());
            }
            MaskChange::ClearTraces(found) => return self.clear_traces(found),
            MaskChange::Set { mask, to, .. } => (mask, to),
        };
        match mask {
            Mask::Unit(unit) => self.allow(unit, cpus),
            Mask::AuxCpuset(aux_cpuset) if cpus.is_empty() => {
                self.cpusets()?.remove_aux_cpuset(&self.root, aux_cpuset)
            }
            Mask::AuxCpuset(aux_cpuset) => self.cpusets()?.set_aux_cpuset(aux_cpuset, cpus),
            Mask::Cpuset(cpuset) => self.cpusets()?.list_cpus(&self.root, cpuset, cpus),
            // It may have been bound since it was listed.
            Mask::KernelThread(thread) => {
                masks::write(&self.root, mask, cpus).inspect_err(|_| self.forget_listing(*thread))
            }
            _ => masks::write(&self.root, mask, cpus),
        }
    }

    /// With no CPUs, it takes cpuherd's limit off the unit.
    fn allow(&self, unit: &CgroupPath, cpus: &CpuSet) -> Result<(), Fault> {
        let name = unit.unit();
        let is_running = self.is_populated(unit)?;
        if !is_running && saved_allowed_cpus(&self.root, name).is_some() {
            let is_loaded = self.with_systemd(|systemd| systemd.is_loaded(name));
            if !is_loaded.map_err(|error| error.to_fault("change", name))? {
                // systemd changes no unit that is masked or removed, and keeps its drop-in.
                forget_value(&self.root, name, Knob::Cpus, CgroupVersion::V2);
                return Ok(());
            }
        }
        // A running unit first lists every CPU. Where a cpuset that has tasks cannot be emptied, it
        // stays so until systemd next reads its files. Elsewhere systemd might disable the controller
        // in place of a write, and the kernel may then leave the threads where they are.
        let listed = if cpus.is_empty() && is_running {
            self.cpusets()?.open_cpus(&self.root)?
        } else {
            cpus.clone()
        };
        let can_empty = Kernel::running().empties_populated_cpusets();
        // A unit's list of every CPU is known without a mark.
        if listed != *cpus && !can_empty && !self.cpus_lacking_from(&listed).is_empty() {
            self.cpusets()?.mark_placeholder(unit, &listed);
        }
        let told = self.with_systemd(|systemd| {
            systemd.set_allowed_cpus(name, &listed)?;
            if listed != *cpus && can_empty {
                systemd.set_allowed_cpus(name, cpus)?;
            }
            // systemd makes a stopped unit's cgroup to apply a property, and then forgets it.
            Ok(cpus.is_empty() && !is_running && systemd.has_no_cgroup(name)?)
        });
        if told.map_err(|error| error.to_fault("change", name))? {
            _ = std::fs::remove_dir(self.cpusets()?.folder(unit));
        }
        if cpus.is_empty() {
            forget_value(&self.root, name, Knob::Cpus, CgroupVersion::V2);
        } else {
            keep_through_reloads(&self.root, name, cpus)?;
        }
        if !is_running {
            self.allowed_cpus.note(&self.root, name, Some(listed));
        }
        Ok(())
    }

    /// The folders in which a new cgroup or a write may call for a reconciliation.
    pub fn thresholds(&self, ledger: &Ledger) -> BTreeSet<PathBuf> {
        let masks = ledger.overrides.masks.iter().filter_map(|entry| entry.target.cgroup());
        let root = CgroupPath::ROOT;
        let masks = masks.chain((!ledger.overrides.masks.is_empty()).then_some(&root));
        let units = ledger.allocations.in_host_cgroups().map(|(cgroup, _)| cgroup);
        let units = units.flat_map(|unit| unit.ancestors().chain([unit.clone()]));
        let of_masks = masks.filter_map(|cgroup| Some(self.cpusets().ok()?.folder(cgroup)));
        let of_units = units.filter_map(|cgroup| Some(self.cgroups.of_units()?.folder(&cgroup)));
        let of_containers =
            ledger.allocations.units.iter().filter_map(|unit| match &unit.owner.kind {
                PinKind::Container(folder) => Some(self.root.shown(folder.parent()?)),
                _ => None,
            });
        of_masks.chain(of_units).chain(of_containers).collect()
    }

    /// The folder in which a new cgroup would be free to run on isolated CPUs.
    pub fn top_of_cpusets(&self) -> Option<PathBuf> {
        Some(self.cpusets().ok()?.root.clone())
    }

    /// The top-level v1 cpusets that have yet to be given CPUs, as each has when it is made.
    pub fn blank_cpusets(&self) -> Vec<PathBuf> {
        let v1 = self.cpusets().ok().filter(|cpusets| cpusets.version == CgroupVersion::V1);
        let Some(cpusets) = v1 else { return Vec::new() };
        let names = self.children(&CgroupPath::ROOT).unwrap_or_default();
        let is_blank = |cgroup: &CgroupPath| {
            cpusets.cpus_listed(&self.root, cgroup) == Ok(Some(CpuSet::new()))
        };
        let cgroups = names.iter().map(|name| CgroupPath::ROOT.join(name));
        cgroups.filter(is_blank).map(|cgroup| cpusets.folder(&cgroup)).collect()
    }

    /// The cpuset that a pinned unit's processes are in, if it has any.
    pub fn cpuset_of_unit(&self, unit: &CgroupPath) -> Option<CgroupPath> {
        let is_running = self.processes_of(unit).is_ok_and(|processes| !processes.is_empty());
        is_running.then(|| match self.platform.version {
            CgroupVersion::V1 => cpuherd_engine::isolation::aux_cpuset_of(unit),
            CgroupVersion::V2 => unit.clone(),
        })
    }

    /// The CPUs that some thread of a unit may run on, by its cpuset and its own affinity.
    pub fn affinity_of_unit(&self, unit: &CgroupPath) -> Option<CpuSet> {
        let threads = self.cgroups.of_units()?.threads_within(unit).ok()?;
        let each: Vec<_> = threads.into_iter().filter_map(affinity::of).collect();
        (!each.is_empty() && self.root.has_our_processes()).then(|| each.iter().collect())
    }
}

impl HostMasks for Linux {
    fn reach(&self) -> Reach {
        let Ok(cpusets) = self.cpusets() else { return Reach::Subtree };
        match cpusets.is_kernels_root(&cpusets.root) {
            _ if cpusets.root != cpusets.top => Reach::Subtree,
            true => Reach::Machine,
            false => Reach::Container,
        }
    }

    fn is_copy(&self) -> bool {
        !self.root.is_live()
    }

    fn has_kubelet(&self) -> bool {
        self.kubelets_tops().next().is_some() || self.root.read_link(KUBELETS_UNIT).is_ok()
    }

    fn has_unit(&self, UnitOwner { cgroup, kind }: &UnitOwner) -> bool {
        let is_running = || self.is_populated(cgroup).unwrap_or(true);
        let ask = || self.with_systemd(|systemd| systemd.is_loaded(cgroup.unit()));
        // A scope may have no cgroup in the hierarchy of any controller.
        let has_tasks = || self.tasks_of(cgroup).map_or(true, |tasks| !tasks.is_empty());
        match kind {
            PinKind::Unit => {
                is_running()
                    || self.loaded_units.get_or_ask(&self.root, cgroup.unit(), ask).unwrap_or(true)
            }
            _ if self.is_copy() => true,
            PinKind::Scope => has_tasks(),
            PinKind::Cgroup => self.has_cgroup(cgroup),
            PinKind::Container(folder) => has_tasks() || self.root.exists(folder),
            PinKind::Process(process) => has_tasks() && threads::is_alive(&self.root, *process),
        }
    }

    fn can_confine(&self, cgroup: &CgroupPath) -> bool {
        self.platform.version == CgroupVersion::V1
            || (self.platform.has_systemd && cgroup.is_of_a_unit())
            || self.read(cgroup, Knob::Cpus).is_ok_and(|cpus| cpus.is_some())
    }

    fn read_mask(&self, mask: &Mask) -> Result<Option<CpuSet>, Fault> {
        match mask {
            // It ends at once, and systemd 252 would keep its cgroup for the sake of a property.
            // A drop-in that release 0.1.0 gave it still has to be removed.
            Mask::Unit(unit)
                if unit.unit().starts_with(BOOT_UNIT)
                    && saved_allowed_cpus(&self.root, unit.unit()).is_none() =>
            {
                Ok(None)
            }
            // Without the file, systemd has had no reason to enable the controller.
            Mask::Unit(unit) if self.is_populated(unit)? => {
                Ok(Some(self.cpusets()?.cpus_listed(&self.root, unit)?.unwrap_or_default()))
            }
            Mask::Unit(unit) => {
                let ask = || self.with_systemd(|systemd| systemd.allowed_cpus(unit.unit()));
                let told = self.allowed_cpus.get_or_ask(&self.root, unit.unit(), ask);
                let cpus = told.map_err(|error| error.to_fault("tell the CPUs of", unit.unit()))?;
                // The drop-in of a masked or removed unit would hold again when the unit is back.
                let cpus = cpus.or_else(|| saved_allowed_cpus(&self.root, unit.unit()));
                let open = self.cpusets()?.open_cpus(&self.root)?;
                Ok(cpus.map(|cpus| if open.is_subset(&cpus) { CpuSet::new() } else { cpus }))
            }
            Mask::AuxCpuset(aux_cpuset) => {
                let cpus = self.cpusets()?.cpus_listed(&self.root, aux_cpuset)?;
                let exists = self.cpusets()?.folder(aux_cpuset).is_dir();
                Ok(exists.then(|| cpus.unwrap_or_default()))
            }
            Mask::Cpuset(cpuset) => self.cpusets()?.cpus_listed(&self.root, cpuset),
            Mask::KernelThread(thread) if self.has_just_listed(*thread) => {
                Ok(threads::whole_affinity(&self.root, thread.id))
            }
            Mask::Init(_) => Ok(self.affinity_of_init()),
            _ => masks::read(&self.root, mask),
        }
    }

    fn has_no_allowed_cpus(&self, unit: &CgroupPath) -> bool {
        let told = self.with_systemd(|systemd| systemd.allowed_cpus(unit.unit()));
        told.is_ok_and(|cpus| cpus.is_some_and(|cpus| cpus.is_empty()))
    }

    fn as_found(&self, mask: &Mask, own: &CpuSet) -> Option<AsFound> {
        self.read_as_found(mask, own)
    }

    fn leftovers(&self, cgroups: &[CgroupPath]) -> Leftovers {
        self.find_leftovers(cgroups)
    }

    fn outdated_placeholders(&self) -> Vec<(CgroupPath, CpuSet)> {
        self.find_outdated_placeholders()
    }

    fn init_mask(&self) -> Option<Mask> {
        self.new_init_mask()
    }

    fn drops_offline_cpus(&self) -> bool {
        Kernel::running().forgets_affinities()
    }

    fn node_of_kernel_thread(&self, thread: ThreadId) -> Option<NodeId> {
        threads::node_of(&self.root, thread.id)
    }

    fn kernel_masks(&self) -> Vec<Mask> {
        masks::list(&self.root)
    }

    fn balancer_without_socket(&self) -> Option<Pid> {
        masks::irqbalance::without_socket(&self.root)
    }

    fn kernel_threads(&self, reserved: &CpuSet) -> Vec<ThreadId> {
        self.recent_kernel_threads(reserved)
    }

    fn affinities(
        &self,
        cgroups: &[CgroupPath],
        known: &BTreeSet<ThreadId>,
        withheld: &CpuSet,
    ) -> Vec<Affinity> {
        let forgets = Kernel::running().forgets_affinities();
        let has_isolcpus = !masks::isolated_cpus(&self.root).is_empty();
        let is_needed = (forgets || has_isolcpus) && self.root.has_our_processes();
        let Some(cpusets) = self.cpusets().ok().filter(|_| is_needed) else { return Vec::new() };
        let ids: BTreeSet<_> = known.iter().map(|thread| thread.id).collect();
        let mut of_units = if forgets { self.unit_affinities() } else { BTreeMap::new() };
        let mut found = cpusets.affinities(&self.root, cgroups, |id, cpus, bound| {
            ids.contains(&id)
                || of_units.contains_key(&id)
                || if forgets { has_isolcpus || cpus != bound } else { cpus.is_subset(withheld) }
        });
        for Affinity { thread, cpus, bound, origin } in &mut found {
            origin.unit_affinity = of_units.remove(&thread.id);
            if cpus != bound && !known.is_empty() && !known.contains(thread) {
                origin.parent =
                    threads::ancestors(&self.root, thread.id).find(|it| known.contains(it));
            }
        }
        found
    }

    fn host_affinities(&self, skipped: &[CgroupPath]) -> HostAffinities {
        self.read_affinities(skipped)
    }

    fn tasks_in(&self, cpuset: &CgroupPath) -> Result<BTreeSet<Pid>, Fault> {
        self.cpusets()?.tasks(&self.root, cpuset)
    }

    fn tasks_of(&self, unit: &CgroupPath) -> Result<BTreeSet<Pid>, Fault> {
        self.cgroups.of_units().map_or(Ok(BTreeSet::new()), |units| units.threads_within(unit))
    }

    fn locate_mask(&self, mask: &Mask) -> String {
        match mask {
            Mask::Unit(unit) => format!("AllowedCPUs of {}", unit.unit()),
            Mask::AuxCpuset(cgroup) | Mask::Cpuset(cgroup) => self.locate(cgroup, Some(Knob::Cpus)),
            _ => masks::locate(mask),
        }
    }

    fn read_backup(&self) -> Option<Vec<u8>> {
        self.cgroups.isolation_note()
    }

    fn write_backup(&mut self, note: Option<&[u8]>) -> Result<(), Fault> {
        self.cgroups.set_isolation_note(note);
        Ok(())
    }
}
