//! `distribute-cpus-across-numa`: equal parts from the fewest nodes that can give them, chosen so
//! that the nodes are left as evenly loaded as they can be.

use cpuherd_engine::{Reason, Refusal};
use cpuherd_model::{CpuOptions, CpuSet};

use super::effort::{self, Effort};
use super::layout::{Layout, Tier};
use super::pack::pack;

/// Chooses `count` CPUs, given at least that many in `free`.
pub fn distribute(
    layout: &Layout,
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
    let mut search = Search { room: &room, count, unit, work: 0, effort };
    let Some(split) = widths.find_map(|width| search.best(width).transpose()).transpose()? else {
        return Ok(pack(layout, options, free, count));
    };

    let (mut taken, mut given) = (CpuSet::new(), 0);
    for (node, amount) in split {
        let part = pack(layout, options, nodes[node] & &free, amount);
        free -= &part;
        taken |= &part;
        given += part.len();
    }
    if given != count {
        let message = format!("the kubelet loses count while it distributes {count} CPUs");
        return Err(Refusal::new(Reason::Unexpected, message));
    }
    Ok(taken)
}

/// Which node gives how many CPUs, in turn. A node's share and each extra unit are packed apart.
type Split = Vec<(usize, usize)>;

struct Search<'a> {
    /// The free CPUs of each node that has any.
    room: &'a [usize],
    count: usize,
    /// CPUs are handed out this many at a time.
    unit: usize,
    work: u64,
    effort: &'a mut Effort,
}

impl Search<'_> {
    /// The first of the most even splits over `width` nodes.
    fn best(&mut self, width: usize) -> Result<Option<Split>, Refusal> {
        let (room, unit) = (self.room, self.unit);
        let share = self.count / width / unit * unit;
        let extra = self.count - share * width;
        let mut best: Option<(f64, Split)> = None;
        let mut choices = Choices::new(room.len(), width);
        while let Some(chosen) = choices.next() {
            if best.as_ref().is_some_and(|(unevenness, _)| *unevenness == 0.0) {
                break;
            }
            self.spend(effort::NODE_SET)?;
            let units: usize = chosen.iter().map(|&node| room[node] / unit).sum();
            if units * unit < self.count || chosen.iter().any(|&node| room[node] < share) {
                continue;
            }
            let shares: Split = chosen.iter().map(|&node| (node, share)).collect();
            self.each_completion(shares, extra, |unevenness, split| {
                if best.as_ref().is_none_or(|(least, _)| unevenness < *least) {
                    best = Some((unevenness, split.clone()));
                }
            })?;
        }
        Ok(best.map(|(_, split)| split))
    }

    /// Offers each way to add `extra` CPUs to `split`, starting with the most nodes.
    fn each_completion(
        &mut self,
        mut split: Split,
        extra: usize,
        mut offer: impl FnMut(f64, &Split),
    ) -> Result<(), Refusal> {
        let (unit, shares) = (self.unit, split.len());
        let mut left = self.room.to_vec();
        for &(node, share) in &split {
            left[node] -= share;
        }
        if extra == 0 {
            offer(unevenness(&left), &split);
            return Ok(());
        }
        let able: Vec<_> =
            split.iter().map(|&(node, _)| node).filter(|&node| left[node] >= unit).collect();
        self.spend(effort::subsets(able.len()).saturating_mul(effort::REMAINDER))?;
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
                split.extend(turns.take(extra / unit).map(|(node, _)| (node, unit)));
                split[shares..].iter().for_each(|&(node, _)| left[node] -= unit);
                offer(unevenness(&left), &split);
                split.drain(shares..).for_each(|(node, _)| left[node] += unit);
            }
        }
        Ok(())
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

/// Every choice of `width` numbers below `limit`, in lexical order.
struct Choices {
    chosen: Vec<usize>,
    limit: usize,
    started: bool,
}

impl Choices {
    fn new(limit: usize, width: usize) -> Self {
        Self { chosen: (0..width).collect(), limit, started: false }
    }

    fn next(&mut self) -> Option<&[usize]> {
        if std::mem::replace(&mut self.started, true) {
            let slack = self.limit - self.chosen.len();
            let at = (0..self.chosen.len()).rfind(|&at| self.chosen[at] < at + slack)?;
            let first = self.chosen[at] + 1;
            self.chosen[at..].iter_mut().zip(first..).for_each(|(slot, number)| *slot = number);
        }
        Some(&self.chosen)
    }
}
