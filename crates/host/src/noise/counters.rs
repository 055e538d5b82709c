//! `/proc/stat`, `/proc/interrupts` and `/proc/irq`.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::time::Instant;

use cpuherd_audit::sample::{Counters, Interrupt, IrqSource, Route, Times};
use cpuherd_model::{CpuId, CpuSet};

use super::from_ticks;
use crate::{FileError, Root};

/// What the timer that drives the tick is called where it has a number, as on Arm.
const TIMERS: [&str; 3] = ["arch_timer", "riscv-timer", "arch_mem_timer"];
/// Drivers whose queues the kernel spreads over the CPUs itself.
const MANAGED: [&str; 3] = ["-req.", "mpt3sas", "megasas"];

/// The counters of `cpus`.
pub fn counters(root: &Root, cpus: &CpuSet) -> Result<Counters, FileError> {
    let (stat, at) = (root.read_text("/proc/stat")?, Instant::now());
    let times = stat.lines().filter_map(times).filter(|&(cpu, _)| cpus.contains(cpu)).collect();
    // Container runtimes mask this file.
    let table = root.read_text("/proc/interrupts").unwrap_or_default();
    Ok(Counters { at, times, interrupts: interrupts(&table, cpus) })
}

fn times(line: &str) -> Option<(CpuId, Times)> {
    let (cpu, ticks) = line.strip_prefix("cpu")?.split_once(' ')?;
    let cpu = CpuId(cpu.parse().ok()?);
    let mut ticks = ticks.split(' ').map(|ticks| from_ticks(ticks.parse().unwrap_or(0)));
    let [user, nice, system, idle, iowait, hard, soft, stolen] =
        std::array::from_fn(|_| ticks.next().unwrap_or_default());
    let (threads, interrupts) = (user + nice + system, hard + soft);
    Some((cpu, Times { threads, interrupts, stolen, idle: idle + iowait }))
}

fn interrupts(table: &str, cpus: &CpuSet) -> BTreeMap<String, Interrupt> {
    let mut lines = table.lines();
    // Offline CPUs have no column.
    let heads = lines.next().unwrap_or_default().split_ascii_whitespace();
    let columns: Vec<_> =
        heads.filter_map(|head| head.strip_prefix("CPU")?.parse().ok()).map(CpuId).collect();
    let row = |line: &str| {
        let (key, rest) = line.trim_start().split_once(':')?;
        let (mut words, mut counts) = (rest.split_ascii_whitespace(), BTreeMap::new());
        for &cpu in &columns {
            let count = words.next()?;
            if count != "0" && cpus.contains(cpu) {
                counts.insert(cpu, count.parse().ok()?);
            }
        }
        let (source, name) = identify(key, &words.collect::<Vec<_>>())?;
        Some((key.to_owned(), Interrupt { name, source, counts }))
    };
    lines.filter_map(row).collect()
}

/// `words` follow the counts: for an IRQ its chip, its number there, its trigger and its handlers.
fn identify(key: &str, words: &[&str]) -> Option<(IrqSource, String)> {
    if key.parse::<u32>().is_err() {
        let source = match key {
            "LOC" | "HVS" => IrqSource::Timer,
            "RES" | "CAL" | "TLB" | "DBL" => IrqSource::Peer,
            _ => key.starts_with("IPI").then_some(IrqSource::Peer)?,
        };
        return Some((source, words.join(" ")));
    }
    // Handlers that share a line are listed with commas.
    let last = words.len().checked_sub(1)?;
    let first = words.iter().position(|word| word.ends_with(',')).unwrap_or(last);
    let name = words[first..].join(" ");
    Some((if TIMERS.contains(&name.as_str()) { IrqSource::Timer } else { IrqSource::Device }, name))
}

pub(super) fn has_devices(counters: &Counters) -> bool {
    counters.interrupts.values().any(|one| one.source == IrqSource::Device)
}

pub(super) fn routes(root: &Root, counters: &Counters) -> BTreeMap<String, Route> {
    let route = |irq: &str, name: &str| {
        let list = |file| root.read_text(format!("/proc/irq/{irq}/{file}")).ok()?.parse().ok();
        let asked: CpuSet = list("smp_affinity_list")?;
        // x86 delivers to one CPU of the list, and takes up a new list only at the next interrupt.
        let cpus = list("effective_affinity_list")
            .filter(|effective| !effective.is_empty() && effective.is_subset(&asked))
            .unwrap_or(asked);
        // New kernels make the file read-only where a write would fail. On others, names tell.
        let file = root.resolve(format!("/proc/irq/{irq}/smp_affinity_list")).ok()?;
        let is_writable = file.metadata().ok()?.permissions().mode() & 0o200 != 0;
        Some(Route { cpus, is_movable: is_writable && !is_managed(name) })
    };
    let devices = counters.interrupts.iter().filter(|(_, one)| one.source == IrqSource::Device);
    devices.filter_map(|(irq, one)| Some((irq.clone(), route(irq, &one.name)?))).collect()
}

fn is_managed(name: &str) -> bool {
    // Queue 0 of an NVMe drive is for its administration.
    let is_nvme_queue = name.starts_with("nvme") && name.contains('q') && !name.ends_with("q0");
    // That is virtio-scsi. The `-requests` of 9p can be moved.
    is_nvme_queue || name.ends_with("-request") || MANAGED.iter().any(|part| name.contains(part))
}
