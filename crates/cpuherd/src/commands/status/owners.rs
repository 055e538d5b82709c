//! Who has each CPU, by cpuherd's ledger and by the kubelet's checkpoint. Both maps draw this.

use cpuherd_engine::{Ledger, Placement};
use cpuherd_host::Root;
use cpuherd_kubelet::configuration;
use cpuherd_model::{CpuId, CpuSet, ForeignPin, Machine};
use cpuherd_node::View;

use super::kubelet::{self, KubeletPins};
use crate::report::WorkloadReport;

/// The CPUs that no workload has to itself. `None` means not known.
#[derive(Clone, Debug, Default)]
pub struct Pools {
    pub shared: Option<CpuSet>,
    pub reserved: Option<CpuSet>,
    /// The siblings that full isolation keeps idle.
    pub idle: CpuSet,
    /// Those that may or may not have an owner.
    pub unknown: CpuSet,
    /// Those that a unit, a container or a process has chosen without cpuherd.
    pub foreign: CpuSet,
}

#[derive(Default)]
pub struct Owners {
    pub pools: Pools,
    pub workloads: Vec<WorkloadReport>,
    pub foreign_pins: Vec<ForeignPin>,
    pub notes: Vec<String>,
    /// Whether there may be pods, of which not all are listed.
    pub has_kubelet: bool,
}

impl Pools {
    /// How both maps mark a CPU that nobody holds.
    pub fn mark(&self, cpu: CpuId) -> char {
        let kinds = [
            ('i', Some(&self.idle)),
            ('r', self.reserved.as_ref()),
            ('p', Some(&self.foreign)),
            ('.', self.shared.as_ref()),
            ('?', Some(&self.unknown)),
        ];
        let found = kinds.into_iter().find(|(_, cpus)| cpus.is_some_and(|cpus| cpus.contains(cpu)));
        found.map_or('-', |(mark, _)| mark)
    }

    /// Those of `cpus` that are not in the shared pool.
    pub fn outside_pool(&self, cpus: &CpuSet) -> CpuSet {
        self.shared.as_ref().map_or_else(|| cpus.clone(), |shared| cpus - shared)
    }
}

impl Owners {
    /// `workloads` are the ledger's.
    pub fn of_ledger(view: &View, workloads: Vec<WorkloadReport>) -> Self {
        let pools = Pools {
            shared: Some(view.shared_cpus.clone()),
            reserved: Some(view.ledger.reserved_cpus.clone()),
            idle: view.ledger.idle_cpus.clone(),
            ..Pools::default()
        };
        Self { pools, workloads, ..Self::default() }
    }

    /// A machine with nothing on it, under the settings of `ledger`.
    pub fn of_empty_node(machine: &Machine, mut ledger: Ledger) -> Self {
        let shared = Some(ledger.settle(machine).0.shared_cpus());
        let pools = Pools { shared, reserved: Some(ledger.reserved_cpus), ..Pools::default() };
        Self { pools, ..Self::default() }
    }

    pub fn unknown(machine: &Machine) -> Self {
        let pools = Pools { unknown: machine.cpus_where(|cpu| cpu.online), ..Pools::default() };
        Self { pools, ..Self::default() }
    }

    /// Those of the host at large are listed and not drawn, or they would cover the others.
    pub fn add_foreign(&mut self, pins: Vec<ForeignPin>) {
        self.pools.foreign =
            pins.iter().filter(|pin| !pin.host_wide).map(|pin| &pin.cpus).collect();
        self.foreign_pins = pins;
    }

    /// Adds the kubelet's pins, and takes its pool and its reserved CPUs.
    pub fn add(&mut self, kubelet: &KubeletPins, machine: &Machine, ledger: Option<&Ledger>) {
        self.has_kubelet = true;
        let theirs = &kubelet.assignments;
        // A plugin that observes knows the node, unless the kubelet pins.
        let has_plugin = ledger.is_some_and(|ledger| ledger.kubernetes.is_some());
        if has_plugin && (theirs.is_static != Some(true) || theirs.shared_cpus.is_none()) {
            return;
        }
        for pod in kubelet.workloads(machine) {
            match self.workloads.iter_mut().find(|known| known.name == pod.name) {
                None => self.workloads.push(pod),
                Some(known) => {
                    for (name, pin) in pod.containers.into_iter().filter(|(_, it)| it.exclusive) {
                        if known.containers.get(&name).is_none_or(|ours| !ours.exclusive) {
                            known.containers.insert(name, pin);
                        }
                    }
                }
            }
        }
        // The plugin's grants take no effect beside a static kubelet, but those of `run` do.
        let ours = ledger.filter(|_| !has_plugin).map(Ledger::exclusive_cpus).unwrap_or_default();
        let ours = &ours | &self.pools.idle;
        self.pools.shared = theirs.shared_cpus.as_ref().map(|pool| pool - &ours);
        self.pools.reserved.clone_from(&theirs.reserved_cpus);
        let pools = [&self.pools.shared, &self.pools.reserved].into_iter().flatten();
        let known: CpuSet = pools.chain([&ours, &theirs.exclusive_cpus()]).collect();
        self.pools.unknown = &machine.cpus_where(|cpu| cpu.online) - &known;
        self.notes.extend(kubelet.notes());
    }
}

/// Whether a kubelet, and not cpuherd, decides where this node's pods run. `ledger` is `None` if it
/// could not be read.
pub fn kubelet_decides(root: &Root, ledger: Option<&Ledger>, has_pods: bool) -> bool {
    if let Some(plugin) = ledger.and_then(|ledger| ledger.kubernetes.as_ref()) {
        return !plugin.is_enforcing();
    }
    // A kubelet that runs no pods matters only where cpuherd has nothing to show.
    let is_unused = |ledger: &Ledger| {
        ledger.allocations.commands.is_empty() && ledger.allocations.units.is_empty()
    };
    has_pods
        || (ledger.is_none_or(is_unused) && {
            let settings = configuration::discover(root);
            kubelet::has_checkpoint(root, settings.as_ref())
                || (settings.is_some() && !root.is_live())
        })
}
