//! Reads a machine from sysfs.
//!
//! Sibling masks say which CPUs belong together; the kernel's ids only name the groups, and only
//! where they tell them apart. Files are read once for each group, not once for each CPU.

mod core_types;
pub(crate) mod memory;
pub(crate) mod sysfs;

use std::collections::BTreeSet;

use cpuherd_model::{CoreId, Cpu, CpuId, CpuSet, L3Id, Machine, SocketId};

use crate::{FileError, Root};
use sysfs::{CPUS, Sysfs};

/// Online CPUs that share a core, a socket or a cache.
struct Siblings {
    cpus: CpuSet,
    /// What the kernel calls it.
    id: Option<u32>,
}

pub fn read_machine(root: &Root) -> Result<Machine, FileError> {
    let sysfs = Sysfs(root);
    let online = sysfs.required_list(&format!("{CPUS}/online"))?;
    let present = &sysfs.list(&format!("{CPUS}/present"))?.unwrap_or_default() | &online;
    let isolated = sysfs.list(&format!("{CPUS}/isolated"))?.unwrap_or_default();

    let sockets = groups(&online, |cpu| siblings(sysfs, cpu, "core", "physical_package_id"))?;
    let cores = groups(&online, |cpu| siblings(sysfs, cpu, "thread", "core_id"))?;
    let caches = groups(&online, |cpu| level_3_cache(sysfs, cpu))?;

    let unplaced = |id| Cpu {
        id,
        core: None,
        socket: None,
        numa: None,
        l3: None,
        online: online.contains(id),
        core_type: None,
        isolated: isolated.contains(id),
    };
    let mut machine =
        Machine { cpus: present.iter().map(unplaced).collect(), ..Machine::default() };
    for (cpus, id) in named(&sockets, |_| ()) {
        assign(&mut machine, cpus, |cpu| cpu.socket = Some(SocketId(id)));
    }
    for (cpus, id) in named(&cores, |cpu| machine.cpu(cpu).and_then(|cpu| cpu.socket)) {
        assign(&mut machine, cpus, |cpu| cpu.core = Some(CoreId(id)));
    }
    for (cpus, id) in named(&caches, |_| ()) {
        assign(&mut machine, cpus, |cpu| cpu.l3 = Some(L3Id(id)));
    }
    for (cpus, rank) in core_types::ranked(sysfs, &machine.cores())? {
        assign(&mut machine, &cpus, |cpu| cpu.core_type = Some(rank));
    }
    memory::read(sysfs, &mut machine)?;
    Ok(machine)
}

/// Changes those of `cpus` that the machine has.
fn assign(machine: &mut Machine, cpus: &CpuSet, change: impl Fn(&mut Cpu)) {
    for id in cpus.iter() {
        if let Ok(at) = machine.cpus.binary_search_by_key(&id, |cpu| cpu.id) {
            change(&mut machine.cpus[at]);
        }
    }
}

/// Splits `online` into groups, asking only the first CPU of each.
fn groups(
    online: &CpuSet,
    group_of: impl Fn(CpuId) -> Result<Option<Siblings>, FileError>,
) -> Result<Vec<Siblings>, FileError> {
    let (mut groups, mut left) = (Vec::new(), online.clone());
    while let Some(cpu) = left.first() {
        if let Some(mut group) = group_of(cpu)? {
            group.cpus &= &left;
            group.cpus.insert(cpu);
            left -= &group.cpus;
            groups.push(group);
        }
        left.remove(cpu);
    }
    Ok(groups)
}

/// Each group with the kernel's id if those are unique within `scope`, or else with its ordinal.
fn named<S: Ord>(groups: &[Siblings], scope: impl Fn(CpuId) -> S) -> Vec<(&CpuSet, u32)> {
    let ids = groups.iter().filter_map(|group| Some((scope(group.cpus.first()?), group.id?)));
    let unique = ids.collect::<BTreeSet<_>>().len() == groups.len();
    let named = groups.iter().zip(0..);
    named.map(|(group, n)| (&group.cpus, group.id.filter(|_| unique).unwrap_or(n))).collect()
}

fn siblings(sysfs: Sysfs, cpu: CpuId, kind: &str, id: &str) -> Result<Option<Siblings>, FileError> {
    let folder = format!("{CPUS}/cpu{cpu}/topology");
    let mask = format!("{folder}/{kind}_siblings");
    let Some(cpus) = sysfs.list_or_mask(&format!("{mask}_list"), &mask)? else { return Ok(None) };
    Ok(Some(Siblings { cpus, id: sysfs.number(&format!("{folder}/{id}")) }))
}

fn level_3_cache(sysfs: Sysfs, cpu: CpuId) -> Result<Option<Siblings>, FileError> {
    // It is nearly always index 3: after the two halves of level 1, and level 2.
    let mut folders = [3, 2, 4].into_iter().map(|n| format!("{CPUS}/cpu{cpu}/cache/index{n}"));
    let Some(folder) = folders.find(|folder| sysfs.number(&format!("{folder}/level")) == Some(3))
    else {
        return Ok(None);
    };
    let shared = format!("{folder}/shared_cpu");
    let cpus = sysfs.list_or_mask(&format!("{shared}_list"), &format!("{shared}_map"))?;
    Ok(cpus.map(|cpus| Siblings { cpus, id: sysfs.number(&format!("{folder}/id")) }))
}
