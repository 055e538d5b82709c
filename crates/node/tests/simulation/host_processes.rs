//! The host's own processes and interrupts: what they do, and whether isolation treats them right.

use std::collections::BTreeMap;

use cpuherd_engine::cgroup::{
    CgroupPath, CgroupVersion, Controller, Knob, PartitionState, PartitionSupport, Value,
};
use cpuherd_engine::isolation::Mask;
use cpuherd_engine::{PinnedUnit, Workload};
use cpuherd_fixtures::{Rng, any_of, one_in};
use cpuherd_model::{CpuSet, Isolation, Pid, PlacementHints};
use cpuherd_node::{PinRequest, Request};

use crate::capacity;
use crate::coverage::Check;
use crate::hierarchy::Hierarchy;
use crate::host::Model;
use crate::host_masks::{FIXED_IRQ, KERNEL_THREAD};
use crate::world::World;

const SERVICES: [(&str, Pid); 3] = [
    ("system.slice/a.service", Pid(9001)),
    ("system.slice/system-b.slice/b@1.service", Pid(9002)),
    ("system.slice/system-b.slice/b@2.service", Pid(9003)),
];
/// It has CPUs of its owner's choosing: as a unit on v2, and as a cpuset with two more levels on v1.
const TENANT: (&str, Pid) = ("tenant.slice", Pid(9004));
const MIDDLE: &str = "tenant.slice/middle";
const INNER: &str = "tenant.slice/middle/inner";
const IRQ: Mask = Mask::Irq(1);

/// What the owners have set, and so must get back.
#[derive(Debug, Default)]
pub struct HostProcesses {
    tenant: Option<CpuSet>,
    kernel_masks: BTreeMap<Mask, CpuSet>,
    /// The most CPUs and the highest level that each service was ever to be pinned with.
    pub pinned: BTreeMap<String, (usize, Option<Isolation>)>,
}

pub fn level(rng: &mut Rng) -> Option<Isolation> {
    one_in(rng, 3).then(|| any_of(rng, &Isolation::NAMES).1)
}

/// Not none of them.
fn some_of(rng: &mut Rng, cpus: &CpuSet) -> CpuSet {
    cpus.iter()
        .filter(|_| rng.bool())
        .collect::<Vec<_>>()
        .into_iter()
        .chain(rng.choice(cpus.iter().collect::<Vec<_>>()))
        .collect()
}

impl HostProcesses {
    pub fn move_in(rng: &mut Rng, model: &mut Model, has_systemd: bool) -> Self {
        let (usable, every) = (model.kernel.machine.usable_cpus(), model.every_cpu());
        let Model { kernel, systemd, outside, .. } = model;
        outside.has_kubelet = one_in(rng, 4);
        outside.kernel_masks = BTreeMap::from([
            (Mask::DefaultIrq, every.clone()),
            (FIXED_IRQ, every.clone()),
            (IRQ, some_of(rng, &usable)),
            (Mask::KernelThread(KERNEL_THREAD), every.clone()),
            (Mask::Workqueues, every),
        ]);
        let is_v1 = kernel.version == CgroupVersion::V1;
        for (service, pid) in SERVICES.into_iter().filter(|_| has_systemd) {
            systemd.start(kernel, service, &[], None).unwrap();
            kernel.processes.insert(pid, 0);
            kernel.attach(usize::from(is_v1), service, pid).unwrap();
            is_v1.then(|| kernel.attach(0, "", pid).unwrap());
        }
        let tenant = ((is_v1 || has_systemd) && rng.bool()).then(|| some_of(rng, &usable));
        if let Some(cpus) = tenant.clone().map(Value::Cpus) {
            if is_v1 {
                for path in [TENANT.0, MIDDLE, INNER] {
                    kernel.hierarchies[0].mkdir(path).unwrap();
                    kernel.write(path, Knob::Mems, &kernel.read("", Knob::Mems).unwrap()).unwrap();
                    kernel.write(path, Knob::Cpus, &cpus).unwrap();
                }
            } else {
                systemd.start(kernel, TENANT.0, &[(Knob::Cpus, cpus)], None).unwrap();
            }
            kernel.processes.insert(TENANT.1, 0);
            kernel.attach(0, if is_v1 { INNER } else { TENANT.0 }, TENANT.1).unwrap();
        }
        Self { tenant, kernel_masks: outside.kernel_masks.clone(), pinned: BTreeMap::new() }
    }
}

