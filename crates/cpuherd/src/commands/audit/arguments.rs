//! The flags of `cpuherd audit`.

use std::time::Duration;

use clap::Args;
use cpuherd_model::CpuSet;

use crate::duration;

/// Say whether exclusive CPUs are quiet, and what disturbs them
///
/// It watches the CPUs of cpuherd's workloads and of a kubelet's pinned containers, and changes
/// nothing. It exits 1 if something costs one of them 5% of its time.
#[derive(Debug, Args)]
#[command(after_help = "Examples:
  sudo cpuherd audit
  sudo cpuherd audit db --duration 30s
  cpuherd audit --cpus 4-7 --cgroup /system.slice/trader.service
  cpuherd audit --jitter --cpus 6")]
pub struct Arguments {
    /// These workloads, units or containers, pinned or not; for pods, NAMESPACE[/POD[/CONTAINER]]
    #[arg(value_name = "NAME", conflicts_with_all = ["cpus", "jitter"])]
    pub names: Vec<String>,

    /// These CPUs by number, such as 4-7, whether or not a workload holds them
    #[arg(long, visible_alias = "cpuset", value_name = "LIST")]
    pub cpus: Option<CpuSet>,

    /// The cgroup that belongs on --cpus [default: the processes that may run nowhere else]
    #[arg(long, value_name = "PATH", requires = "cpus", conflicts_with = "jitter")]
    pub cgroup: Option<String>,

    /// How long to measure, such as 500ms or 1m
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = duration::parse)]
    pub duration: Duration,

    /// Also show quiet CPUs, and every finding in full
    #[arg(long, conflicts_with = "jitter")]
    pub all: bool,

    /// Spin on --cpus, or on a few free ones, and draw the gaps that the spinning thread sees
    #[arg(long)]
    pub jitter: bool,

    /// Let --jitter spin on a core that a workload holds, and so take time from it
    #[arg(long, requires = "jitter", requires = "cpus")]
    pub even_if_held: bool,
}
