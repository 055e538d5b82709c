//! What happens below the scheduler: the hypervisor, frequencies and sleep.

use std::collections::BTreeMap;
use std::time::Duration;

use cpuherd_doctor::Code;
use cpuherd_model::{CpuId, CpuSet};

use super::{largest_first, named};
use crate::case::SubjectSample;
use crate::noise::{Grading, Harm, NoiseCause};
use crate::sample::{IdleState, Power};
use crate::{Basis, Fix, Rate, Share};

/// An idle state is deep if waking from it takes longer.
const SHALLOW: Duration = Duration::from_micros(20);
/// `/proc/stat` counts in hundredths of a second, so a trickle shows as one of them now and then.
const ONE_COUNT: Duration = Duration::from_millis(15);

pub(super) fn steal(case: &SubjectSample) -> Option<NoiseCause> {
    let least = Share::of(ONE_COUNT, case.window.length);
    let stolen = case.subject.cpus.iter().map(|cpu| (cpu, case.window.activity(cpu).stolen));
    let harm: Harm = stolen.filter(|&(_, share)| share > least).collect();
    let lines = harm.parts().map(|(cpu, share)| (share.0, format!("{share} of CPU {cpu}")));
    (!harm.is_empty()).then_some(NoiseCause {
        code: Code::StealTime,
        fix: Fix::Immovable,
        basis: Basis::Measured,
        grading: Grading::ByHarm,
        summary: format!("the hypervisor took time from {}", named(&harm.cpus())),
        evidence: largest_first(lines),
        remedy: "Pin this machine's virtual CPUs on its host, or choose an instance type with \
                 dedicated cores."
            .to_owned(),
        harm,
    })
}

fn power<'a>(case: &SubjectSample<'a>) -> impl Iterator<Item = (CpuId, &'a Power)> {
    let all = &case.window.after.power;
    case.subject.cpus.iter().filter_map(|cpu| Some((cpu, all.get(&cpu)?)))
}

pub(super) fn governor(case: &SubjectSample) -> Option<NoiseCause> {
    let mut governors = BTreeMap::<&str, CpuSet>::new();
    for (cpu, power) in power(case) {
        if let Some(name) = power.governor.as_deref().filter(|&name| name != "performance") {
            governors.entry(name).or_default().insert(cpu);
        }
    }
    let cpus: CpuSet = governors.values().collect();
    let lines = governors.iter().map(|(name, cpus)| format!("{name} governs {}", named(cpus)));
    (!cpus.is_empty()).then(|| NoiseCause {
        code: Code::GovernorScales,
        fix: Fix::Now,
        basis: Basis::Potential,
        harm: Harm::even(&cpus, Share::NONE),
        grading: Grading::Note,
        summary: format!("{} may start a burst of work at a low frequency", named(&cpus)),
        evidence: lines.collect(),
        remedy: format!("Run `cpupower -c {cpus} frequency-set -g performance`. It costs power."),
    })
}

pub(super) fn idle_states(case: &SubjectSample) -> Option<NoiseCause> {
    let rate = |cpu, state: &IdleState| {
        let mut earlier = case.window.before.power.get(&cpu)?.idle_states.iter();
        let then = earlier.find(|then| then.name == state.name)?;
        Some(Rate::of(state.entries.saturating_sub(then.entries), case.window.length))
    };
    let states =
        power(case).flat_map(|(cpu, of)| of.idle_states.iter().map(move |state| (cpu, state)));
    let deep: Vec<_> = states
        .filter(|(_, state)| state.exit_latency > SHALLOW)
        .map(|(cpu, state)| (cpu, state, rate(cpu, state).unwrap_or_default()))
        .collect();
    let slowest = deep.iter().map(|(_, state, _)| state.exit_latency).max()?;
    let harm: Harm =
        deep.iter().map(|(cpu, state, rate)| (*cpu, rate.costing(state.exit_latency))).collect();
    let lines = deep.iter().map(|(cpu, IdleState { name, exit_latency, .. }, rate)| {
        (rate.0, format!("CPU {cpu} entered {name} at {rate}, and wakes in {exit_latency:?}"))
    });
    let cpus = harm.cpus();
    Some(NoiseCause {
        code: Code::IdleStatesDeep,
        fix: Fix::Now,
        basis: Basis::Estimated,
        grading: Grading::Note,
        summary: format!("{} may take {slowest:?} to wake", named(&cpus)),
        evidence: largest_first(lines),
        remedy: format!(
            "Run `cpupower -c {cpus} idle-set -D {}`. It costs power, and other cores' turbo.",
            SHALLOW.as_micros()
        ),
        harm,
    })
}
