//! Threads: which are the kernel's, and where each may run.

use std::collections::BTreeSet;

use cpuherd_engine::isolation::{KTHREADD, ThreadId};
use cpuherd_model::{CpuSet, Pid};
use nix::libc;
use procfs_core::FromRead;
use procfs_core::process::{Stat, StatFlags};

use crate::{Root, affinity};

/// `KCMP_VM`, of `linux/kcmp.h`.
const SAME_MEMORY: libc::c_long = 1;

pub(crate) fn stat(root: &Root, id: Pid) -> Option<Stat> {
    Stat::from_read(&root.read(format!("/proc/{id}/task/{id}/stat")).ok()?[..]).ok()
}

fn has_flag(stat: &Stat, flag: StatFlags) -> bool {
    stat.flags & flag.bits() != 0
}

pub(crate) fn identify(root: &Root, id: Pid) -> Option<ThreadId> {
    Some(ThreadId { id, started: stat(root, id)?.starttime })
}

/// A thread's own name, and its process.
pub(crate) fn name_and_process(root: &Root, id: Pid) -> Option<(String, Pid)> {
    let status = root.read_text(format!("/proc/{id}/status")).ok()?;
    let field = |key| status.lines().find_map(|line| line.strip_prefix(key)).map(str::trim);
    Some((field("Name:")?.to_owned(), Pid(field("Tgid:")?.parse().ok()?)))
}

pub(crate) fn is_alive(root: &Root, thread: ThreadId) -> bool {
    identify(root, thread.id) == Some(thread)
}

pub(crate) fn is_kernels(root: &Root, id: Pid) -> bool {
    stat(root, id).is_some_and(|stat| has_flag(&stat, StatFlags::PF_KTHREAD))
}

/// True of nearly every kernel thread, and much cheaper to learn than its flags.
#[expect(unsafe_code)]
fn has_no_memory(id: Pid) -> bool {
    let [first, second] = [KTHREADD, id].map(|id| libc::c_long::from(id.0.cast_signed()));
    // SAFETY: this comparison takes only numbers.
    unsafe { libc::syscall(libc::SYS_kcmp, first, second, SAME_MEMORY, 0, 0) == 0 }
}

/// A large machine has thousands, so they are listed in one read where the kernel can do that.
pub(crate) fn kernel_threads(root: &Root) -> BTreeSet<Pid> {
    if !is_kernels(root, KTHREADD) {
        // This PID namespace has none.
        return BTreeSet::new();
    }
    let id = |text: &str| text.parse().ok().map(Pid);
    if let Ok(list) = root.read_text("/proc/2/task/2/children") {
        // Programs that the kernel starts, such as core dump handlers, are its children too.
        let is_thread = |&id: &Pid| has_no_memory(id) || is_kernels(root, id);
        return list.split(' ').filter_map(id).filter(is_thread).chain([KTHREADD]).collect();
    }
    let all = root.list("/proc").unwrap_or_default();
    all.iter().filter_map(|name| id(name)).filter(|&id| is_kernels(root, id)).collect()
}

/// Workers follow their workqueue's mask, and an interrupt's thread follows its interrupt.
pub(crate) fn movable_kernel_thread(root: &Root, id: Pid, reserved: &CpuSet) -> Option<ThreadId> {
    // Most are bound to one CPU, which is cheaper to learn than their flags.
    affinity::of(id).filter(|cpus| cpus.len() > 1 || cpus.is_subset(reserved))?;
    let stat = stat(root, id).filter(|stat| has_flag(stat, StatFlags::PF_KTHREAD))?;
    let is_fixed = has_flag(&stat, StatFlags::PF_NO_SETAFFINITY) || stat.comm.starts_with("irq/");
    (!is_fixed).then_some(ThreadId { id, started: stat.starttime })
}

/// Whether a change of its cpuset erases a thread's affinity, as it does before Linux 6.2.
pub(crate) fn kernel_forgets_affinities() -> bool {
    kernel_is_before([6, 2])
}

pub(crate) fn kernel_is_before(version: [u32; 2]) -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let numbers =
        release.split(|c: char| !c.is_ascii_digit()).map_while(|one| one.parse::<u32>().ok());
    numbers.take(2).lt(version)
}
