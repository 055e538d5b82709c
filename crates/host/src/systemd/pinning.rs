//! What `pin` needs of systemd beside the reconciliation: finding a unit, and running the watcher.

use std::collections::BTreeSet;
use std::path::Path;

use cpuherd_engine::cgroup::CgroupPath;
use cpuherd_engine::{PinKind, UnitOwner};
use cpuherd_model::Pid;
use cpuherd_node::Fault;

use super::boot_units::BOOT_UNIT;
use super::{Systemd, SystemdError};
use crate::Root;

const WATCHER: &str = "cpuherd-watcher.service";

#[derive(Debug)]
pub struct Services {
    pub(super) root: Root,
    pub(super) systemd: Systemd,
}

/// What systemd says of a name that was given to `pin`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lookup {
    /// Its cgroup has its real name, if the given one was an alias.
    Found(UnitOwner),
    /// It runs nothing itself, and only starts, stops or reloads these.
    StandsFor(BTreeSet<String>),
    /// It is not a service, a scope or a slice.
    HasNoProcesses,
    /// With its load state, such as `not-found` or `masked`.
    NotLoaded(String),
}

pub(super) fn is_service(name: &str) -> bool {
    name.rsplit_once('.').is_some_and(|(_, kind)| kind == "service")
}

/// A slice's name spells out its ancestors. systemd puts `_` before a name that could be a control
/// file's.
pub(super) fn cgroup_of(unit: &str, slice: &str) -> CgroupPath {
    let stem = slice.strip_suffix(".slice").filter(|&stem| stem != "-").unwrap_or_default();
    let ends = stem.match_indices('-').map(|(at, _)| at).chain([stem.len()]).filter(|&at| at > 0);
    let names = ends.map(|end| format!("{}.slice", &stem[..end])).chain([unit.to_owned()]);
    names.fold(CgroupPath::ROOT, |path, name| {
        let stem = name.split('.').next().unwrap_or_default();
        let controllers = "cgroup cpu cpuacct cpuset io blkio memory devices pids bpf-firewall \
                           bpf-devices bpf-foreign bpf-socket-bind bpf-restrict-network-interfaces";
        let clashes = name.starts_with(['_', '.']) || controllers.split(' ').any(|one| one == stem);
        path.join(&if clashes { format!("_{name}") } else { name })
    })
}

impl Services {
    pub fn connect(root: &Root) -> Result<Self, Fault> {
        let systemd =
            Systemd::connect(root).map_err(|error| error.to_fault("list", "its units"))?;
        Ok(Self { root: root.clone(), systemd })
    }

    pub fn look_up(&self, name: &str) -> Result<Lookup, Fault> {
        self.ask_about(name).map_err(|error| error.to_fault("tell about", name))
    }

    fn ask_about(&self, name: &str) -> Result<Lookup, SystemdError> {
        let text = |kind, property| self.systemd.property::<String>(name, kind, property);
        let state = text("Unit", "LoadState")?;
        if state != "loaded" {
            return Ok(Lookup::NotLoaded(state));
        }
        let id = text("Unit", "Id")?;
        let found = |interface, kind| {
            let cgroup = if id == "-.slice" {
                CgroupPath::ROOT
            } else {
                cgroup_of(&id, &text(interface, "Slice")?)
            };
            Ok(Lookup::Found(UnitOwner { cgroup, kind }))
        };
        match id.rsplit('.').next() {
            Some("scope") => return found("Scope", PinKind::Scope),
            // systemd makes up a slice for any name.
            Some("slice")
                if text("Unit", "ActiveState")? != "active"
                    && text("Unit", "FragmentPath")?.is_empty() =>
            {
                return Ok(Lookup::NotLoaded("not-found".to_owned()));
            }
            Some("slice") => return found("Slice", PinKind::Unit),
            _ => {}
        }
        let relations: &[_] = match is_service(&id) {
            true if text("Service", "Type")? != "oneshot" => &[],
            true => &["ConsistsOf", "PropagatesReloadTo"],
            false => &["ConsistsOf", "Wants", "Requires", "Triggers"],
        };
        let mut real = BTreeSet::new();
        for relation in relations {
            real.extend(self.systemd.property::<Vec<String>>(name, "Unit", relation)?);
        }
        real.retain(|other| is_service(other) && !other.starts_with(BOOT_UNIT));
        match is_service(&id) {
            _ if !real.is_empty() => Ok(Lookup::StandsFor(real)),
            true => found("Service", PinKind::Unit),
            false => Ok(Lookup::HasNoProcesses),
        }
    }

    /// What tells this start of a unit from the next. `None` once it is stopping.
    pub(crate) fn invocation_id(&self, name: &str) -> Result<Option<Vec<u8>>, Fault> {
        let ask = || {
            let state: String = self.systemd.property(name, "Unit", "ActiveState")?;
            let has_stopped = ["deactivating", "inactive", "failed"].contains(&&*state);
            (!has_stopped).then(|| self.systemd.property(name, "Unit", "InvocationID")).transpose()
        };
        ask().map_err(|error: SystemdError| error.to_fault("tell about", name))
    }

