//! A finding with its harm, and how the harm decides its severity.

use std::collections::BTreeMap;
use std::fmt;

use cpuherd_doctor::{Code, Finding, Severity};
use cpuherd_model::{CpuId, CpuSet};
use serde::Serialize;

use crate::{Members, Share, Subject, Verdict};

/// From here on, harm is an error.
const SEVERE: Share = Share(0.05);

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Noise {
    #[serde(flatten)]
    pub finding: Finding,
    /// The subject's name. `None` for what concerns the whole audit.
    pub holder: Option<String>,
    pub cpus: CpuSet,
    /// What it cost on the CPU where it cost most.
    pub harm: Share,
    pub basis: Basis,
    pub fix: Fix,
    #[serde(skip)]
    pub(crate) verdicts: BTreeMap<CpuId, Verdict>,
}

/// Where a figure for harm comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Basis {
    /// The kernel counted the time.
    Measured,
    /// The kernel counted events or bytes, and each is given a usual cost.
    Estimated,
    /// It cost nothing that could be counted, but it may.
    Potential,
}

/// What it takes to be rid of a noise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Fix {
    /// A change on the running node.
    Now,
    /// A kernel argument, and so a reboot.
    Boot,
    /// It cannot be moved from this node.
    Immovable,
}

/// What a cause costs on each CPU that it touches. Collecting adds up.
#[derive(Clone, Debug, Default)]
pub(crate) struct Harm(BTreeMap<CpuId, Share>);

/// A cause as a check describes it, before it is graded.
pub(crate) struct NoiseCause {
    pub code: Code,
    pub fix: Fix,
    pub basis: Basis,
    pub harm: Harm,
    pub grading: Grading,
    pub summary: String,
    pub evidence: Vec<String>,
    pub remedy: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Grading {
    ByHarm,
    /// A warning even while it costs nothing: the CPUs are not the subject's own.
    Exposure,
    /// Never more than information: it is a trade that the operator may well want.
    Note,
}

impl Harm {
    pub fn even(cpus: &CpuSet, each: Share) -> Self {
        cpus.iter().map(|cpu| (cpu, each)).collect()
    }

    pub fn on(&self, cpu: CpuId) -> Share {
        self.0.get(&cpu).copied().unwrap_or_default()
    }

    pub fn worst(&self) -> Share {
        self.0.values().copied().fold(Share::NONE, Share::at_least)
    }

    pub fn cpus(&self) -> CpuSet {
        self.0.keys().copied().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn parts(&self) -> impl Iterator<Item = (CpuId, Share)> {
        self.0.iter().map(|(&cpu, &share)| (cpu, share))
    }
}

impl FromIterator<(CpuId, Share)> for Harm {
    fn from_iter<I: IntoIterator<Item = (CpuId, Share)>>(parts: I) -> Self {
        let mut harm = BTreeMap::<CpuId, Share>::new();
        for (cpu, part) in parts {
            let total = harm.entry(cpu).or_default();
            *total = (*total + part).at_most(Share::ALL);
        }
        Self(harm)
    }
}

impl Fix {
    /// The least harm that is worth a warning. More is put up with where the cure is dear.
    pub(crate) fn tolerance(self) -> Share {
        if self == Self::Now { Share(0.001) } else { Share(0.01) }
    }
}

impl fmt::Display for Fix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Now => "can be fixed now",
            Self::Boot => "needs a boot argument",
            Self::Immovable => "cannot be moved",
        })
    }
}

impl NoiseCause {
    fn verdict(&self, harm: Share) -> Verdict {
        match self.grading {
            Grading::Note => Verdict::Quiet,
            _ if harm >= self.fix.tolerance() => Verdict::Noisy,
            Grading::Exposure => Verdict::Exposed,
            Grading::ByHarm => Verdict::Quiet,
        }
    }

    pub fn grade(self, subject: &Subject) -> Noise {
        let harm = self.harm.worst();
        let severity = match self.verdict(harm) {
            Verdict::Noisy if harm >= SEVERE => Severity::Error,
            Verdict::Noisy | Verdict::Exposed => Severity::Warning,
            Verdict::Quiet | Verdict::Unknown => Severity::Info,
        };
        let summary = match subject.members {
            Members::Cgroup(_) => format!("{}: {}", subject.name, self.summary),
            // Its name is its CPUs, which the summary has.
            Members::Confined => self.summary.clone(),
        };
        Noise {
            finding: Finding::new(self.code, severity, summary)
                .seen_in(&self.evidence)
                .remedy(&self.remedy),
            holder: Some(subject.name.clone()),
            cpus: self.harm.cpus(),
            harm,
            basis: if harm == Share::NONE { Basis::Potential } else { self.basis },
            fix: self.fix,
            verdicts: self.harm.parts().map(|(cpu, harm)| (cpu, self.verdict(harm))).collect(),
        }
    }
}
