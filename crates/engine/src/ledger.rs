//! The record of intent: who holds what, under which settings, and what must be put back.

use std::borrow::Cow;
use std::path::PathBuf;

use cpuherd_model::{Cpu, CpuSet, Machine, Settings};

use crate::kubernetes::Kubernetes;
use crate::{
    Allocation, Allocations, Grant, Move, Native, Overrides, OwnerId, Placement, Workload,
    exclusive_cpus,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ledger {
    pub settings: Settings,
    /// Where the settings came from: `None` for the defaults.
    pub settings_file: Option<PathBuf>,
    pub allocations: Allocations,
    pub overrides: Overrides,
    /// What cpuherd does to the kubelet's pods, where it is or was the runtime's plugin.
    pub kubernetes: Option<Kubernetes>,
    /// Remembered so that a reservation by amount does not wander.
    pub reserved_cpus: CpuSet,
    /// The siblings that full isolation keeps idle.
    pub idle_cpus: CpuSet,
    /// Where each exclusive CPU is. The kernel stops telling once it is offline, which is just
    /// when its owner needs the nearest other.
    pub places: Vec<Cpu>,
    /// A digest of the settings and the hardware under which the shared workloads' own cgroups
    /// were last found right. While it matches, a `run` does not read them.
    pub found_right: Option<u64>,
    /// A `run` or a watcher of release 0.1.0 may still be alive. It would take a partition's CPUs
    /// for lost and move their owner, and it cannot read the record of PID 1's affinity.
    pub has_older_writers: bool,
}

impl Ledger {
    pub fn workload(&self, name: &str) -> Option<&Workload> {
        self.allocations.commands.iter().find(|workload| workload.name() == name)
    }

    pub fn workload_mut(&mut self, name: &str) -> Option<&mut Workload> {
        self.allocations.commands.iter_mut().find(|workload| workload.name() == name)
    }

    /// `stem`, or the first of `stem-2`, `stem-3`… that no workload has.
    pub fn free_name(&self, stem: &str) -> String {
        let mut name = stem.to_owned();
        let mut count = 1;
        while self.workload(&name).is_some() {
            count += 1;
            name = format!("{stem}-{count}");
        }
        name
    }

    /// Whether there is nothing to hold and nothing to put back.
    pub fn is_empty(&self) -> bool {
        self.allocations.is_empty() && self.overrides.is_empty() && self.kubernetes.is_none()
    }

    /// The allocations whose grants hold, as opposed to those of pods that are only observed.
    pub fn enforced(&self) -> impl Iterator<Item = &Allocation> {
        self.allocations.iter().filter(|allocation| allocation.owner.is_enforced(self))
    }

    /// The CPUs that something is running on, and has to itself.
    pub fn exclusive_cpus(&self) -> CpuSet {
        &self.granted_cpus() - &self.lent_cpus()
    }

    /// Those, and the CPUs that are kept for containers that are not running.
    pub fn granted_cpus(&self) -> CpuSet {
        let grants = self.allocations.iter().flat_map(|allocation| allocation.grants.values());
        grants.map(|grant| &grant.cpus).collect()
    }

    /// Whether settling on `machine` may give a command or a unit other CPUs than it has.
    pub fn lacks_cpus(&self, machine: &Machine) -> bool {
        let usable = &machine.usable_cpus() - &self.settings.reserved_cpus;
        // Pods come last, and there may be hundreds.
        let of_host =
            self.allocations.iter().take_while(|one| !matches!(one.id(), OwnerId::Pod { .. }));
        let mut placed = of_host.filter(|one| !one.owner.is_unpinned());
        placed.any(|allocation| {
            let is_short = |(container, grant): (_, &Grant)| {
                grant.cpus.common(&usable)
                    < exclusive_cpus(&allocation.request, container, &self.settings)
            };
            allocation.running().any(is_short)
        })
    }

    /// Fits the workloads to the machine and the settings, moving only those that have to move.
    pub fn settle(&mut self, machine: &Machine) -> (Native, Vec<Move>) {
        let machine = &*self.with_remembered_places(machine);
        if self.reserved_cpus.is_empty() && !self.allocations.commands.is_empty() {
            // A rebuilt ledger: the reservation was most likely made on an empty node.
            self.reserved_cpus = Native::new(machine, &self.settings).reserved_cpus();
        }
        let placed = self.allocations.iter().filter(|one| !one.owner.is_unpinned());
        let running: Vec<_> = placed.map(|one| (&one.request, &one.grants)).collect();
        let (mut native, grants) =
            Native::settle(machine, &self.settings, &self.reserved_cpus, &running);
        let are_enforced: Vec<_> =
            self.allocations.iter().map(|one| one.owner.is_enforced(self)).collect();
        let (mut grants, mut moves) = (grants.into_iter(), Vec::new());
        for (allocation, is_enforced) in self.allocations.iter_mut().zip(are_enforced) {
            let settled = if allocation.owner.is_unpinned() { None } else { grants.next() };
            let changed = allocation.regrant(settled.unwrap_or_default());
            moves.extend(changed.into_iter().filter(|_| is_enforced));
        }
        self.reserved_cpus = native.reserved_cpus();
        self.places =
            self.granted_cpus().iter().filter_map(|id| machine.cpu(id).cloned()).collect();
        native.lend(self.lent_cpus());
        (native, moves)
    }

    fn with_remembered_places<'a>(&self, machine: &'a Machine) -> Cow<'a, Machine> {
        let mut machine = Cow::Borrowed(machine);
        for place in &self.places {
            let placed = |online| Cpu { online, ..place.clone() };
            match machine.cpus.binary_search_by_key(&place.id, |cpu| cpu.id) {
                Ok(at) if tells_as_much(&machine.cpus[at], place) => {}
                // A CPU on its way down loses its topology while it is still listed as online.
                Ok(at) => machine.to_mut().cpus[at] = placed(machine.cpus[at].online),
                Err(at) => machine.to_mut().cpus.insert(at, placed(false)),
            }
        }
        machine
    }
}

