//! What can be asked of a node, and its answers. These also cross the daemon's socket.

use std::path::PathBuf;

use cpuherd_engine::kubernetes::PodEvent;
use cpuherd_engine::{
    Adopted, CallerLimits, Move, PinnedUnit, Refusal, Room, Size, StartedFrom, Ticket, Workload,
};
use cpuherd_model::{CpuSet, Pid, Pod, Settings};
use serde::{Deserialize, Serialize};

use crate::{Event, Fault, Isolated};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Reclaims what has ended, follows the hardware and repairs drift. Every request does this too.
    Reconcile,
    Admit(Box<Admit>),
    /// An init container has run to its end.
    Finish {
        workload: String,
        container: String,
    },
    Resize(Resize),
    Pin(Box<PinRequest>),
    Unpin {
        unit: String,
    },
    /// Puts new settings in force.
    Configure(Box<NodeSettings>),
    /// Unpins everything and undoes every change outside cpuherd's own cgroups.
    Reset,
    /// What the container runtime has told. Only the plugin asks this, inside the daemon.
    #[serde(skip)]
    Pods(Box<PodEvent>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Admit {
    pub pod: Pod,
    pub origin: StartedFrom,
    /// The name was made up for the user, so it may take a number if it is in use.
    pub name_is_a_hint: bool,
    pub grace_seconds: u64,
    /// A sleeping process. The workload lasts while that, or any other of its processes, does.
    pub pause: Pid,
    pub ticket: Ticket,
    pub offer: Option<SettingsOffer>,
    pub caller: CallerLimits,
    /// It may take all the CPUs that someone else has chosen.
    pub force: bool,
    pub adopted: Option<Adopted>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PinRequest {
    pub unit: PinnedUnit,
    pub offer: Option<SettingsOffer>,
    /// It may take all the CPUs that someone else has chosen.
    pub force: bool,
}

/// Settings that come along with a workload. They are taken only if no running workload would
/// move, and never by a daemon, which has its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SettingsOffer {
    pub configuration: NodeSettings,
    /// The user named the file. Otherwise it does not displace one that was named.
    pub is_explicit: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resize {
    pub workload: String,
    pub container: Option<String>,
    pub size: Size,
    /// It may take all the CPUs that someone else has chosen.
    pub force: bool,
}

/// Settings that have been checked, and where they came from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeSettings {
    pub settings: Settings,
    pub file: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    pub result: Result<Outcome, Failure>,
    /// What else happened on the way.
    pub events: Vec<Event>,
}

/// What a request did, or in a dry run would do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    /// The workload that was admitted or resized.
    pub workload: Option<Workload>,
    /// The unit that was pinned.
    pub unit: Option<PinnedUnit>,
    pub isolated: Isolated,
    /// The running containers that the request moved.
    pub moves: Vec<Move>,
    /// Each change to a cgroup, in words.
    pub changes: Vec<String>,
    pub warnings: Vec<String>,
    pub shared_cpus: CpuSet,
    pub room: Vec<Room>,
    pub settings: Settings,
    /// Whether the kernel, read back, has all that the ledger calls for.
    pub is_settled: bool,
    /// How many changes the kernel has yet to take.
    pub differences: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    /// There is no room.
    #[error("{0}")]
    Refused(Box<Refusal>),
    /// The request makes no sense, such as a name that is taken.
    #[error("{0}")]
    Invalid(Fault),
    /// The node lacks a controller that the request needs.
    #[error("{0}")]
    Unfit(Fault),
    #[error(transparent)]
    Fault(#[from] Fault),
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(Box::new(refusal))
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error;

    use super::*;

    #[test]
    fn a_failure_is_not_its_own_cause_and_so_is_told_once() {
        let failure = Failure::from(Fault::new("the disk is full"));
        assert_eq!(failure.to_string(), "the disk is full");
        assert!(failure.source().is_none());
    }
}
