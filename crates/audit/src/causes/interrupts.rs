//! Interrupts: from devices, from other CPUs, and the tick.

use std::time::Duration;

use cpuherd_doctor::Code;
use cpuherd_model::{CpuId, CpuSet, Isolation, counted};

use super::{largest_first, named};
use crate::case::SubjectSample;
use crate::noise::{Grading, Harm, NoiseCause};
use crate::sample::{IrqSource, ThreadKind};
use crate::units::quotient;
use crate::{Basis, Fix, Rate, Share};

/// What one is taken to cost, with the caches that it cools. Few kernels time them.
const USUAL_COST: Duration = Duration::from_micros(5);
/// Below this, the time that `/proc/stat` shows for interrupts is a tick or two of chance.
const LEAST_COUNTED: Share = Share(0.05);
/// A CPU whose tick has stopped still gets about one a second, and those of its own timers.
const STOPPED: Rate = Rate(50.0);
/// The most that `CONFIG_HZ` can be.
const FASTEST_TICK: Rate = Rate(1000.0);
/// Every CPU gets a few.
const FEW_FROM_PEERS: Rate = Rate(100.0);

/// What one interrupt does to a subject.
struct IrqCost {
    text: String,
    rate: Rate,
    harm: Harm,
}

/// The cost of interrupts at `rate`: their part of the time that the CPU counted, if that is more
/// than the usual, as it is where they start soft interrupts.
fn cost(case: &SubjectSample, cpu: CpuId, rate: Rate) -> Share {
    let all = case.window.activity(cpu);
    let counted = if all.interrupts >= LEAST_COUNTED { all.interrupts } else { Share::NONE };
    let part = quotient(rate.0, (all.from_devices + all.from_peers + all.from_timer).0);
    rate.costing(USUAL_COST).at_least(counted * part)
}

/// The interrupts from `source` that fired on the subject's CPUs, or are routed there.
fn lines(case: &SubjectSample, source: IrqSource, wanted: impl Fn(&str) -> bool) -> Vec<IrqCost> {
    let (window, cpus) = (case.window, &case.subject.cpus);
    let all = window.after.counters.interrupts.iter();
    let line = |key: &str, name: &str| {
        let fired = window.rates.get(key)?.iter().filter(|&(&cpu, _)| cpus.contains(cpu));
        let routed = window.after.routes.get(key).map(|route| &route.cpus & cpus);
        let handlers =
            key.parse().into_iter().flat_map(|irq| case.visits_of(ThreadKind::Handler(irq)));
        let harm: Harm = (fired.clone().map(|(&cpu, &rate)| (cpu, cost(case, cpu, rate))))
            .chain(routed.iter().flat_map(CpuSet::iter).map(|cpu| (cpu, Share::NONE)))
            .chain(handlers.map(|visit| (visit.cpu, visit.took)))
            .collect();
        let rate: Rate = fired.map(|(_, &rate)| rate).sum();
        let kind = if source == IrqSource::Device { "IRQ " } else { "" };
        (!harm.is_empty()).then(|| {
            let text = format!("{kind}{key} ({name}): {rate} on {}", named(&harm.cpus()));
            IrqCost { text, rate, harm }
        })
    };
    let chosen = all.filter(|(key, one)| one.source == source && wanted(key));
    chosen.filter_map(|(key, one)| line(key, &one.name)).collect()
}

/// Their harm, their rate, and a line of evidence for each.
fn together(lines: Vec<IrqCost>) -> Option<(Harm, Rate, Vec<String>)> {
    lines.first()?;
    let harm = lines.iter().flat_map(|line| line.harm.parts()).collect();
    let rate = lines.iter().map(|line| line.rate).sum();
    Some((harm, rate, largest_first(lines.into_iter().map(|line| (line.rate.0, line.text)))))
}

fn devices(case: &SubjectSample, movable: bool) -> Option<(Harm, Rate, Vec<String>)> {
    let routes = &case.window.after.routes;
    together(lines(case, IrqSource::Device, |key| {
        routes.get(key).is_none_or(|route| route.is_movable) == movable
    }))
}

