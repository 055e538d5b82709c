//! Reads the masks that concern a ledger. A node that isolates nothing reads none.

use std::collections::{BTreeMap, BTreeSet};

use cpuherd_engine::cgroup::{
    CgroupPath, CgroupVersion, Controller, Knob, PartitionState, PartitionSupport, Snapshot,
};
use cpuherd_engine::isolation::{
    Claims, HOUSEKEEPING_CPUSET, Mask, Partitions, Reach, Survey, aux_cpuset_of, is_aux_cpuset,
};
use cpuherd_engine::kubernetes::KUBELETS_TOPS;
use cpuherd_engine::{Ledger, Native, PinKind};
use cpuherd_model::{CpuSet, Driver, Machine};

use crate::{Affinity, Fault, Host};

/// They start with the first login or virtual machine, and are to be confined from then on.
const SLICES_TO_COME: [&str; 2] = ["machine.slice", "user.slice"];

/// Also notes in the ledger which siblings are idle.
pub(crate) fn survey(
    host: &impl Host,
    ledger: &mut Ledger,
    machine: &Machine,
    snapshot: &Snapshot,
    placement: &Native,
) -> Result<Survey, Fault> {
    let mut survey = Survey::default();
    let has_owners = !ledger.exclusive_cpus().is_empty();
    if has_owners || !ledger.overrides.masks.is_empty() {
        survey.reach = host.reach();
        survey.has_kubelet = ledger.kubernetes.is_some() || host.has_kubelet();
    }
    ledger.note_idle_cpus(placement, machine);

    let platform = host.platform();
    survey.partitions = Partitions::of(ledger, machine, platform);
    survey.partitioned = snapshot.partitioned_cpus(|state| state != PartitionState::Member);
    survey.partitioned |= &snapshot.cpus_of_ended_partitions(&platform.layout);
    survey.drops_offline_cpus = host.drops_offline_cpus();
    survey.leaves_kernel_threads = platform.partitions == PartitionSupport::LeavesKernelThreads;

    let claims = Claims::of(ledger, &survey);
    let is_idle = claims.withheld.is_empty() && claims.leave_cpusets();
    if (is_idle && ledger.overrides.masks.is_empty()) || !platform.supports(Knob::Cpus) {
        return Ok(survey);
    }
    let has_cpusets = !claims.leave_cpusets()
        || ledger.overrides.masks.iter().any(|entry| entry.target.cgroup().is_some());
    let has_threads = has_cpusets || !machine.isolated_cpus().is_empty();
    let mut surveyor = Surveyor { host, ledger, claims, survey };
    let cgroups = if has_threads { surveyor.host_cgroups()? } else { Vec::new() };
    match platform.version {
        CgroupVersion::V1 => surveyor.cpusets_v1(cgroups.clone())?,
        CgroupVersion::V2 => surveyor.cpusets_v2(&cgroups)?,
    }
    surveyor.the_rest(machine)?;
    if has_cpusets {
        surveyor.misplaced_tasks()?;
    }
    if has_threads {
        surveyor.threads(&cgroups)?;
    }
    Ok(surveyor.survey)
}

struct Surveyor<'a, H> {
    host: &'a H,
    ledger: &'a Ledger,
    claims: Claims,
    survey: Survey,
}

