//! `cpuherd daemon`: the node's only writer while it runs, and its reactions to events.
//!
//! Whatever happens, the answer is the same cycle that commands run. The daemon only knows when.

mod audit;
mod log;
mod metrics;
mod plugin;
mod reconciler;
mod settings;
mod watch;

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use anyhow::{Context, bail};
use clap::Args;
use cpuherd_engine::cgroup::Controller;
use cpuherd_host::Linux;
use cpuherd_node::{Cause, Configuration, Failure, Fault, Host, Reply, Request, RunMode, Severity};
use nix::libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use nix::sys::signal::{SigSet, Signal};
use rustix::fs::Mode;
use sd_notify::NotifyState;

use self::log::Log;
pub use self::plugin::Kubelet;
use self::plugin::Plugin;
use self::reconciler::{CALM, Reconciler};
use self::settings::SettingsWatch;
use crate::cli::{Common, Status};
use crate::live::{Access, Live, require_this_host, socket};
use crate::load;
use crate::signals::Signals;

/// The kernel finishes with cpusets a little after it has announced a CPU.
const AFTER_HOTPLUG: Duration = Duration::from_millis(500);

/// Keep the node true through hotplug, drift and new settings
#[derive(Debug, Args)]
#[command(
    after_help = "Workloads keep running, where they are, when the daemon stops or is killed.

Examples:
  sudo systemctl enable --now cpuherd
  sudo cpuherd daemon --config ./config.yaml
  sudo cpuherd daemon --nri --listen 127.0.0.1:9773"
)]
pub struct Arguments {
    /// Serve /metrics, /healthz and /readyz here; :PORT is every address
    #[arg(long, value_name = "ADDRESS:PORT", value_parser = address)]
    listen: Option<SocketAddr>,

    #[command(flatten)]
    kubernetes: plugin::Options,
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let whole = if text.starts_with(':') { format!("0.0.0.0{text}") } else { text.to_owned() };
    whole.parse().map_err(|_| "write it as 127.0.0.1:9773, [::1]:9773 or :9773")
}

pub fn execute(arguments: &Arguments, common: &Common) -> anyhow::Result<Status> {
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

    let is_plugin = arguments.kubernetes.nri;
    if let Some(address) = arguments.listen {
        let mut registry = log.metrics.registry(is_plugin);
        registry.register_collector(Box::new(audit::Audit::new(live.clone(), load::root(common)?)));
        log.metrics.serve(address, registry)?;
    }
    let node = live.node(*linux, if is_plugin { RunMode::Plugin } else { RunMode::Daemon });
    let mut reconciler = Reconciler::new(node, log)?;
    let root = load::root(common)?;
    let plugin = is_plugin.then(|| Plugin::new(&arguments.kubernetes, root, &mut reconciler));
    let mut daemon = Daemon { plugin: plugin.transpose()?, reconciler, settings, postponed: None };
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
    reconciler: Reconciler,
    settings: SettingsWatch,
    /// Sound settings that a fault kept from taking effect. Each sweep tries them again.
    postponed: Option<Configuration>,
    plugin: Option<Plugin>,
}

impl Daemon {
    fn start(&mut self, configuration: Option<Configuration>) -> anyhow::Result<()> {
        let was_in_use = self.reconciler.node.host().is_in_use();
        if let Some(configuration) = configuration
            && let Err(failure) = self.configure_from_file(configuration)
        {
            if !was_in_use && matches!(failure, Failure::Invalid(_)) {
                return Err(failure.into());
            }
            self.settings.rejected(&failure, &self.reconciler.log);
        }
        self.reconciler.handle(Request::Reconcile);
        let (host, log) = (self.reconciler.node.host(), &self.reconciler.log);
        let platform = host.platform();
        for controller in
            Controller::ALL.into_iter().filter(|one| !platform.controllers.contains(one))
        {
            let why = host.explain_missing(controller);
            log.say(
                Severity::Warning,
                "controller-missing",
                format_args!("going without a controller: {why}"),
            );
        }
        let how =
            format!("cgroup {:?}, {:?} driver", platform.version, platform.driver()).to_lowercase();
        let ledger = self.reconciler.ledger();
        let pods = ledger.kubernetes.iter().filter(|record| record.is_enforcing());
        let pinned = pods.flat_map(|record| &record.pods).filter(|pod| pod.is_pinned());
        let count = ledger.workloads.len() + pinned.count();
        if let Some(plugin) = &mut self.plugin {
            plugin.connect(&mut self.reconciler);
        }
        self.watch_settings();
        self.rest();
        notify(NotifyState::Ready);
        let ready = format_args!("ready ({how}); workloads running: {count}");
        self.reconciler.log.say(Severity::Routine, "ready", ready);
        Ok(())
    }

