//! What `pin` and `unpin` are pointed at, and the cgroup that this comes to.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use clap::Args;
use cpuherd_engine::cgroup::CgroupPath;
use cpuherd_engine::isolation::{ThreadId, is_aux_cpuset};
use cpuherd_engine::{PinKind, UnitOwner};
use cpuherd_host::{Linux, Lookup, Services, find_container};
use cpuherd_model::{OneLine, Pid};
use cpuherd_node::Host;

/// Leaves room, within the 255 bytes of a file or unit name, for what goes around it.
const LONGEST_NAME: usize = 220;

#[derive(Debug, Args)]
#[group(id = "target", required = true, multiple = false)]
pub struct TargetFlags {
    /// A systemd service, scope or slice; a service need not be running
    #[arg(long, value_name = "NAME", value_parser = unit_name)]
    pub unit: Option<String>,

    /// A process, with its threads and children
    #[arg(long, value_name = "PID", value_parser = clap::value_parser!(u32).range(1..=1 << 22))]
    pub pid: Option<u32>,

    /// A Docker or podman container, by name or id
    #[arg(long, value_name = "NAME")]
    pub container: Option<String>,

    /// A cgroup, as /proc/PID/cgroup writes it
    #[arg(long, value_name = "PATH")]
    pub cgroup: Option<PathBuf>,
}

#[derive(Debug)]
pub enum PinTarget {
    /// It is pinned where it is, under this name.
    InPlace(String, UnitOwner),
    /// A process that shares this cgroup with others, and so has to leave it.
    Process(ThreadId, CgroupPath),
}

/// A name as `systemctl` takes it: one with no type is a service's.
fn unit_name(typed: &str) -> anyhow::Result<String> {
    const TYPES: &str = "service socket target device mount automount swap timer path slice scope";
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || r":-_.\@".contains(c);
    ensure!(
        (1..=LONGEST_NAME).contains(&typed.len()) && typed.chars().all(is_allowed),
        "a unit's name has up to {LONGEST_NAME} letters, digits and characters of \":-_.\\@\""
    );
    let is_type = |kind: &str| TYPES.split(' ').any(|known| known == kind);
    let (stem, kind) = typed.rsplit_once('.').filter(|(_, kind)| is_type(kind)).unzip();
    let stem = stem.unwrap_or(typed);
    ensure!(!stem.ends_with('@'), "that is a template; name an instance, as in {stem}main");
    Ok(format!("{stem}.{}", kind.unwrap_or("service")))
}

pub fn name_of_process(pid: Pid) -> String {
    format!("pid-{pid}")
}

impl TargetFlags {
    pub fn find(&self, linux: &Linux, services: Option<&Services>) -> anyhow::Result<PinTarget> {
        match self {
            Self { unit: Some(name), .. } => of_unit(name, services),
            Self { pid: Some(pid), .. } => of_process(Pid(*pid), linux, services),
            Self { container: Some(name), .. } => of_container(name, linux),
            Self { cgroup, .. } => of_cgroup(&cgroup.clone().unwrap_or_default(), linux, services),
        }
    }
}

impl PinTarget {
    pub fn processes(&self, linux: &Linux) -> anyhow::Result<BTreeSet<Pid>> {
        Ok(match self {
            Self::InPlace(_, owner) => linux.processes_of(&owner.cgroup)?,
            Self::Process(process, cgroup) => linux.family_in(cgroup, *process)?,
        })
    }
}

fn of_unit(name: &str, services: Option<&Services>) -> anyhow::Result<PinTarget> {
    let services = services.context(
        "systemd is not PID 1 here, so there are no units\nUse --pid, or start the program with `cpuherd run`.",
    )?;
    match services.look_up(name)? {
        Lookup::Found(owner) => Ok(PinTarget::InPlace(owner.cgroup.unit().to_owned(), owner)),
        Lookup::StandsFor(real) => {
            let real = Vec::from_iter(real);
            let which = if real.len() == 1 { "that" } else { "each of those that needs it" };
            bail!(
                "{name} runs nothing itself: it stands for {}\nPin {which}, as in --unit {}.",
                real.join(", "),
                shlex::try_quote(&real[0])?
            )
        }
        Lookup::HasNoProcesses => {
            bail!("{name} is not a service, a scope or a slice\nName the unit that does the work.")
        }
        Lookup::NotLoaded(state) => Err(anyhow!(
            "systemd has no usable {name} ({state})\n\
             `systemctl list-units --all --type service,scope,slice` lists those that it has."
        )),
    }
}

fn of_process(pid: Pid, linux: &Linux, services: Option<&Services>) -> anyhow::Result<PinTarget> {
    let process = linux.identify_process(pid)?;
    let cgroup = linux
        .cgroup_of(pid)
        .with_context(|| format!("process {pid} is outside the cgroup root"))?;
    let is_alone = linux.family_in(&cgroup, process)? == linux.processes_of(&cgroup)?;
    let is_cpuherds =
        cgroup.is_within(&linux.platform().layout.top()) || is_aux_cpuset(cgroup.as_str());
    // Where systemd is PID 1, the process stays under its unit's limits and care. Without its only
    // process, the unit would end.
    if is_alone && !is_cpuherds && linux.platform().has_systemd {
        let owner = UnitOwner { cgroup, kind: PinKind::Process(process) };
        return Ok(PinTarget::InPlace(name_of_process(pid), owner));
    }
    ensure!(
        !linux.is_in_container(pid, &cgroup),
        "process {pid} is in a container, and must not leave its cgroup\nPin all of it, with --container or --cgroup."
    );
    let unit = linux.unit_of(pid);
    if let Some((name, setting)) =
        unit.as_ref().zip(services).and_then(|(it, all)| it.restriction(all))
    {
        bail!(
            "process {pid} would have to leave {name}, and escape its {setting}\nPin all of it, with --unit {}.",
            shlex::try_quote(name)?
        );
    }
    Ok(PinTarget::Process(process, cgroup))
}

fn of_container(name: &str, linux: &Linux) -> anyhow::Result<PinTarget> {
    let container = find_container(name)?.with_context(|| {
        format!("neither Docker nor root's podman has a container {name:?}\n`docker ps` and `podman ps` list them.")
    })?;
    let name = &container.name;
    ensure!(container.process.is_some(), "{name} is not running\nStart it, and then pin it.");
    let cgroup = linux.cgroup_of_container(&container);
    let cgroup = cgroup.with_context(|| format!("{name} has no cgroup of its own on this host"))?;
    Ok(PinTarget::InPlace(
        container.name,
        UnitOwner { cgroup, kind: PinKind::Container(container.folder) },
    ))
}

fn of_cgroup(path: &Path, linux: &Linux, services: Option<&Services>) -> anyhow::Result<PinTarget> {
    let cgroup =
        linux.cgroup_at(path).filter(|cgroup| linux.has_cgroup(cgroup)).with_context(|| {
            format!("there is no cgroup {}\nWrite it as /proc/PID/cgroup does.", path.display())
        })?;
    if let Some(services) = services.filter(|_| cgroup.is_of_a_unit())
        && let Ok(Lookup::Found(owner)) = services.look_up(cgroup.unit())
        && owner.cgroup == cgroup
    {
        return Ok(PinTarget::InPlace(cgroup.unit().to_owned(), owner));
    }
    let name = OneLine(linux.cgroup_name(&cgroup)).to_string();
    Ok(PinTarget::InPlace(name, UnitOwner { cgroup, kind: PinKind::Cgroup }))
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
            (r"machine-qemu\x2d1\x2dvm.scope", Some(r"machine-qemu\x2d1\x2dvm.scope")),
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