impl World {
    pub fn pin_or_unpin(&mut self) {
        let cgroup = CgroupPath::try_from(any_of(&mut self.rng, &SERVICES).0.to_owned()).unwrap();
        let hints = PlacementHints { isolation: level(&mut self.rng), ..PlacementHints::default() };
        let unit = PinnedUnit::new(cgroup, self.rng.u32(1..3), hints);
        if one_in(&mut self.rng, 3) {
            self.ask(Request::Unpin { unit: unit.name().to_owned() });
        } else if self.host.platform.has_systemd {
            let (cpus, level) =
                self.host_processes.pinned.entry(unit.name().to_owned()).or_default();
            *cpus = capacity::cpus_of(&unit.request).max(*cpus);
            *level = unit.request.hints.isolation.max(*level);
            self.ask(Request::Pin(Box::new(PinRequest { unit, offer: None, force: false })));
        }
    }

    /// An owner sets its mask, to a value that cannot be taken for cpuherd's.
    pub fn owner_sets_a_mask(&mut self) {
        let model = &mut *self.host.model.borrow_mut();
        let cpus = some_of(&mut self.rng, &model.kernel.machine.usable_cpus());
        let mut entries = self.ledger.overrides.masks.iter();
        if !self.is_settled
            || entries.any(|it| it.wanted == cpus || &it.wanted | &it.original == cpus)
        {
            return;
        }
        model.tell(format_args!("the owners of an IRQ and of the tenant set {cpus}"));
        model.outside.kernel_masks.insert(IRQ, cpus.clone());
        self.host_processes.kernel_masks.insert(IRQ, cpus.clone());
        if self.host_processes.tenant.is_some() && model.kernel.version == CgroupVersion::V2 {
            let value = [(Knob::Cpus, Value::Cpus(cpus.clone()))];
            model.systemd.set(&mut model.kernel, TENANT.0, &value).unwrap();
            self.host_processes.tenant = Some(cpus);
        }
        self.is_settled = false;
    }

    /// Promise 2: no process of the host can run on `own`, unless it is the one in `unit`.
    pub fn check_host_keeps_off(&self, own: &CpuSet, unit: Option<&str>) {
        let others = SERVICES.into_iter().chain([TENANT, ("", Pid(1))]);
        for (_, pid) in others.filter(|&(cgroup, _)| Some(cgroup) != unit) {
            let cpus = self.model().kernel.cpus_of(pid).unwrap_or_default();
            assert!(
                cpus.is_disjoint(own),
                "promise 2: host process {pid} has {cpus}, and not {own}"
            );
            if !cpus.is_empty() && !own.is_empty() {
                Check::HostKeepsOff.ran();
            }
        }
    }

    /// On a settled node each owner has its level, and the host has all the rest.
    pub fn check_isolation(&self) {
        let (model, ledger) = (self.model(), &self.ledger);
        let workloads = ledger
            .allocations
            .commands
            .iter()
            .map(|one| (&one.request, one.exclusive_cpus(), None));
        let units = ledger
            .allocations
            .units
            .iter()
            .map(|one| (&one.request, one.exclusive_cpus(), Some(one.owner.cgroup.as_str())));
        let mut rest = &model.kernel.machine.usable_cpus() - &ledger.idle_cpus;
        let is_plain = self.host.platform.has_systemd && !model.outside.has_kubelet;
        let usual = if is_plain { Isolation::Host } else { Isolation::Workloads };
        for (pod, mut own, unit) in workloads.chain(units) {
            let level = ledger.named_isolation(pod).unwrap_or(usual);
            if level == Isolation::Full {
                own |= &(&model.kernel.machine.with_siblings(&own) & &ledger.idle_cpus);
            }
            if level >= Isolation::Host {
                self.check_host_keeps_off(&own, unit);
                rest -= &own;
            }
            let has_moved = |mask: &Mask| self.host.kernel_mask(mask).unwrap().is_disjoint(&own);
            let is_thread_moved = level >= Isolation::Host && self.host.platform.root_is_real;
            assert!(
                !is_thread_moved || has_moved(&Mask::KernelThread(KERNEL_THREAD)),
                "a kernel thread is on {own}"
            );
            let is_moved = level == Isolation::Full && self.host.platform.root_is_real;
            assert!(!is_moved || has_moved(&Mask::Workqueues), "workqueues are on {own}");
            assert!(!is_moved || has_moved(&IRQ), "an IRQ is on {own}");
            if is_moved && !own.is_empty() {
                Check::IrqMoved.ran();
            }
        }
        assert!(!rest.is_empty(), "the host has no CPU");
        assert!(
            self.host.platform.root_is_real
                || model.outside.kernel_masks == self.host_processes.kernel_masks,
            "a nested node moved its host's interrupts"
        );
        for (service, pid) in SERVICES.into_iter().filter(|_| self.host.platform.has_systemd) {
            let pin =
                ledger.allocations.units.iter().find(|unit| unit.owner.cgroup.as_str() == service);
            let pin = pin.map(PinnedUnit::exclusive_cpus).filter(|pin| !pin.is_empty());
            assert_eq!(model.kernel.cpus_of(pid), pin.or(Some(rest.clone())), "{service}");
        }
        self.check_tenant(&rest);
        self.check_partitions();
    }

