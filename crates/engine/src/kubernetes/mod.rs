//! The kubelet's pods, as far as they concern the ledger.
//!
//! The kubelet and the runtime make these cgroups and keep their limits. cpuherd decides only their
//! cpusets, and lifts the quotas of exclusive CPUs. Pods that ask for no whole CPU are not entered:
//! the shared pool reaches them through the cgroups above them.

mod annotations;
mod entry;
mod memory;
mod names;
mod placing;
mod pod_event;
mod synchronize;
mod transaction;

use std::collections::{BTreeMap, BTreeSet};

use cpuherd_model::{Container, CpuSet, Micros, MilliCpu, Mode, NodeSet, Pod, QosClass, Resource};
use serde::{Deserialize, Serialize};

pub use self::annotations::Annotations;
pub use self::names::{KUBELETS_TOPS, PodCgroup, is_container, is_qos_cgroup};
pub use self::pod_event::{
    ContainerInfo, Notice, NoticeKind, PodEvent, PodInfo, is_relevant_annotation,
};
use crate::cgroup::{CgroupPath, Knob, Nested, Value};
use crate::{Grant, Grants, Owner, OwnerId, OwnerKind};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Kubernetes {
    #[serde(rename = "stance")]
    pub current_mode: CurrentMode,
    /// Why pods are only observed, in words.
    pub why_not: Option<String>,
    /// What the node's label last said, which holds while the API server cannot be asked.
    pub label: Option<Mode>,
    /// The kubelet's top-level cgroup, once a pod has shown where that is.
    pub top: Option<CgroupPath>,
    /// Oldest first.
    pub pods: Vec<ClusterPod>,
    /// Whether all that is below the pool's cgroups is known to inherit it, and so need not be
    /// read. Never on cgroup v1, where nothing inherits.
    pub inherits: bool,
    /// What a cgroup that is to inherit has been told to list. It cannot be emptied again.
    pub all_cpus: CpuSet,
    /// Cpusets that containers made for themselves, on cgroup v1.
    pub nested: BTreeMap<CgroupPath, Nested>,
}

