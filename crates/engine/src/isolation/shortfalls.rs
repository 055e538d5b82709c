//! What an owner of isolated CPUs should know: who could not be moved.

use cpuherd_model::{CpuSet, Isolation, Machine, Pod};

use super::{Mask, Reach, Survey};
use crate::Ledger;

/// A sentence for each way in which `cpus` are less quiet than the level of `pod` says.
pub fn shortfalls(
    (pod, cpus): (&Pod, &CpuSet),
    ledger: &Ledger,
    survey: &Survey,
    machine: &Machine,
) -> Vec<String> {
    let level = ledger.isolation_of(pod);
    if level == Isolation::Workloads || cpus.is_empty() {
        return Vec::new();
    }
    let (is_full, name) = (level == Isolation::Full, &pod.name);
    let mut lines = Vec::new();
    let has_free_pods =
        survey.has_kubelet && !ledger.enforces_pods() && !cpus.is_subset(&survey.partitioned);
    if survey.reach == Reach::Subtree {
        lines.push(format!("processes outside the cgroup root can still run beside {name}"));
    }
    if has_free_pods {
        lines.push(format!("the kubelet's pods are left to it, and can still run beside {name}"));
    }
    if is_full && survey.reach != Reach::Machine {
        lines.push(
            "interrupts and kernel threads stay where they are: they belong to the whole machine"
                .to_owned(),
        );
    }
    lines.extend(busy_siblings(name, cpus, is_full, ledger, machine));
    lines.extend(refusals(cpus, ledger));
    lines
}

fn busy_siblings(
    name: &str,
    cpus: &CpuSet,
    is_full: bool,
    ledger: &Ledger,
    machine: &Machine,
) -> Option<String> {
    let usable = machine.usable_cpus();
    let cores = machine.with_siblings(cpus);
    let busy = &(&cores - cpus) - &ledger.idle_cpus;
    let is_the_only_core = machine.cores().iter().any(|core| usable.is_subset(core));
    if is_the_only_core {
        Some(format!("there is only one core, so {name} shares it with the host, on CPU {busy}"))
    } else {
        (is_full && !busy.is_empty()).then(|| {
            format!(
                "{name} shares a core with CPU {busy}, which cannot be kept idle: it is reserved, \
                 another's, or the host's last"
            )
        })
    }
}

fn refusals(cpus: &CpuSet, ledger: &Ledger) -> Option<String> {
    let entries = ledger.overrides.masks.iter();
    let (mut irqs, mut threads) = (Vec::new(), Vec::new());
    for entry in entries.filter(|entry| entry.has_refused() && !entry.original.is_disjoint(cpus)) {
        match entry.target {
            Mask::Irq(number) => irqs.push(number.to_string()),
            Mask::KernelThread(thread) => threads.push(thread.id.to_string()),
            _ => {}
        }
    }
    let lists = [("IRQ", irqs), ("kernel thread", threads)];
    let lists = lists.iter().filter(|(_, ids)| !ids.is_empty()).map(|(kind, ids)| {
        format!("{kind}{} {}", if ids.len() == 1 { "" } else { "s" }, ids.join(", "))
    });
    let lists: Vec<_> = lists.collect();
    (!lists.is_empty()).then(|| {
        format!(
            "the kernel refuses to move {}\n\
             `cpuherd audit` shows whether that does any harm, and which boot argument helps.",
            lists.join(" and ")
        )
    })
}
