//! Holds the bindings and the protection of [`cpuherd_engine::AvailableMemory`] against what the nodes have now.

use cpuherd_engine::{AvailableMemory, Workload};
use cpuherd_model::{Bytes, Container, Machine};

use crate::reconciliation::Reconciliation;
use crate::{Event, Fault, Host};

/// What a container may still take of its limit.
fn unused(host: &impl Host, workload: &Workload, container: &Container) -> Result<Bytes, Fault> {
    let in_use = host.memory_taken(&host.platform().layout.container(workload, container))?;
    Ok(Bytes(workload.memory_limit(container).unwrap_or_default().0.saturating_sub(in_use.0)))
}

impl<H: Host> Reconciliation<'_, H> {
    /// What the nodes can supply, less what bound containers may still take.
    pub fn spare_memory(&self) -> Result<AvailableMemory, Fault> {
        let mut spare = self.host.available_memory();
        for workload in &self.ledger.allocations.commands {
            for (container, grant) in workload.running() {
                let nodes = workload.mems_of(container, grant);
                if !nodes.is_empty() && !spare.0.is_empty() {
                    spare.promise(nodes, unused(self.host, workload, container)?);
                }
            }
        }
        Ok(spare)
    }

    /// Lifts each binding whose nodes cannot supply the rest of the container's limit, and each
    /// protection that others can no longer spare.
    pub fn relieve_short_memory(&mut self, machine: &Machine) -> Result<(), Fault> {
        let commands = &mut self.ledger.allocations.commands;
        if commands.iter().all(|workload| workload.guarded_containers().next().is_none()) {
            return Ok(());
        }
        let available = self.host.available_memory();
        for workload in commands {
            let is_scarce = available.until_scarce(machine, &workload.exclusive_cpus()) == Bytes(0);
            if is_scarce && std::mem::take(&mut workload.owner.is_protected) {
                self.events.push(Event::MemoryUnprotected { workload: workload.name().to_owned() });
            }
            for (name, nodes) in workload.owner.local_memory.clone() {
                let Some(container) = workload.request.container(&name) else { continue };
                if !available.sustains(machine, &nodes, unused(self.host, workload, container)?) {
                    workload.owner.local_memory.remove(&name);
                    let workload = workload.name().to_owned();
                    self.events.push(Event::MemoryUnbound { workload, nodes });
                }
            }
        }
        Ok(())
    }
}
