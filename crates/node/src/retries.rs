//! Keeps a node quiet: a failure or a fight is reported once, retried less and less often, and
//! reported again only when it is over.

use std::collections::BTreeMap;
use std::time::Duration;

use cpuherd_engine::cgroup::{Action, CgroupPath, Knob, Step, Tree, Value};
use cpuherd_engine::isolation::{Mask, MaskChange};

use crate::{Event, Fault, Host};

const FIRST_DELAY: Duration = Duration::from_secs(1);
const LONGEST_DELAY: Duration = Duration::from_mins(5);
/// This many repairs of one value, none further apart than `TRUCE`, are a fight.
const REPAIRS_IN_A_FIGHT: u32 = 5;
/// Longer than the period of any reconciler that is known to fight: the kubelet's is a minute.
const TRUCE: Duration = Duration::from_secs(90);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RetryKey {
    /// A file, or with no knob a cgroup itself.
    Cgroup(CgroupPath, Option<Knob>),
    Mask(Mask),
}

pub(crate) fn subject(step: &Step) -> RetryKey {
    match &step.action {
        Action::Set { knob, .. } => RetryKey::Cgroup(step.cgroup.clone(), Some(*knob)),
        Action::Isolate(MaskChange::Set { mask, .. }) => RetryKey::Mask(mask.clone()),
        _ => RetryKey::Cgroup(step.cgroup.clone(), None),
    }
}

#[derive(Clone, Debug, Default)]
struct Backoff {
    delay: Duration,
    until: Duration,
    /// What was wanted then. Another value is tried at once.
    wanted: Option<Value>,
    /// It is due, and is held up by something else that has a moment to be tried again.
    is_waiting: bool,
}

#[derive(Clone, Debug, Default)]
struct Drift {
    repairs: u32,
    last_repair: Duration,
    backoff: Backoff,
    /// The wrong value is standing, for as long as the backoff lasts.
    is_yielding: bool,
}

/// Times count from any fixed moment.
#[derive(Debug, Default)]
pub(crate) struct RetryTracker {
    failing: BTreeMap<RetryKey, Backoff>,
    drifting: BTreeMap<RetryKey, Drift>,
    /// What the last reconciliation wanted. A value that leaves it was changed by someone else.
    last_tree: Tree,
    /// Trouble with the node as a whole, such as a full disk, by what it concerns.
    general: BTreeMap<&'static str, Backoff>,
}

fn wanted(tree: &Tree, subject: &RetryKey) -> Option<Value> {
    match subject {
        RetryKey::Cgroup(cgroup, knob) => tree.value(cgroup, (*knob)?).cloned(),
        RetryKey::Mask(mask) => tree.mask(mask).cloned(),
    }
}

impl Backoff {
    fn extend(&mut self, now: Duration, wanted: Option<Value>) {
        self.delay = (self.delay * 2).clamp(FIRST_DELAY, LONGEST_DELAY);
        self.until = now + self.delay;
        (self.wanted, self.is_waiting) = (wanted, false);
    }
}

impl RetryTracker {
    pub fn last_tree(&self) -> &Tree {
        &self.last_tree
    }

    pub fn is_due(&self, step: &Step, tree: &Tree, now: Duration) -> bool {
        let subject = subject(step);
        let backoffs =
            [self.failing.get(&subject), self.drifting.get(&subject).map(|drift| &drift.backoff)];
        backoffs
            .into_iter()
            .flatten()
            .all(|backoff| now >= backoff.until || backoff.wanted != wanted(tree, &subject))
    }

    /// What was overwritten in `cgroup` and below it was its owner's doing, and no fight.
    pub fn excuse(&mut self, cgroup: &CgroupPath) {
        self.drifting.retain(
            |subject, _| !matches!(subject, RetryKey::Cgroup(path, _) if path.is_within(cgroup)),
        );
    }

    /// When there is something to try again or to declare over.
    pub fn next_moment(&self) -> Option<Duration> {
        let own_moment = |backoff: &Backoff| (!backoff.is_waiting).then_some(backoff.until);
        let retries = self.failing.values().chain(self.general.values()).filter_map(own_moment);
        let fights = self.drifting.values().filter(|drift| drift.repairs >= REPAIRS_IN_A_FIGHT);
        let moment = |drift: &Drift| {
            if drift.is_yielding {
                own_moment(&drift.backoff)
            } else {
                Some(drift.last_repair + TRUCE)
            }
        };
        retries.chain(fights.filter_map(moment)).min()
    }

    /// Notes the result of something that is not a step.
    pub fn note(
        &mut self,
        about: &'static str,
        fault: Option<&Fault>,
        now: Duration,
    ) -> Option<Event> {
        let Some(fault) = fault else {
            return self
                .general
                .remove(about)
                .map(|_| Event::Recovered { subject: about.to_owned() });
        };
        let is_new = !self.general.contains_key(about);
        let backoff = self.general.entry(about).or_default();
        if now >= backoff.until {
            backoff.extend(now, None);
        }
        is_new.then(|| Event::Failed(fault.clone()))
    }

