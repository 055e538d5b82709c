//! Grows or shrinks a running pod around the CPUs and nodes that it has.

use cpuherd_model::{Container, CpuSet, Pod, Quantity, Resource, ResourceList};

use super::demand::Demand;
use super::layout::in_order;
use super::splits::Splits;
use super::{Native, pick};
use crate::{Admission, Grant, Grants, Reason, Refusal};

impl Native {
    /// Decides what the running pod `old` would hold as `new`, and changes nothing.
    ///
    /// A container that grows keeps all its CPUs and nodes, and one that shrinks gets no new CPU.
    /// Only what grows is checked against allocatable. Finished init containers stay out.
    pub fn resize(&self, old: (&Pod, &Grants), new: &Pod) -> Result<Admission, Refusal> {
        let (old_pod, old_grants) = old;
        let mut load = self.load.clone();
        for holding in self.pods.get(&old_pod.key()).into_iter().flatten() {
            load.remove(&self.layout, holding);
            // On an overbooked node, the pod is still owed what it has.
            load.memory.make_room(&self.layout, &self.memory, &holding.memory);
        }
        // The pod has its slot, even if `maxPods` has been lowered since.
        let mut budget = load.budget.clone();
        self.pods.values().flatten().for_each(|_| budget.remove(&ResourceList::default()));
        let verdict = budget.check(&grown(&old_pod.requests(), &new.requests()));

        let mut demands = Vec::new();
        for container in &new.containers {
            let mut demand = Demand::new(new, container, &self.settings);
            match (old_pod.container(&container.name), old_grants.get(&container.name)) {
                (Some(_), None) => continue,
                (Some(before), Some(grant)) => self.anchor(&mut demand, old_pod, before, grant)?,
                (None, _) => {}
            }
            load.held |= &demand.kept;
            demands.push(demand);
        }
        self.decide(&load, new, &demands, verdict)
    }

    /// Ties `demand` to what the container keeps of `grant`.
    fn anchor(
        &self,
        demand: &mut Demand,
        old_pod: &Pod,
        before: &Container,
        grant: &Grant,
    ) -> Result<(), Refusal> {
        let before = Demand::new(old_pod, before, &self.settings);
        if demand.cpus == before.cpus {
            // What is not resized is not judged again, even if it is degraded.
            demand.cpus = grant.cpus.len();
        }
        if before.pins_memory && demand.memory == before.memory && grant.mems.is_empty() {
            demand.pins_memory = false;
        }
        demand.kept = if demand.cpus < grant.cpus.len() {
            self.shrunk(&grant.cpus, demand)?
        } else {
            grant.cpus.clone()
        };
        let mut zones = self.layout.zones_of(&demand.kept);
        if demand.pins_memory && !before.memory.is_empty() {
            zones.extend(self.layout.zones_of_nodes(&grant.mems));
        }
        demand.kept_zones = in_order(zones);
        Ok(())
    }

    fn shrunk(&self, cpus: &CpuSet, demand: &Demand) -> Result<CpuSet, Refusal> {
        let (layout, options) = (&self.layout, self.settings.cpu_options);
        // CPUs that were given before `full-pcpus-only` was set need not be whole cores.
        if !options.full_pcpus_only || layout.whole_cores(cpus) != *cpus {
            let pick = if options.distribute_cpus_across_cores {
                pick::across_cores
            } else {
                pick::packed
            };
            return Ok(pick(layout, cpus, demand.cpus));
        }
        let mut kept = CpuSet::new();
        let found = Splits::new(layout, cpus, false, true).any(demand.cpus, &mut |cores| {
            kept = cores;
            true
        });
        let message = format!(
            "container {} cannot keep {} of CPUs {cpus} in whole cores, as full-pcpus-only requires",
            demand.name, demand.cpus
        );
        if found { Ok(kept) } else { Err(Refusal::new(Reason::SmtAlignment, message)) }
    }
}

/// The requests that are larger than they were.
fn grown(old: &ResourceList, new: &ResourceList) -> ResourceList {
    let larger = |&(resource, amount): &(&Resource, Quantity)| amount > old.amount(resource);
    new.iter().filter(larger).map(|(resource, amount)| (resource.clone(), amount)).collect()
}
