//! NUMA nodes, their memory and their huge pages.

use std::collections::BTreeMap;

use cpuherd_engine::AvailableMemory;
use cpuherd_model::{Bytes, Machine, NodeId, NumaNode};

use super::assign;
use super::sysfs::{NODES, Sysfs};
use crate::{FileError, Root};

/// What ACPI calls the distance from a node to itself.
const LOCAL_DISTANCE: u32 = 10;
/// What a node is taken to keep for its watermarks, and in caches that cannot be dropped.
const HELD_BACK_PART: u64 = 32;
const LEAST_HELD_BACK: Bytes = Bytes(128 << 20);

/// Adds memory and nodes to a machine that has its CPUs.
pub fn read(sysfs: Sysfs, machine: &mut Machine) -> Result<(), FileError> {
    machine.memory_bytes = total(sysfs, "/proc/meminfo")?;
    let ids = numbered::<u16>(sysfs, NODES, "node", "")?;
    for &id in &ids {
        let (id, folder) = (NodeId(id.into()), format!("{NODES}/node{id}"));
        let cpus = sysfs.list_or_mask(&format!("{folder}/cpulist"), &format!("{folder}/cpumap"))?;
        assign(machine, &cpus.unwrap_or_default(), |cpu| cpu.numa = Some(id));
        let distances = sysfs.0.read_optional(format!("{folder}/distance"))?.and_then(|row| {
            row.split_whitespace().map(|distance| distance.parse().ok()).collect::<Option<Vec<_>>>()
        });
        machine.numa.push(NumaNode {
            id,
            memory_bytes: total(sysfs, &format!("{folder}/meminfo"))?,
            distances: distances.filter(|row| row.len() == ids.len()),
            hugepages: hugepages(sysfs, &format!("{folder}/hugepages"))?,
        });
    }
    // A kernel built without NUMA has one node in all but name.
    if ids.is_empty() && machine.memory_bytes.is_some() {
        machine.cpus.iter_mut().for_each(|cpu| cpu.numa = Some(NodeId(0)));
        machine.numa.push(NumaNode {
            id: NodeId(0),
            memory_bytes: machine.memory_bytes,
            distances: Some(vec![LOCAL_DISTANCE]),
            hugepages: hugepages(sysfs, "/sys/kernel/mm/hugepages")?,
        });
    }
    Ok(())
}

/// See [`cpuherd_node::Host::available_memory`]. The kernel tells this only for the whole machine.
pub(crate) fn available(root: &Root) -> AvailableMemory {
    let ids = numbered::<u16>(Sysfs(root), NODES, "node", "").unwrap_or_default();
    let of = |&id: &u16| {
        let text = root.read_text(format!("{NODES}/node{id}/meminfo")).ok()?;
        let bytes = |key| amount(&text, key).map(|bytes| bytes.0);
        let held_back = (bytes("MemTotal:")? / HELD_BACK_PART).max(LEAST_HELD_BACK.0);
        let all = bytes("MemFree:")? + bytes("Active(file):")? + bytes("Inactive(file):")?;
        Some((NodeId(id.into()), Bytes(all.saturating_sub(held_back))))
    };
    AvailableMemory(ids.iter().filter_map(of).collect())
}

/// The numbers in those names of a folder that have the form `{prefix}NUMBER{suffix}`, in order.
fn numbered<T: Ord + std::str::FromStr>(
    sysfs: Sysfs,
    folder: &str,
    prefix: &str,
    suffix: &str,
) -> Result<Vec<T>, FileError> {
    let names = match sysfs.0.list(folder) {
        Err(error) if error.is_absent() => Vec::new(),
        names => names?,
    };
    let number = |name: &String| name.strip_prefix(prefix)?.strip_suffix(suffix)?.parse().ok();
    let mut numbers: Vec<T> = names.iter().filter_map(number).collect();
    numbers.sort_unstable();
    numbers.dedup();
    Ok(numbers)
}

/// `MemTotal` from the machine's `meminfo`, or from a node's, whose lines begin with `Node N`.
fn total(sysfs: Sysfs, path: &str) -> Result<Option<Bytes>, FileError> {
    Ok(sysfs.0.read_optional(path)?.and_then(|text| amount(&text, "MemTotal:")))
}

fn amount(meminfo: &str, key: &str) -> Option<Bytes> {
    let kib = meminfo.split_whitespace().skip_while(|&word| word != key).nth(1)?;
    Some(Bytes(kib.parse::<u64>().ok()?.saturating_mul(1024)))
}

fn hugepages(sysfs: Sysfs, folder: &str) -> Result<BTreeMap<Bytes, u64>, FileError> {
    let pages = |kib: u32| {
        let count = sysfs.number(&format!("{folder}/hugepages-{kib}kB/nr_hugepages"))?;
        Some((Bytes(u64::from(kib) * 1024), count.into()))
    };
    Ok(numbered(sysfs, folder, "hugepages-", "kB")?.into_iter().filter_map(pages).collect())
}