    /// Notes how a reconciliation ended: the steps that were `taken`, and those `left`, each with its fault
    /// if it was tried.
    pub fn review(
        &mut self,
        host: &impl Host,
        tree: Tree,
        taken: &[Step],
        left: &[(Step, Option<Fault>)],
        now: Duration,
    ) -> Vec<Event> {
        let left: BTreeMap<_, _> =
            left.iter().rev().map(|(step, fault)| (subject(step), fault)).collect();
        let locate = |subject: &RetryKey| match subject {
            RetryKey::Cgroup(cgroup, knob) => host.locate(cgroup, *knob),
            RetryKey::Mask(mask) => host.locate_mask(mask),
        };
        let mut events = Vec::new();
        // The first step on a file has the value that was found there.
        let first_steps: BTreeMap<_, _> =
            taken.iter().rev().map(|step| (subject(step), step)).collect();
        for (subject, step) in &first_steps {
            events.extend(self.note_repair(subject, step, &tree, now, || locate(subject)));
        }
        for (subject, fault) in &left {
            let is_a_fight =
                first_steps.contains_key(subject) && self.drifting.contains_key(subject);
            if let Some(fault) = fault.as_ref().filter(|_| !is_a_fight) {
                events.extend(
                    (!self.failing.contains_key(subject)).then(|| Event::Failed(fault.clone())),
                );
                self.failing
                    .entry(subject.clone())
                    .or_default()
                    .extend(now, wanted(&tree, subject));
            }
        }
        let mut recovered = Vec::new();
        self.failing.retain(|subject, _| {
            recovered.extend((!left.contains_key(subject)).then(|| locate(subject)));
            left.contains_key(subject)
        });
        self.drifting.retain(|subject, drift| {
            drift.is_yielding = left.contains_key(subject);
            let is_wanted = wanted(&tree, subject).is_some();
            let is_over = !drift.is_yielding && now >= drift.last_repair + TRUCE;
            recovered
                .extend((is_over && drift.repairs >= REPAIRS_IN_A_FIGHT).then(|| locate(subject)));
            is_wanted && !is_over
        });
        self.note_waiting(now);
        events.extend(recovered.into_iter().map(|subject| Event::Recovered { subject }));
        self.last_tree = tree;
        events
    }

    /// A step that is due and still left waits for another. It must not look overdue, nor wake the
    /// daemon more often than that one does.
    fn note_waiting(&mut self, now: Duration) {
        let yielding = self.drifting.values_mut().filter(|drift| drift.is_yielding);
        let backoffs = self.failing.values_mut().chain(yielding.map(|drift| &mut drift.backoff));
        let (due, later): (Vec<_>, Vec<_>) = backoffs.partition(|backoff| backoff.until <= now);
        for backoff in due {
            backoff.is_waiting = !later.is_empty();
            if !backoff.is_waiting {
                backoff.until = now + backoff.delay;
            }
        }
    }

    fn note_repair(
        &mut self,
        subject: &RetryKey,
        step: &Step,
        tree: &Tree,
        now: Duration,
        file: impl FnOnce() -> String,
    ) -> Option<Event> {
        let from = match &step.action {
            Action::Set { from, .. } => from.clone(),
            Action::Isolate(MaskChange::Set { from, .. }) => Value::Cpus(from.clone()),
            _ => return None,
        };
        let value = wanted(tree, subject)
            .filter(|value| Some(value) == wanted(&self.last_tree, subject).as_ref())?;
        // A cpuset that was right may still be narrowed for a moment, while its parent changes.
        if from == value || self.failing.contains_key(subject) {
            return None;
        }
        let drift = self.drifting.entry(subject.clone()).or_default();
        drift.repairs += 1;
        drift.last_repair = now;
        if drift.repairs >= REPAIRS_IN_A_FIGHT {
            drift.backoff.extend(now, Some(value.clone()));
        }
        let (file, found) = (file(), from.to_string());
        // The kubelet sets a pod's quotas at each resize.
        let is_expected =
            matches!(subject, RetryKey::Cgroup(path, Some(Knob::Quota)) if path.is_outside());
        match drift.repairs {
            ..REPAIRS_IN_A_FIGHT if is_expected => None,
            ..REPAIRS_IN_A_FIGHT => {
                Some(Event::Repaired { file, found, restored: value.to_string() })
            }
            REPAIRS_IN_A_FIGHT => Some(Event::Contested { file, found, wanted: value.to_string() }),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lasting_fault_is_said_once_and_retried_ever_less_often() {
        let (mut retries, fault) = (RetryTracker::default(), Fault::new("full"));
        let (mut now, mut delays, mut events) = (Duration::ZERO, Vec::new(), Vec::new());
        for _ in 0..11 {
            events.extend(retries.note("the disk", Some(&fault), now));
            let next = retries.next_moment().unwrap();
            delays.push(next.saturating_sub(now).as_secs());
            now = next;
        }
        events.extend(retries.note("the disk", None, now));
        assert_eq!(delays, [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]);
        assert_eq!(events, [Event::Failed(fault), Event::Recovered { subject: "the disk".into() }]);
        assert_eq!(retries.next_moment(), None);
    }
}
