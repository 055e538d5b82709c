//! The running containers to which a kubelet has given CPUs of their own.

use cpuherd_model::CpuSet;

use crate::NodeEvidence;
use crate::case::Case;
use crate::containers::Container;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pinned {
    /// `namespace/pod/container`, where the node tells.
    pub name: String,
    pub cpus: CpuSet,
    pub cgroup: String,
}

/// Every running container's name and cgroup, pinned or not.
pub fn container_cgroups(node: &NodeEvidence) -> Vec<(String, String)> {
    Case::new(node).containers().map(|one| (one.to_string(), one.path.to_owned())).collect()
}

/// By the checkpoint, or by its cpuset for a container that cannot be found in it.
pub fn pinned(node: &NodeEvidence) -> Vec<Pinned> {
    let case = Case::new(node);
    let pinned = |one: &Container| {
        let mut entries = case.cpu_file.iter().flat_map(|file| &file.state.pins);
        let entry = entries.find_map(|(owner, cpus)| one.is(owner).then_some(cpus));
        let cpus = entry.or(one.pin.as_ref())?.clone();
        Some(Pinned { name: one.to_string(), cpus, cgroup: one.path.to_owned() })
    };
    case.containers().filter_map(pinned).collect()
}
