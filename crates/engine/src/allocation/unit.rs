//! systemd units that hold exclusive CPUs from the ledger, and stay in their own cgroups.

use cpuherd_model::{MilliCpu, PlacementHints, Pod};
use serde::{Deserialize, Serialize};

use crate::cgroup::CgroupPath;
use crate::{Allocation, Grants, Ledger, Owner, OwnerId, Size};

/// No pod's namespace has a slash, so placement never takes a unit for a pod of the same name.
pub(crate) const UNIT_NAMESPACE: &str = "systemd/";

/// It keeps its CPUs while it is stopped, until it is unpinned or systemd no longer knows it. Its
/// request has one container, under the unit's name.
pub type PinnedUnit = Allocation<UnitOwner>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnitOwner {
    /// Where systemd puts it, from the cgroup root.
    pub cgroup: CgroupPath,
}

impl PinnedUnit {
    /// One that has not been placed yet.
    pub fn new(cgroup: CgroupPath, cpus: u32, hints: PlacementHints) -> Self {
        let size = Size { cpus: Some(MilliCpu::from_cpus(cpus as usize)), memory: None };
        let request = Pod {
            namespace: UNIT_NAMESPACE.to_owned(),
            hints: PlacementHints { exclusive: true, ..hints },
            ..size.command(cgroup.unit())
        };
        Self { request, grants: Grants::new(), owner: UnitOwner { cgroup } }
    }

    pub fn name(&self) -> &str {
        &self.request.name
    }

    /// Whether the two differ at most in their size and their isolation.
    pub fn wants_the_place_of(&self, other: &Self) -> bool {
        let place = |unit: &Self| PlacementHints {
            isolation: None,
            default_isolation: None,
            ..unit.request.hints.clone()
        };
        place(self) == place(other)
    }
}

impl Owner for UnitOwner {
    fn id(&self, request: &Pod) -> OwnerId {
        OwnerId::Unit(request.name.clone())
    }

    fn host_cgroup(&self) -> Option<&CgroupPath> {
        Some(&self.cgroup)
    }
}

impl Ledger {
    pub fn unit(&self, name: &str) -> Option<&PinnedUnit> {
        self.allocations.units.iter().find(|unit| unit.name() == name)
    }
}
