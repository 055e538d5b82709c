//! The changes that leave running pods where they are, and place new ones by other rules.

use cpuherd_model::{CpuPolicy, MemoryPolicy, Settings, TopologyPolicy, TopologyScope};

use super::{ChangeEffect, SettingChange, is_within};
use crate::case::Case;
use crate::{Code, Finding};

const CPU_OPTIONS: &str = "cpuManagerPolicyOptions";
const POLICY: &str = "topologyManagerPolicy";
const SCOPE: &str = "topologyManagerScope";
const POLICY_OPTIONS: &str = "topologyManagerPolicyOptions";
const CLOSEST: &str = "topologyManagerPolicyOptions.prefer-closest-numa-nodes";

/// Marks such changes, and warns of each guarantee that new pods would lose.
pub(super) fn judge(old: &Case, new: &Case, changes: &mut [SettingChange]) -> Vec<Finding> {
    let aligns =
        [old, new].iter().any(|case| case.settings.topology_policy != TopologyPolicy::None);
    let mut keys = vec!["cpuManagerPolicy", CPU_OPTIONS, "memoryManagerPolicy", POLICY];
    keys.extend([SCOPE, CLOSEST].into_iter().filter(|_| aligns));
    for change in changes {
        if keys.iter().any(|key| is_within(&change.key, key)) {
            change.raise_to(ChangeEffect::Placement);
        }
    }
    if !old.trusts(POLICY) || !new.trusts(POLICY) {
        return Vec::new();
    }

    let warning = Finding::warning(
        Code::AlignmentDropped,
        "new pods would lose alignment that pods have now",
    );
    let numa = warning.clone().remedy(format_args!(
        "Keep these settings, unless that is meant. cpuherd's plugin also takes {POLICY}, its scope and its options from the kubelet."
    ));
    let options = if new.is_static() {
        warning.remedy("Keep these options, unless that is meant.")
    } else if old.node.plugin().is_some() && old.node.cpuherd_takes_over() {
        Finding::info(Code::AlignmentDropped, "new pods would keep these CPU policy options only while cpuherd enforces")
            .remedy("None, if cpuherd is to take over: its plugin keeps the options that the static kubelet last ran with.")
    } else {
        warning.remedy(format_args!(
            "The kubelet takes no options under the policy none. To move to cpuherd, start its plugin before this change, or set {CPU_OPTIONS} in cpuherd's settings."
        ))
    };
    let (old, new) = (&old.settings, &new.settings);
    let findings =
        [options.if_seen(lost_options(old, new)), numa.if_seen(lost_alignment(old, new))];
    findings.into_iter().flatten().collect()
}

fn lost_options(old: &Settings, new: &Settings) -> impl Iterator<Item = String> {
    let in_force = |settings: &Settings| {
        let (is_static, of) = (settings.cpu_policy == CpuPolicy::Static, settings.cpu_options);
        [
            (of.full_pcpus_only, "full-pcpus-only", "may share a core with another"),
            (of.strict_cpu_reservation, "strict-cpu-reservation", "may run on the reserved CPUs"),
            (of.align_by_socket, "align-by-socket", "is aligned by NUMA node, and not by socket"),
            (
                of.distribute_cpus_across_numa,
                "distribute-cpus-across-numa",
                "is not spread evenly over NUMA nodes",
            ),
            (
                of.distribute_cpus_across_cores,
                "distribute-cpus-across-cores",
                "is packed onto few cores",
            ),
            (
                of.prefer_align_cpus_by_uncorecache,
                "prefer-align-cpus-by-uncorecache",
                "may span more L3 caches than it needs",
            ),
        ]
        .map(|(is_on, name, loss)| (is_on && is_static, name, loss))
    };
    let pairs = in_force(old).into_iter().zip(in_force(new));
    let lost = pairs.filter(|((was_on, ..), (is_on, ..))| *was_on && !is_on);
    lost.map(|((_, name, loss), _)| format!("without {name}, a container {loss}"))
}

fn lost_alignment(old: &Settings, new: &Settings) -> Vec<String> {
    let aligned = old.topology_policy != TopologyPolicy::None;
    let losses = [
        (
            strictness(new) < strictness(old),
            format!("with a looser {POLICY}, a container may span more NUMA nodes, or be far from its devices"),
        ),
        (
            aligned && (old.topology_scope, new.topology_scope) == (TopologyScope::Pod, TopologyScope::Container),
            format!("without {SCOPE}: pod, a pod's containers may be on different NUMA nodes"),
        ),
        (
            aligned && old.prefer_closest_numa_nodes && !new.prefer_closest_numa_nodes,
            format!("without prefer-closest-numa-nodes in {POLICY_OPTIONS}, a container may span distant nodes"),
        ),
        (
            (old.memory_policy, new.memory_policy) == (MemoryPolicy::Static, MemoryPolicy::None),
            "without the Static memory policy, memory and huge pages may be on another NUMA node than the CPUs".to_owned(),
        ),
    ];
    losses.into_iter().filter_map(|(is_lost, loss)| is_lost.then_some(loss)).collect()
}

/// The settings that might refuse a pod which the old ones admitted.
pub(super) fn tightened(old: &Settings, new: &Settings) -> impl Iterator<Item = &'static str> {
    let binds = strictness(new) >= rank(TopologyPolicy::Restricted);
    let is_static = new.cpu_policy == CpuPolicy::Static;
    let keys = [
        (is_static && old.cpu_policy != new.cpu_policy, "cpuManagerPolicy"),
        (
            is_static && new.cpu_options.full_pcpus_only && !old.cpu_options.full_pcpus_only,
            "cpuManagerPolicyOptions.full-pcpus-only",
        ),
        (new.memory_policy == MemoryPolicy::Static, "memoryManagerPolicy"),
        (binds && strictness(new) > strictness(old), POLICY),
        (binds && new.topology_scope == TopologyScope::Pod, SCOPE),
    ];
    keys.into_iter().filter_map(|(is_tighter, key)| is_tighter.then_some(key))
}

fn strictness(settings: &Settings) -> u8 {
    rank(settings.topology_policy)
}

fn rank(policy: TopologyPolicy) -> u8 {
    match policy {
        TopologyPolicy::None => 0,
        TopologyPolicy::BestEffort => 1,
        TopologyPolicy::Restricted => 2,
        TopologyPolicy::SingleNumaNode => 3,
    }
}
