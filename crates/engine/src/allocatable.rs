//! Node Allocatable: what is left for workloads once the host has had its part.

use cpuherd_model::{Machine, Quantity, Resource, ResourceList, Settings, Threshold};

use crate::{Reason, Refusal};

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

/// A running total of the admitted pods' requests, against allocatable.
///
/// Each method takes a [`cpuherd_model::Pod::requests`]. Only what the model knows a node's
/// amount of is counted: pods, CPU, memory and huge pages, but neither devices nor storage.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Budget {
    allocatable: ResourceList,
    used: ResourceList,
}

impl Budget {
    pub fn new(allocatable: &Allocatable) -> Self {
        Self { allocatable: allocatable.allocatable.clone(), used: ResourceList::default() }
    }

    /// Refuses a pod that does not fit, naming the resource that the kubelet would name.
    pub fn check(&self, requests: &ResourceList) -> Result<(), Refusal> {
        self.check_each(counted(requests))
    }

    /// The same for a running pod that is not in the total: only what grows is judged.
    pub(crate) fn check_resize(
        &self,
        old: &ResourceList,
        new: &ResourceList,
    ) -> Result<(), Refusal> {
        self.check_each(
            counted(new).filter(|&(resource, _)| new.amount(resource) > old.amount(resource)),
        )
    }

    fn check_each<'a>(
        &self,
        amounts: impl Iterator<Item = (&'a Resource, Quantity)>,
    ) -> Result<(), Refusal> {
        for (resource, wanted) in amounts {
            let (used, total) = (self.used.amount(resource), self.total(resource));
            if used + wanted > total {
                let free = total.saturating_sub(used);
                let message = match resource {
                    Resource::Pods => format!("the node already has its limit of {total} pods"),
                    _ => format!(
                        "not enough {resource}: it requests {wanted}, and the node has {free} left \
                         of {total} allocatable"
                    ),
                };
                return Err(Refusal::new(Reason::OutOf(resource.clone()), message));
            }
        }
        Ok(())
    }

    /// Counts a pod, whether or not it fits: one that is running is never judged again.
    pub fn add(&mut self, requests: &ResourceList) {
        for (resource, amount) in counted(requests) {
            self.used.set(resource.clone(), self.used.amount(resource) + amount);
        }
    }

    pub fn remove(&mut self, requests: &ResourceList) {
        for (resource, amount) in counted(requests) {
            self.used.set(resource.clone(), self.used.amount(resource).saturating_sub(amount));
        }
    }

    /// The most of `resource` that one more pod may request.
    pub fn left(&self, resource: &Resource) -> Quantity {
        self.total(resource).saturating_sub(self.used.amount(resource))
    }

    fn total(&self, resource: &Resource) -> Quantity {
        rounded(resource, self.allocatable.amount(resource))
    }
}

/// What a pod takes, in the order in which the kubelet checks it.
fn counted(requests: &ResourceList) -> impl Iterator<Item = (&Resource, Quantity)> {
    let known = requests.iter().filter(|&(resource, amount)| {
        (*resource == Resource::Cpu || resource.is_memory()) && !amount.is_zero()
    });
    let known = known.map(|(resource, amount)| (resource, rounded(resource, amount)));
    std::iter::once((&Resource::Pods, Quantity::whole(1))).chain(known)
}

/// Admission counts in thousandths of a CPU and in whole bytes, both rounded up.
fn rounded(resource: &Resource, amount: Quantity) -> Quantity {
    match resource {
        Resource::Cpu => amount.to_millis().into(),
        _ => Quantity::whole(amount.to_count()),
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Four CPUs and 8Gi, of which 1Gi is in huge pages.
    fn machine() -> Machine {
        let cpus: Vec<_> =
            (0..5).map(|cpu| serde_json::json!({"cpu": cpu, "online": cpu < 4})).collect();
        let node =
            serde_json::json!({"id": 0, "memoryBytes": 8_u64 << 30, "hugepages": {"2048": 512}});
        serde_json::from_value(serde_json::json!({"cpus": cpus, "numa": [node]})).unwrap()
    }

    fn list(text: &str) -> ResourceList {
        text.parse().unwrap()
    }

    #[test]
    fn allocatable_is_capacity_less_what_is_set_aside() {
        let base = || Settings { eviction_memory: None, ..Settings::kubelet_defaults() };
        let reserving = |kube, system| Settings {
            kube_reserved: list(kube),
            system_reserved: list(system),
            ..base()
        };
        let cases = [
            ("huge pages are not memory", base(), "cpu=4,memory=7Gi,pods=110"),
            ("the default margin", Settings::kubelet_defaults(), "cpu=4,memory=7068Mi,pods=110"),
            (
                "a share is taken of capacity, in 32 bits",
                Settings { eviction_memory: Some(Threshold::Share(0.1)), ..base() },
                "cpu=4,memory=6657199296,pods=110",
            ),
            (
                "both reservations count",
                reserving("cpu=250m,memory=1Gi", "cpu=1,memory=2Gi,pid=100"),
                "cpu=2750m,memory=4Gi,pods=110",
            ),
            (
                "reserved CPUs replace both amounts",
                Settings { reserved_cpus: "0".parse().unwrap(), ..reserving("cpu=2", "cpu=2") },
                "cpu=3,memory=7Gi,pods=110",
            ),
            ("nothing is negative", reserving("cpu=9,memory=7.5Gi", ""), "cpu=0,memory=0,pods=110"),
            ("pods per core", Settings { pods_per_core: 2, ..base() }, "cpu=4,memory=7Gi,pods=8"),
        ];
        for (why, settings, expected) in cases {
            let expected = list(&format!("{expected},hugepages-2Mi=1Gi"));
            assert_eq!(Allocatable::new(&machine(), &settings).allocatable, expected, "{why}");
        }
    }

    fn budget() -> Budget {
        let settings = Settings { max_pods: 2, eviction_memory: None, ..Settings::default() };
        Budget::new(&Allocatable::new(&machine(), &settings))
    }

    fn verdict(budget: &Budget, requests: &str) -> String {
        budget.check(&list(requests)).err().map(|no| no.reason.to_string()).unwrap_or_default()
    }

    #[test]
    fn a_pod_is_refused_for_the_first_resource_that_is_short() {
        let cases = [
            ("an exact fit", "cpu=3,memory=7Gi,hugepages-2Mi=1Gi", ""),
            ("a part of a thousandth counts", "cpu=3000001u", "OutOfcpu"),
            ("CPU comes before memory", "cpu=4,memory=8Gi", "OutOfcpu"),
            ("memory comes before huge pages", "memory=8Gi,hugepages-2Mi=2Gi", "OutOfmemory"),
            ("a page size that the node lacks", "hugepages-1Gi=1Gi", "OutOfhugepages-1Gi"),
            ("amounts that are not known", "example.com/gpu=8,ephemeral-storage=1Ei", ""),
        ];
        for (why, requests, expected) in cases {
            assert_eq!(verdict(&budget(), requests), expected, "{why}");
        }
    }

    #[test]
    fn the_total_follows_pods_as_they_come_and_go() {
        let mut budget = budget();
        budget.add(&list("cpu=5"));
        assert_eq!(verdict(&budget, "cpu=0,memory=1Gi"), "", "it asks for nothing that is short");
        budget.add(&list("cpu=1"));
        assert_eq!(verdict(&budget, "cpu=1"), "OutOfpods");
        budget.remove(&list("cpu=5"));
        assert_eq!(budget.left(&Resource::Cpu), Quantity::whole(2));
        assert_eq!(verdict(&budget, "cpu=2"), "");
    }
}
