//! A subject in the shared pool, which has been promised no CPU of its own.

use cpuherd_doctor::Code;

use super::named;
use crate::case::SubjectSample;
use crate::noise::{Grading, Harm, NoiseCause};
use crate::units::quotient;
use crate::{Basis, Fix, Share};

/// A thread in a pool always waits a little.
const NOTABLE: Share = Share(0.05);

pub(super) fn shared(case: &SubjectSample) -> Option<NoiseCause> {
    let (cpus, waited) = (&case.subject.cpus, case.waited());
    // A thread that a quota has stopped is counted as waiting too.
    let is_contended = waited >= NOTABLE && super::throttling(case) == Share::NONE;
    let lost = Share(quotient(waited.0, (waited + case.used).0));
    case.subject.is_shared.then(|| NoiseCause {
        code: Code::CpusShared,
        fix: Fix::Now,
        basis: Basis::Measured,
        harm: Harm::even(cpus, if is_contended { lost } else { Share::NONE }),
        grading: Grading::Exposure,
        summary: format!("it shares {} with others", named(cpus)),
        evidence: vec![format!("its threads ran {} of the time, and waited {waited}", case.used)],
        remedy: "If it needs CPUs of its own, ask for a whole number of them.".to_owned(),
    })
}