impl<H: Host> Surveyor<'_, H> {
    fn children(&self, parent: &CgroupPath) -> Result<Vec<CgroupPath>, Fault> {
        Ok(self.host.children(parent)?.iter().map(|name| parent.join(name)).collect())
    }

    /// The children of the cgroup root, less cpuherd's own and the kubelet's.
    fn host_cgroups(&self) -> Result<Vec<CgroupPath>, Fault> {
        let top = self.host.platform().layout.top();
        let pods = self.ledger.kubepods();
        let above_pods = pods.and_then(|pods| pods.as_str().split('/').nth(1));
        let mut cgroups = self.children(&CgroupPath::ROOT)?;
        cgroups.retain(|cgroup| {
            let name = cgroup.name();
            let is_kubelets = KUBELETS_TOPS.iter().any(|top| top.split('/').nth(1) == Some(name));
            !(*cgroup == top
                || name.starts_with(".cpuherd")
                || is_kubelets
                || Some(name) == above_pods)
        });
        Ok(cgroups)
    }

    /// Returns whether it exists.
    fn read(&mut self, mask: Mask) -> Result<bool, Fault> {
        if self.survey.masks.contains_key(&mask) {
            return Ok(true);
        }
        let known = || self.ledger.overrides.of_mask(&mask);
        let cpus = match (self.host.read_mask(&mask), &mask) {
            // Another program has to be asked for these. If it does not tell, the record stands.
            (Err(_), Mask::Unit(_) | Mask::Balancer(_)) => known().map(|it| it.wanted.clone()),
            // Its owner has lifted the limit that would otherwise be put back.
            (Ok(Some(cpus)), Mask::Unit(unit))
                if known().is_some_and(|it| {
                    !it.original.is_empty() && it.original != cpus && it.wanted == cpus
                }) && self.host.has_no_allowed_cpus(unit) =>
            {
                Some(CpuSet::new())
            }
            (cpus, _) => cpus?,
        };
        let exists = cpus.is_some();
        self.survey.masks.extend(cpus.map(|cpus| (mask, cpus)));
        Ok(exists)
    }

    /// Their owners choose how deep they go, so this does not recurse.
    fn cpusets_v1(&mut self, mut cgroups: Vec<CgroupPath>) -> Result<(), Fault> {
        while let Some(cgroup) = cgroups.pop() {
            if self.read(direct(cgroup.clone()))? {
                cgroups.extend(self.children(&cgroup)?);
            }
        }
        Ok(())
    }

    fn cpusets_v2(&mut self, host_cgroups: &[CgroupPath]) -> Result<(), Fault> {
        let is_systemds_top = is_systemds_top(self.host);
        let mut cgroups = BTreeSet::new();
        if !self.claims.from_host.is_empty() {
            cgroups.extend(host_cgroups.iter().cloned());
            let to_come = SLICES_TO_COME.iter().filter(|_| is_systemds_top);
            cgroups.extend(to_come.map(|name| CgroupPath::ROOT.join(name)));
        }
        for unit in self.claims.units.keys() {
            cgroups.insert(unit.clone());
            for slice in unit.ancestors().filter(|slice| *slice != CgroupPath::ROOT) {
                cgroups.extend(self.children(&slice)?);
                cgroups.insert(slice);
            }
        }
        for cgroup in cgroups {
            let is_idle = matches!(unit_kind(&cgroup), Some("mount" | "socket" | "swap"))
                && !self.host.is_populated(&cgroup)?;
            let mask = self.mask_of(cgroup)?;
            // Hardly any of these ever has a process, and each change costs a call.
            if is_idle && matches!(mask, Mask::Unit(_)) {
                continue;
            }
            let is_new = |cgroup: &&CgroupPath| {
                self.ledger.overrides.found.iter().all(|found| found.cgroup != **cgroup)
            };
            if self.read(mask.clone())?
                && let Some(cgroup) = mask.cgroup().filter(is_new)
            {
                let known = self.ledger.overrides.of_mask(&mask).map(|entry| &entry.original);
                let found = self.host.as_found(&mask, known.unwrap_or(&self.survey.masks[&mask]));
                self.survey.as_found.extend(found.map(|found| (cgroup.clone(), found)));
            }
        }
        let pins: CpuSet = self.claims.units.values().collect();
        let is_on_record = self.ledger.overrides.masks.iter().any(|entry| entry.target.is_init());
        if !pins.is_disjoint(&self.claims.from_host)
            && !is_on_record
            && !self.ledger.has_older_writers
        {
            self.host.init_mask().map(|mask| self.read(mask)).transpose()?;
        }
        Ok(())
    }

    /// A pinned scope that has no cpuset to write gets one from systemd. A container's always has one.
    fn mask_of(&self, cgroup: CgroupPath) -> Result<Mask, Fault> {
        let through_systemd = Mask::Unit(cgroup.clone());
        let is_scope = self.ledger.allocations.units.iter().any(|unit| {
            unit.owner.cgroup == cgroup
                && matches!(unit.owner.kind, PinKind::Scope | PinKind::Process(_))
        });
        let needs_systemd = self.ledger.overrides.of_mask(&through_systemd).is_some()
            || (is_scope
                && cgroup.is_of_a_unit()
                && self.host.read(&cgroup, Knob::Cpus)?.is_none());
        Ok(if needs_systemd { through_systemd } else { v2_mask(self.host, cgroup) })
    }

    /// The kernel's own masks, and all that are on record.
    fn the_rest(&mut self, machine: &Machine) -> Result<(), Fault> {
        let mut masks: Vec<_> =
            self.ledger.overrides.masks.iter().map(|entry| entry.target.clone()).collect();
        // A new IRQ copies a narrowed default, so it has to be looked for on release as well.
        if !self.claims.from_kernel.is_empty() || masks.contains(&Mask::DefaultIrq) {
            masks.extend(self.host.kernel_masks());
        }
        // So does a new kernel thread, from `kthreadd`.
        if !self.claims.from_kernel_threads.is_empty() || masks.iter().any(Mask::is_kthreadd) {
            let threads = self.host.kernel_threads(&self.ledger.reserved_cpus);
            let has_partitions = !self.survey.partitioned.is_empty()
                || machine.usable_cpus() != machine.cpus_where(|cpu| cpu.online);
            for &thread in threads.iter().filter(|_| has_partitions) {
                let node = self.host.node_of_kernel_thread(thread);
                let cpus = node.map(|node| machine.cpus_where(|cpu| cpu.numa == Some(node)));
                self.survey.node_cpus.extend(cpus.map(|cpus| (thread, cpus)));
            }
            masks.extend(threads.into_iter().map(Mask::KernelThread));
        }
        masks.retain(|mask| !matches!(mask, Mask::Thread(_)));
        masks.into_iter().try_for_each(|mask| self.read(mask).map(drop))
    }

    /// Finds the tasks that belong in an auxiliary cpuset and are not in it, and the reverse.
    fn misplaced_tasks(&mut self) -> Result<(), Fault> {
        let (root, platform) = (CgroupPath::ROOT, self.host.platform());
        let is_v1 = platform.version == CgroupVersion::V1;
        // Any other v2 root has no processes of its own while it enables controllers.
        if !(is_v1
            || (platform.root_is_real
                && self.host.subtree_control(&root)?.contains(&Controller::Cpuset)))
        {
            return Ok(());
        }
        let housekeeping = root.join(HOUSEKEEPING_CPUSET);
        let home = if self.claims.from_host.is_empty() { &root } else { &housekeeping };
        let units: Vec<_> = self.claims.units.keys().filter(|_| is_v1).collect();
        let aux_cpusets =
            self.survey.masks.keys().filter(|mask| matches!(mask, Mask::AuxCpuset(_)));
        let mut found = Vec::new();
        for cpuset in aux_cpusets.filter_map(Mask::cgroup).chain([&root]) {
            let fallback = if *cpuset == housekeeping { cpuset } else { home };
            if fallback != cpuset || !units.is_empty() {
                found.push((cpuset, fallback, self.host.tasks_in(cpuset)?));
            }
        }
        // After the cpusets, or a unit's new child would look like one that has left it.
        let mut cpuset_by_task = BTreeMap::new();
        for unit in units {
            cpuset_by_task
                .extend(self.host.tasks_of(unit)?.into_iter().map(|id| (id, aux_cpuset_of(unit))));
        }
        for (cpuset, fallback, mut tasks) in found {
            let place = |task: &_| cpuset_by_task.get(task).unwrap_or(fallback);
            tasks.retain(|task| place(task) != cpuset);
            if !tasks.is_empty() {
                // One that ended between the readings is not misplaced.
                for task in &tasks & &self.host.tasks_in(cpuset)? {
                    self.survey
                        .misplaced_tasks
                        .entry(place(&task).clone())
                        .or_default()
                        .insert(task);
                }
            }
        }
        Ok(())
    }

    fn threads(&mut self, host_cgroups: &[CgroupPath]) -> Result<(), Fault> {
        let known = self.ledger.overrides.masks.iter().filter_map(|entry| match entry.target {
            Mask::Thread(thread) => Some(thread),
            _ => None,
        });
        let mut threads =
            self.host.affinities(host_cgroups, &known.collect(), &self.claims.withheld);
        for unit in self.claims.units.keys() {
            // These are on withheld CPUs by right, and are not about to lose them.
            let is_unbound = |found: &Affinity| found.cpus == found.bound;
            if threads.iter().any(is_unbound) {
                let tasks = self.host.tasks_of(unit)?;
                let is_known = |found: &Affinity| self.ledger.overrides.has_affinity(found.thread);
                threads.retain(|it| {
                    !(is_unbound(it) && tasks.contains(&it.thread.id)) || is_known(it)
                });
            }
        }
        for found in threads {
            self.survey.masks.insert(Mask::Thread(found.thread), found.cpus);
            self.survey.bounds.insert(found.thread, found.bound);
            self.survey.origins.insert(found.thread, found.origin);
        }
        Ok(())
    }
}

