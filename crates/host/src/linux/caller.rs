//! The limits and the unit of the process that starts a workload.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cpuherd_engine::CallerLimits;
use cpuherd_engine::cgroup::{CgroupPath, Knob, Layout, Value};
use cpuherd_model::{Bytes, Pid};
use cpuherd_node::Fault;

use super::Linux;
use crate::cgroup::{Hierarchy, processes_in};
use crate::{Root, Services};

/// Where systemd notes which start of a unit a cgroup belongs to.
const INVOCATION_ID: &str = "trusted.invocation_id";

/// One run of a systemd unit, from a start to a stop.
#[derive(Clone, Debug)]
pub struct Invocation {
    pub unit: String,
    folder: PathBuf,
    identity: UnitIdentity,
    /// For a service that lasts while its cgroup is empty: the id that systemd gave this start of it.
    service_id: Option<Vec<u8>>,
}

/// systemd may keep a unit's cgroup through a restart, so the inode alone does not tell.
type UnitIdentity = (u64, [u8; 32]);

impl Linux {
    /// A process's cgroup and those above it, less those that hold the cgroup root too.
    fn folders_over(&self, process: &str, hierarchy: &Hierarchy) -> Vec<PathBuf> {
        let own = hierarchy.membership(&self.root, process);
        let own =
            own.and_then(|own| self.around.mounts.showing(&hierarchy.name, &own)?.folder(&own));
        let folders = own.iter().flat_map(|own| own.ancestors());
        folders
            .take_while(|folder| !hierarchy.root.starts_with(folder))
            .map(PathBuf::from)
            .collect()
    }

    /// The lowest limits that a workload would leave behind.
    pub fn caller_limits(&self) -> CallerLimits {
        self.limits_over("self")
    }

    /// The same for `process`, which is a number or `self`.
    pub fn limits_over(&self, process: impl Display) -> CallerLimits {
        let process = process.to_string();
        let lowest = |knob: Knob| {
            let hierarchy = self.cgroups.of(knob.controller())?;
            let limits = self.folders_over(&process, hierarchy).into_iter().filter_map(|folder| {
                let text = self.root.read_text(folder.join(knob.file(hierarchy.version))).ok()?;
                Value::limit(text.parse().ok()?).number()
            });
            limits.min()
        };
        CallerLimits { memory: lowest(Knob::Memory).map(Bytes), tasks: lowest(Knob::Pids) }
    }

    /// Moves this process from a workload's cgroup to where it started, or failing that to where the
    /// cgroup root's own processes are. Returns whether it did.
    pub fn return_to_callers_cgroups(&self) -> bool {
        self.cgroups.all.iter().all(|hierarchy| {
            let own = self.around.caller.iter().find(|line| line.is_of(&hierarchy.name));
            let own = own.and_then(|own| {
                self.around.mounts.showing(&hierarchy.name, &own.path)?.folder(&own.path)
            });
            let others = [hierarchy.root.join(Layout::INIT_LEAF), hierarchy.root.clone()];
            own.into_iter()
                .chain(others)
                .any(|folder| self.root.write(folder.join("cgroup.procs"), "0").is_ok())
        })
    }

    /// The innermost service or scope that this process is in, a user's own included.
    pub fn caller_unit(&self) -> Option<Invocation> {
        self.unit_of("self")
    }

    /// The same for `process`, which is a number or `self`.
    pub fn unit_of(&self, process: impl Display) -> Option<Invocation> {
        let units = self.cgroups.of_units().filter(|_| self.platform.has_systemd)?;
        let is_unit = |folder: &PathBuf| {
            folder.extension().is_some_and(|kind| kind == "service" || kind == "scope")
        };
        let folder = self.folders_over(&process.to_string(), units).into_iter().find(is_unit)?;
        let unit = CgroupPath::ROOT.join(folder.file_name()?.to_str()?).unit().to_owned();
        Some(Invocation { unit, identity: identify(&folder)?, folder, service_id: None })
    }
}

fn identify(folder: &Path) -> Option<UnitIdentity> {
    let mut id = [0; 32];
    // A user's own units have none.
    let _ = rustix::fs::getxattr(folder, INVOCATION_ID, &mut id[..]);
    Some((folder.metadata().ok()?.ino(), id))
}

impl Invocation {
    /// For a unit that a process has been taken out of. A scope ends once the rest is gone, which is
    /// no reason to end that process. Only a service whose stop would have killed it counts.
    pub fn of_service(self) -> Option<Self> {
        let services = Services::connect(&Root::host()).ok()?;
        let id = services.invocation_id(&self.unit).ok()?;
        let kills = services.kills_all_in(&self.unit, &self.folder);
        id.filter(|_| kills).map(|id| Self { service_id: Some(id), ..self })
    }

    /// The service's name, and a setting that a process would escape by leaving its cgroup.
    pub fn restriction(&self, services: &Services) -> Option<(&str, &'static str)> {
        Some((&self.unit, services.cgroup_restriction(&self.unit)?))
    }

    pub fn has_stopped(&self) -> Result<bool, Fault> {
        if self.service_id.is_some() {
            // systemd also removes the cgroup of a service that remains after its last process.
            let current = || Services::connect(&Root::host())?.invocation_id(&self.unit);
            let has_changed = identify(&self.folder) != Some(self.identity);
            return Ok(has_changed && current().is_ok_and(|id| id != self.service_id));
        }
        Ok(self.processes()?.is_empty())
    }

    /// There are none once the unit has stopped, even if it has started again.
    pub fn processes(&self) -> Result<BTreeSet<Pid>, Fault> {
        let processes = processes_in(self.folder.clone())?;
        Ok(if identify(&self.folder) == Some(self.identity) { processes } else { BTreeSet::new() })
    }
}
