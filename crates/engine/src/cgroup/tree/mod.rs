//! The cgroups that a ledger calls for, each with its values.
//!
//! On v2 the shared pool is set at the highest cgroup that holds only shared containers, and
//! everything below inherits it. v1 has no inheritance, so there it is set on every leaf.

mod limits;
mod memory_qos;
mod pods;

use std::collections::{BTreeMap, BTreeSet};

use cpuherd_model::{
    Bytes, CpuSet, Driver, Enforcement, Machine, NodeSet, Pid, Resource, ResourceList, Settings,
    Shares,
};

use super::{
    CgroupPath, CgroupVersion, Controller, Controllers, Knob, Layout, Nested, PartitionState,
    Platform, Snapshot, Value, Values,
};
use crate::isolation::{Mask, Partitions};
use crate::{Allocatable, Ledger, QosCgroup, Workload};

/// What, beside the ledger, decides the tree.
#[derive(Clone, Copy, Debug)]
pub struct TreeInputs<'a> {
    pub machine: &'a Machine,
    pub platform: &'a Platform,
    pub shared_cpus: &'a CpuSet,
    /// The workload being admitted, and its pause process, which is not yet in a cgroup of ours.
    pub admitting: Option<(&'a str, Pid)>,
    /// Whether the node is in use. When it is not, everything is taken down and put back.
    pub in_use: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tree {
    pub(super) cgroups: BTreeMap<CgroupPath, Wanted>,
    /// What each of cpuherd's inner cgroups enables for its children on v2.
    pub(super) controllers: Controllers,
    pub(super) all_cpus: CpuSet,
    pub(super) all_mems: NodeSet,
    masks: BTreeMap<Mask, Value>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Wanted {
    pub kind: CgroupKind,
    /// It is a systemd unit, and so is changed through systemd.
    pub is_unit: bool,
    /// A knob with no entry is left as it is found.
    pub values: Values,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CgroupKind {
    QosCgroup,
    /// With its pause process, while it is being admitted.
    Pod(Option<Pid>),
    Leaf,
    /// Someone else's, so it is neither made nor removed.
    Foreign,
    /// The runtime's. Any change through systemd makes that rebuild the container's device filter,
    /// so one that `is_fragile` is written directly.
    Container {
        is_fragile: bool,
    },
}

impl Tree {
    pub fn new(ledger: &Ledger, snapshot: &Snapshot, inputs: TreeInputs<'_>) -> Self {
        let mut builder = TreeBuilder::new(ledger, inputs);
        if inputs.in_use {
            builder.levels();
            for workload in &ledger.allocations.commands {
                let path = inputs.platform.layout.pod(workload);
                if !snapshot.get(&path).is_some_and(|observed| observed.is_unread) {
                    builder.workload(workload, &path);
                }
            }
            builder.partitions();
        }
        builder.pods(snapshot);
        builder.reserved_cgroups();
        builder.tree
    }

    pub fn value(&self, cgroup: &CgroupPath, knob: Knob) -> Option<&Value> {
        self.cgroups.get(cgroup)?.values.get(&knob)
    }

    pub fn mask(&self, mask: &Mask) -> Option<&Value> {
        self.masks.get(mask)
    }

    /// Every cgroup that has a value to keep, parents first.
    pub fn paths(&self) -> impl Iterator<Item = &CgroupPath> {
        self.cgroups.keys()
    }
}

/// The QoS levels with no pinned container, whose workloads on v2 inherit the shared pool.
pub fn levels_that_hold_the_pool(ledger: &Ledger, version: CgroupVersion) -> BTreeSet<QosCgroup> {
    let has_pin = |level| {
        ledger.allocations.commands.iter().any(|one| one.owner.level == level && one.is_pinned())
    };
    let lower = [QosCgroup::Burstable, QosCgroup::BestEffort].into_iter();
    lower.filter(|&level| version == CgroupVersion::V2 && !has_pin(level)).collect()
}

/// The controllers worth enabling: enabling `hugetlb` on a machine without huge pages is not.
pub(super) fn controllers_in_use(platform: &Platform, machine: &Machine) -> Controllers {
    let has_pages = huge_page_sizes(machine).next().is_some();
    let offered = platform.controllers.iter().copied();
    offered.filter(|&controller| controller != Controller::Hugetlb || has_pages).collect()
}

/// The kernel's own list where there is one: it has node 0 even on a machine without NUMA.
pub(super) fn all_mems(machine: &Machine) -> NodeSet {
    machine.bounds.nodes.clone().unwrap_or_else(|| machine.memory_nodes())
}

/// The sizes of which the machine has any pages.
pub fn huge_page_sizes(machine: &Machine) -> impl Iterator<Item = Bytes> {
    machine.hugepages().into_iter().filter(|(_, total)| total.0 > 0).map(|(size, _)| size)
}

struct TreeBuilder<'a> {
    tree: Tree,
    ledger: &'a Ledger,
    settings: &'a Settings,
    inputs: TreeInputs<'a>,
    platform: &'a Platform,
    node: Allocatable,
    huge_page_sizes: Vec<Bytes>,
    levels_with_pool: BTreeSet<QosCgroup>,
}

impl<'a> TreeBuilder<'a> {
    fn new(ledger: &'a Ledger, inputs: TreeInputs<'a>) -> Self {
        let TreeInputs { machine, platform, .. } = inputs;
        let tree = Tree {
            cgroups: BTreeMap::new(),
            controllers: controllers_in_use(platform, machine),
            all_cpus: machine.usable_cpus(),
            all_mems: all_mems(machine),
            masks: ledger.overrides.wanted_masks(),
        };
        let settings = &ledger.settings;
        let node = Allocatable::new(machine, settings);
        let huge_page_sizes = huge_page_sizes(machine).collect();
        let levels_with_pool = levels_that_hold_the_pool(ledger, platform.version);
        Self { tree, ledger, settings, inputs, platform, node, huge_page_sizes, levels_with_pool }
    }

    fn add(&mut self, path: CgroupPath, kind: CgroupKind, mut values: Values) {
        let is_unit = match kind {
            CgroupKind::QosCgroup | CgroupKind::Pod(_) => self.platform.driver() == Driver::Systemd,
            CgroupKind::Leaf | CgroupKind::Container { is_fragile: true } => false,
            CgroupKind::Foreign | CgroupKind::Container { .. } => {
                self.platform.has_systemd && path.is_outside() && path.is_of_a_unit()
            }
        };
        values.retain(|&knob, _| self.platform.supports(knob));
        self.tree.cgroups.insert(path, Wanted { kind, is_unit, values });
    }

    /// A cpuset that holds the pool, or one that gets in nobody's way.
    fn cpuset(&self, holds_pool: bool) -> Values {
        let cpus = if holds_pool { self.inputs.shared_cpus } else { &self.tree.all_cpus };
        Values::from([
            (Knob::Cpus, Value::Cpus(cpus.clone())),
            (Knob::Mems, Value::Mems(self.tree.all_mems.clone())),
        ])
    }

    fn at(&self, level: QosCgroup) -> impl Iterator<Item = &'a Workload> + use<'a> {
        self.ledger
            .allocations
            .commands
            .iter()
            .filter(move |workload| workload.owner.level == level)
    }

    fn requests_at(&self, level: QosCgroup) -> ResourceList {
        let mut total = ResourceList::default();
        self.at(level).for_each(|workload| total += &workload.request.requests());
        total
    }

    fn levels(&mut self) {
        self.top();
        // With `qosReserved`, each level gives up a share of what the levels above it requested.
        let mut memory = self.node.enforced.memory().0;
        for (level, above) in
            [(QosCgroup::Burstable, QosCgroup::Top), (QosCgroup::BestEffort, QosCgroup::Burstable)]
        {
            let limit = self.settings.qos_reserved_memory.map(|percent| {
                let kept = self.requests_at(above).memory().0.saturating_mul(percent.into()) / 100;
                memory = memory.saturating_sub(kept);
                Bytes(memory)
            });
            if self.at(level).next().is_some() {
                let mut values = self.cpuset(self.levels_with_pool.contains(&level));
                let shares = match level {
                    QosCgroup::BestEffort => Shares::MIN,
                    _ => self.requests_at(level).cpu().to_shares(),
                };
                values.insert(Knob::Weight, self.platform.weight(shares));
                values.insert(Knob::Quota, Value::Max);
                values.insert(Knob::Memory, self.platform.pages(limit));
                values.extend(self.level_protection(level));
                self.add(self.platform.layout.level(level), CgroupKind::QosCgroup, values);
            }
        }
    }

    fn top(&mut self) {
        let Allocatable { capacity, enforced, kube_reserved, system_reserved, .. } = &self.node;
        let enforce =
            self.settings.cgroups_per_qos && self.settings.enforce.contains(&Enforcement::Pods);
        let cpu = if enforce { enforced.cpu() } else { capacity.cpu() };
        // A machine that shrank below its reservations must not starve what still runs on it.
        let memory = Some(enforced.memory()).filter(|memory| enforce && memory.0 > 0);
        let kept = (kube_reserved.amount(&Resource::Pid) + system_reserved.amount(&Resource::Pid))
            .to_count();
        let pids = self.platform.pids.checked_sub(kept).filter(|&pids| enforce && pids > 0);

        let mut values = self.cpuset(false);
        values.insert(Knob::Weight, self.platform.weight(cpu.to_shares()));
        values.insert(Knob::Quota, Value::Max);
        values.insert(Knob::Memory, self.platform.pages(memory));
        values.insert(Knob::Pids, self.platform.tasks(pids));
        values.extend(self.level_protection(QosCgroup::Top));
        self.add(self.platform.layout.top(), CgroupKind::QosCgroup, values);
    }

    fn workload(&mut self, workload: &Workload, path: &CgroupPath) {
        let inherits = self.platform.version == CgroupVersion::V2 && !workload.is_pinned();
        let mut values =
            self.cpuset(inherits && !self.levels_with_pool.contains(&workload.owner.level));
        if !workload.owner.rebuilt {
            values.extend(self.pod_limits(workload));
        }
        if workload.is_pinned() {
            values.insert(Knob::Quota, Value::Max);
        }
        let admitting = self.inputs.admitting.filter(|&(name, _)| name == workload.name());
        self.add(path.clone(), CgroupKind::Pod(admitting.map(|(_, pause)| pause)), values);
        self.add(path.join(Layout::PAUSE), CgroupKind::Leaf, self.cpuset(!inherits));

        for (container, grant) in workload.running() {
            let mut values = self.cpuset(!inherits);
            if grant.is_exclusive() {
                values.insert(Knob::Cpus, Value::Cpus(grant.cpus.clone()));
            }
            let mems = workload.mems_of(container, grant);
            if !mems.is_empty() {
                values.insert(Knob::Mems, Value::Mems(mems.clone()));
            }
            // A process that was pinned has asked for CPUs, and for no limit.
            if workload.owner.adopted.is_none() {
                values.extend(self.container_limits(workload, container, grant));
            }
            self.add(self.platform.layout.container(workload, container), CgroupKind::Leaf, values);
        }
        self.nested(&workload.owner.nested);
    }

    /// A partition's CPUs have to be in the exclusive list of every cgroup above it.
    fn partitions(&mut self) {
        let Partitions(all) = Partitions::of(self.ledger, self.inputs.machine, self.platform);
        for (path, cpus) in all {
            if path.name() == Layout::IDLE {
                let mut values = self.cpuset(false);
                values.insert(Knob::Cpus, Value::Cpus(cpus.clone()));
                self.add(path.clone(), CgroupKind::Leaf, values);
            }
            for one in path.ancestors().chain([path.clone()]) {
                let Some(Wanted { values, .. }) = self.tree.cgroups.get_mut(&one) else { continue };
                let listed = values.get(&Knob::Exclusive).and_then(Value::cpus);
                let listed = listed.into_iter().chain([&cpus]).collect();
                values.insert(Knob::Exclusive, Value::Cpus(listed));
                let root = Value::Partition(PartitionState::Root);
                values.extend((one == path).then_some((Knob::Partition, root)));
            }
        }
    }

    fn nested(&mut self, cpusets: &BTreeMap<CgroupPath, Nested>) {
        for (path, nested) in cpusets {
            let cpus = (Knob::Cpus, Value::Cpus(nested.given.clone()));
            let mems = (Knob::Mems, Value::Mems(nested.mems.clone()));
            self.add(path.clone(), CgroupKind::Foreign, Values::from([cpus, mems]));
        }
    }

    fn reserved_cgroups(&mut self) {
        let mut outside = BTreeMap::<_, Values>::new();
        for (cgroup, knob, entry) in self.ledger.overrides.of_cgroups() {
            outside.entry(cgroup).or_default().insert(knob, entry.wanted.clone());
        }
        for (path, values) in outside {
            self.add(path.clone(), CgroupKind::Foreign, values);
        }
    }
}
