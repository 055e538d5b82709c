//! The record of intent: who holds what, under which settings, and what must be put back.
//!
//! The serde form is the state file, so a field may be added but never renamed or removed.

use std::borrow::Cow;
use std::fmt;
use std::path::PathBuf;

use cpuherd_model::{Cpu, CpuSet, Machine, Pod, Settings};
use serde::{Deserialize, Serialize};

use crate::cgroup::{Borrowed, Controllers};
use crate::kubernetes::Kubernetes;
use crate::{Grant, Grants, Native, PinnedUnit, Placement, Workload, exclusive_cpus, isolation};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ledger {
    pub settings: Settings,
    /// Where the settings came from: `None` for the defaults.
    pub settings_file: Option<PathBuf>,
    /// Remembered so that a reservation by amount does not wander.
    pub reserved_cpus: CpuSet,
    /// Where each exclusive CPU is. The kernel stops telling once it is offline, which is just
    /// when its owner needs the nearest other.
    #[serde(default)]
    pub places: Vec<Cpu>,
    /// Oldest first, which is who wins when CPUs become scarce.
    pub workloads: Vec<Workload>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub units: Vec<PinnedUnit>,
    /// The kubelet's pods, where cpuherd is or was the runtime's plugin.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubernetes: Option<Kubernetes>,
    /// Values changed outside cpuherd's own cgroups.
    pub borrowed: Vec<Borrowed>,
    /// Other people's masks, narrowed to keep them off exclusive CPUs.
    #[serde(default, skip_serializing_if = "isolation::Record::is_empty")]
    pub isolation: isolation::Record,
    /// The controllers that cpuherd enabled in the cgroup root.
    pub handed_down: Controllers,
    /// A digest of the settings and the hardware under which the shared workloads' own cgroups
    /// were last found right. While it matches, a `run` does not read them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub found_right: Option<u64>,
}

/// A running container whose grant has changed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Move {
    pub workload: String,
    pub container: String,
    pub from: Grant,
    pub to: Grant,
}

impl fmt::Display for Move {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = |grant: &Grant| {
            let cpus = if grant.is_exclusive() {
                format!("{:#}", grant.cpus)
            } else {
                "the shared pool".to_owned()
            };
            if grant.mems.is_empty() { cpus } else { format!("{cpus} and memory {:#}", grant.mems) }
        };
        write!(
            f,
            "{}/{} moves from {} to {}",
            self.workload,
            self.container,
            place(&self.from),
            place(&self.to)
        )
    }
}

impl Workload {
    /// Replaces the grants, and says which containers that moves.
    pub fn regrant(&mut self, grants: Grants) -> Vec<Move> {
        self.holder().regrant(grants)
    }

    fn holder(&mut self) -> Holder<'_> {
        let (pod, grants) = (&self.pod, &mut self.grants);
        Holder { name: pod.name.clone(), pod, grants, is_let_go: self.let_go, is_real: true }
    }
}

/// A workload, a unit or a pod, as placement sees it.
struct Holder<'a> {
    name: String,
    pod: &'a Pod,
    grants: &'a mut Grants,
    is_let_go: bool,
    /// Otherwise it is only observed, and new grants move nothing.
    is_real: bool,
}

impl Holder<'_> {
    fn regrant(self, mut grants: Grants) -> Vec<Move> {
        let mut moves = Vec::new();
        for (container, grant) in self.grants {
            let from = std::mem::replace(grant, grants.remove(container).unwrap_or_default());
            if self.is_real && (&from.cpus, &from.mems) != (&grant.cpus, &grant.mems) {
                let (workload, container) = (self.name.clone(), container.clone());
                moves.push(Move { workload, container, from, to: grant.clone() });
            }
        }
        moves
    }
}

impl Ledger {
    pub fn workload(&self, name: &str) -> Option<&Workload> {
        self.workloads.iter().find(|workload| workload.name() == name)
    }

    pub fn workload_mut(&mut self, name: &str) -> Option<&mut Workload> {
        self.workloads.iter_mut().find(|workload| workload.name() == name)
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
        self.workloads.is_empty()
            && self.units.is_empty()
            && self.kubernetes.is_none()
            && self.owes_no_value()
            && self.handed_down.is_empty()
    }

    /// Whether every value outside cpuherd's own cgroups is as its owner left it.
    pub(crate) fn owes_no_value(&self) -> bool {
        self.borrowed.is_empty() && self.isolation.masks.is_empty()
    }

