//! Where a thread may run, by system call, which costs a small part of what `/proc` does.

use cpuherd_model::{CpuId, CpuSet, Pid};
use rustix::io::Errno;
use rustix::thread::{CpuSet as Mask, sched_getaffinity, sched_setaffinity};

/// To the kernel, this is the calling thread.
pub(crate) const CALLER: Pid = Pid(0);

fn raw(thread: Pid) -> Option<rustix::process::Pid> {
    rustix::process::Pid::from_raw(thread.0.try_into().unwrap_or(i32::MAX))
}

/// `None` if it has ended, or on a machine too large for the call.
pub(crate) fn of(thread: Pid) -> Option<CpuSet> {
    let mask = sched_getaffinity(raw(thread)).ok()?;
    let cpus = (0..).take(Mask::MAX_CPU).filter(|&cpu| mask.is_set(cpu as usize));
    Some(cpus.take(mask.count() as usize).map(CpuId).collect())
}

/// Keeps a thread on `cpus`, as far as its cpuset has them.
pub(crate) fn set(thread: Pid, cpus: &CpuSet) -> Result<(), Errno> {
    let mut mask = Mask::new();
    let numbers = cpus.iter().map(|cpu| cpu.0 as usize);
    numbers.filter(|&cpu| cpu < Mask::MAX_CPU).for_each(|cpu| mask.set(cpu));
    sched_setaffinity(raw(thread), &mask)
}

/// Where the calling thread may run. `None` on a machine too large for the call.
pub fn own_cpus() -> Option<CpuSet> {
    of(CALLER)
}

/// Takes the calling thread off the first of `choices` that leaves it a CPU, so that it is not
/// itself the noise that it finds.
pub fn step_aside(choices: &[&CpuSet]) {
    let own = own_cpus().unwrap_or_default();
    if let Some(rest) = choices.iter().map(|&cpus| &own - cpus).find(|rest| !rest.is_empty()) {
        // If it has to stay, it adds a little time to what it measures.
        let _ = set(CALLER, &rest);
    }
}
