//! Grows or shrinks a running pod around the CPUs and nodes that it has.

use cpuherd_model::{CpuSet, Pod};

use super::demand::Demand;
use super::layout::in_order;
use super::splits::Splits;
use super::{Load, Native, pick};
use crate::{Admission, Grant, Grants, Reason, Refusal};

impl Native {
    /// Decides what the running pod `old` would hold as `new`, and changes nothing.
    ///
    /// A container that grows keeps all its CPUs and nodes, and one that shrinks gets no new CPU.
    /// Only what grows is checked against allocatable. Finished init containers stay out.
    pub fn resize(&self, old: (&Pod, &Grants), new: &Pod) -> Result<Admission, Refusal> {
        let load = self.load_without(old);
        let verdict = load.budget.check_resize(&old.0.requests(), &new.requests());
        self.reshape(load, old, new, verdict)
    }

    /// The same for a pod that the kubelet has admitted, so allocatable has been asked already.
    /// Containers that only `new` has are placed beside the others.
    pub(crate) fn fit(&self, old: (&Pod, &Grants), new: &Pod) -> Result<Admission, Refusal> {
        self.as_hinted(&new.hints).reshape(self.load_without(old), old, new, Ok(()))
    }

    fn load_without(&self, (pod, grants): (&Pod, &Grants)) -> Load {
        let mut load = self.load.clone();
        // A pod that is going may have the name of the one that takes its place.
        let cpus: CpuSet = grants.values().map(|grant| &grant.cpus).collect();
        let namesakes = self.pods.get(&pod.key()).into_iter().flatten();
        if let Some(holding) = namesakes.min_by_key(|holding| holding.cpus != cpus) {
            load.remove(&self.layout, holding);
            // On an overbooked node, the pod is still owed what it has.
            load.memory.make_room(&self.layout, &self.memory, &holding.memory);
        }
        load
    }

    fn reshape(
        &self,
        mut load: Load,
        (old_pod, old_grants): (&Pod, &Grants),
        new: &Pod,
        verdict: Result<(), Refusal>,
    ) -> Result<Admission, Refusal> {
        let (mut demands, mut untouched) = (Vec::new(), Grants::new());
        for container in &new.containers {
            let mut demand = Demand::new(new, container, &self.settings);
            if let Some(before) = old_pod.container(&container.name) {
                let Some(grant) = old_grants.get(&container.name) else { continue };
                let before = Demand::new(old_pod, before, &self.settings);
                self.anchor(&mut demand, &before, grant)?;
                load.held |= &demand.kept;
                if demand.cpus == grant.cpus.len()
                    && demand.pinned_memory() == before.pinned_memory()
                {
                    // It takes part only so that pod scope knows where it is.
                    demand.pins_memory = false;
                    load.memory.add(&self.layout, &grant.booked);
                    untouched.insert(container.name.clone(), grant.clone());
                }
            }
            demands.push(demand);
        }
        let mut admission = self.decide(&load, new, &demands, verdict)?;
        admission.grants.extend(untouched);
        Ok(admission)
    }

    /// Ties `demand` to what the container keeps of `grant`.
    fn anchor(&self, demand: &mut Demand, before: &Demand, grant: &Grant) -> Result<(), Refusal> {
        if demand.cpus == before.cpus {
            // What is not resized is not judged again, even if it is degraded.
            demand.cpus = grant.cpus.len();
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
            "container {} cannot keep {} of {cpus:#} in whole cores, as full-pcpus-only requires",
            demand.name, demand.cpus
        );
        if found { Ok(kept) } else { Err(Refusal::new(Reason::SmtAlignment, message)) }
    }
}
