//! Cgroup values as unit properties, and the slices and scopes that carry them.

use std::time::Duration;

use cpuherd_engine::cgroup::{CgroupVersion, Controller, Knob, Platform, Value};
use cpuherd_model::{Id, IdSet, Pid};
use zbus::Variant;

use super::{Systemd, SystemdError, TIMEOUT};

pub(super) type Property = (&'static str, Variant<'static>);

/// A unit's name, and the values that it starts with.
pub(crate) type NewUnit<'a> = (&'a str, &'a [(Knob, Value)]);

/// What systemd takes for "no limit", and for "not set".
const UNSET: u64 = u64::MAX;

/// Member n is bit n % 8 of byte n / 8.
fn mask<T: Id>(set: &IdSet<T>) -> Variant<'static> {
    let mut bytes = Vec::<u8>::new();
    for bit in set.iter().map(|id| id.number() as usize) {
        bytes.resize(bit / 8 + 1, 0);
        bytes[bit / 8] |= 1 << (bit % 8);
    }
    bytes.into()
}

pub(super) fn properties(knob: Knob, value: &Value, version: CgroupVersion) -> Vec<Property> {
    let name = match (knob, version) {
        (Knob::Cpus, _) => "AllowedCPUs",
        (Knob::Mems, _) => "AllowedMemoryNodes",
        (Knob::Weight, CgroupVersion::V1) => "CPUShares",
        (Knob::Weight, CgroupVersion::V2) => "CPUWeight",
        (Knob::Quota, _) => "CPUQuotaPerSecUSec",
        (Knob::Memory, CgroupVersion::V1) => "MemoryLimit",
        (Knob::Memory, CgroupVersion::V2) => "MemoryMax",
        (Knob::MemoryMin, _) => "MemoryMin",
        (Knob::MemoryLow, _) => "MemoryLow",
        (Knob::MemoryHigh, _) => "MemoryHigh",
        (Knob::Swap, _) => "MemorySwapMax",
        (Knob::Pids, _) => "TasksMax",
        (Knob::OomGroup | Knob::HugePages(_) | Knob::Exclusive | Knob::Partition, _) => {
            return Vec::new();
        }
    };
    let mut properties = match *value {
        Value::Cpus(ref cpus) => vec![(name, mask(cpus))],
        Value::Mems(ref mems) => vec![(name, mask(mems))],
        Value::Number(0) if matches!(knob, Knob::MemoryMin | Knob::MemoryLow) => {
            vec![(name, 0_u64.into())]
        }
        // Naming the default would keep the controller on for a unit that is being given back.
        _ if *value == knob.initial(version) => vec![(name, UNSET.into())],
        Value::Max | Value::Partition(_) => vec![(name, UNSET.into())],
        Value::Number(number) => vec![(name, number.into())],
        Value::Bandwidth { quota, period } => {
            vec![
                (name, Value::per_second(quota, period).into()),
                ("CPUQuotaPeriodUSec", period.0.into()),
            ]
        }
    };
    // On v1 a unit's v2 settings, if it has any, win over the ones that are meant for v1.
    match (knob, version) {
        (Knob::Weight, CgroupVersion::V1) => properties.push(("CPUWeight", UNSET.into())),
        (Knob::Memory, CgroupVersion::V1) => {
            properties.push(("MemoryMax", value.number().unwrap_or(UNSET).into()));
        }
        _ => {}
    }
    properties
}

impl Systemd {
    pub fn set_values(
        &self,
        unit: &str,
        values: &[(Knob, Value)],
        version: CgroupVersion,
    ) -> Result<(), SystemdError> {
        let all = values.iter().flat_map(|(knob, value)| properties(*knob, value, version));
        self.call("SetUnitProperties", &(unit, true, all.collect::<Vec<_>>())).map(drop)
    }

    pub fn start_slice(
        &self,
        (unit, values): NewUnit<'_>,
        platform: &Platform,
    ) -> Result<(), SystemdError> {
        match self.start_transient(unit, slice_properties(values, platform)) {
            // A slice is loaded as soon as anything names it.
            Err(error) if error.is("UnitExists") => {
                self.call("SetUnitProperties", &(unit, true, limits(values, platform)))?;
                self.run_job("StartUnit", &(unit, "replace"), TIMEOUT)
            }
            result => result,
        }
    }

