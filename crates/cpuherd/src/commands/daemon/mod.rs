//! `cpuherd daemon`: the node's only writer while it runs, and its reactions to events.
//!
//! Whatever happens, the answer is the same cycle that commands run. The daemon only knows when.

mod log;
mod settings;
mod watch;

use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use clap::Args;
use cpuherd_engine::cgroup::Controller;
use cpuherd_host::Linux;
use cpuherd_node::{Configuration, Failure, Host, Node, Reply, Request, Severity, Stay};
use nix::libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use nix::sys::signal::{SigSet, Signal};
use rustix::fs::Mode;
use sd_notify::NotifyState;

use self::log::Log;
use self::settings::SettingsWatch;
use self::watch::Watch;
use crate::cli::{Common, Status};
use crate::live::{Access, Live, require_this_host, socket};
use crate::signals::Signals;

/// A look at everything, for the changes that raise no event.
const SWEEP: Duration = Duration::from_secs(30);
/// The least time between cycles that only files ask for, so that a busy rival costs little.
const CALM: Duration = Duration::from_millis(100);
/// The kernel finishes with cpusets a little after it has announced a CPU.
const AFTER_HOTPLUG: Duration = Duration::from_millis(500);

/// Keep the node true through hotplug, drift and new settings
#[derive(Debug, Args)]
#[command(
    after_help = "Workloads keep running, where they are, when the daemon stops or is killed.

Examples:
  systemctl enable --now cpuherd
  cpuherd daemon --config ./config.yaml"
)]
pub struct Arguments {}

pub fn execute(_: &Arguments, common: &Common) -> anyhow::Result<Status> {
    require_this_host(common)?;
    let log = Log::new();
    let (settings, configuration) = SettingsWatch::start(common, &log)?;
    let mut live = Live::new(common, configuration.clone().unwrap_or_default())?;
    live.require_write_access(common)?;
    if live.is_overruled(&live.open()?) {
        // What is in force may be no more than remains.
        live.ask(&Request::Reconcile)?;
    }
    let Access::Locked(linux, lock) = live.access()? else {
        bail!("a daemon is already running for this node\n`cpuherd reload` gives it new settings.");
    };
    if live.is_overruled(&linux) {
        log.say(
            Severity::Warning,
            "site-in-force",
            "the cgroup driver and root stay as they are while workloads run",
        );
    }
    let signals = Signals::open()?;
    // The watchdog's signal has to work on a daemon that no longer reads any.
    SigSet::from(Signal::SIGABRT).thread_unblock()?;
    let listener = listen(&linux)?;
    drop(lock);

    let node = live.node(*linux, Stay::Resident);
    let mut daemon = Daemon {
        node,
        log,
        settings,
        watch: Watch::new()?,
        started: Instant::now(),
        due: Duration::ZERO,
    };
    let served = daemon.start(configuration).and_then(|()| daemon.serve(&listener, &signals));
    daemon.stop(listener);
    served.map(|()| Status::YES)
}

