//! Node Allocatable: what is left for workloads once the host has had its part.

use cpuherd_model::{Machine, Quantity, Resource, ResourceList, Settings, Threshold};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allocatable {
    pub capacity: ResourceList,
    /// `kubeReserved`, after `reservedSystemCPUs` has replaced the CPU amounts.
    pub kube_reserved: ResourceList,
    /// `systemReserved`, likewise.
    pub system_reserved: ResourceList,
    /// Capacity less both reservations: the limits of the top-level cgroup.
    pub enforced: ResourceList,
    /// Less the eviction threshold and huge pages too: what requests may add up to.
    pub allocatable: ResourceList,
}

impl Allocatable {
    pub fn new(machine: &Machine, settings: &Settings) -> Self {
        let capacity = capacity(machine, settings);
        let mut kube_reserved = settings.kube_reserved.clone();
        let mut system_reserved = settings.system_reserved.clone();
        if !settings.reserved_cpus.is_empty() {
            kube_reserved = without(&kube_reserved, &Resource::Cpu);
            system_reserved
                .set(Resource::Cpu, Quantity::whole(settings.reserved_cpus.len() as u64));
        }
        let mut enforced = capacity.clone();
        enforced -= &kube_reserved;
        enforced -= &system_reserved;

        let hugepages: Quantity = machine.hugepages().into_values().map(Quantity::from).sum();
        let margin = eviction_margin(settings, capacity.amount(&Resource::Memory));
        let mut allocatable = enforced.clone();
        allocatable -= &[(Resource::Memory, hugepages + margin)].into_iter().collect();
        Self { capacity, kube_reserved, system_reserved, enforced, allocatable }
    }
}

fn without(list: &ResourceList, unwanted: &Resource) -> ResourceList {
    let kept = list.iter().filter(|&(resource, _)| resource != unwanted);
    kept.map(|(resource, amount)| (resource.clone(), amount)).collect()
}

fn capacity(machine: &Machine, settings: &Settings) -> ResourceList {
    let cpus = machine.usable_cpus().len() as u64;
    let pods = match settings.pods_per_core {
        0 => settings.max_pods,
        per_core => settings.max_pods.min(per_core.saturating_mul(cpus)),
    };
    let mut capacity = ResourceList::default();
    capacity.set(Resource::Cpu, Quantity::whole(cpus));
    capacity.set(Resource::Memory, machine.memory());
    capacity.set(Resource::Pods, Quantity::whole(pods));
    for (size, total) in machine.hugepages() {
        capacity.set(Resource::HugePages(size), total);
    }
    capacity
}

#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_precision_loss,
    clippy::cast_sign_loss,
    reason = "the kubelet's own arithmetic, so that both agree to the byte"
)]
fn eviction_margin(settings: &Settings, memory: Quantity) -> Quantity {
    match settings.eviction_memory {
        None => Quantity::ZERO,
        Some(Threshold::Amount(amount)) => amount,
        Some(Threshold::Share(share)) => {
            Quantity::whole((memory.to_count() as f64 * f64::from(share)) as u64)
        }
    }
}
