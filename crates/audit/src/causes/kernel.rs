//! The kernel's own threads, which no cgroup of the host confines.

use cpuherd_doctor::Code;
use cpuherd_model::{CpuSet, Isolation, counted};

use super::{harm_of, named, visitors};
use crate::case::SubjectSample;
use crate::noise::{Grading, Harm, NoiseCause};
use crate::sample::ThreadKind;
use crate::units::quotient;
use crate::{Basis, Fix, Share};

const WORKQUEUE_MASK: &str = "/sys/devices/virtual/workqueue/cpumask";

/// What threads of a kind took, and nothing on the rest of `open`.
fn harm_within(case: &SubjectSample, kind: ThreadKind, open: &CpuSet) -> Harm {
    Harm::even(open, Share::NONE).parts().chain(harm_of(case.visits_of(kind)).parts()).collect()
}

pub(super) fn unbound_work(case: &SubjectSample) -> Option<NoiseCause> {
    let mask = case.window.after.workqueue_cpus.as_ref()?;
    let harm = harm_within(case, ThreadKind::Unbound, &(mask & &case.subject.cpus));
    // Such a worker is woken on an idle CPU if there is one, and there it takes nothing from anyone.
    let (delay, took) = (case.delay(), harm.parts().map(|(_, took)| took).sum::<Share>());
    let felt = delay.map_or(1.0, |delay| quotient(delay.0, took.0).min(1.0));
    let harm: Harm = harm.parts().map(|(cpu, took)| (cpu, took * felt)).collect();
    let setting = format!("{WORKQUEUE_MASK} has {}", named(mask));
    Some(NoiseCause {
        code: Code::UnboundWork,
        fix: Fix::Now,
        basis: Basis::Measured,
        grading: Grading::ByHarm,
        summary: format!("unbound workqueues use {}", named(&harm.cpus())),
        evidence: [setting]
            .into_iter()
            .chain(visitors(case.visits_of(ThreadKind::Unbound)))
            .chain(delay.filter(|&it| it < took).map(|it| format!("its own threads waited {it}")))
            .collect(),
        remedy: case.isolate(Isolation::Full, &format!("Take these CPUs out of {WORKQUEUE_MASK}.")),
        harm,
    })
}

pub(super) fn movable_threads(case: &SubjectSample) -> Option<NoiseCause> {
    let threads: Vec<_> = case.others_of(ThreadKind::Kernel).collect();
    threads.first()?;
    let reached: CpuSet = threads.iter().map(|run| &run.thread.allowed).collect();
    let harm = harm_within(case, ThreadKind::Kernel, &(&reached & &case.subject.cpus));
    let asleep = threads.iter().filter(|run| run.ran == Share::NONE);
    let asleep = asleep.map(|run| format!("{} (pid {}) slept", run.process.name, run.thread.id));
    let by_hand = format!(
        "Move each with `taskset -pc {} PID`. Later ones keep off the CPUs in nohz_full=.",
        case.elsewhere()
    );
    Some(NoiseCause {
        code: Code::KernelThreads,
        fix: Fix::Now,
        basis: Basis::Measured,
        grading: Grading::ByHarm,
        summary: format!(
            "{} that could run elsewhere may run on {}",
            counted(threads.len(), "kernel thread"),
            named(&harm.cpus())
        ),
        evidence: visitors(case.visits_of(ThreadKind::Kernel)).into_iter().chain(asleep).collect(),
        remedy: case.isolate(Isolation::Host, &by_hand),
        harm,
    })
}

pub(super) fn per_cpu_work(case: &SubjectSample) -> Option<NoiseCause> {
    let harm = harm_of(case.visits_of(ThreadKind::PerCpu));
    // Every CPU has these threads, and they stir on every one.
    (harm.worst() >= Fix::Now.tolerance()).then(|| NoiseCause {
        code: Code::PerCpuKernelWork,
        fix: Fix::Immovable,
        basis: Basis::Measured,
        grading: Grading::ByHarm,
        summary: format!("the kernel's own threads for {} ran", named(&harm.cpus())),
        evidence: visitors(case.visits_of(ThreadKind::PerCpu)),
        remedy: "They do work that starts on their CPU, so move what starts it: IRQs for \
                 ksoftirqd, and I/O for kworker. The boot argument rcu_nocbs= moves RCU's part."
            .to_owned(),
        harm,
    })
}
