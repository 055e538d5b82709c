//! The flags of `cpuherd pin`.

use anyhow::ensure;
use clap::Args;
use cpuherd_model::{CoreType, CpuSet, NodeSet, PlacementHints};

use super::target::TargetFlags;
use crate::isolation::IsolateFlag;
use crate::load;
use crate::options::Common;

/// Give CPUs of its own to a service, a container, a VM or a process
#[derive(Debug, Args)]
#[expect(clippy::struct_excessive_bools, reason = "each is a flag")]
// The hidden --watch would make clap show every flag as optional.
#[command(
    override_usage = "cpuherd pin [OPTIONS] <--unit <NAME>|--pid <PID>|--container <NAME>|--cgroup <PATH>> <--cpus <COUNT>|--cpuset <LIST>>"
)]
#[command(
    after_help = "A service or a container keeps its CPUs through restarts. Pinning something again
changes its size, around the CPUs that it has.

Examples:
  sudo cpuherd pin --unit redis-server --cpus 2
  sudo cpuherd pin --unit postgresql@17-main --cpus 4 --isolate full --persist
  sudo cpuherd pin --container web --cpus 2
  sudo cpuherd pin --pid 4711 --cpus 2 --node 1 --move-memory"
)]
pub struct Arguments {
    #[command(flatten)]
    pub target: TargetFlags,

    /// The number of exclusive CPUs
    #[arg(
        long,
        value_name = "COUNT",
        value_parser = clap::value_parser!(u32).range(1..),
        required_unless_present_any = ["cpuset", "watch"]
    )]
    cpus: Option<u32>,

    /// Exactly these CPUs, such as 2-3,8; with --cpus, that many of them
    #[arg(long, value_name = "LIST")]
    cpuset: Option<CpuSet>,

    /// Take its CPUs from this NUMA node, or from these [default: where its memory is, if possible]
    #[arg(long, value_name = "NODE")]
    node: Option<NodeSet>,

    /// Migrate its memory to the NUMA nodes of its CPUs
    #[arg(long)]
    pub move_memory: bool,

    /// Stay on the NUMA node of a network interface, block device or PCI address
    #[arg(long, value_name = "DEVICE")]
    near: Vec<String>,

    /// On a hybrid machine, this kind of core; 0 is the fastest
    #[arg(long, value_name = "RANK")]
    core_type: Option<u32>,

    #[command(flatten)]
    isolation: IsolateFlag,

    /// Pin the service again in every boot, until it is unpinned
    #[arg(long, conflicts_with_all = ["pid", "container", "cgroup"])]
    pub persist: bool,

    /// Take all the CPUs that a unit, a container or a process has chosen, if no others are free
    #[arg(long)]
    pub force: bool,

    /// Show what it would get, and change nothing
    #[arg(long)]
    pub dry_run: bool,

    /// Be the watcher that `pin` starts
    #[arg(long, hide = true, group = "target")]
    pub watch: bool,
}

impl Arguments {
    /// How many CPUs it asks for, and which.
    pub fn claim(&self, common: &Common) -> anyhow::Result<(u32, PlacementHints)> {
        let cpus = self.cpuset.clone().unwrap_or_default();
        let named = u32::try_from(cpus.len())?;
        let count = self.cpus.unwrap_or(named);
        if self.cpuset.is_some() {
            ensure!(named > 0, "--cpuset names no CPU; write a list such as 2-3,8");
            ensure!(count <= named, "--cpus {count} cannot be taken from --cpuset {cpus}");
        }
        let nodes = self.node.as_ref().map(|nodes| load::named_nodes(common, nodes));
        let hints = PlacementHints {
            cpus,
            nodes: nodes.transpose()?.unwrap_or_default(),
            near: load::nodes_near(common, &self.near)?,
            core_type: self.core_type.map(CoreType),
            isolation: self.isolation.isolate,
            ..PlacementHints::default()
        };
        Ok((count, hints))
    }

    /// The arguments that ask for the same pin of a service.
    pub fn again(&self, service: &str, count: u32) -> Vec<String> {
        let flags = [
            ("unit", Some(service.to_owned())),
            ("cpus", Some(count.to_string())),
            ("cpuset", self.cpuset.as_ref().map(CpuSet::to_string)),
            ("node", self.node.as_ref().map(NodeSet::to_string)),
            ("core-type", self.core_type.map(|rank| rank.to_string())),
            ("isolate", self.isolation.isolate.map(|level| level.to_string())),
        ];
        let near = self.near.iter().map(|device| ("near", Some(device.clone())));
        let flags = flags.into_iter().chain(near);
        let flags = flags.filter_map(|(flag, value)| Some(format!("--{flag}={}", value?)));
        let force = self.force.then(|| "--force".to_owned());
        ["pin".to_owned()].into_iter().chain(flags).chain(force).collect()
    }
}
