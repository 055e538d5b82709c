//! systemd units that hold exclusive CPUs from the ledger, and stay in their own cgroups.

use cpuherd_model::{CpuSet, MilliCpu, PlacementHints, Pod};
use serde::{Deserialize, Serialize};

use crate::cgroup::CgroupPath;
use crate::{Grants, Ledger, Owner, OwnerId, OwnerKind, Size};

/// No pod's namespace has a slash, so placement never takes a unit for a pod of the same name.
pub(crate) const NAMESPACE: &str = "systemd/";

/// It keeps its CPUs while it is stopped, until it is unpinned or systemd no longer knows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PinnedUnit {
    /// Where systemd puts it, from the cgroup root.
    pub cgroup: CgroupPath,
    /// Its claim, as placement sees it: one container, under the unit's name.
    pub pod: Pod,
    pub grants: Grants,
}

impl PinnedUnit {
    /// One that has not been placed yet.
    pub fn new(cgroup: CgroupPath, cpus: u32, hints: PlacementHints) -> Self {
        let size = Size { cpus: Some(MilliCpu::from_cpus(cpus as usize)), memory: None };
        let pod = Pod {
            namespace: NAMESPACE.to_owned(),
            hints: PlacementHints { exclusive: true, ..hints },
            ..size.command(cgroup.unit())
        };
        Self { cgroup, pod, grants: Grants::new() }
    }

    pub fn name(&self) -> &str {
        &self.pod.name
    }

    /// None while it is degraded.
    pub fn cpus(&self) -> CpuSet {
        self.grants.values().map(|grant| &grant.cpus).collect()
    }

    /// Whether the two differ at most in their size and their isolation.
    pub fn wants_the_place_of(&self, other: &Self) -> bool {
        let place = |unit: &Self| PlacementHints {
            isolation: None,
            default_isolation: None,
            ..unit.pod.hints.clone()
        };
        place(self) == place(other)
    }
}

impl Owner for PinnedUnit {
    fn id(&self) -> OwnerId {
        OwnerKind::Unit.named(self.name())
    }

    fn request(&self) -> &Pod {
        &self.pod
    }

    fn grants(&self) -> &Grants {
        &self.grants
    }

    fn grants_mut(&mut self) -> &mut Grants {
        &mut self.grants
    }
}

impl Ledger {
    pub fn unit(&self, name: &str) -> Option<&PinnedUnit> {
        self.units.iter().find(|unit| unit.name() == name)
    }
}
