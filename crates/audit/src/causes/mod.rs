//! The checks, a file for each family of causes.

mod contention;
mod hardware;
mod interrupts;
mod kernel;
mod placement;
mod quota;
mod siblings;
mod threads;

use std::collections::BTreeMap;

use cpuherd_model::{CpuSet, Pid};

pub(crate) use self::placement::remote_memory;
pub(crate) use self::quota::throttling;
use crate::case::{ForeignRun, SubjectSample};
use crate::noise::{Harm, NoiseCause};
use crate::sample::ThreadKind;
use crate::{Noise, Share};

type Check = fn(&SubjectSample) -> Option<NoiseCause>;

pub(crate) fn all(case: &SubjectSample) -> Vec<Noise> {
    let of_shared: &[Check] = &[quota::throttled, contention::shared];
    let of_pinned: &[Check] = &[
        threads::ran,
        threads::allowed,
        siblings::busy,
        siblings::shared,
        interrupts::routed,
        interrupts::managed,
        interrupts::from_peers,
        interrupts::tick,
        kernel::unbound_work,
        kernel::movable_threads,
        kernel::per_cpu_work,
        quota::throttled,
        quota::set,
        placement::narrow_affinity,
        placement::unbalanced,
        placement::remote,
        hardware::steal,
        hardware::governor,
        hardware::idle_states,
    ];
    let checks = if case.subject.is_shared { of_shared } else { of_pinned };
    let causes = checks.iter().filter_map(|check| check(case));
    // A cause that touches no CPU is not there.
    let present = causes.filter(|cause| !cause.harm.is_empty());
    present.map(|cause| cause.grade(case.subject)).collect()
}

/// `CPU 3`, or `CPUs 2-3`.
fn named(cpus: &CpuSet) -> String {
    format!("CPU{} {cpus}", if cpus.len() == 1 { "" } else { "s" })
}

/// `1 thread`, or `2 threads`.
fn harm_of<'a>(visits: impl Iterator<Item = ForeignRun<'a>>) -> Harm {
    visits.map(|visit| (visit.cpu, visit.took)).collect()
}

/// A line for each process, starting with the one that took most.
fn visitors<'a>(visits: impl Iterator<Item = ForeignRun<'a>>) -> Vec<String> {
    let mut by_process = BTreeMap::<Pid, Vec<ForeignRun>>::new();
    visits.for_each(|visit| by_process.entry(visit.run.thread.process).or_default().push(visit));
    let line = |(pid, visits): (Pid, Vec<ForeignRun>)| {
        let took: Share = visits.iter().map(|visit| visit.took).sum();
        let cpus = named(&visits.iter().map(|visit| visit.cpu).collect());
        let (process, kind) = (visits[0].run.process, visits[0].run.thread.kind);
        let home = match kind {
            ThreadKind::User => format!(", in {}", process.cgroups.unit),
            _ => String::new(),
        };
        (took.0, format!("{} (pid {pid}{home}) ran {took} of the time, on {cpus}", process.name))
    };
    largest_first(by_process.into_iter().map(line))
}

fn largest_first(lines: impl Iterator<Item = (f64, String)>) -> Vec<String> {
    let mut lines: Vec<_> = lines.collect();
    lines.sort_by(|one, other| other.0.total_cmp(&one.0));
    lines.into_iter().map(|(_, line)| line).collect()
}