    /// The CPUs that something is running on, and has to itself.
    pub fn exclusive_cpus(&self) -> CpuSet {
        &self.granted_cpus() - &self.lent_cpus()
    }

    /// Those, and the CPUs that are kept for containers that are not running.
    pub fn granted_cpus(&self) -> CpuSet {
        let of_pods = self.kubernetes.iter().flat_map(|record| &record.pods).map(|pod| &pod.grants);
        let grants = self.workloads.iter().map(|workload| &workload.grants).chain(of_pods);
        let grants = grants.chain(self.units.iter().map(|unit| &unit.grants));
        grants.flat_map(Grants::values).map(|grant| &grant.cpus).collect()
    }

    /// Whether settling on `machine` may give a command or a unit other CPUs than it has.
    pub fn lacks_cpus(&self, machine: &Machine) -> bool {
        let usable = &machine.usable_cpus() - &self.settings.reserved_cpus;
        let workloads = self.workloads.iter().filter(|workload| !workload.let_go);
        let units = self.units.iter().map(|unit| (&unit.pod, &unit.grants));
        workloads.map(|one| (&one.pod, &one.grants)).chain(units).any(|(pod, grants)| {
            pod.containers.iter().any(|container| {
                let entitled = exclusive_cpus(pod, container, &self.settings);
                grants.get(&container.name).is_some_and(|it| it.cpus.common(&usable) < entitled)
            })
        })
    }

    fn lent_cpus(&self) -> CpuSet {
        self.kubernetes.as_ref().map(Kubernetes::lent_cpus).unwrap_or_default()
    }

    /// The pod behind a name in a [`Move`], unless `reset` has let go of it.
    pub fn pod_named(&self, name: &str) -> Option<&Pod> {
        let mut pods = self.kubernetes.iter().flat_map(|record| &record.pods);
        let workload = self.workload(name).filter(|workload| !workload.let_go);
        workload
            .map(|one| &one.pod)
            .or_else(|| self.unit(name).map(|unit| &unit.pod))
            .or_else(|| pods.rfind(|one| one.name() == name).map(|one| &one.pod))
    }

    fn holders(&mut self) -> Vec<Holder<'_>> {
        let mut holders: Vec<_> = self.workloads.iter_mut().map(Workload::holder).collect();
        holders.extend(self.units.iter_mut().map(|PinnedUnit { pod, grants, .. }| Holder {
            name: pod.name.clone(),
            pod,
            grants,
            is_let_go: false,
            is_real: true,
        }));
        if let Some(record) = &mut self.kubernetes {
            let is_real = record.is_enforcing();
            holders.extend(record.pods.iter_mut().map(|one| Holder {
                name: one.name(),
                pod: &one.pod,
                grants: &mut one.grants,
                is_let_go: false,
                is_real,
            }));
        }
        holders
    }

    /// Fits the workloads to the machine and the settings, moving only those that have to move.
    pub fn settle(&mut self, machine: &Machine) -> (Native, Vec<Move>) {
        let machine = &*self.with_remembered_places(machine);
        if self.reserved_cpus.is_empty() && !self.workloads.is_empty() {
            // A rebuilt ledger: the reservation was most likely made on an empty node.
            self.reserved_cpus = Native::new(machine, &self.settings).reserved_cpus();
        }
        let (settings, reserved) = (self.settings.clone(), self.reserved_cpus.clone());
        let holders = self.holders();
        let held = holders.iter().filter(|holder| !holder.is_let_go);
        let running: Vec<_> = held.map(|holder| (holder.pod, &*holder.grants)).collect();
        let (mut native, grants) = Native::settle(machine, &settings, &reserved, &running);
        let mut grants = grants.into_iter();
        let moves = holders.into_iter().flat_map(|holder| {
            let settled = if holder.is_let_go { None } else { grants.next() };
            holder.regrant(settled.unwrap_or_default())
        });
        let moves = moves.collect();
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
    use crate::{Origin, Size};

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
        pod.wishes.cpus = "6".parse().unwrap();
        let grant = Grant { cpus: pod.wishes.cpus.clone(), ..Grant::default() };
        let grants = [(Size::CONTAINER.to_owned(), grant)].into();
        let mut ledger = Ledger::default();
        ledger.workloads.push(Workload::new(pod, Origin::Command, grants, &ledger.settings));
        for (is_online, is_placed) in [(true, true), (true, false), (false, false)] {
            ledger.settle(&machine(is_online, is_placed));
        }
        assert_eq!(ledger.workloads[0].exclusive_cpus().to_string(), "7");
    }
}
