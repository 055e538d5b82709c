//! Threads: which are the kernel's, and where each may run.

use std::collections::BTreeSet;
use std::path::Path;

use cpuherd_engine::isolation::Thread;
use cpuherd_model::{CpuId, CpuSet, Pid};
use procfs_core::FromRead;
use procfs_core::process::{Stat, StatFlags};
use rustix::io::Errno;
use rustix::thread::{CpuSet as RawSet, sched_getaffinity, sched_setaffinity};

use crate::Root;

const KTHREADD: Pid = Pid(2);

fn stat(root: &Root, id: Pid) -> Option<Stat> {
    Stat::from_read(&root.read(format!("/proc/{id}/task/{id}/stat")).ok()?[..]).ok()
}

fn has_flag(stat: &Stat, flag: StatFlags) -> bool {
    stat.flags & flag.bits() != 0
}

pub(crate) fn identify(root: &Root, id: Pid) -> Option<Thread> {
    Some(Thread { id, started: stat(root, id)?.starttime })
}

pub(super) fn is_alive(root: &Root, thread: Thread) -> bool {
    identify(root, thread.id) == Some(thread)
}

pub(crate) fn is_kernels(root: &Root, id: Pid) -> bool {
    stat(root, id).is_some_and(|stat| has_flag(&stat, StatFlags::PF_KTHREAD))
}

/// A large machine has thousands, so they are listed in one read where the kernel can do that.
pub(crate) fn kernel_threads(root: &Root) -> BTreeSet<Pid> {
    if !is_kernels(root, KTHREADD) {
        // This PID namespace has none.
        return BTreeSet::new();
    }
    let id = |text: &str| text.parse().ok().map(Pid);
    if let Ok(list) = root.read_text("/proc/2/task/2/children") {
        return list.split(' ').filter_map(id).chain([KTHREADD]).collect();
    }
    let all = root.list("/proc").unwrap_or_default();
    all.iter().filter_map(|name| id(name)).filter(|&id| is_kernels(root, id)).collect()
}

/// Workers follow their workqueue's mask, and an interrupt's thread follows its interrupt.
pub(super) fn movable_kernel_threads(root: &Root) -> Vec<Thread> {
    let movable = |id| {
        let stat = stat(root, id).filter(|stat| has_flag(stat, StatFlags::PF_KTHREAD))?;
        let is_fixed =
            has_flag(&stat, StatFlags::PF_NO_SETAFFINITY) || stat.comm.starts_with("irq/");
        (!is_fixed).then_some(Thread { id, started: stat.starttime })
    };
    let threads = if are_within_reach(root) { kernel_threads(root) } else { BTreeSet::new() };
    threads.into_iter().filter_map(movable).collect()
}

/// Whether the ids under `root` mean the same threads to this process's system calls.
pub(crate) fn are_within_reach(root: &Root) -> bool {
    root.read_link("/proc/self").is_ok_and(|own| own == Path::new(&std::process::id().to_string()))
}

/// Whether a change of its cpuset erases a thread's affinity, as it does before Linux 6.2.
pub(crate) fn kernel_forgets_affinities() -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let numbers =
        release.split(|c: char| !c.is_ascii_digit()).map_while(|one| one.parse::<u32>().ok());
    numbers.take(2).lt([6, 2])
}

fn raw(id: Pid) -> Option<rustix::process::Pid> {
    rustix::process::Pid::from_raw(id.0.cast_signed())
}

pub(crate) fn affinity(id: Pid) -> Option<CpuSet> {
    let mask = sched_getaffinity(Some(raw(id)?)).ok()?;
    let cpus = (0..).zip(0..RawSet::MAX_CPU).filter(|&(_, bit)| mask.is_set(bit));
    Some(cpus.take(mask.count() as usize).map(|(cpu, _)| CpuId(cpu)).collect())
}

pub(super) fn set_affinity(id: Pid, cpus: &CpuSet) -> Result<(), Errno> {
    let mut mask = RawSet::new();
    let bits = cpus.iter().map(|cpu| cpu.0 as usize);
    bits.filter(|&bit| bit < RawSet::MAX_CPU).for_each(|bit| mask.set(bit));
    sched_setaffinity(Some(raw(id).ok_or(Errno::SRCH)?), &mask)
}