pub(super) fn routed(case: &SubjectSample) -> Option<NoiseCause> {
    let (harm, rate, evidence) = devices(case, true)?;
    let by_hand = format!(
        "Write {} to each /proc/irq/N/smp_affinity_list, and list the other CPUs in irqbalance's \
         IRQBALANCE_BANNED_CPULIST.",
        case.elsewhere()
    );
    Some(NoiseCause {
        code: Code::IrqsRouted,
        fix: Fix::Now,
        basis: Basis::Estimated,
        grading: Grading::ByHarm,
        summary: format!(
            "{} routed to {}, at {rate}",
            counted(evidence.len(), "IRQ"),
            named(&harm.cpus())
        ),
        remedy: case.isolate(Isolation::Full, &by_hand),
        evidence,
        harm,
    })
}

pub(super) fn managed(case: &SubjectSample) -> Option<NoiseCause> {
    let (harm, rate, evidence) = devices(case, false)?;
    Some(NoiseCause {
        code: Code::IrqsManaged,
        fix: Fix::Boot,
        basis: Basis::Estimated,
        grading: Grading::ByHarm,
        summary: format!(
            "the kernel itself keeps {} on {}, at {rate}",
            counted(evidence.len(), "IRQ"),
            named(&harm.cpus())
        ),
        remedy: format!(
            "Boot with isolcpus=managed_irq,{}. A queue that serves only these CPUs stays, and \
             fires only for I/O that is started on them.",
            case.window.held_cpus
        ),
        evidence,
        harm,
    })
}

pub(super) fn from_peers(case: &SubjectSample) -> Option<NoiseCause> {
    let (harm, rate, evidence) = together(lines(case, IrqSource::Peer, |_| true))?;
    // Waking its own threads is no fault.
    let unasked = Rate((rate.0 - case.wakeups().0).max(0.0));
    let part = quotient(unasked.0, rate.0);
    let harm: Harm = harm.parts().map(|(cpu, all)| (cpu, all * part)).collect();
    (unasked >= FEW_FROM_PEERS).then(|| NoiseCause {
        code: Code::CrossCpuInterrupts,
        fix: Fix::Immovable,
        basis: Basis::Estimated,
        grading: Grading::ByHarm,
        summary: format!(
            "other CPUs interrupted {}, at {unasked} beside its own wake-ups",
            named(&harm.cpus())
        ),
        remedy: "Most follow from a workload's unmapping of memory that its other threads use. \
                 If it does none, look for these CPUs in the network queues' rps_cpus."
            .to_owned(),
        evidence,
        harm,
    })
}

pub(super) fn tick(case: &SubjectSample) -> Option<NoiseCause> {
    let (cpus, tickless) = (&case.subject.cpus, &case.window.after.tickless_cpus);
    let rate = |cpu| {
        // Above the tick's rate, the timers that its own threads sleep on are no fault.
        let all = case.window.activity(cpu).from_timer.0;
        Rate((all - case.wakeups().0).max(all.min(FASTEST_TICK.0)))
    };
    let ticking: CpuSet =
        cpus.iter().filter(|&cpu| !tickless.contains(cpu) || rate(cpu) > STOPPED).collect();
    ticking.first()?;
    let (fix, remedy) = if ticking.is_subset(tickless) {
        let advice = "nohz_full stops the tick only while one thread is runnable, and none has a \
                      CPU timer or a perf event. Give each busy thread a CPU to itself.";
        (Fix::Immovable, advice.to_owned())
    } else {
        let all = case.window.held_cpus | tickless;
        (Fix::Boot, format!("Boot with nohz_full={all}. System calls there become slower."))
    };
    Some(NoiseCause {
        code: Code::TimerTick,
        fix,
        basis: Basis::Estimated,
        harm: ticking.iter().map(|cpu| (cpu, rate(cpu).costing(USUAL_COST))).collect(),
        grading: Grading::ByHarm,
        summary: format!("the timer ticks on {} whenever there is work", named(&ticking)),
        evidence: largest_first(
            ticking.iter().map(|cpu| (rate(cpu).0, format!("{} on CPU {cpu}", rate(cpu)))),
        ),
        remedy,
    })
}
