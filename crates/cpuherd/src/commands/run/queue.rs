//! `run --wait`: sleeps until everyone who came earlier has started, and there is room.
//!
//! Nobody overtakes, so small requests cannot starve a large one. The waiters need no daemon: each
//! is woken by a change in the state folder, by hotplug, and by the death of the one before it.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use cpuherd_engine::{Allocatable, Native, Refusal, exclusive_cpus};
use cpuherd_host::signals::{self, Arrival, Signals};
use cpuherd_host::{Hotplug, Linux, QueuePlace, WaitingFor, dnotify};
use cpuherd_model::{Bytes, Pid, Quantity, Resource, counted};
use cpuherd_node::{Failure, SWEEP, SettingsOffer, View};
use nix::libc::{SIGHUP, SIGINT, SIGIO, SIGQUIT, SIGTERM};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{PidfdFlags, pidfd_open};

use super::job::{Job, Refused};
use crate::live::Live;
use crate::output;

pub struct Queue {
    place: QueuePlace,
    until: Option<Instant>,
    /// Whether the wait is still to be announced.
    has_news: bool,
    /// Why it did not fit at the last look.
    refusal: Option<Box<Refusal>>,
    signals: Signals,
    hotplug: Option<Hotplug>,
    _state_folder: Option<File>,
}

/// Refuses a job that would take exclusive CPUs while others wait, or memory that they need.
pub fn refuse_overtaking(job: &Job, live: &Live, linux: &Linux) -> anyhow::Result<()> {
    let mut waiters = linux.state_dir().waiters(linux.root());
    waiters.retain(|waiter| !waiter.is_stopped);
    if waiters.is_empty() {
        return Ok(());
    }
    let (_, View { ledger, machine, .. }) = live.view()?;
    let pod = &job.pod;
    let is_pinned = pod.containers.iter().any(|one| exclusive_cpus(pod, one, &ledger.settings) > 0);
    let awaited: Bytes = waiters.iter().filter_map(|waiter| waiter.wants.memory).sum();
    let held = ledger.allocations.commands.iter().map(|it| it.request.requests().memory());
    let own = pod.requests().memory();
    let allocatable = Allocatable::new(&machine, &ledger.settings).allocatable.memory();
    let takes_their_memory =
        own.min(awaited) > Bytes(0) && held.chain([own, awaited]).sum::<Bytes>() > allocatable;
    ensure!(
        !is_pinned && !takes_their_memory,
        "{} was refused: it would overtake {} waiting for room\n\
         Add --wait to take your turn, or --force to go first.",
        pod.name,
        counted(waiters.len(), "job")
    );
    Ok(())
}

impl Queue {
    /// A job that not even an empty node would take is refused at once.
    pub fn join(
        job: &Job,
        live: &Live,
        limit: Option<Duration>,
        is_quiet: bool,
    ) -> anyhow::Result<Self> {
        let (node, view) = live.view()?;
        if let Err(refusal) = Native::new(&view.machine, &view.ledger.settings).plan(&job.pod) {
            return Err(Refused::of(job, Box::new(refusal)).into());
        }
        let (state, signals) = (node.host().state_dir(), Signals::open()?);
        let name = &job.pod.name;
        let is_taken =
            || view.ledger.workload(name).is_some() || state.is_waiting(node.host().root(), name);
        if !job.name_is_a_hint && is_taken() {
            bail!(
                "a workload named {name} is running or waiting already\nChoose another with --name."
            );
        }
        let place = state.join_queue(&WaitingFor {
            name: job.pod.name.clone(),
            cpus: job.pod.limit(&Resource::Cpu),
            memory: job.pod.limit(&Resource::Memory).map(Quantity::to_bytes),
        })?;
        Ok(Self {
            place,
            until: limit.and_then(|limit| Instant::now().checked_add(limit)),
            has_news: !is_quiet,
            refusal: None,
            signals,
            hotplug: Hotplug::listen(),
            _state_folder: dnotify::watch(state.path(), dnotify::CREATE | dnotify::DELETE),
        })
    }

    /// Notes that it was refused after all, since somebody who does not queue was faster.
    pub fn note(&mut self, refusal: Box<Refusal>) {
        self.refusal = Some(refusal);
        self.sleep(None);
    }

    /// Returns once the job is first, and would not be refused.
    pub fn wait_for_turn(
        &mut self,
        job: &Job,
        live: &Live,
        offer: Option<&SettingsOffer>,
    ) -> anyhow::Result<()> {
        loop {
            let ahead = self.place.ahead();
            if ahead.is_empty() {
                match live.rehearse_silently(job.rehearsal(offer.cloned())) {
                    Err(Failure::Refused(refusal)) => self.refusal = Some(refusal),
                    _ => return Ok(()),
                }
            }
            let (name, jobs) = (&job.pod.name, counted(ahead.len(), "job"));
            if self.until.is_some_and(|until| until <= Instant::now()) {
                let Some(refusal) = self.refusal.take() else {
                    bail!("{name} gave up waiting, with {jobs} still before it");
                };
                let refused = anyhow::Error::from(Refused::of(job, refusal));
                return Err(refused.context(format!("{name} gave up waiting")));
            }
            if std::mem::take(&mut self.has_news) {
                let behind =
                    if ahead.is_empty() { String::new() } else { format!(", behind {jobs}") };
                output::notice(format_args!("{name} waits for room{behind}"));
            }
            self.sleep(ahead.last().copied());
        }
    }

    /// The time-out is for what raises no event, such as the end of someone else's pin.
    fn sleep(&self, predecessor: Option<Pid>) {
        let predecessor = predecessor.map(open_process);
        let left =
            self.until.map_or(SWEEP, |until| until.saturating_duration_since(Instant::now()));
        if !matches!(predecessor, Some(Err(Errno::SRCH))) {
            let others = predecessor.iter().flatten().map(AsFd::as_fd);
            let sources = others.chain(self.hotplug.iter().map(AsFd::as_fd));
            let mut sources: Vec<_> = sources
                .chain([self.signals.as_fd()])
                .map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN))
                .collect();
            // An interruption only means looking again.
            let _ = poll(&mut sources, Timespec::try_from(left.min(SWEEP)).ok().as_ref());
        }
        if self.hotplug.as_ref().is_some_and(Hotplug::has_happened) {
            std::thread::sleep(Hotplug::SETTLING);
        }
        self.take_signals();
    }

    /// Each does what it would to any process. The command has not started, so none is for that.
    fn take_signals(&self) {
        while let Some(Arrival { number, .. }) = self.signals.take() {
            if number != SIGIO && !signals::is_ignored(number) {
                if matches!(number, SIGTERM | SIGINT | SIGQUIT | SIGHUP) {
                    self.place.leave();
                }
                signals::suffer(number);
            }
        }
    }
}

fn open_process(pid: Pid) -> Result<OwnedFd, Errno> {
    let pid = rustix::process::Pid::from_raw(pid.0.cast_signed());
    pidfd_open(pid.ok_or(Errno::SRCH)?, PidfdFlags::empty())
}
