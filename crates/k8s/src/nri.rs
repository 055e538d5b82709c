//! What the runtime tells a plugin, and what a plugin can ask of it.

use std::collections::BTreeMap;

use cpuherd_model::{Bytes, ContainerId, CpuSet, Micros, NodeSet, PodUid, SandboxId, Shares};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RuntimeInfo {
    pub name: String,
    pub version: String,
}

impl RuntimeInfo {
    /// Whether it finishes the calls that are under way before it synchronizes a plugin, so that no
    /// container slips by. It begins no other meanwhile, and a graceful stop is such a call.
    pub fn is_fenced(&self) -> bool {
        let parts = self.version.trim_start_matches('v').split(|c: char| !c.is_ascii_digit());
        let version: Vec<u32> = parts.take(3).map_while(|part| part.parse().ok()).collect();
        let first = if version.first() == Some(&1) { [1, 7, 26] } else { [2, 0, 3] };
        // 2.0 gives the end of its Go module's path for its name.
        matches!(&*self.name, "containerd" | "v2") && version.len() == 3 && version[..] >= first[..]
    }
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
    /// Each page size with its limit. Empty if the runtime leaves hugetlb limits out, as
    /// containerd 1.7 does by default.
    pub huge_pages: Vec<(Bytes, Bytes)>,
    /// Empty if unset, or not a plain list.
    pub cpus: CpuSet,
    pub mems: NodeSet,
}

impl Resources {
    /// Takes in an update as the runtime does: what it leaves out stays as it is.
    pub fn update(&mut self, new: &Self) {
        (self.shares, self.quota) = (new.shares.or(self.shares), new.quota.or(self.quota));
        (self.period, self.memory) = (new.period.or(self.period), new.memory.or(self.memory));
        if !new.cpus.is_empty() {
            self.cpus = new.cpus.clone();
        }
        if !new.mems.is_empty() {
            self.mems = new.mems.clone();
        }
    }
}

/// A pod. All of it is empty in an event for a container whose pod the runtime has forgotten.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sandbox {
    pub id: SandboxId,
    pub uid: PodUid,
    pub name: String,
    pub namespace: String,
    pub annotations: BTreeMap<String, String>,
    pub cgroup_parent: String,
    /// The total of its containers.
    pub resources: Resources,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ContainerState {
    #[default]
    Unknown,
    Created,
    Paused,
    Running,
    Stopped,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Container {
    pub id: ContainerId,
    pub sandbox_id: SandboxId,
    pub name: String,
    pub state: ContainerState,
    pub resources: Resources,
    /// Character and block devices. A privileged container has all of the host's.
    pub devices: Vec<Device>,
}

impl Container {
    pub fn has_begun(&self) -> bool {
        matches!(self.state, ContainerState::Running | ContainerState::Paused)
    }

    /// Changes its spec as the runtime does.
    pub fn adjust(&mut self, adjustment: &Adjustment) {
        let Adjustment { cpus, mems, quota, .. } = adjustment.clone();
        self.resources.update(&Resources { cpus, mems, ..Resources::default() });
        match quota {
            Some(QuotaChange::Lifted) => self.resources.quota = None,
            Some(QuotaChange::PerPeriod(quota)) => self.resources.quota = Some(quota),
            None => {}
        }
    }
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
pub enum Call {
    RunPod(Sandbox),
    StopPod(Sandbox),
    RemovePod(Sandbox),
    Create(Sandbox, Container),
    /// CRI-O starts it even if this is refused.
    Start(Sandbox, Container),
    /// It can come after the `Stop` of a container that ends at once.
    Started(Sandbox, Container),
    /// The container as it is, and the resources that it is about to get.
    Update(Sandbox, Container, Resources),
    Updated(Sandbox, Container),
    /// Also sent when a container exits by itself, or its creation fails.
    Stop(Sandbox, Container),
    Remove(Sandbox, Container),
}

impl Call {
    /// A stable word for metrics.
    pub fn name(&self) -> &'static str {
        match self {
            Self::RunPod(_) => "run-pod",
            Self::StopPod(_) => "stop-pod",
            Self::RemovePod(_) => "remove-pod",
            Self::Create(..) => "create",
            Self::Start(..) => "start",
            Self::Started(..) => "started",
            Self::Update(..) => "update",
            Self::Updated(..) => "updated",
            Self::Stop(..) => "stop",
            Self::Remove(..) => "remove",
        }
    }
}

/// An error fails the runtime's call, and the kubelet shows it as an event of the pod.
pub type Answer = Result<Adjustment, String>;

/// A change to a container's spec. Empty sets and `None` mean unchanged.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Adjustment {
    pub cpus: CpuSet,
    pub mems: NodeSet,
    pub quota: Option<QuotaChange>,
    /// Only at creation. Each replaces a variable of that name that the pod set itself.
    pub env: Vec<(String, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QuotaChange {
    Lifted,
    PerPeriod(Micros),
}

/// The runtime's pods, and its containers that have not exited.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RuntimeState {
    pub runtime: RuntimeInfo,
    pub pods: Vec<Sandbox>,
    pub containers: Vec<Container>,
}
