//! Runs a job's containers in Kubernetes' order, and stands in for them towards the caller.
//!
//! Signals sent to `run` reach the containers, a container that is suspended suspends `run`, and
//! `run` ends as the job did. Nothing is restarted.

use std::ops::Range;
use std::time::{Duration, Instant};

use cpuherd_engine::StartedFrom;
use cpuherd_model::{Container, Pid, Role};
use nix::libc::{
    SIGCHLD, SIGHUP, SIGINT, SIGIO, SIGKILL, SIGPIPE, SIGQUIT, SIGSTOP, SIGTERM, SIGTSTP, SIGTTIN,
    SIGTTOU,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{DumpableBehavior, WaitOptions, WaitStatus, waitpid};

use super::escapes::Escapes;
use super::exit::FAILED;
use super::job::Job;
use super::memory_guard::MemoryGuard;
use super::sandbox::WorkloadSandbox;
use super::spawn::Spawner;
use crate::options::Status;
use crate::output;
use cpuherd_host::Hotplug;
use cpuherd_host::signals::{self, Arrival, Signals};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Exited(Status),
    Signalled(i32),
}

const SUCCESS: Ending = Ending::Exited(Status::YES);

#[derive(Clone, Copy, Debug)]
pub struct Supervised {
    pub ending: Ending,
    /// From the first exec to the last exit, and zero if nothing was executed.
    pub wall: Duration,
}

impl Default for Supervised {
    fn default() -> Self {
        Self { ending: Ending::Exited(FAILED), wall: Duration::ZERO }
    }
}

impl Ending {
    /// As a shell shows it.
    pub fn status(self) -> Status {
        match self {
            Self::Exited(status) => status,
            Self::Signalled(number) => u8::try_from(128 + number).map_or(FAILED, Status),
        }
    }

    /// Dies of the signal that the command died of, so that a shell sees what it would have seen.
    /// SIGKILL becomes 137, as a `run` that was itself killed means a workload that lives on.
    pub fn conclude(self) -> Status {
        if let Self::Signalled(number) = self
            && number != SIGKILL
        {
            let _ = rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
            signals::suffer(number);
        }
        self.status()
    }
}

/// `initialized` is called before the first app container starts.
/// `started` is called once every container has been started, unless one could not be.
pub fn supervise(
    job: &Job,
    sandbox: &WorkloadSandbox,
    spawner: &Spawner,
    initialized: impl FnOnce(),
    started: impl FnOnce() -> anyhow::Result<()>,
) -> anyhow::Result<Supervised> {
    let mut supervisor = Supervisor {
        job,
        sandbox,
        signals: Signals::open()?,
        running: Vec::new(),
        failure: None,
        stopped_by: None,
        kill_at: None,
        reconcile_at: None,
        is_on_its_own: false,
        has_left_caller: false,
        is_being_suspended: false,
        life: None,
        memory_guard: sandbox.memory_guard(),
        escapes: Escapes::new(job.asks_for_resources()),
    };
    if supervisor.start_all(spawner, initialized) {
        started().unwrap_or_else(|error| output::notice(format_args!("{error:#}")));
        supervisor.is_on_its_own = spawner.is_detached();
    } else {
        supervisor.end(|container| container.role != Role::Sidecar);
    }
    supervisor.wait_for(|container| container.role != Role::Sidecar);
    let ending = supervisor.failure.unwrap_or(SUCCESS);
    for sidecar in
        job.pod.containers.iter().rev().filter(|container| container.role == Role::Sidecar)
    {
        supervisor.end(|container| container == sidecar);
        supervisor.wait_for(|container| container == sidecar);
    }
    let wall = supervisor.life.map_or(Duration::ZERO, |life| life.end - life.start);
    Ok(Supervised { ending, wall })
}

