//! Affinity by system call, which costs a small part of what `/proc/PID/status` does.

use cpuherd_model::{CpuId, CpuSet};
use rustix::io::Errno;
use rustix::thread::{CpuSet as Mask, sched_getaffinity, sched_setaffinity};

pub(super) fn cpus_in(mask: &Mask) -> CpuSet {
    (0..).take(Mask::MAX_CPU).filter(|&cpu| mask.is_set(cpu as usize)).map(CpuId).collect()
}

/// Where the calling thread may run. `None` on a machine too large for the call.
pub fn own_cpus() -> Option<CpuSet> {
    sched_getaffinity(None).ok().map(|mask| cpus_in(&mask))
}

/// Keeps the calling thread on `cpus`, as far as its cpuset has them.
pub(super) fn keep_to(cpus: &CpuSet) -> Result<(), Errno> {
    let mut mask = Mask::new();
    let numbers = cpus.iter().map(|cpu| cpu.0 as usize);
    numbers.filter(|&cpu| cpu < Mask::MAX_CPU).for_each(|cpu| mask.set(cpu));
    sched_setaffinity(None, &mask)
}

/// Takes the calling thread off the first of `choices` that leaves it a CPU, so that it is not
/// itself the noise that it finds.
pub fn step_aside(choices: &[&CpuSet]) {
    let own = own_cpus().unwrap_or_default();
    if let Some(rest) = choices.iter().map(|&cpus| &own - cpus).find(|rest| !rest.is_empty()) {
        // If it has to stay, it adds a little time to what it measures.
        let _ = keep_to(&rest);
    }
}