fn is_systemds_top(host: &impl Host) -> bool {
    host.platform().has_systemd && host.reach() != Reach::Subtree
}

fn unit_kind(cgroup: &CgroupPath) -> Option<&str> {
    Some(cgroup.name().rsplit_once('.')?.1)
}

/// Whether a v2 cgroup is narrowed through systemd or by its file.
pub(super) fn v2_mask(host: &impl Host, cgroup: CgroupPath) -> Mask {
    let has_units = host.platform().driver() == Driver::Systemd || is_systemds_top(host);
    let is_at_top = cgroup.parent() == Some(CgroupPath::ROOT);
    // Below a delegated unit they may be a user's own, or a container's.
    let is_in_slice =
        cgroup.ancestors().all(|it| it == CgroupPath::ROOT || unit_kind(&it) == Some("slice"));
    match unit_kind(&cgroup).filter(|_| has_units && is_in_slice) {
        // Any change through systemd would rebuild a container's device filter.
        Some("scope") if !is_at_top => direct(cgroup),
        Some("slice" | "service" | "scope" | "mount" | "socket" | "swap") => Mask::Unit(cgroup),
        _ => direct(cgroup),
    }
}

/// The mask of a cgroup whose file is written.
fn direct(cgroup: CgroupPath) -> Mask {
    let is_at_top = cgroup.parent() == Some(CgroupPath::ROOT);
    if is_at_top && is_aux_cpuset(cgroup.name()) {
        Mask::AuxCpuset(cgroup)
    } else {
        Mask::Cpuset(cgroup)
    }
}
