//! What must be admitted, worked out from what the clients asked for and not from the ledger.

use cpuherd_model::{
    CpuPolicy, CpuSet, Isolation, MemoryPolicy, MilliCpu, PlacementHints, Pod, Resource, Settings,
    TopologyPolicy,
};

use crate::world::World;

/// Whether the count of free CPUs is all that can keep a command out.
pub fn only_counts_cpus(settings: &Settings) -> bool {
    matches!(settings.topology_policy, TopologyPolicy::None | TopologyPolicy::BestEffort)
        && !settings.cpu_options.full_pcpus_only
        && settings.memory_policy == MemoryPolicy::None
        && settings.cpu_policy == CpuPolicy::Static
}

/// An upper bound on the CPUs that a pod holds or has booked.
pub fn cpus_of(pod: &Pod) -> usize {
    let whole = |MilliCpu(millis)| usize::try_from(millis.div_ceil(1000)).unwrap();
    let containers = pod.containers.iter().map(|one| whole(one.resources.requests.cpu()));
    containers.sum::<usize>().max(whole(pod.requests().cpu()))
}

impl World {
    /// True only if `pod` fits for certain. Placement's own tests judge the close cases.
    pub fn has_room_for(&self, pod: &Pod) -> bool {
        let (machine, settings) = (&self.model().kernel.machine, &self.fallback.settings);
        let is_full = |level: Option<Isolation>| level == Some(Isolation::Full);
        let widest_core = machine.cores().iter().map(CpuSet::len).max().unwrap();
        let size = |cpus: usize, level| {
            cpus * if is_full(level) || is_full(settings.isolation) { widest_core } else { 1 }
        };
        let clients = self.clients.iter();
        let clients = clients.map(|one| size(one.most_cpus, one.workload.request.hints.isolation));
        let units = self.host_processes.pinned.values().map(|&(cpus, level)| size(cpus, level));
        let amounts = [&settings.kube_reserved, &settings.system_reserved];
        let reserved = amounts.iter().map(|it| it.cpu().0).sum::<u64>().div_ceil(1000);
        let reserved = settings.reserved_cpus.len().max(usize::try_from(reserved).unwrap());
        // One more stays in the shared pool.
        let needed = clients.chain(units).sum::<usize>() + reserved + cpus_of(pod) + 1;
        let requests = pod.requests();
        let PlacementHints { exclusive, isolation, prefers_whole_cores, .. } = pod.hints;
        // A container gets cores of only one type.
        let is_hybrid = machine.cpus.iter().any(|cpu| cpu.core_type != machine.cpus[0].core_type);
        only_counts_cpus(settings)
            && !is_hybrid
            && pod.hints
                == PlacementHints {
                    exclusive,
                    isolation,
                    prefers_whole_cores,
                    ..PlacementHints::default()
                }
            && !is_full(pod.hints.isolation.or(settings.isolation))
            && requests.iter().all(|(it, amount)| !it.is_memory() || amount.is_zero())
            && !requests.amount(&Resource::Cpu).is_zero()
            && needed <= (&machine.usable_cpus() - &machine.isolated_cpus()).len()
    }
}
