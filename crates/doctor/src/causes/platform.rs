//! The kernel and the hardware: cgroup v1, swap, and machines that the kubelet misreads.

use std::collections::BTreeSet;

use cpuherd_kubelet::Version;
use cpuherd_model::{MemoryPolicy, TopologyPolicy};

use crate::case::Case;
use crate::{Code, Finding};

const V1_REFUSED_SINCE: Version = Version(35);
/// The first release that has `failCgroupV1`.
const V1_REFUSABLE_SINCE: Version = Version(31);
/// Above this, going through every subset of nodes takes minutes for each pod.
const MOST_NODES_IN_TIME: usize = 20;

pub(super) fn findings(case: &Case) -> Vec<Finding> {
    let checks = [cgroup_v1, swap, uneven_cores, slow_hints, shifting_totals];
    checks.into_iter().filter_map(|check| check(case)).collect()
}

fn cgroup_v1(case: &Case) -> Option<Finding> {
    const MOVE: &str = "Boot with systemd.unified_cgroup_hierarchy=1";
    case.node.cgroups.as_ref().filter(|cgroups| !cgroups.unified)?;
    let chosen =
        case.value("failCgroupV1").as_bool().filter(|_| case.version >= V1_REFUSABLE_SINCE);
    let refuses = case.trusts("failCgroupV1") && chosen.unwrap_or(case.version >= V1_REFUSED_SINCE);
    let finding = if refuses {
        Finding::fatal(
            Code::CgroupV1Refused,
            format_args!("kubelet {} refuses to run on cgroup v1", case.version),
        )
        .remedy(case.advise(
            "failCgroupV1",
            format_args!("{MOVE}, or set failCgroupV1: false to buy time."),
        ))
    } else {
        Finding::info(Code::CgroupV1Deprecated, "kubelets from 1.35 on refuse cgroup v1 unless failCgroupV1 is false")
            .remedy(format_args!(
                "{MOVE} before that upgrade. On v2 an OOM kills a whole container (singleProcessOOMKill: true undoes \
                 that), and runc before 1.3.2 gives one CPU a weight of 39 against a service's 100."
            ))
    };
    Some(
        finding
            .seen("the controllers are mounted as cgroup v1")
            .seen_in(case.setting("failCgroupV1")),
    )
}

fn swap(case: &Case) -> Option<Finding> {
    if !case.trusts("failSwapOn") || case.value("failSwapOn") == false {
        return None;
    }
    Finding::fatal(Code::SwapOn, "swap is on, and the kubelet refuses to run with it")
        .remedy(case.advise(
            "failSwapOn",
            "Run `swapoff -a` and take swap out of /etc/fstab, or set failSwapOn: false.",
        ))
        .if_seen(case.node.swap.iter().map(|area| format!("/proc/swaps lists {area}")))
}

/// The kubelet gets the threads of a core by division.
fn uneven_cores(case: &Case) -> Option<Finding> {
    let cores = case.node.machine.as_ref().filter(|_| case.is_static())?.cores();
    let sizes: BTreeSet<_> = cores.iter().map(cpuherd_model::CpuSet::len).collect();
    let count = |size: &usize| {
        format!(
            "{} cores have {size} online threads",
            cores.iter().filter(|core| core.len() == *size).count()
        )
    };
    (sizes.len() > 1).then(|| {
        let summary = "cores differ in their number of threads, so the kubelet can split one or give a reserved CPU to a pod";
        Finding::info(Code::UnevenCores, summary)
            .seen_in(sizes.iter().map(count))
            .remedy("Reserve whole cores with reservedSystemCPUs, and try pods first with `cpuherd plan --placement kubelet`.")
    })
}

fn slow_hints(case: &Case) -> Option<Finding> {
    let nodes = case.node.machine.as_ref()?.numa.len();
    let is_allowed = nodes <= case.settings.max_allowable_numa_nodes;
    (case.settings.topology_policy != TopologyPolicy::None && is_allowed && nodes > MOST_NODES_IN_TIME).then(|| {
        Finding::warning(Code::TooManyNumaNodes, format_args!("the kubelet tries every subset of {nodes} NUMA nodes for each pod, which may never finish"))
            .seen_in(case.setting("topologyManagerPolicy"))
            .remedy(case.advise("topologyManagerPolicy", "Set topologyManagerPolicy: none."))
    })
}

fn shifting_totals(case: &Case) -> Option<Finding> {
    let nodes = case.node.machine.as_ref()?.memory_nodes();
    (case.settings.memory_policy == MemoryPolicy::Static && nodes.len() > 1).then(|| {
        let summary = "a reboot can shift memory between NUMA nodes, and the kubelet then refuses its checkpoint";
        Finding::info(Code::MemoryTotalsMayShift, summary)
            .seen_in(case.setting("memoryManagerPolicy"))
            .remedy("Add cpuherd's drop-in, 20-cpuherd-repair.conf, to the kubelet's unit: it mends that before each start. The package puts it in /usr/share/cpuherd.")
    })
}