    /// Whether `name` is the system service in `folder`, and its stop kills all that is in there.
    pub(crate) fn kills_all_in(&self, name: &str, folder: &Path) -> bool {
        let text = |property| self.systemd.property::<String>(name, "Service", property).ok();
        let is_there =
            |cgroup: String| cgroup.strip_prefix('/').is_some_and(|it| folder.ends_with(it));
        text("ControlGroup").is_some_and(is_there)
            && text("KillMode").is_some_and(|mode| mode == "control-group" || mode == "mixed")
    }

    /// A setting that restricts a service's processes only while they are in its cgroup.
    pub(crate) fn cgroup_restriction(&self, name: &str) -> Option<&'static str> {
        let systemd = &self.systemd;
        let policy = systemd.property::<String>(name, "Service", "DevicePolicy");
        let devices = systemd.property::<Vec<(String, String)>>(name, "Service", "DeviceAllow");
        let addresses =
            systemd.property::<Vec<(i32, Vec<u8>, u32)>>(name, "Service", "IPAddressDeny");
        let ports =
            systemd.property::<Vec<(i32, i32, u16, u16)>>(name, "Service", "SocketBindDeny");
        let interfaces =
            systemd.property::<(bool, Vec<String>)>(name, "Service", "RestrictNetworkInterfaces");
        // An older systemd lacks some of them.
        let settings = [
            ("DevicePolicy=", policy.is_ok_and(|it| it != "auto")),
            ("DeviceAllow=", devices.is_ok_and(|it| !it.is_empty())),
            ("IPAddressDeny=", addresses.is_ok_and(|it| !it.is_empty())),
            ("SocketBindDeny=", ports.is_ok_and(|it| !it.is_empty())),
            ("RestrictNetworkInterfaces=", interfaces.is_ok_and(|it| !it.1.is_empty())),
        ];
        settings.into_iter().find_map(|(setting, is_set)| is_set.then_some(setting))
    }

    /// Starts `command` as the watcher. One that runs already may be about to leave, and is replaced.
    pub fn start_watcher(&self, command: &[String]) -> Result<(), Fault> {
        self.stop_watcher()?;
        let program = command.first().cloned().unwrap_or_default();
        let arguments: Vec<_> = command.iter().map(|word| word.replace('$', "$$")).collect();
        let properties = vec![
            ("Description", "Keeps cpuherd's pinned units on their CPUs".into()),
            ("ExecStart", vec![(program.clone(), arguments, false)].into()),
            // A persistent pin may be made before the system is up, and holds while it goes down.
            ("DefaultDependencies", false.into()),
            ("IgnoreOnIsolate", true.into()),
            ("Restart", "on-failure".into()),
            ("RestartUSec", 5_000_000_u64.into()),
            ("CollectMode", "inactive-or-failed".into()),
        ];
        // A simple service counts as started even if it cannot be executed, as under SELinux.
        let waits_for_exec = [&properties[..], &[("Type", "exec".into())]].concat();
        let started = match self.systemd.start_transient(WATCHER, waits_for_exec) {
            // systemd has that type from 240.
            Err(error) if error.is("InvalidArgs") => {
                self.systemd.start_transient(WATCHER, properties)
            }
            started => started,
        };
        match started {
            // Another `pin` has just started it.
            Err(error) if !error.is("UnitExists") => {
                self.stop_watcher()?;
                Err(error.to_fault("start", WATCHER).with_remedy(format_args!(
                    "Without it the pin holds only until the service restarts. If systemd may not \
                     execute {program}, install it in /usr/bin and pin again."
                )))
            }
            _ => Ok(()),
        }
    }

    /// Moves `process`, which stands in for a `run` that was killed, to a scope of its own.
    pub fn start_own_scope(&self, process: Pid) -> Result<(), Fault> {
        // That `run` may have asked for the workload's scope, whose job would move `process` back.
        let is_a_workloads = |unit: &str| unit.contains("cpuherd") && !unit.ends_with(".service");
        let started = self.systemd.await_starts(is_a_workloads);
        let scope = format!("cpuherd-watcher-{process}.scope");
        let properties = vec![
            ("Description", "Gives back the CPUs of a workload of cpuherd's".into()),
            ("PIDs", vec![process.0].into()),
            ("CollectMode", "inactive-or-failed".into()),
        ];
        started
            .and_then(|()| self.systemd.start_transient(&scope, properties))
            .map_err(|error| error.to_fault("start", &scope))
    }

    pub fn stop_watcher(&self) -> Result<(), Fault> {
        self.systemd.stop(WATCHER).map_err(|error| error.to_fault("stop", WATCHER))
    }

    /// Has systemd read its files again.
    pub fn reload(&self) -> Result<(), Fault> {
        self.systemd.reload().map_err(|error| error.to_fault("reload", "its units"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_services_cgroup_follows_from_its_slice() {
        let cases = [
            ("a.service", "-.slice", "a.service"),
            ("cpu.service", "system.slice", "system.slice/_cpu.service"),
            (
                "p@1-a.service",
                r"system-p\x2dq.slice",
                r"system.slice/system-p\x2dq.slice/p@1-a.service",
            ),
        ];
        for (unit, slice, expected) in cases {
            assert_eq!(cgroup_of(unit, slice).as_str(), expected);
            assert_eq!(cgroup_of(unit, slice).unit(), unit);
        }
    }
}
