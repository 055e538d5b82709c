//! The answer: a verdict and figures for each CPU, and the findings in order of harm.

use std::collections::BTreeMap;
use std::fmt;

use cpuherd_doctor::{Code, Finding, Severity};
use cpuherd_model::{Bytes, CpuId, CpuSet};
use serde::Serialize;

use crate::case::SubjectSample;
use crate::causes::{remote_memory, throttling};
use crate::sample::{ThreadKind, Unseen};
use crate::window::Window;
use crate::{Basis, Fix, Noise, Rate, Share};

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AuditReport {
    /// That of the worst CPU.
    pub verdict: Verdict,
    /// The time between the samples.
    pub seconds: f64,
    pub holders: Vec<HolderReport>,
    /// The worst comes first.
    pub findings: Vec<Noise>,
}

/// The best comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Quiet,
    /// Nothing was found, but too little could be seen.
    Unknown,
    /// Nothing did harm, but something may at any time.
    Exposed,
    Noisy,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HolderReport {
    pub name: String,
    /// It runs in the shared pool, so no CPU is judged.
    pub shared: bool,
    pub verdict: Verdict,
    /// What its threads ran, in CPUs.
    pub used: Share,
    /// What its threads waited on run queues, in CPUs. They may have waited for each other.
    pub waited: Share,
    pub throttled: Share,
    pub remote_memory_bytes: Bytes,
    pub cpus: Vec<CpuReport>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CpuReport {
    pub cpu: CpuId,
    pub verdict: Verdict,
    pub busy: Share,
    /// How many threads of other processes may run here.
    pub foreign_threads: usize,
    /// The time that they took.
    pub foreign: Share,
    /// The time that kernel threads took.
    pub kernel: Share,
    pub stolen: Share,
    /// The load of its busiest sibling that is not the holder's own.
    pub sibling_busy: Share,
    pub irqs_per_second: Rate,
    pub ticks_per_second: Rate,
    pub ipis_per_second: Rate,
}

impl AuditReport {
    pub(crate) fn new<'a>(
        window: &Window,
        cases: impl Iterator<Item = (&'a SubjectSample<'a>, Vec<Noise>)>,
    ) -> Self {
        let unseen = &window.after.unseen;
        let is_blind = unseen.iter().any(|one| one.is_essential);
        let best = if is_blind { Verdict::Unknown } else { Verdict::Quiet };
        let (mut holders, mut findings) = (Vec::new(), Vec::new());
        for (case, noises) in cases {
            holders.push(HolderReport::new(case, &noises, best));
            findings.extend(noises);
        }
        findings.extend((!unseen.is_empty()).then(|| skipped(unseen, is_blind)));
        findings.sort_by(|one, other| {
            (one.finding.severity.cmp(&other.finding.severity))
                .then(other.harm.0.total_cmp(&one.harm.0))
                .then(one.finding.code.cmp(&other.finding.code))
        });
        let verdict = holders.iter().map(|holder| holder.verdict).fold(best, Ord::max);
        Self { verdict, seconds: window.length.as_secs_f64(), holders, findings }
    }

    pub fn has_errors(&self) -> bool {
        self.findings.iter().any(|noise| noise.finding.severity == Severity::Error)
    }
}

fn skipped(unseen: &[Unseen], is_blind: bool) -> Noise {
    let severity = if is_blind { Severity::Warning } else { Severity::Info };
    Noise {
        finding: Finding::new(Code::ChecksSkipped, severity, "some things could not be seen")
            .seen_in(unseen.iter().map(|one| &one.what))
            .remedy("Run it as root, in the host's PID namespace, with its /proc and /sys."),
        holder: None,
        cpus: CpuSet::new(),
        harm: Share::NONE,
        basis: Basis::Potential,
        fix: Fix::Now,
        verdicts: BTreeMap::new(),
    }
}

impl HolderReport {
    fn new(case: &SubjectSample, noises: &[Noise], best: Verdict) -> Self {
        let cpus = case.subject.cpus.iter().map(|cpu| {
            let verdicts = noises.iter().filter_map(|noise| noise.verdicts.get(&cpu).copied());
            CpuReport::new(case, cpu, verdicts.fold(best, Ord::max))
        });
        let cpus: Vec<_> = cpus.collect();
        let shared = case.subject.is_shared;
        Self {
            name: case.subject.name.clone(),
            verdict: cpus.iter().map(|cpu| cpu.verdict).fold(best, Ord::max),
            used: case.used,
            waited: case.waited(),
            throttled: throttling(case),
            remote_memory_bytes: remote_memory(case),
            cpus: if shared { Vec::new() } else { cpus },
            shared,
        }
    }
}

impl CpuReport {
    fn new(case: &SubjectSample, cpu: CpuId, verdict: Verdict) -> Self {
        let (window, activity) = (case.window, case.window.activity(cpu));
        let taken = |by_users: bool| {
            let here = case.visits.iter().filter(|visit| visit.cpu == cpu);
            let theirs =
                here.filter(|visit| (visit.run.thread.kind == ThreadKind::User) == by_users);
            theirs.map(|visit| visit.took).sum::<Share>()
        };
        let siblings = window.siblings(cpu).filter(|&other| !case.subject.cpus.contains(other));
        Self {
            cpu,
            verdict,
            busy: activity.busy(),
            foreign_threads: case
                .foreign_runs()
                .filter(|run| run.thread.allowed.contains(cpu))
                .count(),
            foreign: (taken(true) + case.unexplained.on(cpu)).at_most(Share::ALL),
            kernel: taken(false).at_most(Share::ALL),
            stolen: activity.stolen,
            sibling_busy: siblings
                .map(|other| window.activity(other).busy())
                .fold(Share::NONE, Share::at_least),
            irqs_per_second: activity.from_devices,
            ticks_per_second: activity.from_timer,
            ipis_per_second: activity.from_peers,
        }
    }
}

impl Verdict {
    pub const ALL: [Self; 4] = [Self::Quiet, Self::Unknown, Self::Exposed, Self::Noisy];
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Quiet => "quiet",
            Self::Unknown => "unknown",
            Self::Exposed => "exposed",
            Self::Noisy => "noisy",
        })
    }
}