fn listen(linux: &Linux) -> anyhow::Result<UnixListener> {
    let path = linux.state_dir().socket();
    linux.state_dir().create()?;
    // Nobody answers on it, so it was left by a daemon that was killed.
    let _ = std::fs::remove_file(&path);
    let umask = rustix::process::umask(Mode::from_raw_mode(0o177));
    let listener = UnixListener::bind(&path);
    rustix::process::umask(umask);
    let listener = listener.with_context(|| format!("cannot listen on {}", path.display()))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Without systemd there is nobody to tell, and a message that is lost is sent again.
fn notify(state: NotifyState<'_>) {
    let _ = sd_notify::notify(&[state]);
}

struct Daemon {
    node: Node<Linux>,
    log: Log,
    settings: SettingsWatch,
    watch: Watch,
    started: Instant,
    /// When the next cycle is to run, counted from `started`.
    due: Duration,
}

impl Daemon {
    fn start(&mut self, configuration: Option<Configuration>) -> anyhow::Result<()> {
        let was_in_use = self.node.host().is_in_use();
        if let Some(configuration) = configuration
            && let Err(failure) = self.handle(Request::Configure(Box::new(configuration))).result
        {
            if !was_in_use && matches!(failure, Failure::Invalid(_)) {
                return Err(failure.into());
            }
            self.settings.rejected(&failure, &self.log);
        }
        let host = self.node.host();
        for controller in
            Controller::ALL.into_iter().filter(|one| !host.platform().controllers.contains(one))
        {
            let why = host.explain_missing(controller);
            self.log.say(
                Severity::Warning,
                "controller-missing",
                format_args!("going without a controller: {why}"),
            );
        }
        self.handle(Request::Reconcile);
        notify(NotifyState::Ready);
        let (platform, count) = (self.node.host().platform(), self.node.ledger().workloads.len());
        let how =
            format!("cgroup {:?}, {:?} driver", platform.version, platform.driver()).to_lowercase();
        self.log.say(
            Severity::Routine,
            "ready",
            format_args!("ready ({how}); workloads running: {count}"),
        );
        Ok(())
    }

    fn serve(&mut self, listener: &UnixListener, signals: &Signals) -> anyhow::Result<()> {
        let heartbeat = sd_notify::watchdog_enabled().map(|limit| limit / 10);
        let (mut next_beat, mut second_look) = (Duration::ZERO, None);
        loop {
            let now = self.started.elapsed();
            if let Some(heartbeat) = heartbeat.filter(|_| now >= next_beat) {
                notify(NotifyState::Watchdog);
                next_beat = now + heartbeat;
            }
            let until = if heartbeat.is_some() { self.due.min(next_beat) } else { self.due };
            let news = self.watch.wait(listener, signals, until.saturating_sub(now))?;

            let mut is_asked_to_reload = false;
            while let Some(arrival) = signals.next() {
                match arrival.number {
                    SIGTERM | SIGINT | SIGQUIT => return Ok(()),
                    SIGHUP => is_asked_to_reload = true,
                    _ => {}
                }
            }
            if let Ok((stream, _)) = listener.accept() {
                // A client that has gone away has nothing to be told.
                let _ = socket::answer(&stream, |request| self.answer(request));
            }
            let now = self.started.elapsed();
            let is_due = now >= self.due;
            if is_asked_to_reload || news.settings || is_due {
                self.follow_settings(is_asked_to_reload);
            }
            if is_due || news.exit || news.hotplug {
                self.handle(Request::Reconcile);
            }
            if news.hotplug {
                second_look = Some(now + AFTER_HOTPLUG);
            }
            second_look = second_look.filter(|&moment| moment > now);
            let calls = [second_look, news.cgroups.then_some(now + CALM)];
            self.due = calls.into_iter().flatten().fold(self.due, Duration::min);
        }
    }

    fn answer(&mut self, request: Request) -> Reply {
        let is_new_settings = matches!(request, Request::Configure(_));
        let reply = self.handle(request);
        if is_new_settings && reply.result.is_ok() {
            self.settings.adopt(self.node.ledger().settings_file.as_deref());
            self.watch.settings(self.settings.file());
        }
        reply
    }

    fn follow_settings(&mut self, is_asked: bool) {
        if let Some(configuration) = self.settings.changed(is_asked, &self.log)
            && let Err(failure) = self.handle(Request::Configure(Box::new(configuration))).result
        {
            self.settings.rejected(&failure, &self.log);
        }
        self.watch.settings(self.settings.file());
    }

    /// One cycle, under the lock: a command that cannot reach the socket still takes that.
    fn handle(&mut self, request: Request) -> Reply {
        let reply = match self.node.host_mut().lock() {
            Ok(mut lock) => {
                self.node.host().sign(&lock);
                let reply = self.node.handle(request, self.started.elapsed());
                if !self.node.ledger().is_empty() {
                    lock.keep();
                }
                reply
            }
            Err(fault) => self.node.cannot_start(fault, self.started.elapsed()),
        };
        self.node.host_mut().rest();
        reply.events.iter().for_each(|event| self.log.event(event));
        let now = self.started.elapsed();
        // Something may have changed between the reading back and the start of a new watch.
        let has_blind_spot = self.watch.follow(&self.node) && reply.result.is_ok();
        let next = now + if has_blind_spot { CALM } else { SWEEP };
        self.due = self.node.next_retry().map_or(next, |retry| retry.clamp(now + CALM, next));
        reply
    }

    fn stop(mut self, listener: UnixListener) {
        notify(NotifyState::Stopping);
        let _ = std::fs::remove_file(self.node.host().state_dir().socket());
        drop(listener);
        self.node.set_stay(Stay::Visit);
        self.handle(Request::Reconcile);
        self.node.host().state_dir().tidy();
    }
}