fn tells_as_much(cpu: &Cpu, place: &Cpu) -> bool {
    let known = |cpu: &Cpu| [cpu.core.is_some(), cpu.l3.is_some(), cpu.numa.is_some()];
    cpu.online && known(cpu).into_iter().zip(known(place)).all(|(now, before)| now || !before)
}

#[cfg(test)]
mod tests {
    use cpuherd_model::{CoreId, CpuId, MilliCpu, NodeId, SocketId};

    use super::*;
    use crate::{Size, StartedFrom};

    /// Two nodes of two cores of two threads. CPU 6 tells where it is only if `is_placed`.
    fn machine(is_online: bool, is_placed: bool) -> Machine {
        let cpu = |id: u32| {
            let is_known = id != 6 || is_placed;
            Cpu {
                id: CpuId(id),
                core: is_known.then_some(CoreId(id / 2 % 2)),
                socket: is_known.then_some(SocketId(id / 4)),
                numa: is_known.then_some(NodeId(id / 4)),
                l3: None,
                online: id != 6 || is_online,
                core_type: None,
                isolated: false,
            }
        };
        Machine { cpus: (0..8).map(cpu).collect(), ..Machine::default() }
    }

    #[test]
    fn an_owner_gets_the_sibling_of_a_cpu_that_no_longer_tells_where_it_was() {
        let mut pod = Size { cpus: Some(MilliCpu(1000)), memory: None }.command("a");
        pod.hints.cpus = "6".parse().unwrap();
        let grant = Grant { cpus: pod.hints.cpus.clone(), ..Grant::default() };
        let grants = [(Size::CONTAINER.to_owned(), grant)].into();
        let mut ledger = Ledger::default();
        ledger.allocations.commands.push(Workload::new(
            pod,
            StartedFrom::Command,
            grants,
            &ledger.settings,
        ));
        for (is_online, is_placed) in [(true, true), (true, false), (false, false)] {
            ledger.settle(&machine(is_online, is_placed));
        }
        assert_eq!(ledger.allocations.commands[0].exclusive_cpus().to_string(), "7");
    }
}