/// What cpuherd does to pods. `Unpin` and `HandOver` turn into `Observe` once they are done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum CurrentMode {
    /// Nothing is written, and grants say what pods would get.
    #[default]
    Observe,
    Enforce,
    /// Every container gets every CPU, and its quota back.
    Unpin,
    /// A static kubelet takes over: containers stay where they are, and the cgroups above them open.
    HandOver,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterPod {
    /// As the runtime knows it: for a static pod, not that of its mirror.
    pub uid: String,
    /// Without the API server, only the containers seen so far, and none is known to be an init
    /// container.
    pub pod: Pod,
    /// Whether `pod` came from the API server.
    #[serde(default)]
    pub has_spec: bool,
    pub qos: QosClass,
    pub cgroup: CgroupPath,
    /// The runtime's id of its sandbox.
    #[serde(default)]
    pub sandbox: String,
    /// One for each container that runs, may run again or is planned for.
    pub grants: Grants,
    /// The latest run of each container, by name.
    pub instances: BTreeMap<String, Instance>,
    /// The period of its quotas. `None` if the kubelet sets none.
    pub period: Option<Micros>,
    /// Whether the pod's own quota may be lifted, and so has to be put back.
    pub is_lifted: bool,
    /// The quota that the kubelet last gave the pod's cgroup.
    pub quota: Option<Value>,
    /// See [`PodInfo::requested`].
    #[serde(default)]
    pub requested: Option<MilliCpu>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Instance {
    /// The runtime's, which is also in the name of its cgroup.
    pub id: String,
    pub is_running: bool,
    /// It had its CPUs before cpuherd entered it.
    pub is_adopted: bool,
    /// Why it runs in the shared pool although it is entitled to CPUs.
    pub refusal: Option<String>,
    /// What it held last, and gets again if that is free.
    pub last_cpus: CpuSet,
    /// Which of its quota and memory nodes may have to be put back.
    pub changed: BTreeSet<Knob>,
    /// The nodes that the kubelet's memory manager gave it, which are the ones to put back.
    #[serde(skip_serializing_if = "NodeSet::is_empty")]
    pub kubelet_mems: NodeSet,
}

impl Kubernetes {
    pub fn is_enforcing(&self) -> bool {
        self.current_mode == CurrentMode::Enforce
    }

    pub fn pod(&self, uid: &str) -> Option<&ClusterPod> {
        self.pods.iter().find(|pod| pod.uid == uid)
    }

    pub fn has_pin_within(&self, cgroup: &CgroupPath) -> bool {
        self.pods.iter().any(|pod| pod.is_pinned() && pod.cgroup.is_within(cgroup))
    }

    /// The pod in which the container `id` runs.
    pub fn pod_running(&self, id: &str) -> Option<&ClusterPod> {
        self.pods.iter().find(|pod| pod.running().any(|(_, instance, _)| instance.id == id))
    }

    /// The exclusive CPUs that a container is running on.
    fn busy_cpus(&self) -> CpuSet {
        let running = self.pods.iter().flat_map(ClusterPod::running);
        let are_real = matches!(self.current_mode, CurrentMode::Enforce | CurrentMode::HandOver);
        let pinned = running.filter(|(_, instance, _)| are_real || instance.is_adopted);
        pinned.map(|(.., grant)| &grant.cpus).collect()
    }

    /// The CPUs that are booked, and that the shared pool may use until their owner starts.
    pub(crate) fn lent_cpus(&self) -> CpuSet {
        let grants = self.pods.iter().flat_map(|pod| pod.grants.values());
        &grants.map(|grant| &grant.cpus).collect::<CpuSet>() - &self.busy_cpus()
    }
}

impl Instance {
    /// Its memory nodes when cpuherd does not bind them, given `all` of the machine's.
    pub fn original_mems<'a>(&'a self, all: &'a NodeSet) -> &'a NodeSet {
        if self.kubelet_mems.is_empty() { all } else { &self.kubelet_mems }
    }
}

impl ClusterPod {
    /// `NAMESPACE/NAME`, which no command can be called.
    pub fn name(&self) -> String {
        format!("{}/{}", self.pod.namespace, self.pod.name)
    }

    pub fn is_pinned(&self) -> bool {
        self.grants.values().any(Grant::is_exclusive)
    }

    /// The containers that run, in start order.
    pub fn running(&self) -> impl Iterator<Item = (&Container, &Instance, &Grant)> {
        self.pod.containers.iter().filter_map(|container| {
            let instance = self.instances.get(&container.name).filter(|one| one.is_running)?;
            Some((container, instance, self.grants.get(&container.name)?))
        })
    }

    /// The quota that the kubelet gives a container in the shared pool.
    pub fn quota_of(&self, container: &Container) -> Option<(Micros, Micros)> {
        let (limit, period) = self.pod.limit_of(container, &Resource::Cpu).zip(self.period)?;
        Some((limit.to_millis().to_quota(period), period))
    }
}

impl Owner for ClusterPod {
    fn id(&self) -> OwnerId {
        OwnerKind::Pod.named(self.name())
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

    fn is_running(&self, container: &str) -> bool {
        self.instances.get(container).is_some_and(|instance| instance.is_running)
    }

    fn was_refused(&self, container: &str) -> bool {
        self.instances.get(container).is_some_and(|instance| instance.refusal.is_some())
    }
}

/// Whether a container has the shared pool as well, because it requests more than its own CPUs.
pub fn is_mixed(container: &Container, grant: &Grant) -> bool {
    grant.is_exclusive()
        && container.resources.requests.cpu() > MilliCpu::from_cpus(grant.cpus.len())
}

/// The cpuset of a container that has exclusive CPUs.
pub fn pinned_cpuset(container: &Container, grant: &Grant, shared_cpus: &CpuSet) -> CpuSet {
    if is_mixed(container, grant) { &grant.cpus | shared_cpus } else { grant.cpus.clone() }
}
