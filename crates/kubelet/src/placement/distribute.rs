//! `distribute-cpus-across-numa`: equal parts from the fewest nodes that can give them, chosen so
//! that the nodes are left as evenly loaded as they can be.

use cpuherd_engine::{Reason, Refusal};
use cpuherd_model::{CpuOptions, CpuSet};

use super::choices::{Choices, as_overwritten};
use super::effort::{self, Effort};
use super::layout::{CpuLayout, Tier};
use super::pack::pack;

/// Chooses `count` CPUs, given at least that many in `free`.
pub fn distribute(
    layout: &CpuLayout,
    options: CpuOptions,
    mut free: CpuSet,
    count: usize,
    effort: &mut Effort,
) -> Result<CpuSet, Refusal> {
    let unit = if options.full_pcpus_only { layout.average(Tier::Core) } else { 1 };
    let options = CpuOptions { prefer_align_cpus_by_uncorecache: false, ..options };
    if count == 0 || !count.is_multiple_of(unit) {
        return Ok(pack(layout, options, free, count));
    }
    let nodes = layout.ranked(Tier::Node, &free);
    let room: Vec<_> = nodes.iter().map(|node| node.common(&free)).collect();
    let units_per_node = layout.cpus.len().div_ceil(unit).div_ceil(layout.node_ids.len());
    let mut widths = (count / unit).div_ceil(units_per_node)..=(count / unit).min(nodes.len());
    let mut search = NumaSearch { room: &room, count, unit, work: 0, effort };
    let Some(split) = widths.find_map(|width| search.best(width).transpose()).transpose()? else {
        return Ok(pack(layout, options, free, count));
    };

    let (mut taken, mut given) = (CpuSet::new(), 0);
    let mut take = |node: usize, amount: usize| {
        let here = nodes[node] & &free;
        let has_room = here.len() >= amount;
        if has_room {
            let part = pack(layout, options, here, amount);
            free -= &part;
            taken |= &part;
            given += part.len();
        }
        has_room
    };
    for &node in &split.nodes {
        take(node, split.share);
    }
    let mut extra = (count - split.share * split.nodes.len()) / unit;
    while extra > 0 {
        let round = split.givers.iter().filter(|&&node| take(node, unit)).take(extra).count();
        if round == 0 {
            return Err(effort::endless("loops for ever over NUMA nodes that have run out"));
        }
        extra -= round;
    }
    if given != count {
        let message = format!(
            "{count} CPUs could be distributed, but the kubelet mislays its choice of NUMA nodes \
             and reports an accounting error"
        );
        return Err(Refusal::new(Reason::Unexpected, message));
    }
    Ok(taken)
}

struct Split {
    /// Each of these gives `share` CPUs.
    nodes: Vec<usize>,
    share: usize,
    /// These take turns to give the rest, a unit at a time.
    givers: Vec<usize>,
    unevenness: f64,
}

struct NumaSearch<'a> {
    /// The free CPUs of each node that has any.
    room: &'a [usize],
    count: usize,
    /// CPUs are handed out this many at a time.
    unit: usize,
    work: u64,
    effort: &'a mut Effort,
}

impl NumaSearch<'_> {
    /// What the kubelet makes of the first of the most even splits over `width` nodes.
    fn best(&mut self, width: usize) -> Result<Option<Split>, Refusal> {
        let (room, unit) = (self.room, self.unit);
        let share = self.count / width / unit * unit;
        let mut best: Option<Split> = None;
        let mut choices = Choices::new(room.len(), width);
        let stopped_at = loop {
            let Some(nodes) = choices.next() else { break None };
            if best.as_ref().is_some_and(|best| best.unevenness == 0.0) {
                break Some(nodes);
            }
            self.spend(effort::NODE_SET)?;
            let units: usize = nodes.iter().map(|&node| room[node] / unit).sum();
            if units * unit < self.count || nodes.iter().any(|&node| room[node] < share) {
                continue;
            }
            let (unevenness, givers) = self.best_givers(nodes, share)?;
            if unevenness < best.as_ref().map_or(f64::INFINITY, |best| best.unevenness) {
                best = Some(Split { nodes: nodes.to_vec(), share, givers, unevenness });
            }
        };
        Ok(best.map(|best| Split {
            nodes: as_overwritten(best.nodes, room.len(), stopped_at),
            ..best
        }))
    }

    /// Which of `nodes` should give what is missing after their shares, and how uneven that leaves
    /// the machine. The most givers win a tie.
    fn best_givers(&mut self, nodes: &[usize], share: usize) -> Result<(f64, Vec<usize>), Refusal> {
        let (unit, extra) = (self.unit, self.count - share * nodes.len());
        let mut left = self.room.to_vec();
        for &node in nodes {
            left[node] -= share;
        }
        if extra == 0 {
            return Ok((unevenness(&left), Vec::new()));
        }
        let able: Vec<_> = nodes.iter().copied().filter(|&node| left[node] >= unit).collect();
        self.spend(effort::subsets(able.len()).saturating_mul(effort::REMAINDER))?;
        let (mut least, mut best, mut after) = (f64::INFINITY, Vec::new(), left.clone());
        for width in (1..=able.len()).rev() {
            let mut choices = Choices::new(able.len(), width);
            while let Some(chosen) = choices.next() {
                let givers = || chosen.iter().map(|&at| able[at]);
                if givers().map(|node| left[node]).sum::<usize>() < extra {
                    continue;
                }
                // The kubelet counts odd threads in the test above, then waits for whole cores.
                if givers().map(|node| left[node] / unit).sum::<usize>() < extra / unit {
                    return Err(effort::endless(
                        "loops for ever, as full-pcpus-only leaves it threads that make no core",
                    ));
                }
                let rounds = (1..).flat_map(|round| givers().map(move |node| (node, round)));
                let turns = rounds.filter(|&(node, round)| left[node] >= round * unit);
                after.copy_from_slice(&left);
                turns.take(extra / unit).for_each(|(node, _)| after[node] -= unit);
                let unevenness = unevenness(&after);
                if unevenness < least {
                    (least, best) = (unevenness, chosen.to_vec());
                }
            }
        }
        Ok((least, as_overwritten(best, able.len(), None).into_iter().map(|at| able[at]).collect()))
    }

    fn spend(&mut self, work: u64) -> Result<(), Refusal> {
        self.work = self.work.saturating_add(work);
        let (count, nodes) = (self.count, self.room.len());
        self.effort.spend(self.work, || {
            format!("scores every way to distribute {count} CPUs over {nodes} NUMA nodes")
        })
    }
}

/// The standard deviation, rounded where the kubelet rounds, so that the same splits tie.
#[expect(clippy::cast_precision_loss, reason = "these are counts of CPUs")]
fn unevenness(amounts: &[usize]) -> f64 {
    let rounded = |value: f64| (value * 1000.0).round() / 1000.0;
    let count = amounts.len() as f64;
    let mean = rounded(amounts.iter().sum::<usize>() as f64 / count);
    let squares: f64 = amounts.iter().map(|&amount| (amount as f64 - mean).powi(2)).sum();
    rounded((squares / count).sqrt())
}
