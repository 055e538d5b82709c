//! The topology manager: each resource lists the sets of NUMA nodes that could serve it, and one
//! set is chosen for all.

use std::iter::successors;

use cpuherd_engine::Refusal;
use cpuherd_model::{Machine, NodeId, NodeSet, Settings, TopologyPolicy};

use super::effort::{self, Effort};

/// Some of [`Nodes`], by position. Masks order as the kubelet's do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct NumaMask(usize);

impl NumaMask {
    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    pub fn holds(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    pub fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn positions(self) -> impl Iterator<Item = usize> {
        let rests = successors(Some(self.0), |&bits| Some(bits & bits.wrapping_sub(1)));
        rests.take_while(|&bits| bits != 0).map(|bits| bits.trailing_zeros() as usize)
    }

    /// Every subset but the empty one.
    pub fn subsets(self) -> impl Iterator<Item = Self> + Clone {
        let all = successors(Some(self.0), move |&bits| Some(bits.wrapping_sub(1) & self.0));
        all.take_while(|&bits| bits != 0).map(Self)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Hint {
    pub mask: NumaMask,
    /// Whether an empty machine could not do with fewer nodes.
    pub preferred: bool,
}

/// The NUMA nodes that hints range over.
#[derive(Debug)]
pub struct Nodes {
    ids: Vec<NodeId>,
    /// Between positions. Empty unless `prefer-closest-numa-nodes` applies.
    distances: Vec<Vec<u32>>,
}

/// An amount for each mask.
pub struct Sums(Vec<u64>);

impl Sums {
    pub fn of(&self, mask: NumaMask) -> u64 {
        self.0[mask.0]
    }
}

impl Nodes {
    pub fn new(ids: Vec<NodeId>, machine: &Machine, settings: &Settings) -> Self {
        let place = |id| machine.numa.iter().position(|node| node.id == id);
        let distance =
            |from, to| machine.numa[place(from)?].distances.as_ref()?.get(place(to)?).copied();
        let row = |&from| ids.iter().map(|&to| distance(from, to).unwrap_or(0)).collect();
        let closest = settings.prefer_closest_numa_nodes
            && settings.topology_policy != TopologyPolicy::SingleNumaNode
            && ids.len() <= effort::MOST_NODES;
        let distances = if closest { ids.iter().map(row).collect() } else { Vec::new() };
        Self { ids, distances }
    }

    /// Accounts for going through every set of nodes. Masks are usable only once this has passed.
    pub fn enumerate(&self, effort: &mut Effort) -> Result<(), Refusal> {
        let count = self.ids.len();
        effort.spend(effort::subsets(count).saturating_mul(effort::NODE_SET), || {
            format!("goes through all 2^{count} sets of {count} NUMA nodes")
        })
    }

    pub fn all(&self) -> NumaMask {
        NumaMask((1 << self.ids.len()) - 1)
    }

    pub fn mask(&self, ids: impl Iterator<Item = NodeId>) -> NumaMask {
        NumaMask(ids.filter_map(|id| self.ids.binary_search(&id).ok()).map(|at| 1 << at).sum())
    }

    pub fn ids(&self, mask: NumaMask) -> NodeSet {
        mask.positions().map(|at| self.ids[at]).collect()
    }

    /// Adds up `amount` over every set of nodes, wrapping round as the kubelet's sums do.
    pub fn sums(&self, amount: impl Fn(NodeId) -> u64) -> Sums {
        let mut sums = Vec::with_capacity(1 << self.ids.len());
        sums.push(0_u64);
        for &id in &self.ids {
            let (amount, without) = (amount(id), sums.len());
            sums.extend_from_within(..);
            sums[without..].iter_mut().for_each(|sum| *sum = sum.wrapping_add(amount));
        }
        Sums(sums)
    }

    /// The best set for all of `offers`, which has a list of hints for each resource, or `None`
    /// if `policy` accepts none.
    pub fn merge(
        &self,
        policy: TopologyPolicy,
        offers: &[&[Hint]],
        effort: &mut Effort,
    ) -> Result<Option<Hint>, Refusal> {
        let single = policy == TopologyPolicy::SingleNumaNode;
        if !single {
            let merges = offers.iter().map(|hints| hints.len().max(1) as u64);
            let merges = merges.fold(effort::MERGE, u64::saturating_mul);
            effort.spend(merges, || {
                format!("tries every combination of {} resources' NUMA node sets", offers.len())
            })?;
        }
        Ok(match self.agreed(offers, single) {
            Some(mask) => Some(Hint { mask, preferred: true }),
            None if policy == TopologyPolicy::BestEffort => {
                Some(Hint { mask: self.compromise(offers), preferred: false })
            }
            None => None,
        })
    }

    /// The best set that every resource prefers.
    fn agreed(&self, offers: &[&[Hint]], single: bool) -> Option<NumaMask> {
        let Some((first, others)) = offers.split_first() else { return Some(self.all()) };
        // Hints are listed from the highest mask down.
        let prefers = |hints: &[Hint], mask: NumaMask| {
            hints.binary_search_by(|hint| mask.cmp(&hint.mask)).is_ok_and(|at| hints[at].preferred)
        };
        let liked = first.iter().filter(|hint| hint.preferred).map(|hint| hint.mask);
        liked
            .filter(|&mask| !single || mask.len() == 1)
            .filter(|&mask| others.iter().all(|hints| prefers(hints, mask)))
            .min_by_key(|&mask| (mask.len(), self.distance(mask), mask))
    }

    /// The intersection of one hint from each resource that comes nearest, from below if it can,
    /// to the width that the most demanding resource needs. It may be too small for all of them.
    fn compromise(&self, offers: &[&[Hint]]) -> NumaMask {
        let mut reachable = vec![self.all()];
        let mut needed = 0;
        for hints in offers {
            let Some(narrowest) = hints.iter().map(|hint| hint.mask.len()).min() else { continue };
            needed = needed.max(narrowest);
            let mut seen = vec![false; 1 << self.ids.len()];
            for mask in reachable {
                hints.iter().for_each(|hint| seen[mask.0 & hint.mask.0] = true);
            }
            reachable = self.all().subsets().filter(|mask| seen[mask.0]).collect();
        }
        let miss = |mask: &NumaMask| (mask.len() > needed, mask.len().abs_diff(needed));
        let least = reachable.iter().map(miss).min();
        let nearest = reachable.into_iter().filter(|mask| Some(miss(mask)) == least);
        nearest.min_by_key(|&mask| (self.distance(mask), mask)).unwrap_or(self.all())
    }

    /// The total over every pair, which ranks sets of one width as their average does.
    fn distance(&self, mask: NumaMask) -> u64 {
        let rows = mask.positions().filter_map(|from| self.distances.get(from));
        rows.flat_map(|row| mask.positions().map(|to| u64::from(row[to]))).sum()
    }
}
