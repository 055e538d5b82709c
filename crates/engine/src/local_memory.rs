//! Binds a command's memory to the NUMA nodes of its CPUs, for as long as that is safe.
//!
//! A bound process is killed when its nodes run out, however much the others have, and nothing
//! reserves memory for it. So a binding lasts only while the nodes can supply the rest of the limit
//! and still have a margin, which gives the time to lift it. The Static memory policy is another
//! matter: it counts requests, as the kubelet does.
//!
//! Protection from reclaim can get other processes killed, so it lasts only while they have that margin.

use std::collections::BTreeMap;

use cpuherd_model::{Bytes, Container, CpuSet, Machine, NodeId, NodeSet, Quantity, Resource};

use crate::cgroup::{Knob, Layout, Snapshot, Value};
use crate::{CommandOwner, Grant, Ledger, Workload};

/// A binding is made with this much to spare, so that it is not lifted again at once.
const HEADROOM: Bytes = Bytes(64 << 20);
/// The margin. Memory is scarce when less than this part of it is available.
const SCARCE_PART: u64 = 16;

/// What each NUMA node can still supply, with its unprotected caches dropped. It is empty if that is not known.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AvailableMemory(pub BTreeMap<NodeId, Bytes>);

impl AvailableMemory {
    /// What can be taken from `nodes` before memory is scarce there.
    pub fn spare_on(&self, machine: &Machine, nodes: &NodeSet) -> Bytes {
        let available: Bytes = nodes.iter().filter_map(|node| self.0.get(&node).copied()).sum();
        let sizes = machine.numa.iter().filter(|node| nodes.contains(node.id));
        let size: Bytes = sizes.filter_map(|node| node.memory_bytes).sum();
        Bytes(available.0.saturating_sub(size.0 / SCARCE_PART))
    }

    /// The largest limit that can be bound to `nodes` now.
    pub fn bindable_on(&self, machine: &Machine, nodes: &NodeSet) -> Bytes {
        Bytes(self.spare_on(machine, nodes).0.saturating_sub(HEADROOM.0))
    }

    /// Whether a container that may take `unused` more can stay bound to `nodes`.
    pub fn sustains(&self, machine: &Machine, nodes: &NodeSet, unused: Bytes) -> bool {
        unused < self.spare_on(machine, nodes)
    }

    /// What can be taken before memory is scarce, on the nodes of `cpus` or on the whole machine.
    pub fn until_scarce(&self, machine: &Machine, cpus: &CpuSet) -> Bytes {
        let spare = |nodes: NodeSet| self.spare_on(machine, &nodes);
        let home = Some(machine.home_of(cpus)).filter(|home| !home.is_empty()).map(spare);
        home.into_iter().fold(spare(machine.memory_nodes()), Bytes::min)
    }

    /// Sets `amount` aside, evenly over `nodes`.
    pub fn promise(&mut self, nodes: &NodeSet, amount: Bytes) {
        let each = amount.0.div_ceil(nodes.len().max(1) as u64);
        for (_, left) in self.0.iter_mut().filter(|&(&node, _)| nodes.contains(node)) {
            left.0 = left.0.saturating_sub(each);
        }
    }
}

impl Workload {
    /// The nodes that a container's memory is confined to. Empty means any.
    pub fn mems_of<'a>(&'a self, container: &Container, grant: &'a Grant) -> &'a NodeSet {
        self.owner.local_memory.get(&container.name).unwrap_or(&grant.mems)
    }

    pub fn memory_limit(&self, container: &Container) -> Option<Bytes> {
        self.request.limit_of(container, &Resource::Memory).map(Quantity::to_bytes)
    }

    /// Protects a pinned workload if all that it asks for can be spared. The nodes' figures do not
    /// show when a nested node nears its own limit, so there it never is.
    pub fn protect_memory(&mut self, machine: &Machine, spare: &AvailableMemory) {
        let request = self.request.requests().memory();
        self.owner.is_protected = self.is_pinned()
            && machine.bounds.memory.is_none()
            && request > Bytes(0)
            && request < spare.until_scarce(machine, &self.exclusive_cpus());
    }

    /// The containers whose binding or protection may have to be lifted.
    pub fn guarded_containers(&self) -> impl Iterator<Item = &Container> {
        let CommandOwner { local_memory, is_protected, .. } = &self.owner;
        let all = self.request.containers.iter();
        all.filter(|container| *is_protected || local_memory.contains_key(&container.name))
    }

    /// Drops a binding or protection that the kernel no longer has, as after a lifting that could not
    /// be recorded. Nothing would watch it if it came back.
    pub fn forget_lifted_memory(&mut self, snapshot: &Snapshot, layout: &Layout) {
        if self.guarded_containers().next().is_none() {
            return;
        }
        let protection = snapshot.value(&layout.pod(self), Knob::MemoryMin).and_then(Value::number);
        self.owner.is_protected &= protection != Some(0);
        let mut bound = std::mem::take(&mut self.owner.local_memory);
        bound.retain(|name, nodes| {
            let cgroup = self.request.container(name).map(|it| layout.container(self, it));
            let now = cgroup.and_then(|cgroup| snapshot.value(&cgroup, Knob::Mems)?.mems());
            now.is_none_or(|now| now == nodes)
        });
        self.owner.local_memory = bound;
    }

