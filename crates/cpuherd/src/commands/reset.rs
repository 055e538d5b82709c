//! `cpuherd reset`: unpins everything and undoes what cpuherd changed. It ends no workload.

use anyhow::bail;
use clap::Args;
use cpuherd_node::Request;

use super::{pin, unpin};
use crate::live::{Access, Live, require_this_host};
use crate::options::{Common, Status};
use crate::report;

/// Unpin every workload and undo cpuherd's changes to the host; no workload is ended
#[derive(Debug, Args)]
#[command(after_help = "Examples:
  cpuherd reset          # show what it would do
  sudo cpuherd reset --yes")]
pub struct Arguments {
    /// Make the changes
    #[arg(short, long)]
    yes: bool,

    /// Only show the changes, as it does without --yes
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
}

pub fn execute(arguments: &Arguments, common: &Common) -> anyhow::Result<Status> {
    require_this_host(common)?;
    let mut live = Live::as_it_stands(common)?;
    if arguments.yes {
        live.require_write_access(common)?;
        if let Access::Daemon(_) = live.access()? {
            bail!(
                "the daemon is running, and would make its changes again\nStop it first: systemctl stop cpuherd"
            );
        }
    }
    let units = unpin::pinned(&live)?;
    let (node, view) = live.view()?;
    let (linux, workloads) = (node.host(), &view.ledger.allocations.commands);
    let result = if arguments.yes {
        let services = if units.is_empty() { None } else { pin::services(&live, common)? };
        let reset = |live: &mut Live| pin::process::unpin(live, linux, workloads, &Request::Reset);
        unpin::release(&mut live, services.as_ref(), &units, reset)?
    } else {
        unpin::rehearse(&live, unpin::pinned_at_boot(&live)?, Request::Reset)
    };
    let left = live.open()?.all_leftovers();
    let closing = match (&result, arguments.yes, live.view()?.1.ledger.allocations.commands.len()) {
        (Ok(outcome), false, _) if outcome.changes.is_empty() && left.is_empty() => {
            "There is nothing to undo."
        }
        (Ok(outcome), false, _) if outcome.changes.is_empty() => "cpuherd holds no CPU.",
        (_, false, _) => "Nothing was changed. Add --yes to apply this.",
        (Ok(outcome), true, _) if !outcome.is_settled => "Not all could be undone.",
        (_, true, 0) if left.is_empty() => "cpuherd's changes are undone.",
        (_, true, 0) => "cpuherd holds no CPU.",
        (_, true, _) => {
            "Workloads run on, unpinned, within their limits. Their cgroups go when they end."
        }
    };
    report::undoing(common, result, arguments.yes, closing, Some(&left))
}
