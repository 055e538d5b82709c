//! One subject's part of a window: its own threads, the others, and the time that they took.

use std::collections::BTreeMap;
use std::time::Duration;

use cpuherd_model::{CpuId, CpuSet, Isolation};

use crate::noise::Harm;
use crate::sample::{SubjectUsage, ThreadKind};
use crate::units::quotient;
use crate::window::{Run, Window};
use crate::{Manager, Rate, Share, Subject};

/// How far the difference of two readings of `/proc/stat` can be out.
const RESOLUTION: Duration = Duration::from_millis(20);
/// Time that no thread accounts for is believed from here on: `/proc/stat` is only sampled.
const LEAST_UNEXPLAINED: Share = Share(0.1);

pub(crate) struct SubjectSample<'a> {
    pub subject: &'a Subject,
    pub window: &'a Window<'a>,
    pub own: Vec<&'a Run<'a>>,
    /// Every other thread that may run on its CPUs.
    pub others: Vec<&'a Run<'a>>,
    pub visits: Vec<ForeignRun<'a>>,
    /// What its own threads ran, on all of its CPUs together.
    pub used: Share,
    /// The time of threads that neither sample found here.
    pub unexplained: Harm,
}

/// Time that another thread took on one of the subject's CPUs.
#[derive(Clone, Copy)]
pub(crate) struct ForeignRun<'a> {
    pub run: &'a Run<'a>,
    pub cpu: CpuId,
    pub took: Share,
}

impl<'a> SubjectSample<'a> {
    pub fn new(subject: &'a Subject, window: &'a Window<'a>) -> Self {
        let (mut own, mut others) = (Vec::new(), Vec::new());
        for (process, runs) in &window.processes {
            let here = runs.iter().filter(|run| !run.thread.allowed.is_disjoint(&subject.cpus));
            if subject.owns(process) { own.extend(here) } else { others.extend(here) }
        }
        let visits = others.iter().flat_map(|&run| visits(run, &subject.cpus)).collect();
        let (used, unexplained) = Default::default();
        let mut case = Self { subject, window, own, others, visits, used, unexplained };
        let usage = case.holdings().and_then(|(then, now)| now.usage?.checked_sub(then.usage?));
        case.used = usage.map_or_else(
            || case.own.iter().map(|run| run.ran).sum(),
            |usage| Share::of(usage, window.length),
        );
        case.balance();
        case
    }

    /// Holds the visits against what the CPUs themselves counted. A thread that roams may have
    /// spent its time elsewhere, and one that came and went is in neither sample.
    fn balance(&mut self) {
        let (cpus, window) = (&self.subject.cpus, self.window);
        let total = |visits: &[ForeignRun]| visits.iter().map(|visit| visit.took).sum::<Share>();
        let (confined, mut roaming): (Vec<ForeignRun>, Vec<ForeignRun>) =
            self.visits.iter().partition(|visit| visit.run.thread.allowed.is_subset(cpus));
        let busy: Share = cpus.iter().map(|cpu| window.activity(cpu).threads).sum();
        let (room, claimed) = (busy - self.used - total(&confined), total(&roaming));
        let error = Share::of(RESOLUTION, window.length);

        let believed = quotient((room + error).0, claimed.0).min(1.0);
        for visit in &mut roaming {
            visit.took = visit.took * believed;
        }
        self.visits = [confined, roaming].concat();

        let missing = room - claimed;
        if missing.each_of(cpus.len()) >= error && missing >= LEAST_UNEXPLAINED {
            let mut left: BTreeMap<_, _> =
                cpus.iter().map(|cpu| (cpu, window.activity(cpu).threads)).collect();
            let named = self.visits.iter().map(|visit| (visit.cpu, visit.took));
            for (cpu, took) in self.own.iter().flat_map(|run| run.places()).chain(named) {
                left.entry(cpu).and_modify(|left| *left = *left - took);
            }
            left.retain(|_, left| *left > Share::NONE);
            let scale = quotient(missing.0, left.values().copied().sum::<Share>().0);
            self.unexplained = left.into_iter().map(|(cpu, left)| (cpu, left * scale)).collect();
        }
    }

