//! The flags of `cpuherd run`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;
use cpuherd_model::{CoreType, CpuSet, NodeSet, Quantity, Resource};

use super::process::ProcessFlags;
use crate::duration;
use crate::isolation::IsolateFlag;
use crate::size::SizeFlags;

/// Run a command or a pod on CPUs of its own, within its limits
#[derive(Debug, Args)]
#[expect(clippy::struct_excessive_bools, reason = "each is a flag")]
#[command(after_help = "It exits as the command did, or with 125 if cpuherd failed or refused.

Examples:
  sudo cpuherd run --cpus 1 --memory 256Mi -- ./server
  sudo cpuherd run --name db --cpus 4 --near eth0 --detach -- postgres -D data
  sudo cpuherd run --cpus 2 --isolate full -- ./benchmark
  sudo cpuherd run --cpus 4 --wait --report run.json -- make bench
  sudo cpuherd run -f pod.yaml")]
pub struct Arguments {
    /// The name to show in `status` [default: the command's, or the pod's]
    #[arg(long)]
    pub name: Option<String>,

    #[command(flatten)]
    pub size: SizeFlags,

    /// Exactly these CPUs, such as 2-3,8; with --cpus, that many of them
    #[arg(long, value_name = "LIST")]
    pub cpuset: Option<CpuSet>,

    /// Huge pages that it may use, such as 2Mi=1Gi; it gets none otherwise
    #[arg(long, value_name = "SIZE=AMOUNT", value_parser = huge_pages)]
    pub hugepages: Vec<(Resource, Quantity)>,

    /// Take its CPUs from this NUMA node, or from these, such as 1 or 0-1
    #[arg(long, value_name = "NODE")]
    pub node: Option<NodeSet>,

    /// Spread its memory over all NUMA nodes
    #[arg(long)]
    pub interleave: bool,

    /// Stay on the NUMA node of a network interface, block device or PCI address
    #[arg(long, value_name = "DEVICE")]
    pub near: Vec<String>,

    /// On a hybrid machine, this kind of core; 0 is the fastest
    #[arg(long, value_name = "RANK", value_parser = |rank: &str| rank.parse().map(CoreType))]
    pub core_type: Option<CoreType>,

    #[command(flatten)]
    pub isolation: IsolateFlag,

    /// Run the containers of a pod manifest as host processes; - is standard input
    #[arg(short, long, value_name = "POD", conflicts_with_all = ["size", "hugepages"])]
    pub file: Option<PathBuf>,

    #[command(flatten)]
    pub process: ProcessFlags,

    /// Wait for room, in order of arrival; at most this long, such as --wait=10m
    #[arg(
        long,
        value_name = "TIME",
        require_equals = true,
        value_parser = duration::parse_any,
        conflicts_with = "dry_run"
    )]
    #[expect(clippy::option_option, reason = "that is how clap has a flag with an optional value")]
    pub wait: Option<Option<Duration>>,

    /// Write how it went as JSON: the grant, exit status, time, memory, and what disturbed it
    #[arg(long, value_name = "FILE", conflicts_with = "dry_run")]
    pub report: Option<PathBuf>,

    /// Return once it has started, and leave it running
    #[arg(short, long)]
    pub detach: bool,

    /// Show what it would get, and start nothing
    #[arg(long)]
    pub dry_run: bool,

    /// Where limits cannot be enforced, go ahead on CPU affinity alone
    #[arg(long)]
    pub best_effort: bool,

    /// Take CPUs that others count on: all of those that a unit, a container or a process has
    /// chosen, those that a job waits for, or any on a Kubernetes node
    #[arg(long)]
    pub force: bool,

    /// Leave out the line that says what was granted
    #[arg(short, long)]
    pub quiet: bool,

    /// The command; with -f, for each container that has none
    #[arg(value_name = "COMMAND", trailing_var_arg = true, required_unless_present_any = ["file", "dry_run"])]
    pub command: Vec<OsString>,
}

fn huge_pages(text: &str) -> anyhow::Result<(Resource, Quantity)> {
    let (size, amount) =
        text.split_once('=').context("write the page size and the amount, as in 2Mi=1Gi")?;
    let (size, amount) = (size.parse::<Quantity>()?.to_bytes(), amount.parse::<Quantity>()?);
    ensure!(
        size.0 > 0 && amount.to_count().is_multiple_of(size.0),
        "{amount} is not a whole number of pages of {size}"
    );
    Ok((Resource::HugePages(size), amount))
}
