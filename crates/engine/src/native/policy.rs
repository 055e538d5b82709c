//! How far the topology policies let a container or a pod spread.

use cpuherd_model::{Settings, TopologyPolicy, TopologyScope};

use super::Native;
use super::cover::{Cover, Need};
use super::demand::Demand;
use super::layout::{CpuLayout, ZoneId};

/// The rules that one search obeys. They may be stricter than the settings, as a first try.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Alignment {
    pub policy: TopologyPolicy,
    pub scope: TopologyScope,
    /// Whether each container must have a CPU on a node that the pod wants to be near.
    pub near: bool,
}

impl Alignment {
    pub const FREE: Self =
        Self { policy: TopologyPolicy::None, scope: TopologyScope::Container, near: false };

    pub fn binds(self) -> bool {
        matches!(self.policy, TopologyPolicy::Restricted | TopologyPolicy::SingleNumaNode)
    }
}

/// The sets of zones that a policy allows.
#[derive(Clone, Copy, Debug)]
pub struct Width {
    /// Any set of this many zones or fewer.
    pub zones: usize,
    /// With `align-by-socket`, also a larger one on this many sockets or fewer.
    sockets: usize,
    /// No set is larger.
    pub at_most: usize,
}

impl Width {
    pub const ANY: Self = Self::of(usize::MAX);

    const fn of(zones: usize) -> Self {
        Self { zones, sockets: 0, at_most: zones }
    }

    pub fn new(native: &Native, policy: TopologyPolicy, demand: &Demand) -> Self {
        // What is running stays where it is, whatever the policy would say of it today.
        let kept = demand.kept_zones.len();
        match policy {
            TopologyPolicy::None | TopologyPolicy::BestEffort => Self::ANY,
            TopologyPolicy::SingleNumaNode => Self::of(kept.max(1)),
            TopologyPolicy::Restricted => {
                let zones = fewest_when_empty(native, demand).max(kept);
                if !native.settings.cpu_options.align_by_socket {
                    return Self::of(zones);
                }
                let per_socket = zones_per_socket(&native.layout);
                let sockets = zones.div_ceil(per_socket);
                Self { zones, sockets, at_most: sockets * per_socket }
            }
        }
    }

    pub fn allows(self, layout: &CpuLayout, zones: &[ZoneId]) -> bool {
        zones.len() <= self.zones || layout.sockets_in(zones) <= self.sockets
    }
}

/// Whether zones that are close to each other beat zones that fit snugly. Under `restricted`, a
/// loose fit costs later pods their admission, so there it takes an option.
pub fn closeness_comes_first(settings: &Settings) -> bool {
    settings.topology_policy != TopologyPolicy::Restricted
        || settings.prefer_closest_numa_nodes
        || settings.cpu_options.align_by_socket
}

/// The fewest zones that could hold `demand` if nothing else ran.
fn fewest_when_empty(native: &Native, demand: &Demand) -> usize {
    let layout = &native.layout;
    let cpus = layout.count_by_zone(&(&layout.usable - &native.reserved));
    let mut needs = vec![Need { amount: demand.cpus as u64, supply: &cpus }];
    needs.extend(demand.pinned_memory().into_iter().flat_map(|asked| native.memory.needs(asked)));
    Cover::new(needs, &[], &layout.all_zones()).fewest().unwrap_or(layout.zones.len())
}

fn zones_per_socket(layout: &CpuLayout) -> usize {
    let mut sockets: Vec<_> = layout.zones.iter().filter_map(|zone| zone.socket).collect();
    sockets.sort_unstable();
    sockets.chunk_by(PartialEq::eq).map(<[_]>::len).max().unwrap_or(1)
}
