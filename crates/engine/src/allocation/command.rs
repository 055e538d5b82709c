//! What `run` has started, as the ledger records it.

use std::collections::BTreeMap;

use cpuherd_model::{Bytes, CpuSet, Launch, NodeSet, Pod, QosClass, Settings};
use serde::{Deserialize, Serialize};

use crate::cgroup::{CgroupPath, Nested};
use crate::isolation::ThreadId;
use crate::{Allocation, Grants, Owner, OwnerId};

/// Leaves room, within the 255 bytes of a file or unit name, for what goes around it.
const LONGEST_NAME: usize = 200;

pub type Workload = Allocation<CommandOwner>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommandOwner {
    pub origin: StartedFrom,
    /// Fixed at admission, since a cgroup cannot move.
    pub level: QosCgroup,
    pub grace_seconds: u64,
    /// Marks the request that admitted it, so that a repeat of that request admits nothing more.
    pub ticket: Option<Ticket>,
    /// Read back from its cgroups, which do not tell all that its manifest said.
    pub rebuilt: bool,
    /// `reset` unpinned it for good. It keeps its limits.
    pub let_go: bool,
    /// Cpusets that its containers made for themselves, on cgroup v1.
    pub nested: BTreeMap<CgroupPath, Nested>,
    pub caller: CallerLimits,
    /// While its CPUs are among these, masks isolate it and no partition is tried.
    pub cpus_without_partition: CpuSet,
    /// The nodes that containers are bound to for now, by container. See [`crate::AvailableMemory`].
    pub local_memory: BTreeMap<String, NodeSet>,
    /// Its memory is in `memory.min`, for as long as others have enough.
    pub is_protected: bool,
    pub adopted: Option<Adopted>,
}

/// A process that `pin` has moved into a workload, and what it had before.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Adopted {
    pub process: ThreadId,
    /// By hierarchy, as `/proc` names them.
    pub cgroups: BTreeMap<String, String>,
    /// Of the threads that had their own.
    pub affinities: Vec<(ThreadId, CpuSet)>,
}

/// The limits of the cgroups that a foreground `run` was started in. Its workload leaves those
/// cgroups, and must not get more for that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallerLimits {
    pub memory: Option<Bytes>,
    pub tasks: Option<u64>,
}

impl CallerLimits {
    /// `None` means no limit.
    pub fn cap_memory(self, asked: Option<Bytes>) -> Option<Bytes> {
        asked.into_iter().chain(self.memory).min()
    }

    pub fn cap_tasks(self, asked: Option<u64>) -> Option<u64> {
        asked.into_iter().chain(self.tasks).min()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StartedFrom {
    /// `run -- COMMAND`: one container, sized by flags.
    Command,
    /// `run -f FILE`.
    Manifest,
}

/// A number that no other request of this boot has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket(pub u64);

/// The cgroup that a workload sits in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum QosCgroup {
    Top,
    Burstable,
    BestEffort,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} cannot name a workload or a container; use up to {LONGEST_NAME} letters, digits, \
     '-', '_' and '.', starting with a letter or a digit"
)]
pub struct BadName(String);

/// Names become parts of cgroup, unit and file names, so only those that need no escaping pass.
pub fn check_name(name: &str) -> Result<(), BadName> {
    let sound = name.len() <= LONGEST_NAME
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    if sound { Ok(()) } else { Err(BadName(name.to_owned())) }
}

impl QosCgroup {
    pub const ALL: [Self; 3] = [Self::Top, Self::Burstable, Self::BestEffort];

    /// A pinned command sits beside the Guaranteed pods whatever its class, so that the lower
    /// levels hold only shared containers and one write moves them all.
    fn of(pod: &Pod, settings: &Settings) -> Self {
        match pod.qos_class() {
            _ if !settings.cgroups_per_qos || pod.hints.exclusive => Self::Top,
            QosClass::Guaranteed => Self::Top,
            QosClass::Burstable => Self::Burstable,
            QosClass::BestEffort => Self::BestEffort,
        }
    }
}

impl Workload {
    pub fn new(request: Pod, origin: StartedFrom, grants: Grants, settings: &Settings) -> Self {
        let owner = CommandOwner {
            level: QosCgroup::of(&request, settings),
            origin,
            grace_seconds: Launch::DEFAULT_GRACE.as_secs(),
            ticket: None,
            rebuilt: false,
            let_go: false,
            nested: BTreeMap::new(),
            caller: CallerLimits::default(),
            cpus_without_partition: CpuSet::new(),
            local_memory: BTreeMap::new(),
            is_protected: false,
            adopted: None,
        };
        Self { request, grants, owner }
    }

    pub fn name(&self) -> &str {
        &self.request.name
    }

    pub fn check_names(&self) -> Result<(), BadName> {
        check_name(self.name())?;
        self.request.containers.iter().try_for_each(|container| check_name(&container.name))
    }
}

impl Owner for CommandOwner {
    fn id(&self, request: &Pod) -> OwnerId {
        OwnerId::Command(request.name.clone())
    }

    fn is_unpinned(&self) -> bool {
        self.let_go
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_its_folder_or_be_read_as_anything_else() {
        let too_long = "a".repeat(LONGEST_NAME + 1);
        for name in
            ["", "..", "../a", "a/b", ".a", "-a", "a b", "a\n", "a%i", "a@b", "é", &too_long]
        {
            assert!(check_name(name).is_err(), "{name:?}");
        }
        for name in ["db", "0", "my_db-2.1", "tasks", "cpu.max"] {
            assert_eq!(check_name(name), Ok(()));
        }
    }
}
