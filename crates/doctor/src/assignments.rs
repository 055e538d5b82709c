//! What a kubelet has assigned on a node: each pod's CPUs and memory, the shared pool and the
//! reserved CPUs.
//!
//! An intact checkpoint is believed, and the containers' cpusets stand in for one that is not.
//! What neither tells is `None`.

use std::collections::BTreeMap;

use cpuherd_kubelet::checkpoint::{Block, CpuState, EntryOwner};
use cpuherd_model::{CpuSet, Machine, QosClass, Requirements};

use crate::NodeEvidence;
use crate::case::Case;
use crate::case::records::recorded;
use crate::containers::Container;
use crate::node::{Cgroup, StateFiles};

#[derive(Clone, Debug)]
pub struct Assignments {
    /// Those that run or that a checkpoint lists, in order of name.
    pub pods: Vec<AssignedPod>,
    pub shared_cpus: Option<CpuSet>,
    pub reserved_cpus: Option<CpuSet>,
    /// Whether the static CPU policy is in force.
    pub is_static: Option<bool>,
}

#[derive(Clone, Debug)]
pub struct AssignedPod {
    /// As the kubelet knows it: for a static pod, not that of its mirror.
    pub uid: String,
    /// The namespace and the name, where the node tells.
    pub name: Option<(String, String)>,
    pub qos: QosClass,
    /// By name, or by id where the node does not tell the name.
    pub containers: BTreeMap<String, AssignedContainer>,
}

#[derive(Clone, Debug, Default)]
pub struct AssignedContainer {
    /// Empty in the shared pool.
    pub cpus: CpuSet,
    /// What the Static memory policy has booked for it.
    pub memory: Vec<Block>,
    /// What the kubelet recorded of its spec, which it does from 1.33 on.
    pub resources: Option<Requirements>,
    /// Its CPU request, if that is a whole number that its limit equals.
    pub whole_cpus: Option<usize>,
    /// The path and the values of its cgroup, if it was seen running.
    pub cgroup: Option<(String, Cgroup)>,
    /// The cgroups show that it does not run. The kubelet keeps its CPUs until the pod is deleted.
    pub has_stopped: bool,
}

impl AssignedPod {
    /// `NAMESPACE/NAME`, or else its UID.
    pub fn title(&self) -> String {
        self.name.as_ref().map_or_else(
            || format!("pod {}", self.uid),
            |(namespace, name)| format!("{namespace}/{name}"),
        )
    }
}

impl Assignments {
    pub fn of(node: &NodeEvidence) -> Self {
        // A kubelet that runs may have been started with other flags than its unit has now.
        let configuration = node.running.clone().or_else(|| node.configuration.clone());
        let node = NodeEvidence { configuration, ..node.clone() };
        let case = Case::new(&node);
        let checkpoint = case.cpu_file.as_ref().filter(|file| file.is_intact());
        let checkpoint = checkpoint.map(|file| &file.state);
        let pods = pods(&case, checkpoint);
        let pinned = exclusive_cpus(&pods);
        let by_settings = case.trusts("cpuManagerPolicy").then(|| case.is_static());
        let is_static = checkpoint.map(|state| state.policy == "static").or(by_settings);
        let reserved_cpus = case.machine_for_cpus().map(|_| case.reserved.clone());
        let shared_cpus = match checkpoint.filter(|_| is_static == Some(true)) {
            Some(state) => Some(state.shared.clone()),
            None if is_static == Some(false) && pinned.is_empty() => {
                node.machine.as_ref().map(Machine::usable_cpus)
            }
            None => pool_by_cgroups(&case, &pinned),
        };
        Self { pods, shared_cpus, reserved_cpus, is_static }
    }

    pub fn exclusive_cpus(&self) -> CpuSet {
        exclusive_cpus(&self.pods)
    }
}

fn exclusive_cpus(pods: &[AssignedPod]) -> CpuSet {
    pods.iter().flat_map(|pod| pod.containers.values()).map(|one| &one.cpus).collect()
}

/// Where the containers without a pin run. Sandboxes, which have no name, are given no cpuset.
fn pool_by_cgroups(case: &Case, pinned: &CpuSet) -> Option<CpuSet> {
    let sharers = case.containers().filter(|one| one.name.is_some() && one.pin.is_none());
    let cpus: CpuSet = sharers.filter_map(Container::cpus).collect();
    Some(&cpus - pinned).filter(|pool| !pool.is_empty())
}

fn pods(case: &Case, checkpoint: Option<&CpuState>) -> Vec<AssignedPod> {
    let mut pods = Pods::default();
    let pins = || checkpoint.into_iter().flat_map(|state| &state.pins);
    for one in case.containers() {
        let entry = pins().find(|&(owner, cpus)| {
            let is_its_pod = owner.pod_uid() == Some(&one.pod_uid);
            one.is(owner) || (is_its_pod && one.name.is_none() && one.pin.as_ref() == Some(cpus))
        });
        let cpus = entry.map(|(_, cpus)| cpus).or(one.pin.as_ref());
        let name = match (one.name, entry) {
            (Some(name), _) => &name.container,
            (None, Some((EntryOwner::Named { container, .. }, _))) => container,
            (None, _) if cpus.is_some() => one.id.get(..12).unwrap_or(one.id),
            (None, _) => continue,
        };
        let pod = pods.pod(&one.pod_uid);
        pod.qos = one.qos;
        if let Some(name) = one.name {
            pod.name = Some((name.namespace.clone(), name.pod.clone()));
        }
        let container = AssignedContainer {
            cpus: cpus.cloned().unwrap_or_default(),
            whole_cpus: one.whole_cpus(),
            cgroup: Some((one.path.to_owned(), one.cgroup.clone())),
            ..AssignedContainer::default()
        };
        pod.containers.insert(name.to_owned(), container);
    }
    for (owner, cpus) in pins() {
        let is_entered =
            matches!(owner, EntryOwner::Id(_)) && case.containers().any(|it| it.is(owner));
        if !is_entered {
            pods.container(case, owner).cpus = cpus.clone();
        }
    }
    let memory = case.memory_file.iter().filter(|file| file.is_intact());
    for (owner, blocks) in memory.flat_map(|file| &file.state.blocks) {
        pods.container(case, owner).memory.clone_from(blocks);
    }
    for (uid, mut record) in recorded(case.node, StateFiles::ALLOCATED) {
        for (name, one) in pods.0.get_mut(&uid).into_iter().flat_map(|pod| &mut pod.containers) {
            one.resources = record.containers.remove(name);
        }
    }
    let mut pods: Vec<_> = pods.0.into_values().collect();
    pods.sort_by_cached_key(AssignedPod::title);
    pods
}

/// By UID.
#[derive(Default)]
struct Pods(BTreeMap<String, AssignedPod>);

impl Pods {
    /// The checkpoints list only Guaranteed pods.
    fn pod(&mut self, uid: &str) -> &mut AssignedPod {
        self.0.entry(uid.to_owned()).or_insert_with(|| AssignedPod {
            uid: uid.to_owned(),
            name: None,
            qos: QosClass::Guaranteed,
            containers: BTreeMap::new(),
        })
    }

    fn container(&mut self, case: &Case, owner: &EntryOwner) -> &mut AssignedContainer {
        let (uid, name) = match owner {
            EntryOwner::Named { pod_uid, container } => (pod_uid, container),
            EntryOwner::Id(id) => (id, id),
        };
        self.pod(uid).containers.entry(name.clone()).or_insert_with(|| AssignedContainer {
            has_stopped: !case.may_be_running(owner),
            ..AssignedContainer::default()
        })
    }
}
