//! Other people's processes: those that ran on the CPUs, and those that may.

use std::collections::{BTreeMap, BTreeSet};

use cpuherd_doctor::Code;
use cpuherd_model::{CpuSet, Isolation, counted};

use super::{harm_of, largest_first, named, visitors};
use crate::case::SubjectSample;
use crate::noise::{Grading, Harm, NoiseCause};
use crate::sample::ThreadKind;
use crate::units::real;
use crate::{Basis, Fix, Share};

/// The processes that are named for each cgroup.
const MOST_NAMES: usize = 4;

pub(super) fn ran(case: &SubjectSample) -> Option<NoiseCause> {
    // Where nothing may run, nothing did, and time that is left over is an error of sampling.
    case.foreign_runs().next()?;
    let visits = case.visits_of(ThreadKind::User);
    let harm: Harm = harm_of(visits.clone()).parts().chain(case.unexplained.parts()).collect();
    let unnamed: Share = case.unexplained.parts().map(|(_, took)| took).sum();
    let unnamed = (unnamed > Share::NONE)
        .then(|| format!("threads that ended or moved on before they were seen ran {unnamed}"));
    Some(NoiseCause {
        code: Code::ForeignThreadsRan,
        fix: Fix::Now,
        basis: Basis::Measured,
        grading: Grading::ByHarm,
        summary: format!("other processes ran on {}", named(&harm.cpus())),
        evidence: unnamed.into_iter().chain(visitors(visits)).collect(),
        remedy: remedy(case),
        harm,
    })
}

pub(super) fn allowed(case: &SubjectSample) -> Option<NoiseCause> {
    let mut homes = BTreeMap::<&str, (usize, BTreeSet<&str>)>::new();
    let mut reached = CpuSet::new();
    for run in case.foreign_runs() {
        let (count, names) = homes.entry(top_level(&run.process.cgroups.unit)).or_default();
        *count += 1;
        names.insert(&run.process.name);
        reached |= &run.thread.allowed;
    }
    reached &= &case.subject.cpus;
    let count = homes.values().map(|(count, _)| *count).reduce(|all, more| all + more)?;
    let line = |(home, (count, names)): (&str, (usize, BTreeSet<&str>))| {
        let more = (names.len() > MOST_NAMES).then_some("...");
        let names: Vec<_> = names.into_iter().take(MOST_NAMES).chain(more).collect();
        let line = format!("{} in {home}: {}", counted(count, "thread"), names.join(", "));
        (real(count as u64), line)
    };
    Some(NoiseCause {
        code: Code::ForeignThreadsAllowed,
        fix: Fix::Now,
        basis: Basis::Potential,
        harm: Harm::even(&reached, Share::NONE),
        grading: Grading::Exposure,
        summary: format!(
            "{} of other processes may run on {}",
            counted(count, "thread"),
            named(&reached)
        ),
        evidence: largest_first(homes.into_iter().map(line)),
        remedy: remedy(case),
    })
}

/// `/system.slice`, of `/system.slice/cron.service`.
fn top_level(cgroup: &str) -> &str {
    cgroup.match_indices('/').nth(1).map_or(cgroup, |(end, _)| &cgroup[..end])
}

fn remedy(case: &SubjectSample) -> String {
    let by_hand = format!(
        "Confine the host: `systemctl set-property system.slice AllowedCPUs={}`, and likewise \
         user.slice and init.scope. Leave out any CPU that may yet be given to a workload.",
        case.elsewhere()
    );
    case.isolate(Isolation::Host, &by_hand)
}
