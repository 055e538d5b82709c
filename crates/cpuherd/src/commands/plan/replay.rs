//! Feeds events to a placement, and records its answers. The serde forms are the command's JSON.

use std::collections::HashMap;

use cpuherd_engine::{
    Admission, Allocatable, ContainerLimits, Explanation, Grant, Pinning, Placement, Quota,
};
use cpuherd_input::{Change, PodEvent};
use cpuherd_model::{
    Bytes, Container, CpuPolicy, CpuSet, NodeSet, Pod, QosClass, ResourceList, Role, Settings,
    Shares,
};
use serde::{Serialize, Serializer};

use super::{Kind, notes};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan<'a> {
    pub placement: Kind,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kubelet_starts: Option<bool>,
    pub notes: Vec<String>,
    pub capacity: ResourceList,
    pub allocatable: ResourceList,
    #[serde(rename = "reservedCPUs")]
    pub reserved_cpus: CpuSet,
    pub steps: Vec<Step<'a>>,
    /// After the last step.
    #[serde(rename = "sharedCPUs")]
    pub shared_cpus: CpuSet,
}

#[derive(Serialize)]
pub struct Step<'a> {
    pub pod: &'a str,
    pub namespace: &'a str,
    #[serde(flatten)]
    pub action: Action<'a>,
    /// The faults that are predicted, and wishes that are not met.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    #[serde(rename = "sharedCPUs")]
    shared_cpus: CpuSet,
}

#[derive(Serialize)]
#[serde(tag = "action", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Action<'a> {
    #[serde(rename = "add")]
    Admit {
        admitted: bool,
        qos_class: QosClass,
        #[serde(serialize_with = "by_name")]
        containers: Vec<Placed<'a>>,
    },
    #[serde(rename = "add")]
    Refuse {
        admitted: bool,
        reason: String,
        message: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        explanation: Option<Box<Explanation>>,
    },
    Free,
    /// The pod is known already.
    None,
}

/// One container. Its values are the CRI's, and are left out when unset.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Placed<'a> {
    #[serde(skip)]
    pub name: &'a str,
    pub role: Role,
    pub exclusive: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<CpuSet>,
    #[serde(skip_serializing_if = "NodeSet::is_empty")]
    pub mems: NodeSet,
    cpu_shares: Shares,
    #[serde(skip_serializing_if = "Option::is_none")]
    cpu_quota: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    memory_limit: Option<Bytes>,
    oom_score_adj: i16,
    pinning: &'static str,
    #[serde(serialize_with = "as_text")]
    pub why: Pinning,
}

fn by_name<S: Serializer>(containers: &[Placed], to: S) -> Result<S::Ok, S::Error> {
    to.collect_map(containers.iter().map(|container| (container.name, container)))
}

fn as_text<S: Serializer>(why: &Pinning, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(why)
}

impl<'a> Plan<'a> {
    pub fn new(
        kind: Kind,
        Allocatable { capacity, allocatable, .. }: Allocatable,
        placement: impl Placement,
        settings: &Settings,
        events: &'a [PodEvent],
    ) -> Self {
        let memory = capacity.memory();
        let mut node = Node { kind, placement, settings, memory, known: HashMap::new() };
        Self {
            placement: kind,
            kubelet_starts: None,
            notes: Vec::new(),
            capacity,
            allocatable,
            reserved_cpus: node.placement.reserved_cpus(),
            steps: events.iter().map(|event| node.step(event)).collect(),
            shared_cpus: node.placement.shared_cpus(),
        }
    }

    pub fn refused(&self) -> usize {
        self.steps.iter().filter(|step| matches!(step.action, Action::Refuse { .. })).count()
    }

    /// Whether the node comes up and takes every pod.
    pub fn is_a_yes(&self) -> bool {
        self.kubelet_starts != Some(false) && self.refused() == 0
    }
}

struct Node<'a, 's, P> {
    kind: Kind,
    placement: P,
    settings: &'s Settings,
    memory: Bytes,
    /// Each pod that was judged and has not ended, and whether it was admitted.
    known: HashMap<(&'a str, &'a str), (&'a Pod, bool)>,
}

impl<'a, P: Placement> Node<'a, '_, P> {
    fn step(&mut self, event: &'a PodEvent) -> Step<'a> {
        let pod = &event.pod;
        let (name, namespace) = (pod.name.as_str(), pod.namespace.as_str());
        let (mut warnings, mut notes) = (Vec::new(), Vec::new());
        let action = match (event.change, self.known.get(&(namespace, name)).copied()) {
            (Change::Freed, _) => {
                if let Some((_, true)) = self.known.remove(&(namespace, name)) {
                    self.placement.release(&pod.key());
                }
                Action::Free
            }
            (Change::Modified, Some((judged, _))) => {
                if judged != pod {
                    notes.push("may be inexact: a resize in place is not predicted".to_owned());
                }
                Action::None
            }
            (Change::Added, Some((running, true))) if running == pod => Action::None,
            (Change::Added | Change::Modified, before) => {
                if let Some((_, true)) = before {
                    self.placement.release(&pod.key());
                    notes.push("it replaces the earlier pod of this name".to_owned());
                }
                self.add(event, &mut warnings, &mut notes)
            }
        };
        let shared_cpus = self.placement.shared_cpus();
        Step { pod: name, namespace, action, warnings, notes, shared_cpus }
    }

    fn add(
        &mut self,
        event: &'a PodEvent,
        warnings: &mut Vec<String>,
        notes: &mut Vec<String>,
    ) -> Action<'a> {
        let pod = &event.pod;
        let verdict = self.placement.admit(pod);
        self.known.insert((&pod.namespace, &pod.name), (pod, verdict.is_ok()));
        notes.extend(notes::on_pod(self.kind, self.settings, event, verdict.as_ref().err()));
        match verdict {
            Ok(Admission { mut grants, warnings: given }) => {
                *warnings = given;
                let grants = pod.containers.iter().map(|c| (c, grants.remove(&c.name)));
                let placed =
                    grants.map(|(c, grant)| self.placed(pod, c, grant.unwrap_or_default()));
                Action::Admit {
                    admitted: true,
                    qos_class: pod.qos_class(),
                    containers: placed.collect(),
                }
            }
            Err(refusal) => Action::Refuse {
                admitted: false,
                reason: refusal.reason.to_string(),
                message: refusal.message,
                explanation: refusal.explanation,
            },
        }
    }

    fn placed(&self, pod: &Pod, container: &'a Container, grant: Grant) -> Placed<'a> {
        let exclusive = grant.is_exclusive();
        let limits = ContainerLimits::new(pod, container, exclusive, self.settings, self.memory);
        let why = Pinning::of(pod, container, self.settings, &grant);
        Placed {
            name: &container.name,
            role: container.role,
            exclusive,
            cpus: match self.settings.cpu_policy {
                _ if exclusive => Some(grant.cpus),
                CpuPolicy::Static => Some(self.placement.shared_cpus()),
                CpuPolicy::None => None,
            },
            mems: grant.mems,
            cpu_shares: limits.shares,
            cpu_quota: match limits.quota {
                Quota::Unset => None,
                Quota::Lifted => Some(-1),
                Quota::PerPeriod(time) => Some(i64::try_from(time.0).unwrap_or(i64::MAX)),
            },
            memory_limit: limits.memory,
            oom_score_adj: limits.oom_score_adj,
            pinning: why.code(),
            why,
        }
    }
}
