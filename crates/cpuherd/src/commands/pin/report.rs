//! How `pin` and `status` show a pinned unit.

use cpuherd_engine::{Ledger, PinnedUnit, Pinning, Size};
use cpuherd_host::{Linux, persistent_pins};
use cpuherd_model::{Bytes, CpuSet, Isolation, Machine, NodeSet, QosClass};
use serde::Serialize;

use crate::report::{ContainerReport, Mechanism, WorkloadReport};

/// Less than this is not worth a restart.
const NOTABLE: Bytes = Bytes(1 << 20);

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct UnitReport {
    pub name: String,
    pub cgroup: String,
    /// What the kernel allows it. For one that is stopped, what is kept for it.
    pub cpus: CpuSet,
    /// The NUMA nodes of its CPUs.
    pub nodes: NodeSet,
    pub degraded: bool,
    pub isolation: Isolation,
    pub isolated_by: Option<Mechanism>,
    pub running: bool,
    pub persistent: bool,
    /// Its own memory on other nodes.
    pub remote_memory_bytes: Bytes,
    #[serde(skip)]
    remote_nodes: NodeSet,
    /// Its CPUs that its threads' own affinity leaves out.
    #[serde(skip)]
    shunned: CpuSet,
}

impl UnitReport {
    pub fn all(
        ledger: &Ledger,
        machine: &Machine,
        linux: Option<&Linux>,
        is_live: bool,
    ) -> Vec<Self> {
        let report = |unit: &PinnedUnit| {
            Some(Self::new(unit, ledger.isolation_of(&unit.request), machine, linux?, is_live))
        };
        ledger.allocations.units.iter().filter_map(report).collect()
    }

    /// `is_live` says whether the pin is in force, so that it can be read back.
    pub fn new(
        unit: &PinnedUnit,
        isolation: Isolation,
        machine: &Machine,
        linux: &Linux,
        is_live: bool,
    ) -> Self {
        let (granted, cpuset) = (unit.exclusive_cpus(), linux.cpuset_of_unit(&unit.owner.cgroup));
        let effective = cpuset.as_ref().filter(|_| is_live).and_then(|it| linux.effective(it));
        let nodes = machine.nodes_of(&granted);
        let mut remote = linux.memory_by_node(&unit.owner.cgroup);
        remote.retain(|&(node, bytes)| bytes.0 > 0 && !nodes.is_empty() && !nodes.contains(node));
        let reached = linux.affinity_of_unit(&unit.owner.cgroup).filter(|_| effective.is_some());
        Self {
            shunned: reached.map(|reached| &granted - &reached).unwrap_or_default(),
            name: unit.name().to_owned(),
            cgroup: linux.cgroup_name(&unit.owner.cgroup),
            degraded: granted.is_empty(),
            cpus: effective.map_or(granted, |(cpus, _)| cpus),
            nodes,
            isolation,
            isolated_by: Mechanism::of(isolation, false),
            running: cpuset.is_some(),
            persistent: persistent_pins(linux.root()).contains(unit.name()),
            remote_memory_bytes: remote.iter().map(|&(_, bytes)| bytes).sum(),
            remote_nodes: remote.iter().map(|&(node, _)| node).collect(),
        }
    }

    /// What keeps it from getting all that the pin could give.
    pub fn drawbacks(&self) -> impl Iterator<Item = String> + use<> {
        let affinity = (!self.shunned.is_empty()).then(|| {
            format!(
                "no thread of {} may use {:#}, since they have an affinity of their own\n\
                 Look for CPUAffinity= in its unit and in system.conf, and in its own settings.",
                self.name, self.shunned
            )
        });
        affinity.into_iter().chain(self.remote_memory())
    }

    fn remote_memory(&self) -> Option<String> {
        let Self { name, nodes, remote_nodes, remote_memory_bytes: bytes, .. } = self;
        (*bytes >= NOTABLE).then(|| {
            format!(
                "{name} has {} of memory on NUMA node {remote_nodes}, and its CPUs are on node {nodes}\n\
                 Memory stays where it was first used; a restart makes it local.",
                Bytes(bytes.0 >> 20 << 20)
            )
        })
    }

    /// What `status` says of it below its table.
    pub fn remarks(&self) -> impl Iterator<Item = String> {
        let name = &self.name;
        let degraded = self.degraded.then(|| {
            format!("{name} is degraded: it runs with the host until there are CPUs for it")
        });
        let stopped = (!self.running && !self.degraded)
            .then(|| format!("{name} is not running, and keeps its CPUs until `cpuherd unpin`"));
        degraded.into_iter().chain(stopped).chain(self.drawbacks())
    }
}

/// For the commands that treat every owner of CPUs alike.
impl From<UnitReport> for WorkloadReport {
    fn from(UnitReport { name, cgroup, cpus, nodes, degraded, isolation, .. }: UnitReport) -> Self {
        let pinning = if degraded { Pinning::Degraded(1) } else { Pinning::Pinned }.code();
        let container = ContainerReport {
            partition: None,
            exclusive: !degraded,
            degraded,
            cpus,
            mems: nodes,
            cgroup: Some(cgroup),
            cpu_limit: None,
            memory_limit: None,
            pinning,
            why: "`cpuherd pin` names it".to_owned(),
        };
        let containers = [(Size::CONTAINER.to_owned(), container)].into();
        Self {
            name,
            qos_class: QosClass::Burstable,
            degraded,
            isolation: None,
            isolated_by: None,
            containers,
        }
        .under(isolation)
    }
}
