//! How `pin` and `status` show what was pinned.

use cpuherd_engine::cgroup::{Knob, Value};
use cpuherd_engine::{Ledger, PinKind, PinnedUnit, Pinning, Size, Workload};
use cpuherd_host::{Linux, persistent_pins};
use cpuherd_model::{Bytes, CpuSet, Isolation, Machine, NodeId, NodeSet, QosClass};
use cpuherd_node::Host;
use serde::Serialize;

use crate::report::{ContainerReport, Mechanism, WorkloadReport};

/// Less than this is not worth a restart.
const NOTABLE: Bytes = Bytes(1 << 20);

/// What was pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Unit,
    Scope,
    Cgroup,
    Container,
    Process,
}

impl Kind {
    fn of(kind: &PinKind) -> Self {
        match kind {
            PinKind::Unit => Self::Unit,
            PinKind::Scope => Self::Scope,
            PinKind::Cgroup => Self::Cgroup,
            PinKind::Container(_) => Self::Container,
            PinKind::Process(_) => Self::Process,
        }
    }

    pub fn word(self) -> &'static str {
        match self {
            Self::Unit | Self::Scope => "unit",
            Self::Cgroup => "cgroup",
            Self::Container => "container",
            Self::Process => "process",
        }
    }
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct UnitReport {
    pub name: String,
    pub kind: Kind,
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

/// The nodes other than `home` that have some of `memory`, and how much.
fn remote(mut memory: Vec<(NodeId, Bytes)>, home: &NodeSet) -> (NodeSet, Bytes) {
    memory.retain(|&(node, bytes)| bytes.0 > 0 && !home.is_empty() && !home.contains(node));
    (memory.iter().map(|&(node, _)| node).collect(), memory.iter().map(|&(_, bytes)| bytes).sum())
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
        let (remote_nodes, remote_memory_bytes) =
            remote(linux.memory_by_node(&unit.owner.cgroup), &nodes);
        let reached = linux.affinity_of_unit(&unit.owner.cgroup).filter(|_| effective.is_some());
        Self {
            shunned: reached.map(|reached| &granted - &reached).unwrap_or_default(),
            name: unit.name().to_owned(),
            kind: Kind::of(&unit.owner.kind),
            cgroup: linux.cgroup_name(&unit.owner.cgroup),
            degraded: granted.is_empty(),
            cpus: effective.map_or(granted, |(cpus, _)| cpus),
            nodes,
            isolation,
            isolated_by: Mechanism::of(isolation, false),
            running: cpuset.is_some(),
            persistent: persistent_pins(linux.root()).contains(unit.name()),
            remote_memory_bytes,
            remote_nodes,
        }
    }

    /// For a process that has been made a workload.
    pub fn of_process(
        workload: &Workload,
        isolation: Isolation,
        machine: &Machine,
        linux: &Linux,
    ) -> Self {
        let cgroup = linux.platform().layout.container(workload, &workload.request.containers[0]);
        let cpus = workload.exclusive_cpus();
        let nodes = machine.nodes_of(&cpus);
        // What it had before is charged to the cgroup that it has left.
        let memory = linux.memory_of_processes(&linux.processes(&cgroup).unwrap_or_default());
        let (remote_nodes, remote_memory_bytes) = remote(memory, &nodes);
        let partition = linux.read(&cgroup, Knob::Partition);
        let has_partition = matches!(partition, Ok(Some(Value::Partition(it))) if it.is_valid());
        Self {
            name: workload.name().to_owned(),
            kind: Kind::Process,
            cgroup: linux.cgroup_name(&cgroup),
            degraded: cpus.is_empty(),
            cpus,
            nodes,
            isolation,
            isolated_by: Mechanism::of(isolation, has_partition),
            running: true,
            persistent: false,
            remote_memory_bytes,
            remote_nodes,
            shunned: CpuSet::new(),
        }
    }

    /// From when until when it has its CPUs, as the end of a sentence.
    pub fn term(&self) -> String {
        let since =
            if self.running || self.kind == Kind::Cgroup { "" } else { " from its next start" };
        let until = match self.kind {
            Kind::Unit if self.persistent => "in every boot",
            Kind::Unit => "until the next boot",
            Kind::Scope | Kind::Process => "until it ends",
            Kind::Cgroup | Kind::Container => "until it is removed or the next boot",
        };
        format!("{since}, {until}")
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
                 Memory stays where it was first used; `cpuherd pin --move-memory` migrates it.",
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
