//! What is dear to read and seldom changes, kept until [`Linux::rest`].

use std::sync::{MutexGuard, PoisonError};

use cpuherd_engine::isolation::Thread;
use cpuherd_model::Machine;
use cpuherd_node::Fault;

use super::Linux;
use crate::masks::{online_cpus, threads};
use crate::read_machine;

#[derive(Debug, Default)]
pub(super) struct Recent {
    machine: Option<Machine>,
    kernel_threads: Option<Vec<Thread>>,
}

impl Linux {
    fn recent(&self) -> MutexGuard<'_, Recent> {
        self.recent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Hotplug does not wait for a request to end, so the CPUs that are online are always read.
    pub(super) fn recent_machine(&self) -> Result<Machine, Fault> {
        let (bounds, kept) = (self.cgroups.bounds(), &mut self.recent().machine);
        let is_current = |machine: &Machine| {
            machine.bounds == bounds
                && online_cpus(&self.root) == Some(machine.cpus_where(|cpu| cpu.online))
        };
        let machine = match kept.take().filter(is_current) {
            Some(machine) => machine,
            None => Machine { bounds, ..read_machine(&self.root).map_err(Fault::new)? },
        };
        Ok(kept.insert(machine).clone())
    }

    pub(super) fn recent_kernel_threads(&self) -> Vec<Thread> {
        let list = || threads::movable_kernel_threads(&self.root);
        self.recent().kernel_threads.get_or_insert_with(list).clone()
    }

    pub(super) fn has_just_listed(&self, thread: Thread) -> bool {
        self.recent().kernel_threads.as_ref().is_some_and(|threads| threads.contains(&thread))
    }
}
