//! A container is not pinned and nobody says why, or it is pinned and still does not get its CPUs.

use cpuherd_model::QosClass;

use crate::case::Case;
use crate::containers::Container;
use crate::node::parent;
use crate::{Code, Finding};

pub(super) fn findings(case: &Case) -> Vec<Finding> {
    let checks = [overlaps, lost, not_pinned, throttled];
    checks.into_iter().filter_map(|check| check(case)).collect()
}

/// An init container may share with the rest of its pod, and the entry of a deleted pod can linger.
fn overlaps(case: &Case) -> Option<Finding> {
    let pins: Vec<_> =
        case.cpu_state()?.pins.iter().filter(|(owner, _)| case.may_be_running(owner)).collect();
    let pairs = pins
        .iter()
        .enumerate()
        .flat_map(|(at, one)| pins[..at].iter().map(move |other| (other, one)));
    let shared = pairs.filter_map(|(&(one, ours), &(other, theirs))| {
        let run_together = case.containers.is_some() || one.pod_uid() != other.pod_uid();
        (run_together && !ours.is_disjoint(theirs)).then(|| {
            format!(
                "{} and {} both hold {:#}",
                case.name_of(one),
                case.name_of(other),
                ours & theirs
            )
        })
    });
    Finding::warning(Code::PinsOverlap, "containers share CPUs that each should have alone")
        .remedy("Recreate one pod of each pair. When either ends, the kubelet puts the CPUs in the shared pool and will not start again.")
        .if_seen(shared)
}

fn whole<'a>(case: &'a Case, qos: QosClass) -> impl Iterator<Item = (&'a Container<'a>, usize)> {
    let named = case.containers().filter(move |one| one.qos == qos && one.name.is_some());
    named.filter_map(|one| Some((one, one.whole_cpus()?)))
}

fn lost(case: &Case) -> Option<Finding> {
    // With no entries at all, `checkpoint-missing` has said it.
    let state = case.cpu_state()?;
    let is_lost = |one: &Container| {
        !state.pins.keys().any(|owner| one.is(owner))
            && (one.pin.is_none() || !state.pins.is_empty())
    };
    let lost = whole(case, QosClass::Guaranteed).filter(|(one, _)| is_lost(one));
    Finding::warning(Code::PinLost, "containers that are due exclusive CPUs have no entry in the checkpoint")
        .remedy("Recreate the pod, or restart the kubelet, which then gives it CPUs. A pod with pod-level resources is never pinned.")
        .if_seen(lost.map(|(one, count)| format!("{one} is Guaranteed, and asks for {count} CPUs")))
}

fn not_pinned(case: &Case) -> Option<Finding> {
    case.cpu_state()?;
    let is_exact = |one: &Container| {
        one.resources.as_ref().is_none_or(|of| {
            let (requests, limits) = (&of.requests, &of.limits);
            limits.cpu().0 > 0
                && limits.memory().0 > 0
                && (requests.cpu(), requests.memory()) == (limits.cpu(), limits.memory())
        })
    };
    let burstable = whole(case, QosClass::Burstable).map(|(one, count)| {
        let culprit = case.containers().find(|other| other.pod_uid == one.pod_uid && !is_exact(other));
        let culprit = culprit.and_then(|other| other.name).map_or("one of its containers or init containers", |name| &name.container);
        format!("{one} asks for {count} CPUs, but its pod is Burstable: {culprit} lacks a limit, or requests less than one")
    });
    let is_fraction = |one: &&Container| {
        one.cgroup.cpu_limit.is_some_and(|limit| limit.0 > 1000 && limit.whole().is_none())
    };
    let fractions =
        case.containers().filter(|one| one.qos == QosClass::Guaranteed).filter(is_fraction);
    let fractions = fractions.filter_map(|one| {
        Some(format!("{one} asks for {} CPUs, which is not a whole number", one.cgroup.cpu_limit?))
    });
    Finding::info(Code::NotPinned, "some containers that look meant for exclusive CPUs run in the shared pool")
        .remedy("To pin one, ask for whole CPUs, and make requests equal limits for CPU and memory in every container of its pod.")
        .if_seen(burstable.chain(fractions))
}

fn throttled(case: &Case) -> Option<Finding> {
    let groups = &case.node.cgroups.as_ref()?.groups;
    let throttled = case.containers().filter(|one| one.pin.is_some()).filter_map(|one| {
        let levels = [
            ("its own", Some(one.cgroup)),
            ("its pod's", parent(one.path).and_then(|pod| groups.get(pod))),
        ];
        let mut levels = levels.into_iter().filter_map(|(whose, cgroup)| Some((whose, cgroup?)));
        let (whose, _) = levels
            .find(|(_, cgroup)| cgroup.cpu_limit.is_some() && cgroup.throttled_periods > 0)?;
        Some(format!("{one} has been throttled by {whose} quota"))
    });
    let remedy = if case.node.cpuherd_pins() {
        "cpuherd lifts both quotas while its plugin runs. Its log says what is in the way."
            .to_owned()
    } else {
        case.advise("cpuCFSQuota", "Run kubelet 1.33 or later, which lifts both quotas, or set cpuCFSQuota: false. Then recreate the pods.")
    };
    Finding::warning(
        Code::PinnedThrottled,
        "containers with exclusive CPUs are throttled by a CPU quota",
    )
    .remedy(remedy)
    .if_seen(throttled)
}
