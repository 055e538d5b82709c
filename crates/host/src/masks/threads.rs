//! Threads: which are the kernel's, and where each may run.

use std::collections::BTreeSet;

use cpuherd_engine::isolation::{KTHREADD, ThreadId};
use cpuherd_model::{CpuSet, NodeId, Pid};
use nix::libc;
use procfs_core::FromRead;
use procfs_core::process::{Stat, StatFlags};

use crate::{Root, affinity};

/// Of `linux/kcmp.h`.
const KCMP_VM: libc::c_long = 1;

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
    unsafe { libc::syscall(libc::SYS_kcmp, first, second, KCMP_VM, 0, 0) == 0 }
}

/// A large machine has thousands, so they are listed in one read where the kernel can do that.
pub(crate) fn kernel_threads(root: &Root) -> BTreeSet<Pid> {
    let mut all = started_by_the_kernel(root);
    all.retain(|&id| has_no_memory(id) || is_kernels(root, id));
    all
}

/// The kernel's threads, and the programs that it has started, such as core dump handlers.
pub(crate) fn started_by_the_kernel(root: &Root) -> BTreeSet<Pid> {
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

/// Workers follow their workqueue's mask, and an interrupt's thread follows its interrupt. A new
/// thread passes for a movable one until its creator has bound it.
pub(crate) fn identify_movable(root: &Root, id: Pid) -> Option<ThreadId> {
    let stat = stat(root, id).filter(|stat| has_flag(stat, StatFlags::PF_KTHREAD))?;
    let is_fixed = has_flag(&stat, StatFlags::PF_NO_SETAFFINITY) || stat.comm.starts_with("irq/");
    (!is_fixed).then_some(ThreadId { id, started: stat.starttime })
}

pub(crate) fn movable_kernel_thread(root: &Root, id: Pid, reserved: &CpuSet) -> Option<ThreadId> {
    // Most are bound to one CPU, which is cheaper to learn than their flags.
    affinity::of(id).filter(|cpus| cpus.len() > 1 || cpus.is_subset(reserved))?;
    identify_movable(root, id)
}

/// The node in the name of `kswapd0` or `kcompactd0`, which run on that node's CPUs.
pub(crate) fn node_of(root: &Root, id: Pid) -> Option<NodeId> {
    let name = stat(root, id)?.comm;
    let number = ["kswapd", "kcompactd"].iter().find_map(|stem| name.strip_prefix(stem))?;
    number.parse().ok().map(NodeId)
}

/// A thread's affinity with the CPUs that are offline or on their way there, which the system call
/// leaves out.
pub(crate) fn whole_affinity(root: &Root, id: Pid) -> Option<CpuSet> {
    let status = root.read_text(format!("/proc/{id}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?.parse().ok()
}

/// The main thread of a thread's process, then that of each parent, up to PID 1.
pub(crate) fn ancestors(root: &Root, id: Pid) -> impl Iterator<Item = ThreadId> {
    let own = name_and_process(root, id).and_then(|(_, process)| stat(root, process));
    let parent = |child: &Stat| stat(root, Pid(child.ppid.cast_unsigned()));
    let all = std::iter::successors(own, parent);
    let all = all.map(|it| ThreadId { id: Pid(it.pid.cast_unsigned()), started: it.starttime });
    all.filter(move |thread| thread.id != id)
}
