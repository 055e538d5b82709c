//! Which CPUs are kept for the host.

use std::cmp::Reverse;

use cpuherd_model::{CpuPolicy, CpuSet, Resource, Settings};

use super::layout::{CpuLayout, HardwareThread};
use super::pick::{ids, same_core};

/// `reservedSystemCPUs`, or as many CPUs as the reserved amounts come to, rounded up. Those are
/// never `pinned` ones, even if that leaves too few, and are the `previous` ones where possible.
pub fn reserve(
    layout: &CpuLayout,
    settings: &Settings,
    previous: &CpuSet,
    pinned: &CpuSet,
) -> CpuSet {
    if !settings.reserved_cpus.is_empty() || settings.cpu_policy == CpuPolicy::None {
        return &settings.reserved_cpus & &layout.usable;
    }
    let amount = settings.kube_reserved.amount(&Resource::Cpu)
        + settings.system_reserved.amount(&Resource::Cpu);
    let count = usize::try_from(amount.to_count()).unwrap_or(usize::MAX);

    let threads = layout.sorted_threads(&(&layout.usable - pinned));
    let mut reserved = CpuSet::new();
    let kept: Vec<_> =
        threads.iter().copied().filter(|thread| previous.contains(thread.id)).collect();
    take(layout, &kept, count, &mut reserved);
    take(layout, &threads, count, &mut reserved);
    reserved
}

/// Brings `reserved` up to `count`, leaving fast, isolated and whole cores to workloads.
fn take(layout: &CpuLayout, threads: &[HardwareThread], count: usize, reserved: &mut CpuSet) {
    let mut cores: Vec<_> = threads.chunk_by(same_core).collect();
    while reserved.len() < count {
        let short = count - reserved.len();
        let left =
            |core: &[HardwareThread]| core.iter().filter(|t| !reserved.contains(t.id)).count();
        cores.retain(|core| left(core) > 0);
        let cost = |core: &&&[HardwareThread]| {
            let begun = left(core) < core.len();
            let isolated = layout.isolated.contains(core[0].id);
            (isolated, Reverse(core[0].core_type), !begun, left(core) > short, core[0].id)
        };
        let Some(core) = cores.iter().min_by_key(cost) else { return };
        let more = core.iter().copied().filter(|thread| !reserved.contains(thread.id));
        *reserved |= &ids(more.take(short));
    }
}
