//! Stopping and starting another program's service, and asking how it is.

use std::time::Duration;

use cpuherd_model::Micros;
use cpuherd_node::Fault;
use zbus::OwnedObjectPath;

use super::units::Property;
use super::{Systemd, SystemdError, TIMEOUT};
use crate::Root;

/// systemd ends the job itself when the unit's time-outs run out, by default after 90 s each.
const LONGEST_STOP: Duration = Duration::from_mins(15);
const TIMER: &str = "cpuherd-repair-recovery.timer";
const TIMERS_SERVICE: &str = "cpuherd-repair-recovery.service";
/// Longer than a stop takes by default.
const TIMER_DELAY: Micros = Micros(100_000_000);

/// A row of `ListUnits`: the name, description, three states, a followed unit, a path and its job.
type Listed =
    (String, String, String, String, String, String, OwnedObjectPath, u32, String, OwnedObjectPath);

#[derive(Debug)]
pub struct Service {
    systemd: Systemd,
    unit: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServiceState {
    /// Nothing runs, and systemd will start nothing by itself.
    Stopped,
    Running,
    /// It has exited, and systemd is about to start it again.
    Looping,
    /// It is on its way up or down.
    Changing,
}

impl Service {
    /// `None` where systemd is not running: in a copy of a node's files, or on a node without it.
    pub fn find(root: &Root, unit: &str) -> Result<Option<Self>, Fault> {
        let is_procfs = |path| {
            rustix::fs::statfs(path).is_ok_and(|about| about.f_type == rustix::fs::PROC_SUPER_MAGIC)
        };
        let is_live =
            root.resolve("/proc").is_ok_and(is_procfs) && root.exists("/run/systemd/system");
        match Systemd::connect(root) {
            Ok(systemd) => Ok(Some(Self { systemd, unit: unit.to_owned() })),
            Err(error) if is_live => Err(error.to_fault("tell the state of", unit)),
            Err(_) => Ok(None),
        }
    }

    pub fn unit(&self) -> &str {
        &self.unit
    }

    pub fn state(&self) -> Result<ServiceState, Fault> {
        let ask = || -> Result<Vec<Listed>, SystemdError> {
            Ok(self.systemd.call("ListUnits", &())?.body()?)
        };
        let units = ask().map_err(|error| error.to_fault("tell the state of", &self.unit))?;
        let Some((_, _, _, active, sub, _, _, job, ..)) =
            units.into_iter().find(|row| row.0 == self.unit)
        else {
            return Ok(ServiceState::Stopped);
        };
        Ok(match active.as_str() {
            _ if sub.contains("auto-restart") => ServiceState::Looping,
            "inactive" | "failed" if job == 0 => ServiceState::Stopped,
            "active" => ServiceState::Running,
            _ => ServiceState::Changing,
        })
    }

    /// Returns once it has stopped. A timer starts it again if this process never does.
    pub fn stop(&self) -> Result<(), Fault> {
        self.set_timer().map_err(|error| error.to_fault("start", TIMER))?;
        self.systemd
            .stop_within(&self.unit, LONGEST_STOP)
            .map_err(|error| error.to_fault("stop", &self.unit))
    }

    /// Only queues the start, which for k3s can take minutes.
    pub fn start(&self) -> Result<(), Fault> {
        // A crash loop may have used up the starts that systemd allows. An unloaded unit has not.
        let _ = self.systemd.call("ResetFailedUnit", &(self.unit.as_str(),));
        let started = self.systemd.call("StartUnit", &(self.unit.as_str(), "replace"));
        started.map_err(|error| error.to_fault("start", &self.unit))?;
        // If it stays, it only starts what is running.
        let _ = self.systemd.stop(TIMER);
        Ok(())
    }

    fn set_timer(&self) -> Result<(), SystemdError> {
        // That of a repair which was killed.
        self.systemd.stop(TIMER)?;
        let description = format!("Start {} after an interrupted cpuherd repair", self.unit);
        let common = || -> Vec<Property> {
            vec![
                ("Description", description.clone().into()),
                ("CollectMode", "inactive-or-failed".into()),
            ]
        };
        let (mut timer, mut service) = (common(), common());
        timer.extend([
            ("TimersMonotonic", vec![("OnActiveSec", TIMER_DELAY.0)].into()),
            ("AccuracyUSec", 1_000_000_u64.into()),
            ("RemainAfterElapse", false.into()),
        ]);
        service.extend([
            ("Wants", vec![self.unit.clone()].into()),
            ("ExecStart", vec![("/bin/true", vec!["/bin/true"], true)].into()),
        ]);
        let arguments = (TIMER, "replace", timer, vec![(TIMERS_SERVICE, service)]);
        self.systemd.run_job("StartTransientUnit", &arguments, TIMEOUT)
    }
}
