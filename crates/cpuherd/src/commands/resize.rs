//! `cpuherd resize`: grows or shrinks a running workload around the CPUs that it has.

use clap::Args;
use cpuherd_node::{Outcome, Request, Resize};

use super::run::announce_resize;
use crate::live::{Live, require_this_host};
use crate::options::{Common, Status};
use crate::report;
use crate::size::SizeFlags;

/// Grow or shrink a running workload, around the CPUs that it has
#[derive(Debug, Args)]
#[command(mut_group("size", |group| group.required(true)), after_help = "Examples:
  sudo cpuherd resize db --cpus 4 --memory 8Gi
  cpuherd resize web --container cache --memory 1Gi --dry-run")]
pub struct Arguments {
    /// The workload, as `cpuherd status` names it
    name: String,

    /// The container, if the workload has several
    #[arg(short, long, value_name = "NAME")]
    container: Option<String>,

    #[command(flatten)]
    size: SizeFlags,

    /// Take all the CPUs that a unit, a container or a process has chosen, if no others are free
    #[arg(long)]
    force: bool,

    /// Show what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn execute(arguments: &Arguments, common: &Common) -> anyhow::Result<Status> {
    require_this_host(common)?;
    let mut live = Live::as_it_stands(common)?;
    let (workload, container) = (arguments.name.clone(), arguments.container.clone());
    let request = Request::Resize(Resize {
        workload,
        container,
        size: arguments.size.into(),
        force: arguments.force,
    });
    if arguments.dry_run {
        return report::change(common, live.change(request, true), false, "Nothing was changed.");
    }
    live.require_write_access(common)?;
    let result = live.change(request, false);
    if let Ok(Outcome { workload: Some(workload), .. }) = &result
        && let Ok(linux) = live.open()
    {
        announce_resize(&linux, workload);
    }
    report::change(common, result, true, &format!("{} is resized.", arguments.name))
}
