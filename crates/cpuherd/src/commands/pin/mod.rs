//! `cpuherd pin`: exclusive CPUs for a systemd service, which stays in its own unit.

pub mod report;

use std::env;
use std::path::absolute;

use anyhow::{Context, anyhow, bail, ensure};
use clap::Args;
use cpuherd_engine::PinnedUnit;
use cpuherd_engine::cgroup::CgroupPath;
use cpuherd_host::{Lookup, Root, Services, persistent_pins};
use cpuherd_model::{CoreType, CpuSet, PlacementHints};
use cpuherd_node::{Failure, Host, Outcome, PinRequest, Request, RunMode};

use self::report::UnitReport;
use crate::isolation::{IsolateFlag, company};
use crate::live::{Live, connect};
use crate::options::{Common, Status};
use crate::{load, output};

/// Give a systemd service CPUs of its own, through restarts and reloads
#[derive(Debug, Args)]
#[expect(clippy::struct_excessive_bools, reason = "each is a flag")]
// The hidden --watch would make clap show every flag as optional.
#[command(override_usage = "cpuherd pin [OPTIONS] --unit <NAME> <--cpus <COUNT>|--cpuset <LIST>>")]
#[command(after_help = "Pinning a service again changes its size, around the CPUs that it has.

Examples:
  sudo cpuherd pin --unit redis-server --cpus 2
  sudo cpuherd pin --unit postgresql@17-main --cpus 4 --isolate full --persist")]
pub struct Arguments {
    /// The service; it need not be running
    #[arg(long, value_name = "NAME", value_parser = unit_name, required_unless_present = "watch")]
    unit: Option<String>,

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

    /// Stay on the NUMA node of a network interface, block device or PCI address
    #[arg(long, value_name = "DEVICE")]
    near: Vec<String>,

    /// On a hybrid machine, this kind of core; 0 is the fastest
    #[arg(long, value_name = "RANK")]
    core_type: Option<u32>,

    #[command(flatten)]
    isolation: IsolateFlag,

    /// Pin it again in every boot, until it is unpinned
    #[arg(long)]
    persist: bool,

    /// Take all the CPUs that a unit, a container or a process has chosen, if no others are free
    #[arg(long)]
    force: bool,

    /// Show what it would get, and change nothing
    #[arg(long)]
    dry_run: bool,

    /// Be the watcher that `pin` starts
    #[arg(long, hide = true, conflicts_with = "unit")]
    watch: bool,
}

/// A name as `systemctl` takes it: one with no type is a service's.
pub fn unit_name(typed: &str) -> anyhow::Result<String> {
    const TYPES: [&str; 11] = [
        "service",
        "socket",
        "target",
        "device",
        "mount",
        "automount",
        "swap",
        "timer",
        "path",
        "slice",
        "scope",
    ];
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || r":-_.\@".contains(c);
    ensure!(
        (1..=LONGEST_NAME).contains(&typed.len()) && typed.chars().all(is_allowed),
        "a unit's name has up to {LONGEST_NAME} letters, digits and characters of \":-_.\\@\""
    );
    let (stem, kind) = typed.rsplit_once('.').filter(|(_, kind)| TYPES.contains(kind)).unzip();
    let stem = stem.unwrap_or(typed);
    ensure!(!stem.ends_with('@'), "that is a template; name an instance, as in {stem}main");
    Ok(format!("{stem}.{}", kind.unwrap_or("service")))
}

/// Leaves room, within the 255 bytes of a file or unit name, for what goes around it.
const LONGEST_NAME: usize = 220;

/// See [`cpuherd_daemon::watch_units`].
fn watch(common: &Common) -> anyhow::Result<Status> {
    let live = Live::as_it_stands(common)?;
    live.require_write_access(common)?;
    cpuherd_daemon::watch_units(live.node(live.open()?, RunMode::Command), live.opener())?;
    Ok(Status::YES)
}

pub fn execute(arguments: &Arguments, common: &Common) -> anyhow::Result<Status> {
    let Some(name) = &arguments.unit else { return watch(common) };
    let (count, hints) = claim(arguments, common)?;
    let (mut live, offer) = connect(common)?;
    let services = services(&live, common)?;
    let unit = PinnedUnit::new(find(&services, name)?, count, hints);
    let request = Request::Pin(Box::new(PinRequest { unit, offer, force: arguments.force }));
    let result = if arguments.dry_run { live.rehearse(request) } else { live.ask(&request) };
    let outcome = match result {
        Err(Failure::Refused(refusal)) => {
            output::notice(format_args!("{name} was refused: {refusal}"));
            return Ok(Status::NO);
        }
        result => result?,
    };
    let unit =
        outcome.unit.as_ref().with_context(|| format!("{name} went away as it was pinned"))?;
    if !arguments.dry_run {
        services.start_watcher(&own_command(common, ["pin", "--watch"].map(String::from))?)?;
        let was_persistent = persistent_pins(&Root::host()).contains(unit.name());
        if arguments.persist || was_persistent {
            let command = own_command(common, again(arguments, unit, count))?;
            // systemd may have loaded the old command, and would run it when the service restarts.
            if services.persist(unit.name(), &command)? && was_persistent {
                services.reload()?;
            }
        }
    }
    show(arguments, unit, &outcome, &live, common)?;
    Ok(if outcome.is_settled || arguments.dry_run { Status::YES } else { Status::NO })
}