    fn serve(&mut self, listener: &UnixListener, signals: &Signals) -> anyhow::Result<()> {
        let heartbeat = sd_notify::watchdog_enabled().map(|limit| limit / 10);
        let (mut next_beat, mut recheck) = (Duration::ZERO, None);
        loop {
            let now = self.reconciler.now();
            if let Some(heartbeat) = heartbeat.filter(|_| now >= next_beat) {
                notify(NotifyState::Watchdog);
                next_beat = now + heartbeat;
            }
            let calls = [heartbeat.map(|_| next_beat), self.plugin.as_ref().map(Plugin::due)];
            let until = calls.into_iter().flatten().fold(self.reconciler.due, Duration::min);
            let mut sources = vec![listener.as_fd(), signals.as_fd()];
            sources.extend(self.plugin.iter().flat_map(Plugin::sources));
            let wakeup = self.reconciler.watch.wait(&sources, until.saturating_sub(now))?;

            let mut is_asked_to_reload = false;
            while let Some(arrival) = signals.next() {
                match arrival.number {
                    SIGTERM | SIGINT | SIGQUIT => return Ok(()),
                    SIGHUP => is_asked_to_reload = true,
                    _ => {}
                }
            }
            let now = self.reconciler.now();
            let is_due = now >= self.reconciler.due;
            if is_asked_to_reload || wakeup.settings || is_due {
                self.follow_settings(is_asked_to_reload);
            }
            if let Some(plugin) = &mut self.plugin {
                plugin.attend(&mut self.reconciler);
            }
            if let Ok((stream, _)) = listener.accept() {
                // A client that has gone away has nothing to be told.
                let _ = socket::answer(&stream, |request| self.answer(request));
            }
            // Any cycle does what a sweep does.
            if (is_due || wakeup.exit || wakeup.hotplug) && !self.reconciler.has_cycled() {
                self.reconciler.handle(Request::Reconcile);
            }
            self.rest();
            if wakeup.hotplug {
                recheck = Some(now + AFTER_HOTPLUG);
            }
            recheck = recheck.filter(|&moment| moment > now);
            let calls = [recheck, wakeup.cgroups.then_some(now + CALM)];
            self.reconciler.due =
                calls.into_iter().flatten().fold(self.reconciler.due, Duration::min);
        }
    }

    /// Does what can wait until everyone has their answer.
    fn rest(&mut self) {
        let events = self.reconciler.rest();
        let reconciler = &self.reconciler;
        if events.is_some() {
            reconciler.log.metrics.show_node(reconciler.ledger(), &reconciler.outcome);
        }
        let plugin = self.plugin.as_mut();
        reconciler
            .log
            .metrics
            .beat(plugin.and_then(|plugin| plugin.rest(&events.unwrap_or_default(), reconciler)));
    }

    fn answer(&mut self, request: Request) -> Reply {
        let Request::Configure(configuration) = request else {
            return self.reconciler.handle(request);
        };
        let reply = self.configure(*configuration);
        if reply.result.is_ok() {
            self.postponed = None;
            self.settings.adopt(self.reconciler.ledger().settings_file.as_deref());
            self.watch_settings();
        }
        reply
    }

    fn configure(&mut self, configuration: Configuration) -> Reply {
        match &mut self.plugin {
            Some(plugin) => plugin.configure(configuration, &mut self.reconciler),
            None => self.reconciler.handle(Request::Configure(Box::new(configuration))),
        }
    }

    fn configure_from_file(&mut self, configuration: Configuration) -> Result<(), Failure> {
        let result = self.configure(configuration.clone()).result.map(drop);
        self.postponed = matches!(result, Err(Failure::Fault(_))).then_some(configuration);
        result.map_err(|failure| match failure {
            Failure::Fault(fault) => Failure::Fault(Fault {
                cause: Cause::Other(format!(
                    "{}; it is tried again until that is over",
                    fault.cause
                )),
                ..fault
            }),
            other => other,
        })
    }

    fn follow_settings(&mut self, is_asked: bool) {
        if let Some(plugin) = &mut self.plugin {
            plugin.follow_kubelet(&mut self.reconciler);
        }
        if let Some(configuration) = self.settings.changed(is_asked, &self.reconciler.log) {
            if let Err(failure) = self.configure_from_file(configuration) {
                self.settings.rejected(&failure, &self.reconciler.log);
            }
        } else if let Some(configuration) = self.postponed.take() {
            // Its failure has been reported once.
            let _ = self.configure_from_file(configuration);
        }
        self.watch_settings();
    }

    fn watch_settings(&mut self) {
        let kubelets = self.plugin.iter().flat_map(Plugin::files);
        self.reconciler.watch.settings(kubelets.chain([self.settings.file().to_owned()]));
    }

    fn stop(self, listener: UnixListener) {
        let Self { mut reconciler, plugin, .. } = self;
        notify(NotifyState::Stopping);
        let _ = std::fs::remove_file(reconciler.node.host().state_dir().socket());
        drop(listener);
        if let Some(plugin) = plugin {
            plugin.stop(&reconciler);
        }
        reconciler.node.set_run_mode(RunMode::Command);
        reconciler.handle(Request::Reconcile);
        reconciler.node.host().state_dir().tidy();
    }
}
