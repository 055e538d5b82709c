//! `cpuherd unpin`: gives a service's exclusive CPUs back.

use std::collections::BTreeSet;

use anyhow::bail;
use clap::Args;
use cpuherd_engine::isolation::Reach;
use cpuherd_host::{Lookup, Root, Services, persistent_pins};
use cpuherd_node::{Failure, HostMasks, Outcome, Request};

use super::pin::{services, unit_name};
use crate::live::Live;
use crate::options::{Common, Status};
use crate::report;

/// Give a pinned service's CPUs back, now and in later boots
#[derive(Debug, Args)]
#[command(after_help = "Examples:
  sudo cpuherd unpin --unit redis-server")]
pub struct Arguments {
    /// The service, as `cpuherd status` names it
    #[arg(long, value_name = "NAME", value_parser = unit_name)]
    unit: String,

    /// Show what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn execute(arguments: &Arguments, common: &Common) -> anyhow::Result<Status> {
    let mut live = Live::as_it_stands(common)?;
    let services = services(&live, common)?;
    let pinned = pinned(&live)?;
    let unit = match services.look_up(&arguments.unit)? {
        Lookup::Service(cgroup) if !pinned.contains(&arguments.unit) => cgroup.unit().to_owned(),
        _ => arguments.unit.clone(),
    };
    if !pinned.contains(&unit) {
        let others = Vec::from_iter(pinned).join(", ");
        let others = if others.is_empty() {
            "No unit is.".to_owned()
        } else {
            format!("These are: {others}.")
        };
        bail!("{unit} is not pinned\n{others}");
    }
    let request = Request::Unpin { unit: unit.clone() };
    if arguments.dry_run {
        let result = rehearse(&live, pinned_at_boot(&live)?.take(&unit), request);
        return report::change(common, result, false, "Nothing was changed.");
    }
    let result = release(&mut live, &services, &[unit.clone()].into(), &request)?;
    let left = live.open()?.all_leftovers();
    report::undoing(common, result, true, &format!("{unit} is unpinned."), Some(&left))
}

/// The units that are pinned now, or will be in the next boot.
pub fn pinned(live: &Live) -> anyhow::Result<BTreeSet<String>> {
    let units = live.view()?.1.ledger.allocations.units.into_iter().map(|unit| unit.request.name);
    Ok(units.chain(pinned_at_boot(live)?).collect())
}

/// A ledger for part of the node pins no units, so the host's are not its to end.
pub fn pinned_at_boot(live: &Live) -> anyhow::Result<BTreeSet<String>> {
    let units = persistent_pins(&Root::host());
    let are_anothers = !units.is_empty() && live.open()?.reach() == Reach::Subtree;
    Ok(if are_anothers { BTreeSet::new() } else { units })
}

/// What [`release`] would do, where the `persistent` units are among those that are let go.
pub fn rehearse(
    live: &Live,
    persistent: impl IntoIterator<Item = String>,
    request: Request,
) -> Result<Outcome, Failure> {
    let mut outcome = live.rehearse(request)?;
    let at_boot = persistent.into_iter().map(|unit| format!("stop pinning {unit} at boot"));
    outcome.changes.extend(at_boot);
    Ok(outcome)
}

/// Has `request` let go of `units`, and removes what `pin` made for them beside the ledger.
pub fn release(
    live: &mut Live,
    services: &Services,
    units: &BTreeSet<String>,
    request: &Request,
) -> anyhow::Result<Result<Outcome, Failure>> {
    units.iter().try_for_each(|unit| services.unpersist(unit))?;
    let result = live.ask(request);
    if live.view()?.1.ledger.allocations.units.is_empty() {
        services.stop_watcher()?;
    }
    // Files of theirs and of their neighbours are gone, and systemctl would warn of that.
    live.open()?.reload_systemd()?;
    Ok(result)
}
