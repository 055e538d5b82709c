//! Tells the kinds of core on a hybrid machine apart, and ranks them by speed.
//!
//! `acpi_cppc` is left alone: reading it can call firmware, or interrupt an exclusive CPU.

use std::collections::BTreeMap;

use cpuherd_model::{CoreType, CpuSet};

use super::sysfs::{CPUS, Sysfs};
use crate::FileError;

/// The performance counters that Linux offers for each kind of Intel core, fastest first.
const INTEL_KINDS: [&str; 3] = ["cpu_core", "cpu_atom", "cpu_lowpower"];

/// Nothing where all `cores` are alike.
pub fn ranked(sysfs: Sysfs, cores: &[CpuSet]) -> Result<Vec<(CpuSet, CoreType)>, FileError> {
    let mut kinds = Vec::new();
    for kind in INTEL_KINDS {
        kinds.extend(sysfs.list(&format!("/sys/devices/{kind}/cpus"))?);
    }
    if kinds.is_empty() {
        kinds = by_speed(sysfs, cores, "cpu_capacity");
    }
    let threads_differ = cores.windows(2).any(|pair| pair[0].len() != pair[1].len());
    if kinds.len() < 2 && threads_differ {
        kinds = by_speed(sysfs, cores, "cpufreq/cpuinfo_max_freq");
    }
    kinds.retain(|cpus| !cpus.is_empty());
    if kinds.len() < 2 {
        return Ok(Vec::new());
    }
    Ok(kinds.into_iter().zip((0..).map(CoreType)).collect())
}

/// Fastest first, or nothing unless every core tells its speed. Cores of one kind differ by a few
/// percent, since the best of a chip may boost higher, so only a gap of a tenth starts a new kind.
fn by_speed(sysfs: Sysfs, cores: &[CpuSet], file: &str) -> Vec<CpuSet> {
    let mut speeds = BTreeMap::<u32, CpuSet>::new();
    for core in cores {
        let speed = core.first().and_then(|cpu| sysfs.number(&format!("{CPUS}/cpu{cpu}/{file}")));
        let Some(speed) = speed else { return Vec::new() };
        *speeds.entry(speed).or_default() |= core;
    }
    let speeds: Vec<_> = speeds.into_iter().rev().collect();
    speeds
        .chunk_by(|(faster, _), (slower, _)| faster - slower <= faster / 10)
        .map(|kind| kind.iter().map(|(_, cpus)| cpus).collect())
        .collect()
}