    /// Binds each pinned container whose limit fits, and returns a warning for each of the others.
    pub fn bind_memory(&mut self, machine: &Machine, mut spare: AvailableMemory) -> Vec<String> {
        let (mut bound, mut warnings) = (BTreeMap::new(), Vec::new());
        let is_local = !self.request.hints.interleaves && !spare.0.is_empty();
        for (container, grant) in self.running().filter(|_| is_local) {
            let home = machine.home_of(&grant.cpus);
            let has_choice = !home.is_empty() && home != machine.memory_nodes();
            let limit = self.memory_limit(container);
            let Some(limit) = limit.filter(|_| has_choice && grant.mems.is_empty()) else {
                continue;
            };
            let room = spare.bindable_on(machine, &home);
            if limit > room {
                warnings.push(format!(
                    "{} may use {limit} of memory, and NUMA {home:#} has {} to spare, so some may \
                     be remote",
                    self.name(),
                    Bytes(room.0 >> 20 << 20)
                ));
            } else if container.role.stays() && !has_huge_pages(container) {
                spare.promise(&home, limit);
                bound.insert(container.name.clone(), home);
            }
        }
        self.owner.local_memory = bound;
        warnings
    }
}

/// Its pages may be on any node, and a fault that finds none is fatal.
fn has_huge_pages(container: &Container) -> bool {
    container.resources.limits.iter().any(|(kind, _)| matches!(kind, Resource::HugePages(_)))
}

impl Ledger {
    /// Lifts the binding of each container that no longer runs on just those nodes, and the protection
    /// of each workload that is no longer pinned. Nothing would watch either if it came back.
    pub fn unbind_moved_memory(&mut self, machine: &Machine) {
        for Workload { grants, owner, .. } in &mut self.allocations.commands {
            owner.is_protected &= grants.values().any(Grant::is_exclusive);
            owner.local_memory.retain(|container, nodes| {
                let grant = grants.get(container).filter(|grant| grant.mems.is_empty());
                grant.is_some_and(|it| machine.home_of(&it.cpus) == *nodes)
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use cpuherd_fixtures::Hardware;
    use cpuherd_model::{MilliCpu, Settings};

    use super::*;
    use crate::{Size, StartedFrom};

    const MI: u64 = 1 << 20;

    fn on_cpus(cpus: &str, memory: Option<u64>) -> Workload {
        let size = Size { cpus: Some(MilliCpu(1000)), memory: memory.map(|mi| Bytes(mi * MI)) };
        let grant = Grant { cpus: cpus.parse().unwrap(), ..Grant::default() };
        let grants = [(Size::CONTAINER.to_owned(), grant)].into();
        Workload::new(size.command("db"), StartedFrom::Command, grants, &Settings::default())
    }

    fn two_nodes() -> (Machine, AvailableMemory) {
        let mut machine = Hardware { sockets: 2, cores: 2, ..Hardware::default() }.build();
        for cpu in &mut machine.cpus {
            cpu.numa = Some(NodeId((cpu.id.0 >= 4).into()));
        }
        machine.numa.iter_mut().for_each(|node| node.memory_bytes = Some(Bytes(3200 * MI)));
        let each = [(NodeId(0), Bytes(500 * MI)), (NodeId(1), Bytes(2000 * MI))];
        (machine, AvailableMemory(each.into()))
    }

    #[test]
    fn memory_is_bound_only_where_the_whole_limit_fits() {
        let (machine, spare) = two_nodes();
        let cases = [
            ("it fits", "4", Some(1000), "1", false),
            ("the node is too full", "2", Some(1000), "", true),
            ("it just leaves the margin", "2", Some(236), "0", false),
            ("it would use the margin", "2", Some(237), "", true),
            ("it has no limit", "4", None, "", false),
            ("every node is local", "2,4", Some(3000), "", false),
            ("it is in the shared pool", "", Some(100), "", false),
        ];
        for (why, cpus, limit, nodes, warns) in cases {
            let mut workload = on_cpus(cpus, limit);
            let warnings = workload.bind_memory(&machine, spare.clone());
            let (container, grant) = workload.running().next().unwrap();
            assert_eq!(workload.mems_of(container, grant).to_string(), nodes, "{why}");
            assert_eq!(warnings.len(), usize::from(warns), "{why}");
        }
    }

    #[test]
    fn a_binding_is_lifted_while_the_node_still_has_its_margin() {
        let (machine, spare) = two_nodes();
        let sustains = |mi| spare.sustains(&machine, &"0".parse().unwrap(), Bytes(mi * MI));
        assert!(sustains(299) && !sustains(300));
    }

    #[test]
    fn memory_is_protected_only_where_others_can_spare_it() {
        let (machine, spare) = two_nodes();
        let cases = [
            ("4", Some(1700), true),
            ("4", Some(1900), false),
            ("2", Some(400), false),
            ("4", None, false),
            ("", Some(100), false),
        ];
        for (cpus, limit, is_protected) in cases {
            let mut workload = on_cpus(cpus, limit);
            workload.protect_memory(&machine, &spare);
            assert_eq!(workload.owner.is_protected, is_protected, "{cpus} {limit:?}");
        }
    }

    #[test]
    fn a_move_to_another_node_lifts_the_binding() {
        let (machine, spare) = two_nodes();
        for (cpus, stays) in [("5", true), ("2", false), ("2,4", false), ("", false)] {
            let mut workload = on_cpus("4", Some(100));
            workload.bind_memory(&machine, spare.clone());
            workload.owner.is_protected = true;
            workload.regrant(on_cpus(cpus, None).grants);
            let mut ledger = Ledger::default();
            ledger.allocations.commands.push(workload);
            ledger.unbind_moved_memory(&machine);
            let bound = &ledger.allocations.commands[0].owner.local_memory;
            assert_eq!(!bound.is_empty(), stays, "{cpus}");
            assert_eq!(ledger.allocations.commands[0].owner.is_protected, !cpus.is_empty());
        }
    }
}