    /// Starts a scope around `first`, and has what is below it delegated. That also makes systemd
    /// keep the controllers enabled all the way down to it. The `new_slices` above it start with it.
    pub fn start_scope(
        &self,
        (unit, values): NewUnit<'_>,
        slice: &str,
        first: Pid,
        new_slices: &[NewUnit<'_>],
        platform: &Platform,
    ) -> Result<(), SystemdError> {
        let known = platform.systemd_controllers.iter().copied();
        let name = platform.layout.workload_in(unit).unwrap_or(unit);
        let mut properties = limits(values, platform);
        properties.extend([
            ("Description", format!("cpuherd workload {name}").into()),
            ("Slice", slice.to_owned().into()),
            ("PIDs", vec![first.0].into()),
            ("DelegateControllers", known.map(Controller::name).collect::<Vec<_>>().into()),
            ("CollectMode", "inactive-or-failed".into()),
        ]);
        let slices = new_slices.iter();
        let slices = slices.map(|&(slice, values)| (slice, slice_properties(values, platform)));
        self.start_with(unit, properties, slices.collect())
    }

    pub(super) fn start_transient(
        &self,
        unit: &str,
        properties: Vec<Property>,
    ) -> Result<(), SystemdError> {
        self.start_with(unit, properties, Vec::new())
    }

    fn start_with(
        &self,
        unit: &str,
        properties: Vec<Property>,
        auxiliary_units: Vec<(&str, Vec<Property>)>,
    ) -> Result<(), SystemdError> {
        self.run_job("StartTransientUnit", &(unit, "replace", properties, auxiliary_units), TIMEOUT)
    }

    /// A unit that systemd has already collected is no error.
    pub fn stop(&self, unit: &str) -> Result<(), SystemdError> {
        self.stop_within(unit, TIMEOUT)
    }

    pub(super) fn stop_within(&self, unit: &str, timeout: Duration) -> Result<(), SystemdError> {
        match self.run_job("StopUnit", &(unit, "replace"), timeout) {
            Err(error) if error.is("NoSuchUnit") => Ok(()),
            result => result,
        }
    }
}

fn slice_properties(values: &[(Knob, Value)], platform: &Platform) -> Vec<Property> {
    [limits(values, platform), vec![("Description", "Workloads of cpuherd".into())]].concat()
}

/// A new unit's values. Accounting gives it a cgroup in each v1 hierarchy, and without `TasksMax`
/// a scope would get systemd's default.
fn limits(values: &[(Knob, Value)], platform: &Platform) -> Vec<Property> {
    let version = platform.version;
    let of_cpu = platform.systemd_controllers.contains(&Controller::Cpu).then_some("CPUAccounting");
    let accounting = of_cpu
        .into_iter()
        .chain(["MemoryAccounting", "TasksAccounting"])
        .filter(|_| version == CgroupVersion::V1);
    let defaults = accounting.map(|name| (name, true.into())).chain([("TasksMax", UNSET.into())]);
    defaults
        .chain(values.iter().flat_map(|(knob, value)| properties(*knob, value, version)))
        .collect()
}

#[cfg(test)]
mod tests {
    use cpuherd_model::{CpuSet, Micros};

    use super::*;

    #[test]
    fn masks_start_with_the_lowest_bit_of_the_first_byte() {
        assert_eq!(mask(&"0,9,17".parse::<CpuSet>().unwrap()), vec![1_u8, 2, 2].into());
    }

    #[test]
    fn a_quota_is_rounded_up_to_the_percent_that_systemd_saves() {
        let quota = Value::Bandwidth { quota: Micros(83_300), period: Micros(100_000) };
        assert_eq!(
            properties(Knob::Quota, &quota, CgroupVersion::V2)[0],
            ("CPUQuotaPerSecUSec", 840_000_u64.into())
        );
    }
}
