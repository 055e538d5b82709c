//! A kubelet that starts admits the running pods again, as if they were new, and ends those that fail.

use std::collections::BTreeSet;

use cpuherd_engine::Allocatable;
use cpuherd_kubelet::Version;
use cpuherd_model::{CpuSet, Machine, Quantity, Resource, TopologyPolicy};

use crate::case::Case;
use crate::containers::Container;
use crate::{Code, Finding};

/// The releases that count a pod's own cores against it under `full-pcpus-only`.
const COUNT_OWN_CORES: std::ops::RangeInclusive<Version> = Version(27)..=Version(37);

pub(crate) struct Rejection {
    /// The settings that bring it about, or their first parts.
    pub keys: &'static [&'static str],
    pub who: String,
    pub why: String,
}

pub(super) fn findings(case: &Case) -> Vec<Finding> {
    let rejections = rejections(case).into_iter().map(|one| format!("{}: {}", one.who, one.why));
    Finding::warning(
        Code::RestartRejectsPods,
        "the kubelet's next start will reject pods that are running",
    )
    .remedy("Move those pods to another node first, or relax the setting named.")
    .if_seen(rejections)
    .into_iter()
    .collect()
}

pub(crate) fn rejections(case: &Case) -> Vec<Rejection> {
    let Some(machine) = case.machine_for_cpus() else { return Vec::new() };
    let mut rejections = over_allocatable(case, machine);
    if case.is_static() {
        let pins = case.pins();
        let taken: CpuSet = pins.iter().map(|(_, cpus)| cpus).collect();
        let judge = |(who, cpus): &(String, CpuSet)| {
            let (keys, why) = whole_cores(case, machine, cpus, &taken)
                .or_else(|| one_node(case, machine, cpus))?;
            Some(Rejection { keys, who: who.clone(), why })
        };
        rejections.extend(pins.iter().filter_map(judge));
    }
    rejections
}

type Verdict = Option<(&'static [&'static str], String)>;

fn whole_cores(case: &Case, machine: &Machine, cpus: &CpuSet, taken: &CpuSet) -> Verdict {
    if !case.settings.cpu_options.full_pcpus_only {
        return None;
    }
    let (all, cores) = (machine.usable_cpus(), machine.cores());
    let threads = all.len().checked_div(cores.len())?;
    let reserved: CpuSet = cores.iter().filter(|core| !core.is_disjoint(&case.reserved)).collect();
    let (count, free) = (cpus.len(), (&(&all - taken) - &reserved).len());
    let why = if !count.is_multiple_of(threads) {
        format!("full-pcpus-only wants a multiple of {threads} CPUs, and it has {count}")
    } else if count > free && COUNT_OWN_CORES.contains(&case.version) {
        format!("full-pcpus-only looks for its {count} CPUs among the {free} that are free")
    } else {
        return None;
    };
    Some((&["cpuManagerPolicyOptions.full-pcpus-only"], why))
}

fn one_node(case: &Case, machine: &Machine, cpus: &CpuSet) -> Verdict {
    let nodes = machine.nodes_of(cpus);
    let room = |node| machine.cpus_where(|cpu| cpu.online && cpu.numa == Some(node)).len();
    let (policy, is_too_wide) = match case.settings.topology_policy {
        TopologyPolicy::SingleNumaNode => ("single-numa-node", true),
        TopologyPolicy::Restricted if !case.settings.cpu_options.align_by_socket => {
            ("restricted", nodes.iter().any(|node| room(node) >= cpus.len()))
        }
        _ => return None,
    };
    let why =
        format!("it has {cpus:#} on NUMA {nodes:#}, which the topology policy {policy} forbids");
    (is_too_wide && nodes.len() > 1).then_some((&["topologyManagerPolicy"], why))
}

fn over_allocatable(case: &Case, machine: &Machine) -> Vec<Rejection> {
    let allocatable = Allocatable::new(machine, &case.settings).allocatable;
    let request =
        |one: &Container, resource| one.resources.as_ref().map(|of| of.requests.amount(resource));
    let total = |resource| case.containers().filter_map(|one| request(one, resource)).sum();
    let pods = case.containers().map(|one| &one.pod_uid).collect::<BTreeSet<_>>().len();
    let demands: [(_, Quantity, &'static [&'static str]); 3] = [
        (
            Resource::Cpu,
            total(&Resource::Cpu),
            &["reservedSystemCPUs", "kubeReserved.cpu", "systemReserved.cpu"],
        ),
        (
            Resource::Memory,
            total(&Resource::Memory),
            &["kubeReserved.memory", "systemReserved.memory", "evictionHard.memory"],
        ),
        (Resource::Pods, Quantity::whole(pods as u64), &["maxPods", "podsPerCore"]),
    ];
    let is_known = |resource: &Resource| *resource != Resource::Memory || machine.memory().0 > 0;
    let over = demands
        .into_iter()
        .filter(|(resource, asked, _)| is_known(resource) && *asked > allocatable.amount(resource));
    over.map(|(resource, asked, keys)| Rejection {
        keys,
        who: "the newest pods".to_owned(),
        why: format!(
            "running pods take {asked} of {resource}, and {} is allocatable",
            allocatable.amount(&resource)
        ),
    })
    .collect()
}
