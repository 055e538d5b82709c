//! What an owner of CPUs holds, in one form for commands, units and pods.
//!
//! Code that does not depend on the kind of owner goes through [`Ledger::allocations`]. A new kind
//! implements [`Owner`], and joins the two lists of owners in this file.

use std::fmt;

use cpuherd_model::{Container, CpuSet, Pod};
use serde::{Deserialize, Serialize};

use crate::{Grant, Grants, Ledger};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum OwnerKind {
    #[default]
    Command,
    Unit,
    Pod,
}

/// Names are unique only within a kind: a command may be called `redis.service`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OwnerId {
    #[serde(default)]
    pub kind: OwnerKind,
    #[serde(rename = "workload")]
    pub name: String,
}

impl OwnerKind {
    pub fn named(self, name: impl Into<String>) -> OwnerId {
        OwnerId { kind: self, name: name.into() }
    }
}

impl fmt::Display for OwnerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

pub trait Owner {
    fn id(&self) -> OwnerId;

    /// What it asks for, in the form that placement takes.
    fn request(&self) -> &Pod;

    fn grants(&self) -> &Grants;

    fn grants_mut(&mut self) -> &mut Grants;

    /// Whether it is to have no grants, whatever it asks for.
    fn is_unpinned(&self) -> bool {
        false
    }

    /// A container that does not run keeps its grant, and lends the CPUs to the shared pool.
    fn is_running(&self, _container: &str) -> bool {
        true
    }

    /// Whether a container runs in the shared pool because its request was refused.
    fn was_refused(&self, _container: &str) -> bool {
        false
    }
}

#[derive(Clone, Copy)]
pub struct Allocation<'a> {
    pub owner: &'a dyn Owner,
    /// False while pods are only observed. Their grants then say what they would get.
    pub is_enforced: bool,
}

impl<'a> Allocation<'a> {
    /// The containers that run, in start order.
    pub fn running(self) -> impl Iterator<Item = (&'a Container, &'a Grant)> {
        let containers = self.owner.request().containers.iter();
        containers
            .filter(move |container| self.owner.is_running(&container.name))
            .filter_map(move |one| Some((one, self.owner.grants().get(&one.name)?)))
    }

    /// The CPUs that its running containers have to themselves.
    pub fn exclusive_cpus(self) -> CpuSet {
        self.running().filter(|_| self.is_enforced).map(|(_, grant)| &grant.cpus).collect()
    }
}

/// A running container whose grant has changed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Move {
    #[serde(flatten)]
    pub owner: OwnerId,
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
        let Self { owner, container, from, to } = self;
        write!(f, "{owner}/{container} moves from {} to {}", place(from), place(to))
    }
}

/// Replaces an owner's grants, and returns the containers that this moves.
pub fn regrant(owner: &mut dyn Owner, mut grants: Grants) -> Vec<Move> {
    let mut changed = Vec::new();
    for (container, grant) in owner.grants_mut() {
        let from = std::mem::replace(grant, grants.remove(container).unwrap_or_default());
        if (&from.cpus, &from.mems) != (&grant.cpus, &grant.mems) {
            changed.push((container.clone(), from, grant.clone()));
        }
    }
    let moved = |(container, from, to)| Move { owner: owner.id(), container, from, to };
    changed.into_iter().map(moved).collect()
}

impl Ledger {
    /// In order of priority, for when CPUs become scarce.
    pub fn allocations(&self) -> impl Iterator<Item = Allocation<'_>> {
        let enforced = |owner| Allocation { owner, is_enforced: true };
        let pods = self.kubernetes.iter().flat_map(|record| {
            record.pods.iter().map(|owner| Allocation { owner, is_enforced: record.is_enforcing() })
        });
        (self.workloads.iter().map(move |owner| enforced(owner)))
            .chain(self.units.iter().map(move |owner| enforced(owner)))
            .chain(pods)
    }

    /// In the order of [`Ledger::allocations`].
    pub(crate) fn owners_mut(&mut self) -> impl Iterator<Item = &mut dyn Owner> {
        let pods = self.kubernetes.iter_mut().flat_map(|record| &mut record.pods);
        (self.workloads.iter_mut().map(|owner| owner as &mut dyn Owner))
            .chain(self.units.iter_mut().map(|owner| owner as &mut dyn Owner))
            .chain(pods.map(|owner| owner as &mut dyn Owner))
    }

    /// Of two pods with one name, the newer.
    pub fn allocation(&self, id: &OwnerId) -> Option<Allocation<'_>> {
        self.allocations().filter(|allocation| allocation.owner.id() == *id).last()
    }
}

#[cfg(test)]
mod tests {
    use cpuherd_model::{MilliCpu, PlacementHints};

    use super::*;
    use crate::{Origin, PinnedUnit, Size, Workload};

    #[test]
    fn a_command_does_not_shadow_a_unit_of_the_same_name() {
        let mut ledger = Ledger::default();
        let pod = Size { cpus: Some(MilliCpu(500)), memory: None }.command("redis.service");
        ledger.workloads.push(Workload::new(pod, Origin::Command, Grants::new(), &ledger.settings));
        let cgroup = "system.slice/redis.service".to_owned().try_into().unwrap();
        ledger.units.push(PinnedUnit::new(cgroup, 2, PlacementHints::default()));

        let request = |kind: OwnerKind| {
            let found = ledger.allocation(&kind.named("redis.service"));
            found.map(|allocation| allocation.owner.request())
        };
        assert_eq!(request(OwnerKind::Unit), Some(&ledger.units[0].pod));
        assert_eq!(request(OwnerKind::Command), Some(&ledger.workloads[0].pod));
        assert_eq!(request(OwnerKind::Pod), None);
    }
}