    /// Where nothing stands in their way, partitions do all the work, and no unit is changed.
    fn check_partitions(&self) {
        let (model, ledger) = (self.model(), &self.ledger);
        let isolated: Vec<_> = (ledger.allocations.commands.iter())
            .filter(|one| one.is_pinned() && ledger.isolation_of(&one.request) >= Isolation::Host)
            .collect();
        let is_plain = |one: &&Workload| {
            one.request.containers.len() == 1
                && one.exclusive_cpus().is_disjoint(&model.kernel.machine.isolated_cpus())
        };
        if self.host.platform.partitions == PartitionSupport::None
            || model.outside.has_kubelet
            || model.outside.has_refused_a_partition
            || self.has_met_a_mishap
            || !ledger.allocations.units.is_empty()
            || !ledger.idle_cpus.is_disjoint(&model.kernel.machine.isolated_cpus())
            || !isolated.iter().all(is_plain)
        {
            return;
        }
        let masks = &ledger.overrides.masks;
        assert!(masks.iter().all(|entry| entry.target.cgroup().is_none()), "{masks:?}");
        for workload in isolated {
            let leaf =
                self.host.platform.layout.container(workload, &workload.request.containers[0]);
            assert_eq!(model.kernel.partition(leaf.as_str()), PartitionState::Root, "{leaf}");
            Check::Partitioned.ran();
        }
    }

    /// It has the part of its own CPUs that is left, or with none of them all that is left.
    fn check_tenant(&self, rest: &CpuSet) {
        let kernel = &self.model().kernel;
        // On v1 a CPU that goes offline leaves its cpuset for good.
        let is_known = kernel.version == CgroupVersion::V2 || kernel.hotplugs.is_empty();
        if let Some(own) = self.host_processes.tenant.as_ref().filter(|_| is_known) {
            let expected = if own.is_disjoint(rest) { rest.clone() } else { own & rest };
            assert_eq!(kernel.cpus_of(TENANT.1), Some(expected), "the tenant set {own}");
        }
    }

    /// Promise 8, even if the state file was lost on the way.
    pub fn check_host_is_restored(&self) {
        let model = self.model();
        let usable = model.kernel.machine.usable_cpus();
        for (mask, own) in &self.host_processes.kernel_masks {
            // Once all of a mask's CPUs are offline, the kernel itself discards it.
            if model.kernel.hotplugs.iter().any(|online| own.is_disjoint(online)) {
                continue;
            }
            assert_eq!(&model.outside.kernel_masks[mask], own, "promise 8: {mask:?}");
            Check::KernelMaskRestored.ran();
        }
        assert_eq!(model.outside.note, None);
        self.check_tenant(&usable);
    }

    /// A hierarchy less the tenant, which is judged by itself, and less lists of every CPU.
    pub fn essentials(&self, hierarchy: &Hierarchy) -> Hierarchy {
        let (mut hierarchy, model) = (hierarchy.clone(), self.model());
        hierarchy.cgroups.retain(|path, _| !path.starts_with(TENANT.0));
        hierarchy.members.remove(&TENANT.1);
        for cgroup in hierarchy.cgroups.values_mut() {
            cgroup.values.retain(|_, value| *value != Value::Cpus(model.every_cpu()));
            cgroup
                .subtree_control
                .retain(|&one| one != Controller::Cpuset || !model.outside.has_lifted);
        }
        hierarchy
    }
}