fn claim(arguments: &Arguments, common: &Common) -> anyhow::Result<(u32, PlacementHints)> {
    let cpus = arguments.cpuset.clone().unwrap_or_default();
    let named = u32::try_from(cpus.len())?;
    let count = arguments.cpus.unwrap_or(named);
    if arguments.cpuset.is_some() {
        ensure!(named > 0, "--cpuset names no CPU; write a list such as 2-3,8");
        ensure!(count <= named, "--cpus {count} cannot be taken from --cpuset {cpus}");
    }
    let hints = PlacementHints {
        cpus,
        near: load::nodes_near(common, &arguments.near)?,
        core_type: arguments.core_type.map(CoreType),
        isolation: arguments.isolation.isolate,
        ..PlacementHints::default()
    };
    Ok((count, hints))
}

/// The node's systemd, which answers only root on its private socket.
pub fn services(live: &Live, common: &Common) -> anyhow::Result<Services> {
    live.require_write_access(common)?;
    ensure!(
        live.open()?.platform().has_systemd,
        "systemd is not PID 1 here, so there are no units\nStart the program with `cpuherd run`."
    );
    Ok(Services::connect(&Root::host())?)
}

fn find(services: &Services, name: &str) -> anyhow::Result<CgroupPath> {
    match services.look_up(name)? {
        Lookup::Service(cgroup) => Ok(cgroup),
        Lookup::StandsFor(real) => {
            let real = Vec::from_iter(real);
            let which = if real.len() == 1 { "that" } else { "each of those that needs it" };
            bail!(
                "{name} runs nothing itself: it stands for {}\nPin {which}, as in --unit {}.",
                real.join(", "),
                shlex::try_quote(&real[0])?
            )
        }
        Lookup::NotAService => {
            bail!("{name} is not a service\nName the service that does the work.")
        }
        Lookup::NotLoaded(state) => Err(anyhow!(
            "systemd has no usable {name} ({state})\n\
             `systemctl list-units --all --type service` lists the services."
        )),
    }
}

/// The arguments that ask for the same pin.
fn again(arguments: &Arguments, unit: &PinnedUnit, count: u32) -> Vec<String> {
    let flags = [
        ("unit", Some(unit.name().to_owned())),
        ("cpus", Some(count.to_string())),
        ("cpuset", arguments.cpuset.as_ref().map(CpuSet::to_string)),
        ("core-type", arguments.core_type.map(|rank| rank.to_string())),
        ("isolate", arguments.isolation.isolate.map(|level| level.to_string())),
    ];
    let near = arguments.near.iter().map(|device| ("near", Some(device.clone())));
    let flags = flags.into_iter().chain(near);
    let flags = flags.filter_map(|(flag, value)| Some(format!("--{flag}={}", value?)));
    let force = arguments.force.then(|| "--force".to_owned());
    ["pin".to_owned()].into_iter().chain(flags).chain(force).collect()
}

/// A command line for this program and this ledger, from any folder.
fn own_command(
    common: &Common,
    arguments: impl IntoIterator<Item = String>,
) -> anyhow::Result<Vec<String>> {
    let text = |path: std::path::PathBuf| {
        let not_text = |path| {
            anyhow!("systemd cannot be given {}: it is not UTF-8", std::ffi::OsStr::display(path))
        };
        path.to_str().map(String::from).ok_or_else(|| not_text(path.as_os_str()))
    };
    let mut command = vec![text(env::current_exe()?)?];
    command.extend(arguments);
    for (flag, path) in [("config", &common.config), ("state-dir", &common.state_dir)] {
        if let Some(path) = path {
            command.push(format!("--{flag}={}", text(absolute(path)?)?));
        }
    }
    Ok(command)
}

fn show(
    arguments: &Arguments,
    unit: &PinnedUnit,
    outcome: &Outcome,
    live: &Live,
    common: &Common,
) -> anyhow::Result<()> {
    let linux = live.open()?;
    let machine = linux.machine()?;
    let report =
        UnitReport::new(unit, outcome.isolated.level, &machine, &linux, !arguments.dry_run);
    report.drawbacks().for_each(output::notice);
    output::answer(common.output, &report, || {
        let (name, cpus) = (unit.name(), unit.exclusive_cpus());
        if arguments.dry_run {
            let changes = outcome.changes.iter().map(|change| format!("\n  {change}"));
            return [format!("{name} would get {cpus:#}")].into_iter().chain(changes).collect();
        }
        let since = if report.running { "" } else { " from its next start" };
        let until = if report.persistent { "in every boot" } else { "until the next boot" };
        let company = company(&cpus, &outcome.isolated, &machine);
        format!("{name} gets {cpus:#}{since}, {until}; {company}")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_read_as_systemctl_reads_it() {
        let cases = [
            ("redis", Some("redis.service")),
            ("php8.2-fpm", Some("php8.2-fpm.service")),
            ("postgresql@17-main", Some("postgresql@17-main.service")),
            ("a.target", Some("a.target")),
            ("postgresql@.service", None),
            ("../a", None),
            ("a%i", None),
            ("", None),
        ];
        for (typed, expected) in cases {
            assert_eq!(unit_name(typed).ok().as_deref(), expected, "{typed}");
        }
    }
}
