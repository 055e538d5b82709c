//! The steps that go through systemd, and the connection that they share.

use std::sync::PoisonError;

use cpuherd_engine::cgroup::{Action, CgroupPath, CgroupVersion, Knob, Step, Value};
use cpuherd_node::{Fault, Host};

use super::Linux;
use crate::systemd::{Systemd, SystemdError, forget_value};

impl Linux {
    pub(super) fn tell_systemd(&self, step: &Step) -> Result<(), Fault> {
        let (unit, platform) = (step.cgroup.unit(), &self.platform);
        let verb = match step.action {
            Action::Create { .. } => "start",
            Action::Remove => "stop",
            _ => "change",
        };
        let tell = |systemd: &Systemd| match &step.action {
            Action::Create { values, first: Some(first) } => {
                let slice = step.cgroup.parent().unwrap_or_default();
                systemd.start_scope(unit, slice.name(), *first, values, platform)
            }
            Action::Create { values, first: None } => systemd.start_slice(unit, values, platform),
            Action::Remove => systemd.stop(unit),
            Action::Set { knob, to, .. } => {
                let mut values = vec![(*knob, to.clone())];
                if *knob != Knob::Cpus {
                    values.extend(self.cpus_to_restate(&step.cgroup));
                }
                systemd.set_values(unit, &values, platform.version)
            }
            Action::EnableControllers(_)
            | Action::DisableControllers(_)
            | Action::Attach(_)
            | Action::Isolate(_) => Ok(()),
        };
        self.with_systemd(tell).map_err(|error| error.to_fault(verb, unit))?;
        // A reservation that is lifted is to leave nothing that overrules the unit's own files.
        if let Action::Set { knob: knob @ (Knob::Weight | Knob::Memory | Knob::Pids), to, .. } =
            &step.action
            && step.cgroup.is_outside()
            && *to == knob.initial(platform.version)
        {
            forget_value(&self.root, unit, *knob, platform.version);
        }
        Ok(())
    }

    /// Any change makes systemd write all of a unit's values, and it may have other CPUs than
    /// someone has since written to the file.
    fn cpus_to_restate(&self, unit: &CgroupPath) -> Option<(Knob, Value)> {
        if self.platform.version == CgroupVersion::V1 || unit.is_outside() {
            return None;
        }
        let listed = self.read(unit, Knob::Cpus).ok()??;
        (!listed.cpus()?.is_empty()).then_some((Knob::Cpus, listed))
    }

    /// `daemon-reexec` hangs up on everyone, so `talk` may be called a second time.
    pub(super) fn with_systemd<T>(
        &self,
        talk: impl Fn(&Systemd) -> Result<T, SystemdError>,
    ) -> Result<T, SystemdError> {
        let mut kept = self.systemd.lock().unwrap_or_else(PoisonError::into_inner);
        let mut attempt = || {
            let systemd = kept.take().map_or_else(|| Systemd::connect(&self.root), Ok)?;
            let answer = talk(&systemd);
            *kept = (!matches!(answer, Err(SystemdError::Connection(_)))).then_some(systemd);
            answer
        };
        attempt().or_else(|error| if error.is_hang_up() { attempt() } else { Err(error) })
    }

    /// Whether systemd has made a unit's cgroup, in the hierarchy that it tracks units by.
    pub(super) fn is_started(&self, unit: &CgroupPath) -> bool {
        self.cgroups.of_units().is_some_and(|hierarchy| hierarchy.folder(unit).is_dir())
    }
}
