//! From two samples of a node to what disturbs its exclusive CPUs, worst first. No I/O.
//!
//! A [`Subject`] is some CPUs and whoever is meant to have them alone. A [`sample::Sample`] is what
//! the kernel showed at one moment. [`audit`] compares two.

mod activity;
mod case;
mod causes;
pub mod jitter;
mod lifetime;
mod noise;
mod report;
pub mod sample;
mod subject;
mod units;
mod window;

use cpuherd_model::{CpuSet, Machine};

pub use activity::Activity;
use case::SubjectSample;
pub use lifetime::Lifetime;
pub use noise::{Basis, Fix, Noise};
pub use report::{AuditReport, CpuReport, HolderReport, Verdict};
use sample::Sample;
pub use subject::{Manager, Members, Subject};
pub use units::{Rate, Share};
use window::Window;

/// With the same sample twice, it finds what may happen and nothing that did.
///
/// `also_held` are the CPUs of holders that are not audited. Remedies allow for them.
pub fn audit(
    machine: &Machine,
    subjects: &[Subject],
    also_held: &CpuSet,
    before: &Sample,
    after: &Sample,
) -> AuditReport {
    let held = subjects
        .iter()
        .filter(|subject| !subject.is_shared)
        .map(|subject| &subject.cpus)
        .chain([also_held])
        .collect();
    let window = Window::new(machine, &held, before, after);
    let cases: Vec<_> =
        subjects.iter().map(|subject| SubjectSample::new(subject, &window)).collect();
    // An init container runs on the CPUs of a container that has yet to start.
    let is_waiting = |case: &SubjectSample| {
        let stands_in = |other: &SubjectSample| {
            !other.subject.is_shared
                && !other.own.is_empty()
                && !other.subject.cpus.is_disjoint(&case.subject.cpus)
        };
        case.own.is_empty() && cases.iter().any(stands_in)
    };
    let judged = cases.iter().filter(|case| !is_waiting(case));
    AuditReport::new(&window, judged.map(|case| (case, causes::all(case))))
}
