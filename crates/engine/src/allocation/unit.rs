//! What `pin` gives exclusive CPUs from the ledger, and leaves in its own cgroup.

use std::path::PathBuf;

use cpuherd_model::{MilliCpu, NodeSet, PlacementHints, Pod};
use serde::{Deserialize, Serialize};

use crate::cgroup::{CgroupPath, Layout};
use crate::isolation::{ThreadId, is_aux_cpuset};
use crate::kubernetes::KUBELETS_TOPS;
use crate::{Allocation, Grants, Ledger, Owner, OwnerId, Size};

/// No pod's namespace has a slash, so placement never takes a unit for a pod of the same name.
pub(crate) const UNIT_NAMESPACE: &str = "systemd/";

/// A systemd unit, a container or any other cgroup. Its request has one container.
pub type PinnedUnit = Allocation<UnitOwner>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnitOwner {
    /// From the cgroup root.
    pub cgroup: CgroupPath,
    pub kind: PinKind,
}

/// What was pinned, which decides how long the pin lasts unless it is unpinned.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum PinKind {
    /// A service or a slice: as long as systemd knows it, running or not.
    #[default]
    Unit,
    /// As long as it has a process.
    Scope,
    /// As long as it exists.
    Cgroup,
    /// As long as its engine keeps this folder for it, running or not.
    Container(PathBuf),
    /// One that has its cgroup to itself: as long as it lives.
    Process(ThreadId),
}

impl PinnedUnit {
    /// A service or a slice that has not been placed yet.
    pub fn new(cgroup: CgroupPath, cpus: u32, hints: PlacementHints) -> Self {
        let name = cgroup.unit().to_owned();
        Self::named(&name, UnitOwner { cgroup, kind: PinKind::Unit }, cpus, hints)
    }

    pub fn named(name: &str, owner: UnitOwner, cpus: u32, hints: PlacementHints) -> Self {
        let size = Size { cpus: Some(MilliCpu::from_cpus(cpus as usize)), memory: None };
        let request = Pod {
            namespace: UNIT_NAMESPACE.to_owned(),
            hints: PlacementHints { exclusive: true, prefers_whole_cores: true, ..hints },
            ..size.command(name)
        };
        Self { request, grants: Grants::new(), owner }
    }

    pub fn name(&self) -> &str {
        &self.request.name
    }

    /// Whether the two differ at most in their size, their isolation and what they only prefer.
    pub fn wants_the_place_of(&self, other: &Self) -> bool {
        let place = |unit: &Self| PlacementHints {
            isolation: None,
            default_isolation: None,
            prefers_whole_cores: true,
            preferred_nodes: NodeSet::new(),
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

    /// What speaks against pinning something in `cgroup`, or with `is_whole` the cgroup itself.
    pub fn why_not_pin(
        &self,
        cgroup: &CgroupPath,
        layout: &Layout,
        is_whole: bool,
    ) -> Option<String> {
        let tops = KUBELETS_TOPS.into_iter().chain(self.kubepods().map(CgroupPath::as_str));
        let mut tops =
            tops.filter_map(|top| top.trim_start_matches('/').to_owned().try_into().ok());
        let overlaps =
            |other: &CgroupPath| cgroup.is_within(other) || (is_whole && other.is_within(cgroup));
        // Pinning the same cgroup again only changes that pin.
        let mut others =
            self.allocations.units.iter().filter(|it| !is_whole || it.owner.cgroup != *cgroup);
        if is_whole && matches!(cgroup.as_str(), "" | "init.scope") {
            Some("all else would inherit its CPUs".to_owned())
        } else if overlaps(&layout.top())
            || (is_whole && is_aux_cpuset(cgroup.as_str()))
            || cgroup.as_str().starts_with(".cpuherd")
        {
            Some("that is cpuherd's own; `cpuherd resize` changes a workload's CPUs".to_owned())
        } else if tops.any(|top| overlaps(&top)) {
            Some("that is the kubelet's; `cpuherd daemon --nri` pins pods".to_owned())
        } else {
            let other = others.find(|other| overlaps(&other.owner.cgroup))?;
            Some(format!("it overlaps {}, which is pinned; unpin that first", other.name()))
        }
    }
}
