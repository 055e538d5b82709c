//! CPU quotas, on the subject's cgroup or on any above or below it.

use cpuherd_doctor::Code;

use cpuherd_model::counted;

use super::{largest_first, named};
use crate::case::SubjectSample;
use crate::noise::{Grading, Harm, NoiseCause};
use crate::sample::QuotaUsage;
use crate::{Basis, Fix, Manager, Share};

/// Each quota by its cgroup, with the time for which it stopped the threads.
fn levels<'a>(case: &SubjectSample<'a>) -> impl Iterator<Item = (&'a str, &'a QuotaUsage, Share)> {
    let running = case.own.iter().filter(|run| run.ran > Share::NONE).count();
    let (length, cpus) = (case.window.length, running.min(case.subject.cpus.len()));
    case.holdings().into_iter().flat_map(move |(then, now)| {
        now.quotas.iter().map(move |(cgroup, quota)| {
            let before = then.quotas.get(cgroup).unwrap_or(quota);
            (cgroup.as_str(), quota, quota.throttling(before, length, cpus))
        })
    })
}

/// That of the level which held it back most.
pub(crate) fn throttling(case: &SubjectSample) -> Share {
    levels(case).map(|(.., held)| held).fold(Share::NONE, Share::at_least)
}

fn described(cgroup: &str, quota: &QuotaUsage) -> String {
    format!("{cgroup} may run for {:?} in every {:?}", quota.allowance, quota.period)
}

/// Many threads use a period's quota up early, even if they need less than it on average.
fn demand(case: &SubjectSample) -> Option<String> {
    let running = case.own.iter().filter(|run| run.ran > Share::NONE).count();
    (case.subject.is_shared && running > 0).then(|| {
        format!("its {} ran {} of a CPU in all", counted(running, "busy thread"), case.used)
    })
}

pub(super) fn throttled(case: &SubjectSample) -> Option<NoiseCause> {
    let worst = throttling(case);
    let lines =
        levels(case).filter(|(.., held)| *held > Share::NONE).map(|(cgroup, quota, held)| {
            (held.0, format!("{}, and was throttled {held} of the time", described(cgroup, quota)))
        });
    (worst > Share::NONE).then(|| NoiseCause {
        code: Code::QuotaThrottled,
        fix: Fix::Now,
        basis: Basis::Measured,
        harm: Harm::even(&case.subject.cpus, worst),
        grading: Grading::Exposure,
        summary: format!("a quota stopped its threads on {}", named(&case.subject.cpus)),
        evidence: largest_first(lines).into_iter().chain(demand(case)).collect(),
        remedy: remedy(case),
    })
}

/// Even a quota of as many CPUs as the cpuset has trips now and then.
pub(super) fn set(case: &SubjectSample) -> Option<NoiseCause> {
    let cpus = &case.subject.cpus;
    let can_trip = |quota: &QuotaUsage| {
        quota.throttled_periods > 0
            || Share::of(quota.allowance, quota.period).each_of(cpus.len()) <= Share::ALL
    };
    let idle = levels(case).filter(|(_, quota, held)| *held == Share::NONE && can_trip(quota));
    let lines = idle.map(|(cgroup, quota, _)| {
        let periods = counted(quota.throttled_periods.try_into().unwrap_or(usize::MAX), "period");
        format!("{}, and has been throttled in {periods} so far", described(cgroup, quota))
    });
    let evidence: Vec<_> = lines.collect();
    (!evidence.is_empty()).then(|| NoiseCause {
        code: Code::QuotaSet,
        fix: Fix::Now,
        basis: Basis::Potential,
        harm: Harm::even(cpus, Share::NONE),
        grading: Grading::Exposure,
        summary: format!("a quota can stop its threads on {}", named(cpus)),
        remedy: remedy(case),
        evidence,
    })
}

fn remedy(case: &SubjectSample) -> String {
    if case.subject.is_shared {
        let raise = match case.subject.manager {
            Manager::Run => "with `cpuherd resize --cpus`",
            Manager::Plugin | Manager::Kubelet => "in the pod's resources.limits.cpu",
            Manager::Pin | Manager::Nobody => "in the unit's CPUQuota= or the container's --cpus",
        };
        return format!("Raise or remove its CPU limit {raise}, or run fewer threads at once.");
    }
    let own = match case.subject.manager {
        Manager::Run | Manager::Pin | Manager::Plugin => {
            "`cpuherd reload` lifts those that it keeps. "
        }
        Manager::Kubelet => {
            "Kubelet 1.33 or later lifts the container's and the pod's, once the pod is recreated. "
        }
        Manager::Nobody => "",
    };
    format!("{own}Lift a unit's with `systemctl set-property UNIT CPUQuota=`.")
}
