//! What the runtime tells a plugin, and what a plugin can ask of it.

use std::collections::BTreeMap;

use cpuherd_model::{Bytes, CpuSet, Micros, NodeSet, Shares};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Runtime {
    pub name: String,
    pub version: String,
}

/// As the runtime has them on record, which need not be what the cgroup holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Resources {
    pub shares: Option<Shares>,
    /// `None` if unset or lifted.
    pub quota: Option<Micros>,
    pub period: Option<Micros>,
    /// The limit.
    pub memory: Option<Bytes>,
    /// Each page size with its limit, less those whose limit is zero.
    pub huge_pages: Vec<(Bytes, Bytes)>,
    /// Empty if unset, or not a plain list.
    pub cpus: CpuSet,
    pub mems: NodeSet,
}

/// A pod. All of it is empty in an event for a container whose pod the runtime has forgotten.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sandbox {
    pub id: String,
    pub uid: String,
    pub name: String,
    pub namespace: String,
    pub annotations: BTreeMap<String, String>,
    pub cgroup_parent: String,
    /// The total of its containers.
    pub resources: Resources,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Unknown,
    Created,
    Paused,
    Running,
    Stopped,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Container {
    pub id: String,
    pub sandbox_id: String,
    pub name: String,
    pub state: State,
    pub resources: Resources,
    /// Character and block devices. A privileged container has all of the host's.
    pub devices: Vec<Device>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Device {
    /// Inside the container.
    pub path: String,
    pub is_char: bool,
    pub major: u32,
    pub minor: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    RunPod(Sandbox),
    StopPod(Sandbox),
    RemovePod(Sandbox),
    Create(Sandbox, Container),
    Start(Sandbox, Container),
    Started(Sandbox, Container),
    /// The container as it is, and the resources that it is about to get.
    Update(Sandbox, Container, Resources),
    Updated(Sandbox, Container),
    /// Also sent when a container exits by itself, or its creation fails.
    Stop(Sandbox, Container),
    Remove(Sandbox, Container),
}

/// Empty sets and `None` mean unchanged.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Change {
    pub cpus: CpuSet,
    pub mems: NodeSet,
    pub quota: Option<Quota>,
    /// Only at creation. Each replaces a variable of that name that the pod set itself.
    pub env: Vec<(String, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quota {
    Lifted,
    PerPeriod(Micros),
}

/// The runtime's pods, and its containers that have not exited.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Census {
    pub runtime: Runtime,
    pub pods: Vec<Sandbox>,
    pub containers: Vec<Container>,
}