struct Supervisor<'a> {
    job: &'a Job,
    sandbox: &'a WorkloadSandbox,
    signals: Signals,
    running: Vec<(&'a Container, Pid)>,
    /// How the first container that failed ended. Sidecars do not count.
    failure: Option<Ending>,
    /// The signal that asked the job to end.
    stopped_by: Option<i32>,
    /// The end of the grace period, which all containers share.
    kill_at: Option<Instant>,
    /// When the kernel will have finished with the last hotplug.
    reconcile_at: Option<Instant>,
    /// The job is detached and has started, so this process no longer stands in for it.
    is_on_its_own: bool,
    has_left_caller: bool,
    is_being_suspended: bool,
    /// From the first exec to the latest exit.
    life: Option<Range<Instant>>,
    memory_guard: MemoryGuard,
    escapes: Escapes,
}

impl Supervisor<'_> {
    /// Returns whether every container was started.
    fn start_all(&mut self, spawner: &Spawner, initialized: impl FnOnce()) -> bool {
        let mut initialized = Some(initialized);
        for container in &self.job.pod.containers {
            if let Some(call) = initialized.take_if(|_| container.role == Role::App) {
                call();
            }
            self.take_signals();
            let told_to_stop =
                self.stopped_by.or(self.sandbox.was_told_to_stop().then_some(SIGTERM));
            let attempt = match told_to_stop {
                Some(number) => Err(Ending::Signalled(number)),
                None => self.start(container, spawner).map_err(Ending::Exited),
            };
            match attempt {
                Ok(pid) => {
                    self.life.get_or_insert(Instant::now()..Instant::now());
                    self.running.push((container, pid));
                }
                Err(ending) => {
                    self.failure.get_or_insert(ending);
                    return false;
                }
            }
            if container.role == Role::Init {
                self.wait_for(|running| running == container);
                if self.failure.is_some() {
                    output::notice(format_args!(
                        "{} failed, so the pod goes no further",
                        self.sandbox.title(container)
                    ));
                    return false;
                }
                self.sandbox.init_finished(container);
            }
        }
        true
    }

    fn start(&self, container: &Container, spawner: &Spawner) -> Result<Pid, Status> {
        let confinement = self.sandbox.confinement(container).map_err(|error| {
            output::notice(format_args!("{error:#}"));
            FAILED
        })?;
        let process = self.job.launch.processes.get(&container.name).ok_or(FAILED)?;
        spawner.spawn(&self.sandbox.title(container), process, confinement)
    }

    fn send(&self, number: i32, to: impl Fn(&Container) -> bool) {
        self.running
            .iter()
            .filter(|(container, _)| to(container))
            .for_each(|&(_, pid)| signals::send(pid, number));
    }

    fn start_grace_period(&mut self) {
        self.kill_at = self.kill_at.or(Instant::now().checked_add(self.job.launch.grace));
    }

    fn end(&mut self, chosen: impl Fn(&Container) -> bool) {
        self.send(SIGTERM, chosen);
        self.start_grace_period();
    }

    fn wait_for(&mut self, awaited: impl Fn(&Container) -> bool) {
        loop {
            self.take_signals();
            if !self.running.iter().any(|(container, _)| awaited(container)) {
                return;
            }
            let mut left =
                self.kill_at.map(|moment| moment.saturating_duration_since(Instant::now()));
            if left.take_if(|left| *left == Duration::ZERO).is_some() {
                self.send(SIGKILL, &awaited);
            }
            self.escapes.look_if_due(self.sandbox, &self.running);
            if self.reconcile_at.take_if(|due| *due <= Instant::now()).is_some() {
                self.sandbox.reconcile(true);
            }
            self.sandbox.guard_memory(&mut self.memory_guard);
            let looks =
                [self.escapes.next_look(), self.memory_guard.next_look(), self.reconcile_at];
            let next_look = looks.into_iter().flatten().min();
            let until_look = next_look.map(|due| due.saturating_duration_since(Instant::now()));
            let timeout = left
                .into_iter()
                .chain(until_look)
                .min()
                .and_then(|left| Timespec::try_from(left).ok());
            if self.sleep(timeout.as_ref()) {
                self.reconcile_at = Some(Instant::now() + Hotplug::SETTLING);
            }
        }
    }

    /// Until a signal or a device event comes. Returns whether there was hotplug.
    fn sleep(&self, timeout: Option<&Timespec>) -> bool {
        let hotplug = self.sandbox.hotplug();
        let mut sources = vec![PollFd::new(&self.signals, PollFlags::IN)];
        sources.extend(hotplug.as_deref().map(|hotplug| PollFd::new(hotplug, PollFlags::IN)));
        // An interruption only means looking again.
        let _ = poll(&mut sources, timeout);
        hotplug.as_deref().is_some_and(Hotplug::has_happened)
    }

    fn take_signals(&mut self) {
        while let Some(arrival) = self.signals.take() {
            match arrival.number {
                SIGCHLD => self.reap(),
                // That is about a write of this process's own.
                SIGPIPE => {}
                SIGIO if arrival.is_from_kernel => self.sandbox.reconcile(false),
                _ => self.pass_on(arrival),
            }
        }
    }

    fn pass_on(&mut self, Arrival { number, is_from_kernel }: Arrival) {
        let asks_to_end = matches!(number, SIGTERM | SIGINT | SIGQUIT | SIGHUP);
        if asks_to_end && !signals::is_ignored(number) {
            if self.is_on_its_own {
                // The caller's session or unit is ending. The workload has left it, and stays. So
                // does this process if it can, to see how the workload ends.
                let is_first = !std::mem::replace(&mut self.has_left_caller, true);
                // systemd follows SIGTERM with SIGHUP when it ends a session.
                let stays =
                    if is_first { self.sandbox.leave_callers_unit() } else { number == SIGHUP };
                if stays {
                    return;
                }
                signals::suffer(number);
            }
            self.stopped_by.get_or_insert(number);
        }
        self.is_being_suspended = number == SIGTSTP;
        // A command decides for itself what SIGTERM means. A pod has its grace period.
        if number == SIGTERM && self.job.origin == StartedFrom::Manifest {
            self.start_grace_period();
        }
        // The terminal signals the whole job itself, except that only a session's leader hears it hang up.
        let leads_session = || rustix::process::getsid(None) == Ok(rustix::process::getpid());
        if !is_from_kernel || (number == SIGHUP && leads_session()) {
            self.send(number, |container| !(asks_to_end && container.role == Role::Sidecar));
        }
    }

    fn reap(&mut self) {
        let mut suspended_by = None;
        for (container, pid) in std::mem::take(&mut self.running) {
            let raw = rustix::process::Pid::from_raw(pid.0.cast_signed());
            let status = waitpid(raw, WaitOptions::NOHANG | WaitOptions::UNTRACED)
                .ok()
                .flatten()
                .map(|(_, status)| status);
            suspended_by = suspended_by.or(status.and_then(WaitStatus::stopping_signal));
            let exited = status
                .and_then(WaitStatus::exit_status)
                .map(|code| Ending::Exited(code.try_into().map_or(FAILED, Status)));
            let Some(ending) =
                exited.or(status.and_then(WaitStatus::terminating_signal).map(Ending::Signalled))
            else {
                self.running.push((container, pid));
                continue;
            };
            self.life.iter_mut().for_each(|life| life.end = Instant::now());
            self.sandbox.container_ended(container, ending == Ending::Signalled(SIGKILL));
            match container.role {
                Role::Sidecar if self.kill_at.is_none() && self.stopped_by.is_none() => {
                    output::notice(format_args!(
                        "the sidecar {} has ended, and is not restarted",
                        self.sandbox.title(container)
                    ));
                }
                Role::Init | Role::App if ending != SUCCESS => {
                    self.failure = self.failure.or(Some(ending));
                }
                _ => {}
            }
        }
        // A shell takes the terminal back only when its own child, which is this process, stops.
        match suspended_by {
            Some(number @ (SIGTSTP | SIGTTIN | SIGTTOU)) => signals::suffer(number),
            // Full-screen programs catch Ctrl-Z, restore the terminal, and then stop themselves.
            Some(SIGSTOP) if self.is_being_suspended => signals::suffer(SIGTSTP),
            _ => {}
        }
    }
}
