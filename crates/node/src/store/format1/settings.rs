//! The settings in force.

use std::collections::{BTreeMap, BTreeSet};

use cpuherd_model::{
    self as model, CpuOptions, CpuPolicy, CpuSet, Driver, Enforcement, Isolation, MemoryPolicy,
    MemoryReservation, Micros, Mode, NodeId, Quantity, ResourceList, SwapBehavior,
    ThrottlingFactor, TopologyPolicy, TopologyScope, WhenUnplaceable,
};

use crate::store::stored::{Stored, is_default, stored_enum, stored_struct};

stored_struct!(#[serde(default)] Settings for model::Settings {
    cpu_policy: CpuPolicy,
    cpu_options: CpuOptions,
    reserved_cpus: CpuSet,
    cpu_quota: bool,
    cpu_quota_period: Micros,
    topology_policy: TopologyPolicy,
    topology_scope: TopologyScope,
    prefer_closest_numa_nodes: bool,
    max_allowable_numa_nodes: usize,
    memory_policy: MemoryPolicy,
    reserved_memory: BTreeMap<NodeId, ResourceList>,
    swap: SwapBehavior,
    single_process_oom_kill: bool,
    #[serde(skip_serializing_if = "is_default")]
    memory_throttling_factor: Option<ThrottlingFactor>,
    #[serde(skip_serializing_if = "is_default")]
    memory_reservation: MemoryReservation,
    kube_reserved: ResourceList,
    system_reserved: ResourceList,
    eviction_memory: Option<Threshold>,
    qos_reserved_memory: Option<u8>,
    enforce: BTreeSet<Enforcement>,
    kube_reserved_cgroup: Option<String>,
    system_reserved_cgroup: Option<String>,
    cgroups_per_qos: bool,
    cgroup_driver: Option<Driver>,
    cgroup_root: Option<String>,
    max_pods: u64,
    pods_per_core: u64,
    pod_pids_limit: Option<u64>,
    feature_gates: BTreeMap<String, bool>,
    isolation: Option<Isolation>,
    kubernetes: KubernetesSettings,
});

impl Default for Settings {
    fn default() -> Self {
        Self::save(&model::Settings::default())
    }
}

stored_enum!(Threshold for model::Threshold {
    Amount(amount: Quantity),
    Share(share: f32),
});

stored_struct!(#[derive(Default)] #[serde(default)] KubernetesSettings for model::KubernetesSettings {
    mode: Mode,
    when_unplaceable: WhenUnplaceable,
    annotation_namespaces: BTreeSet<String>,
    #[serde(skip_serializing_if = "is_default")]
    explicit: BTreeSet<String>,
});
