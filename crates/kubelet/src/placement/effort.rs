//! How much work the kubelet's exhaustive searches would do for one pod.
//!
//! Work is charged before it is done, so a prediction ends promptly even where the kubelet would
//! not. The weights are estimates from the shape of its loops, in units of one merge of hints.

use cpuherd_engine::{Reason, Refusal};

/// Judging one set of NUMA nodes, which goes through every CPU several times.
pub const NODE_SET: u64 = 500;
/// Scoring one way to hand out the CPUs that do not divide evenly.
pub const REMAINDER: u64 = 100;
/// Merging one hint from each resource.
pub const MERGE: u64 = 1;

/// In the order of seconds.
const SLOW: u64 = 10_000_000;
/// In the order of minutes, and doubling or worse with each further node.
const ENDLESS: u64 = 1_000_000_000;

/// Any more nodes, and their sets alone are past [`ENDLESS`].
pub const MOST_NODES: usize = (ENDLESS / NODE_SET).ilog2() as usize;

#[derive(Debug, Default)]
pub struct Effort {
    longest: u64,
}

impl Effort {
    /// Accounts for one search of `work` units, or refuses if the kubelet would not get through it.
    pub fn spend(&mut self, work: u64, search: impl FnOnce() -> String) -> Result<(), Refusal> {
        self.longest = self.longest.max(work);
        if work > ENDLESS { Err(endless(&search())) } else { Ok(()) }
    }

    pub fn warning(&self) -> Option<String> {
        (self.longest > SLOW).then(|| {
            "the kubelet's search over NUMA nodes may take seconds to minutes for this pod, and \
             it admits no other pod meanwhile"
                .to_owned()
        })
    }
}

pub fn endless(search: &str) -> Refusal {
    let message = format!(
        "the kubelet would not finish admitting this pod, nor start on any later one: it {search}"
    );
    Refusal::new(Reason::Stalled, message)
}

/// The number of ways to choose some of `count` things.
pub fn subsets(count: usize) -> u64 {
    2_u64.saturating_pow(u32::try_from(count).unwrap_or(u32::MAX))
}
