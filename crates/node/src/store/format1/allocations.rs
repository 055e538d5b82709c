//! Requests and grants, and the allocations of commands and units.

use std::collections::BTreeMap;

use cpuherd_engine::cgroup::{self, CgroupPath};
use cpuherd_engine::{self as engine, CommandOwner, Ticket, UnitOwner};
use cpuherd_model::{
    self as model, Bytes, CoreType, CpuSet, Isolation, NodeId, NodeSet, ResourceList,
    TopologyPolicy,
};
use serde::{Deserialize, Serialize};

use crate::store::stored::{Stored, is_default, stored_enum, stored_struct};

stored_struct!(#[derive(Default)] #[serde(default)] Pod for model::Pod {
    name: String,
    namespace: String,
    containers: Vec<Container>,
    resources: Requirements,
    overhead: ResourceList,
    node_critical: bool,
    #[serde(rename = "wishes")]
    hints: PlacementHints,
});

stored_struct!(#[derive(Default)] #[serde(default)] Container for model::Container {
    name: String,
    role: Role,
    resources: Requirements,
});

stored_enum!(#[derive(Default)] Role for model::Role {
    Init,
    Sidecar,
    #[default]
    App,
});

stored_struct!(#[derive(Default)] #[serde(default)] Requirements for model::Requirements {
    #[serde(skip_serializing_if = "is_default")]
    requests: ResourceList,
    #[serde(skip_serializing_if = "is_default")]
    limits: ResourceList,
});

stored_struct!(#[derive(Default)] #[serde(default)] PlacementHints for model::PlacementHints {
    exclusive: bool,
    cpus: CpuSet,
    #[serde(skip_serializing_if = "is_default")]
    nodes: NodeSet,
    #[serde(skip_serializing_if = "is_default")]
    binds_memory: bool,
    near: NodeSet,
    core_type: Option<CoreType>,
    counts: BTreeMap<String, usize>,
    whole_cores: Option<bool>,
    topology_policy: Option<TopologyPolicy>,
    isolation: Option<Isolation>,
    #[serde(skip_serializing_if = "is_default")]
    default_isolation: Option<Isolation>,
});

stored_struct!(#[derive(Default)] #[serde(default)] Grant for engine::Grant {
    cpus: CpuSet,
    mems: NodeSet,
    booked: BTreeMap<NodeId, ResourceList>,
});

pub type Grants = BTreeMap<String, Grant>;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Workload {
    pod: Pod,
    origin: Origin,
    level: QosCgroup,
    grants: Grants,
    grace_seconds: u64,
    ticket: Option<u64>,
    #[serde(default)]
    rebuilt: bool,
    #[serde(default)]
    let_go: bool,
    #[serde(default)]
    nested: BTreeMap<CgroupPath, Nested>,
    #[serde(default, skip_serializing_if = "is_default")]
    caller: CallerLimits,
    #[serde(default, skip_serializing_if = "is_default")]
    cpus_without_partition: CpuSet,
}

stored_enum!(Origin for engine::StartedFrom {
    Command,
    Manifest,
});

stored_enum!(QosCgroup for engine::QosCgroup {
    Top,
    Burstable,
    #[serde(rename = "besteffort")]
    BestEffort,
});

stored_struct!(Nested for cgroup::Nested {
    asked: Option<CpuSet>,
    before: CpuSet,
    given: CpuSet,
    mems: NodeSet,
});

stored_struct!(#[derive(Default, PartialEq)] CallerLimits for engine::CallerLimits {
    memory: Option<Bytes>,
    tasks: Option<u64>,
});

impl Stored for Workload {
    type Internal = engine::Workload;

    fn save(engine::Workload { request, grants, owner }: &engine::Workload) -> Self {
        Self {
            pod: Stored::save(request),
            origin: Stored::save(&owner.origin),
            level: Stored::save(&owner.level),
            grants: Stored::save(grants),
            grace_seconds: owner.grace_seconds,
            ticket: owner.ticket.map(|ticket| ticket.0),
            rebuilt: owner.rebuilt,
            let_go: owner.let_go,
            nested: Stored::save(&owner.nested),
            caller: Stored::save(&owner.caller),
            cpus_without_partition: owner.cpus_without_partition.clone(),
        }
    }

    fn load(self) -> engine::Workload {
        let owner = CommandOwner {
            origin: self.origin.load(),
            level: self.level.load(),
            grace_seconds: self.grace_seconds,
            ticket: self.ticket.map(Ticket),
            rebuilt: self.rebuilt,
            let_go: self.let_go,
            nested: self.nested.load(),
            caller: self.caller.load(),
            cpus_without_partition: self.cpus_without_partition,
        };
        engine::Workload { request: self.pod.load(), grants: self.grants.load(), owner }
    }
}

#[derive(Serialize, Deserialize)]
pub struct PinnedUnit {
    cgroup: CgroupPath,
    pod: Pod,
    grants: Grants,
}

impl Stored for PinnedUnit {
    type Internal = engine::PinnedUnit;

    fn save(engine::PinnedUnit { request, grants, owner }: &engine::PinnedUnit) -> Self {
        Self {
            cgroup: owner.cgroup.clone(),
            pod: Stored::save(request),
            grants: Stored::save(grants),
        }
    }

    fn load(self) -> engine::PinnedUnit {
        let owner = UnitOwner { cgroup: self.cgroup };
        engine::PinnedUnit { request: self.pod.load(), grants: self.grants.load(), owner }
    }
}
