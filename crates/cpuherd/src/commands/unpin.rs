//! `cpuherd unpin`: gives back the CPUs that `pin` gave.

use std::collections::BTreeSet;

use anyhow::bail;
use clap::Args;
use cpuherd_engine::isolation::Reach;
use cpuherd_engine::{Ledger, PinKind, Workload};
use cpuherd_host::{Linux, Root, Services, persistent_pins};
use cpuherd_model::Pid;
use cpuherd_node::{Failure, HostMasks, Outcome, Request};

use super::pin::target::{PinTarget, TargetFlags, name_of_process};
use super::pin::{process, services};
use crate::live::Live;
use crate::options::{Common, Status};
use crate::report;

/// Give back the CPUs of something that was pinned, now and in later boots
#[derive(Debug, Args)]
#[command(after_help = "Examples:
  sudo cpuherd unpin --unit redis-server
  sudo cpuherd unpin --container web")]
pub struct Arguments {
    #[command(flatten)]
    target: TargetFlags,

    /// Show what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn execute(arguments: &Arguments, common: &Common) -> anyhow::Result<Status> {
    let mut live = Live::as_it_stands(common)?;
    let services = services(&live, common)?;
    let (node, view) = live.view()?;
    let (linux, ledger) = (node.host(), &view.ledger);
    if let Some(workload) = arguments.target.pid.and_then(|pid| process::adopted(ledger, Pid(pid)))
    {
        return of_process(workload, &mut live, linux, arguments, common);
    }
    let pinned = pinned(&live)?;
    let unit = name_of_pin(&arguments.target, &pinned, ledger, linux, services.as_ref());
    if !pinned.contains(&unit) {
        let adopted = ledger.allocations.commands.iter().filter(|it| it.owner.adopted.is_some());
        let others = pinned.iter().map(String::as_str).chain(adopted.map(Workload::name));
        match others.collect::<Vec<_>>().join(", ") {
            others if others.is_empty() => bail!("{unit} is not pinned\nNothing is."),
            others => bail!("{unit} is not pinned\nThese are: {others}."),
        }
    }
    let request = Request::Unpin { unit: unit.clone() };
    if arguments.dry_run {
        let result = rehearse(&live, pinned_at_boot(&live)?.take(&unit), request);
        return report::change(common, result, false, "Nothing was changed.");
    }
    let units = [unit.clone()].into();
    let result =
        release(&mut live, services.as_ref(), &units, |live| Ok(live.change(request, false)))?;
    let left = live.open()?.all_leftovers();
    report::undoing(common, result, true, &format!("{unit} is unpinned."), Some(&left))
}

fn of_process(
    workload: &Workload,
    live: &mut Live,
    linux: &Linux,
    arguments: &Arguments,
    common: &Common,
) -> anyhow::Result<Status> {
    let moves = workload.clone().regrant([].into());
    if arguments.dry_run {
        let result = live.rehearse(Request::Reconcile).map(|outcome| Outcome { moves, ..outcome });
        return report::change(common, result, false, "Nothing was changed.");
    }
    let result = process::unpin(live, linux, std::slice::from_ref(workload), &Request::Reconcile)?;
    let (result, left) =
        (result.map(|outcome| Outcome { moves, ..outcome }), linux.all_leftovers());
    report::undoing(common, result, true, &format!("{} is unpinned.", workload.name()), Some(&left))
}

/// What the flags come to in `pinned`, or else what they say. The thing itself may be gone or stopped.
fn name_of_pin(
    flags: &TargetFlags,
    pinned: &BTreeSet<String>,
    ledger: &Ledger,
    linux: &Linux,
    services: Option<&Services>,
) -> String {
    let typed = (flags.unit.clone().or_else(|| flags.container.clone()))
        .or_else(|| flags.pid.map(Pid).map(name_of_process))
        .or_else(|| Some(flags.cgroup.as_ref()?.display().to_string()))
        .unwrap_or_default();
    let units = &ledger.allocations.units;
    let mut containers = units.iter().filter(|unit| {
        matches!(unit.owner.kind, PinKind::Container(_))
            && flags.container.as_deref() == unit.name().split(':').nth(1)
    });
    let at = |cgroup| {
        units.iter().find(|unit| unit.owner.cgroup == cgroup).map(|it| it.name().to_owned())
    };
    let found = match (containers.next(), containers.next()) {
        _ if pinned.contains(&typed) => None,
        (Some(only), None) => Some(only.name().to_owned()),
        _ if let Some(path) = &flags.cgroup => linux.cgroup_at(path).and_then(at),
        _ if let Ok(PinTarget::InPlace(name, owner)) = flags.find(linux, services) => {
            at(owner.cgroup).or(Some(name))
        }
        _ => None,
    };
    found.unwrap_or(typed)
}

/// What is pinned where it runs now, or will be in the next boot.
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
    let mut outcome = live.clone().change(request, true)?;
    let at_boot = persistent.into_iter().map(|unit| format!("stop pinning {unit} at boot"));
    outcome.changes.extend(at_boot);
    Ok(outcome)
}

/// Has `ask` let go of `units`, and removes what `pin` made for them beside the ledger.
pub fn release(
    live: &mut Live,
    services: Option<&Services>,
    units: &BTreeSet<String>,
    ask: impl FnOnce(&mut Live) -> anyhow::Result<Result<Outcome, Failure>>,
) -> anyhow::Result<Result<Outcome, Failure>> {
    let Some(services) = services else { return ask(live) };
    let persistent = persistent_pins(&Root::host());
    units.intersection(&persistent).try_for_each(|unit| services.unpersist(unit))?;
    let result = ask(live)?;
    if live.view()?.1.ledger.allocations.units.is_empty() {
        services.stop_watcher()?;
    }
    // Files of theirs and of their neighbours are gone, and systemctl would warn of that.
    live.open()?.reload_systemd()?;
    Ok(result)
}
