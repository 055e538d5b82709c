//! `cpuherd topology`: the machine, drawn for a person or saved for `--topology`.

use std::collections::{BTreeMap, BTreeSet};

use clap::Args;
use cpuherd_model::{Bytes, Cpu, Machine, NodeSet, NumaNode};

use crate::options::{Common, Status};
use crate::{load, map, output};

/// Show this machine's CPUs, cores, caches and NUMA nodes
#[derive(Debug, Args)]
#[command(after_help = "Examples:
  cpuherd topology
  cpuherd topology -o json > machine.json    # for --topology, on any other host")]
pub struct Arguments {}

pub fn execute(_: &Arguments, common: &Common) -> anyhow::Result<Status> {
    let machine = load::machine(common)?;
    output::answer(common.output, &machine, || {
        let drawing = map::draw(&machine, |cpu| cpu.id.to_string());
        let notes: Vec<_> = notes(&machine).iter().map(|note| map::wrap(note)).collect();
        format!("{}\n\n{drawing}\n{}", map::wrap(&summary(&machine)), notes.join("\n"))
    })?;
    Ok(Status::YES)
}

fn summary(machine: &Machine) -> String {
    let online = || machine.cpus.iter().filter(|cpu| cpu.online);
    let distinct =
        |id: fn(&Cpu) -> Option<u32>| online().filter_map(id).collect::<BTreeSet<_>>().len();
    let counts = [
        (online().count(), "CPU"),
        (machine.cores().len(), "core"),
        (distinct(|cpu| Some(cpu.l3?.0)), "L3 cache"),
        (machine.numa.len(), "NUMA node"),
        (distinct(|cpu| Some(cpu.socket?.0)), "socket"),
    ];
    let known = counts.into_iter().filter(|&(count, _)| count > 0);
    let mut parts: Vec<_> = known
        .map(|(count, what)| format!("{count} {what}{}", if count == 1 { "" } else { "s" }))
        .collect();
    if machine.memory() > Bytes(0) {
        parts.push(format!("{} of memory", machine.memory()));
    }
    parts.join(", ")
}

fn notes(machine: &Machine) -> Vec<String> {
    let mut notes = Vec::new();
    if machine.cores().iter().any(|core| core.len() > 1) {
        notes.push("The CPUs of one column are threads of one core.".into());
    }
    if machine.cpus.iter().any(|cpu| cpu.core_type.is_some()) {
        notes.push("Cores of type 0 are the fastest.".into());
    }
    let sets = [
        ("Offline", machine.cpus_where(|cpu| !cpu.online)),
        ("Isolated by the kernel", machine.cpus_where(|cpu| cpu.isolated)),
    ];
    let sets = sets.iter().filter(|(_, cpus)| !cpus.is_empty());
    notes.extend(sets.map(|(what, cpus)| format!("{what}: {cpus}")));
    if machine.numa.len() > 1 {
        notes.extend(machine.numa.iter().filter_map(|node| distances(machine, node)));
    }
    notes
}

/// Nearest first. Unlike a matrix, this stays narrow with many nodes.
fn distances(machine: &Machine, from: &NumaNode) -> Option<String> {
    let mut rings = BTreeMap::<u32, NodeSet>::new();
    for (to, &distance) in machine.numa.iter().zip(from.distances.as_ref()?) {
        rings.entry(distance).or_default().insert(to.id);
    }
    let rings: Vec<_> = rings.iter().map(|(far, nodes)| format!("{far} to {nodes}")).collect();
    Some(format!("Distance from node {}: {}", from.id, rings.join("; ")))
}
