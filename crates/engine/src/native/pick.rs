//! Chooses CPUs from a set that has enough of them. What may be chosen is the caller's business.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use cpuherd_model::{Cpu, CpuSet};

use super::layout::{CpuLayout, HardwareThread, in_order};

fn same_zone(a: &HardwareThread, b: &HardwareThread) -> bool {
    a.zone == b.zone
}

fn same_cache(a: &HardwareThread, b: &HardwareThread) -> bool {
    a.cache == b.cache
}

pub fn same_core(a: &HardwareThread, b: &HardwareThread) -> bool {
    a.core == b.core
}

type SameDomain = fn(&HardwareThread, &HardwareThread) -> bool;
const LEVELS: [SameDomain; 3] = [same_zone, same_cache, same_core];

pub fn ids(threads: impl IntoIterator<Item = HardwareThread>) -> CpuSet {
    threads.into_iter().map(|thread| thread.id).collect()
}

/// `count` CPUs on the fewest zones, caches and cores, from the fullest that will do.
pub fn packed(layout: &CpuLayout, available: &CpuSet, count: usize) -> CpuSet {
    ids(narrowed(layout.sorted_threads(available), count, &LEVELS).into_iter().take(count))
}

/// How far `cpus` are from the best that an empty machine could do, the graver measure first:
/// in caches and cores too many or, `across_cores`, in cores too few and caches too many.
pub fn excess(layout: &CpuLayout, cpus: &CpuSet, across_cores: bool) -> [usize; 2] {
    let threads = layout.sorted_threads(cpus);
    let (caches, cores) =
        (threads.chunk_by(same_cache).count(), threads.chunk_by(same_core).count());
    let more_caches = caches - threads.len().div_ceil(layout.largest_cache);
    if across_cores {
        [threads.len() - cores, more_caches]
    } else {
        [more_caches, cores - threads.len().div_ceil(layout.largest_core)]
    }
}

/// Keeps, level by level, the fewest groups that hold `count`: the largest, then the best fit.
fn narrowed(
    threads: Vec<HardwareThread>,
    count: usize,
    levels: &[SameDomain],
) -> Vec<HardwareThread> {
    let Some((&level, below)) = levels.split_first() else { return threads };
    let mut groups: Vec<_> = threads.chunk_by(level).collect();
    groups.sort_by_key(|group| Reverse(group.len()));
    let (mut kept, mut sizes) = (Vec::new(), Vec::new());
    for (at, largest) in groups.iter().enumerate() {
        let short = count - kept.len();
        if largest.len() < short {
            kept.extend_from_slice(largest);
            continue;
        }
        let cost = |group: &&&[HardwareThread]| {
            let mut touched = [0; LEVELS.len()];
            for (touched, &level) in touched.iter_mut().zip(below) {
                sizes.clear();
                sizes.extend(group.chunk_by(level).map(<[_]>::len));
                *touched = fewest(&mut sizes, short);
            }
            // Among equals, use up a core that is split already, and then the larger core.
            (touched, group.len(), Reverse(group[0].core_size))
        };
        let fitting = groups[at..].iter().take_while(|group| group.len() >= short);
        let has_choice = fitting.clone().nth(1).is_some();
        let best = if has_choice { fitting.min_by_key(cost) } else { None };
        kept.extend_from_slice(best.unwrap_or(largest));
        break;
    }
    narrowed(kept, count, below)
}

/// The fewest groups of these `sizes` that hold `count`.
fn fewest(sizes: &mut [usize], count: usize) -> usize {
    sizes.sort_unstable_by_key(|&size| Reverse(size));
    let mut total = 0;
    let still_short = |size: &usize| {
        let short = total < count;
        total += size;
        short
    };
    sizes.iter().copied().take_while(still_short).count()
}

/// `count` CPUs on as many cores as there are: `distribute-cpus-across-cores`.
pub fn across_cores(layout: &CpuLayout, available: &CpuSet, count: usize) -> CpuSet {
    let threads = narrowed(layout.sorted_threads(available), count, &[same_zone]);
    let mut chosen = CpuSet::new();
    for round in 0..threads.iter().map(|thread| thread.core_size).max().unwrap_or(0) {
        // A core that nobody else uses is the point of the option, so those come first.
        for idle in [true, false] {
            let cores = threads.chunk_by(same_core);
            let cores = cores.filter(|core| (core.len() == core[0].core_size) == idle);
            let offered = ids(cores.filter_map(|core| core.get(round).copied()));
            chosen |= &packed(layout, &offered, count - chosen.len());
        }
    }
    chosen
}

/// Splits `count` evenly over the zones of `available`, in whole cores if `by_core`:
/// `distribute-cpus-across-numa`. It gives each zone's CPUs with its share.
pub fn even_shares(
    layout: &CpuLayout,
    available: &CpuSet,
    count: usize,
    by_core: bool,
) -> Vec<(CpuSet, usize)> {
    let threads = layout.sorted_threads(available);
    let mut shares: Vec<_> = threads.chunk_by(same_zone).map(|zone| (zone, 0)).collect();
    let mut short = count;
    while short > 0 {
        let open = shares.iter_mut().filter(|(zone, share)| *share < zone.len());
        let Some((zone, share)) = open.min_by_key(|(zone, share)| (*share, Reverse(zone.len())))
        else {
            break;
        };
        let step = if by_core { zone[*share].core_size.min(short) } else { 1 };
        *share += step;
        short -= step;
    }
    shares.into_iter().map(|(zone, share)| (ids(zone.iter().copied()), share)).collect()
}

/// Up to `count` CPUs, nearest first to `around`: those CPUs themselves, then their cores, caches
/// and zones, then by distance. `around` may have CPUs that are offline or gone.
pub fn nearest(layout: &CpuLayout, available: &CpuSet, count: usize, around: &CpuSet) -> CpuSet {
    let core = |cpu: &Cpu| Some((cpu.socket, cpu.core?));
    let cache = |cpu: &Cpu| Some((cpu.socket, cpu.l3?));
    let anchors = || around.iter().filter_map(|id| layout.machine.cpu(id));
    let cores: BTreeSet<_> = anchors().filter_map(core).collect();
    let caches: BTreeSet<_> = anchors().filter_map(cache).collect();
    let zones = in_order(anchors().filter_map(|cpu| layout.zone_of(cpu.numa)));

    let mut rings = BTreeMap::<_, CpuSet>::new();
    for thread in layout.threads(available) {
        let cpu = layout.machine.cpu(thread.id);
        let remoteness = (
            !around.contains(thread.id),
            !cpu.and_then(core).is_some_and(|core| cores.contains(&core)),
            // A cache can span nodes, and memory is further away than a cache.
            layout.distance(thread.zone, &zones),
            !cpu.and_then(cache).is_some_and(|cache| caches.contains(&cache)),
        );
        rings.entry(remoteness).or_default().insert(thread.id);
    }
    rings
        .values()
        .fold(CpuSet::new(), |chosen, ring| &chosen | &packed(layout, ring, count - chosen.len()))
}