    /// As they were, and as they are.
    pub fn holdings(&self) -> Option<(&'a SubjectUsage, &'a SubjectUsage)> {
        let now = self.window.after.holdings.get(&self.subject.name)?;
        Some((self.window.before.holdings.get(&self.subject.name).unwrap_or(now), now))
    }

    pub fn others_of(&self, kind: ThreadKind) -> impl Iterator<Item = &'a Run<'a>> {
        self.others.iter().copied().filter(move |run| run.thread.kind == kind)
    }

    pub fn visits_of(&self, kind: ThreadKind) -> impl Iterator<Item = ForeignRun<'a>> + Clone {
        self.visits.iter().copied().filter(move |visit| visit.run.thread.kind == kind)
    }

    /// The other processes' threads that may run here. A pod's sandbox is no threat: a kubelet lets
    /// it run anywhere, and it only sleeps.
    pub fn foreign_runs(&self) -> impl Iterator<Item = &'a Run<'a>> {
        let is_pause = |run: &Run| run.process.name == "pause" && run.ran == Share::NONE;
        self.others_of(ThreadKind::User).filter(move |run| !is_pause(run))
    }

    /// The time that its own threads spent waiting for a CPU.
    pub fn waited(&self) -> Share {
        self.own.iter().map(|run| run.waited).sum()
    }

    /// The same, with threads that no sample saw taken to be like the rest. `None` if none was seen
    /// to run, or the kernel does not count it.
    pub fn delay(&self) -> Option<Share> {
        let counted = self.own.iter().filter(|run| run.thread.timeslices > 0);
        let seen: Share = counted.map(|run| run.ran).sum();
        (seen > Share::NONE).then(|| self.waited() * quotient(self.used.0, seen.0).max(1.0))
    }

    /// How often its own threads were woken. Each may take an interrupt, from a timer or another CPU.
    pub fn wakeups(&self) -> Rate {
        let seen: Rate = self.own.iter().map(|run| run.timeslices).sum();
        let counted =
            self.holdings().map_or(0, |(then, now)| now.wakeups.saturating_sub(then.wakeups));
        Rate(seen.0.max(Rate::of(counted, self.window.length).0))
    }

    /// The CPUs that are left for everything else, as a remedy names them.
    pub fn elsewhere(&self) -> String {
        let spare = &self.window.spare_cpus;
        if spare.is_empty() { "LIST".to_owned() } else { spare.to_string() }
    }

    /// How to have cpuherd isolate it at `level`, or else `by_hand`.
    pub fn isolate(&self, level: Isolation, by_hand: &str) -> String {
        match self.subject.manager {
            _ if self.subject.isolation >= level => format!(
                "Its isolation is `{}`, so this was changed since or is out of cpuherd's reach. \
                 `cpuherd reload` isolates it again, and says what it cannot move.",
                self.subject.isolation
            ),
            Manager::Run => format!("Start it with `cpuherd run --isolate {level}`."),
            Manager::Pin => format!("Pin it with `cpuherd pin --isolate {level}`."),
            Manager::Plugin => {
                format!(
                    "Annotate its pod with `cpuherd.io/isolate: {level}`, or set `isolation` for the node."
                )
            }
            Manager::Kubelet => by_hand.to_owned(),
            Manager::Nobody => format!("{by_hand} Or use `cpuherd run --isolate {level}`."),
        }
    }
}

/// The time that a thread took on each of `cpus`.
pub(crate) fn visits<'a>(run: &'a Run<'a>, cpus: &CpuSet) -> impl Iterator<Item = ForeignRun<'a>> {
    let here = run.places().filter(|&(cpu, _)| cpus.contains(cpu));
    here.map(move |(cpu, took)| ForeignRun { run, cpu, took })
}
