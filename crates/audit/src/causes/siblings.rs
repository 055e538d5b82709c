//! The other threads of a core, which share its execution units and its caches.

use cpuherd_doctor::Code;
use cpuherd_model::{CpuId, CpuSet, Isolation};

use super::{named, visitors};
use crate::case::{SubjectSample, visits};
use crate::noise::{Grading, Harm, NoiseCause};
use crate::sample::ThreadKind;
use crate::{Basis, Fix, Share};

/// The part of its speed that a thread is taken to lose while its sibling runs.
const SLOWDOWN: f64 = 0.3;
/// Below this, a sibling's load is within the error of `/proc/stat`.
const LEAST_LOAD: Share = Share(0.05);

/// Each of the subject's CPUs, with each sibling that is not the subject's.
fn pairs(case: &SubjectSample) -> impl Iterator<Item = (CpuId, CpuId)> {
    let cpus = &case.subject.cpus;
    let all = cpus.iter().flat_map(|cpu| case.window.siblings(cpu).map(move |other| (cpu, other)));
    all.filter(|&(_, other)| !cpus.contains(other))
}

pub(super) fn busy(case: &SubjectSample) -> Option<NoiseCause> {
    let load = |cpu| case.window.activity(cpu).busy();
    let busy: Vec<_> = pairs(case).filter(|&(_, other)| load(other) >= LEAST_LOAD).collect();
    busy.first()?;
    let siblings: CpuSet = busy.iter().map(|&(_, other)| other).collect();
    let harm: Harm = busy.iter().map(|&(cpu, other)| (cpu, load(other) * SLOWDOWN)).collect();
    let loads = busy.iter().map(|&(cpu, other)| {
        format!("CPU {other}, the sibling of CPU {cpu}, was {} busy", load(other))
    });
    let there = case.window.runs().flat_map(|run| visits(run, &siblings));
    Some(NoiseCause {
        code: Code::SiblingBusy,
        fix: Fix::Now,
        basis: Basis::Estimated,
        grading: Grading::ByHarm,
        summary: format!("other work ran on the same core as {}", named(&harm.cpus())),
        evidence: loads.chain(visitors(there.filter(|one| one.took.0 >= 0.01))).collect(),
        remedy: remedy(case),
        harm,
    })
}

pub(super) fn shared(case: &SubjectSample) -> Option<NoiseCause> {
    let is_open = |cpu| {
        let mut threads = case.window.runs().map(|run| run.thread);
        case.window.activity(cpu).busy() < LEAST_LOAD
            && threads.any(|thread| thread.kind == ThreadKind::User && thread.allowed.contains(cpu))
    };
    let open: Vec<_> = pairs(case).filter(|&(_, other)| is_open(other)).collect();
    open.first()?;
    let harm: Harm = open.iter().map(|&(cpu, _)| (cpu, Share::NONE)).collect();
    let line = |(cpu, other): &(CpuId, CpuId)| format!("CPU {other} is the sibling of CPU {cpu}");
    Some(NoiseCause {
        code: Code::SiblingShared,
        fix: Fix::Now,
        basis: Basis::Potential,
        grading: Grading::Note,
        summary: format!("other work may run on the same core as {}", named(&harm.cpus())),
        evidence: open.iter().map(line).collect(),
        remedy: remedy(case),
        harm,
    })
}

fn remedy(case: &SubjectSample) -> String {
    let isolate =
        case.isolate(Isolation::Full, "A kubelet insists on that under `full-pcpus-only`.");
    format!("Ask for whole cores. {isolate}")
}
