//! The way from a command to the live node: through its daemon, or else under its lock.

mod barrier;
mod settings;
mod wait;

use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::bail;
use cpuherd_daemon::{Loaded, Opener, socket};
use cpuherd_host::{CgroupOptions, Linux, Lock, Root, StateDir};
use cpuherd_node::{
    Event, Failure, Fault, LogLevel, Node, NodeSettings, Outcome, Reply, Request, RunMode,
    SettingsOffer, View,
};

pub use self::barrier::explain as explain_barrier;
pub use self::settings::{SettingsFiles, checked_settings};
use self::wait::Wait;
use crate::options::Common;
use crate::{load, output};
use cpuherd_host::signals;

/// A daemon that is killed again and again must not keep a command waiting for ever.
const MOST_ATTEMPTS: usize = 20;

#[derive(Clone, Debug)]
pub struct Live {
    root: Root,
    state: StateDir,
    options: CgroupOptions,
    /// In force where no ledger says otherwise.
    fallback: NodeSettings,
}

/// The right to change the node.
pub enum Access {
    Daemon(UnixStream),
    Locked(Box<Linux>, Lock),
}

impl Live {
    pub fn new(common: &Common, fallback: NodeSettings) -> anyhow::Result<Self> {
        let root = load::root(common)?;
        let state = match &common.state_dir {
            Some(folder) => std::path::absolute(folder)?,
            None => root.resolve(StateDir::DEFAULT)?,
        };
        // Many kubelet files spell out `cgroupRoot: /`, and mean by it the top of the node.
        let from_settings =
            fallback.settings.cgroup_root.clone().filter(|root| !root.trim_matches('/').is_empty());
        let options = CgroupOptions {
            root: common.cgroup_root.clone().or(from_settings),
            driver: fallback.settings.cgroup_driver,
        };
        Ok(Self { root, state: StateDir::new(state), options, fallback })
    }

    /// For commands that must work whatever has become of the settings file.
    pub fn as_it_stands(common: &Common) -> anyhow::Result<Self> {
        let configuration = match load::settings(common) {
            Ok(file) => settings::configuration(file)?,
            Err(error) if common.config.is_some() => return Err(error),
            Err(_) => NodeSettings::default(),
        };
        Self::new(common, configuration)
    }

    pub fn open(&self) -> Result<Linux, Fault> {
        Linux::open(&self.root, &self.state, &self.options)
    }

    pub fn opener(&self) -> Opener {
        let live = self.clone();
        Box::new(move || live.open())
    }

    pub fn node(&self, linux: Linux, run_mode: RunMode) -> Node<Linux> {
        Node::new(linux, self.fallback.clone(), run_mode)
    }

    pub fn view(&self) -> Result<(Node<Linux>, View), Fault> {
        let mut node = self.onlooker()?;
        let view = node.view()?;
        Ok((node, view))
    }

    /// The node as whoever looks after it now would see it.
    fn onlooker(&self) -> Result<Node<Linux>, Fault> {
        let has_daemon = self.state.has_daemon();
        Ok(self.node(self.open()?, if has_daemon { RunMode::Daemon } else { RunMode::Command }))
    }

    /// Fails, with the line that would work, unless this process may change the node.
    pub fn require_write_access(&self, common: &Common) -> anyhow::Result<()> {
        require_this_host(common)?;
        match self.open()?.barrier() {
            Some(barrier) => bail!(explain_barrier(&barrier)),
            None => Ok(()),
        }
    }

    /// Whether the node in force is not where, or not driven how, the caller's settings say.
    pub fn is_overruled(&self, linux: &Linux) -> bool {
        linux.overrules(&self.options)
    }

    pub fn is_root_overruled(&self, linux: &Linux) -> bool {
        linux.overrules_root(&self.options)
    }

    /// Reaches the daemon, or waits for the lock.
    pub fn access(&mut self) -> Result<Access, Fault> {
        self.access_from(&mut None)
    }

    /// A connection to the daemon, if one runs. The daemon then waits for the request.
    pub fn reach_daemon(&self) -> Option<UnixStream> {
        self.state.check_owner().ok()?;
        UnixStream::connect(self.state.socket()).ok()
    }

    /// Takes what was `found` only to lock it.
    fn access_from(&mut self, found: &mut Option<Linux>) -> Result<Access, Fault> {
        loop {
            self.state.check_owner()?;
            if let Some(daemon) = self.reach_daemon() {
                return Ok(Access::Daemon(daemon));
            }
            let mut linux = found.take().map_or_else(|| self.open(), Ok)?;
            let mut wait = Wait::new();
            let lock = linux.lock(|holder| {
                wait.on(holder, "which holds the node's lock");
                Ok(())
            })?;
            drop(wait);
            let elsewhere =
                lock.state_dir().map(StateDir::new).filter(|noted| *noted != self.state);
            if let Some(in_force) =
                elsewhere.filter(|noted| noted.recorded_cgroup_config().is_some())
            {
                let (given, used) = (self.state.path().display(), in_force.path().display());
                output::notice(format_args!(
                    "this node's ledger is in {used}, so that is used and not {given}"
                ));
                self.state = in_force;
            } else if let Some(daemon) = self.reach_daemon() {
                return Ok(Access::Daemon(daemon));
            } else if linux.is_current(&self.options)? {
                linux.sign(&lock);
                return Ok(Access::Locked(Box::new(linux), lock));
            }
        }
    }

    /// Has a request served. From then on signals are held back, so none cuts it short.
    pub fn ask(&mut self, request: &Request) -> Result<Outcome, Failure> {
        tell(self.exchange(request)?)
    }

    /// For a command that lists moves. Those that were due anyway, as after hotplug, are among them.
    pub fn change(&mut self, request: Request, is_dry_run: bool) -> Result<Outcome, Failure> {
        let reply =
            if is_dry_run { self.onlooker()?.rehearse(request) } else { self.exchange(&request)? };
        tell(with_every_move(reply))
    }

    /// [`Live::ask`] for a `run` that comes or goes: see [`Node::handle_in_passing`]. Finding the node
    /// is a good part of its cost, so `linux` is used if it is there, and is left as it was served.
    pub fn ask_in_passing(
        &mut self,
        request: &Request,
        linux: &mut Option<Linux>,
        daemon: Option<UnixStream>,
    ) -> Result<Outcome, Failure> {
        let handle = |node: &mut Node<Linux>, request, now| {
            node.host_mut().expect_unit_changes();
            node.handle_in_passing(request, now)
        };
        tell(self.exchange_by(handle, request, linux, daemon)?)
    }

    fn exchange(&mut self, request: &Request) -> Result<Reply, Fault> {
        self.exchange_by(Node::handle, request, &mut None, None)
    }

    fn exchange_by(
        &mut self,
        handle: fn(&mut Node<Linux>, Request, Duration) -> Reply,
        request: &Request,
        found: &mut Option<Linux>,
        mut daemon: Option<UnixStream>,
    ) -> Result<Reply, Fault> {
        let mut attempts = 0;
        loop {
            let access =
                daemon.take().map(Access::Daemon).map_or_else(|| self.access_from(found), Ok)?;
            signals::hold();
            attempts += 1;
            match access {
                Access::Locked(linux, mut lock) => {
                    let mut node = self.node(*linux, RunMode::Command);
                    let reply = handle(&mut node, request.clone(), Duration::ZERO);
                    if !node.ledger().is_empty() {
                        lock.keep();
                    }
                    *found = Some(node.into_host());
                    return Ok(reply);
                }
                // Every request can be repeated safely, should the daemon die before it answers.
                Access::Daemon(stream) => match call(&stream, request) {
                    Ok(reply) => return Ok(reply),
                    Err(error) if socket::is_hang_up(&error) && attempts < MOST_ATTEMPTS => {}
                    Err(error) => {
                        let fault = Fault::new(format_args!("the daemon did not answer: {error}"));
                        return Err(
                            fault.with_remedy("Restart it: running workloads stay where they are.")
                        );
                    }
                },
            }
        }
    }

    /// Has a request served with nothing shown, and returns its failure or the events that `filter` keeps.
    pub fn trouble_with(
        &mut self,
        request: &Request,
        filter: impl Fn(&Event) -> bool,
    ) -> Option<String> {
        let Reply { result, events } = match self.exchange(request) {
            Ok(reply) => reply,
            Err(fault) => return Some(fault.to_string()),
        };
        let lines: Vec<_> =
            events.iter().filter(|event| filter(event)).map(Event::to_string).collect();
        (!lines.is_empty())
            .then(|| lines.join("\n"))
            .or(result.err().map(|error| error.to_string()))
    }

    /// Takes down what a failed admission made. The failure itself has been reported.
    pub fn reclaim_quietly(&mut self) {
        let _ = self.exchange(&Request::Reconcile);
    }

    /// What [`Live::ask`] would answer. It writes nothing, and needs no privileges.
    pub fn rehearse(&self, request: Request) -> Result<Outcome, Failure> {
        tell(self.onlooker()?.rehearse(request))
    }

    /// The same with nothing shown.
    pub fn rehearse_silently(&self, request: Request) -> Result<Outcome, Failure> {
        self.onlooker()?.rehearse(request).result
    }
}

/// The live node, and the settings to offer it.
pub fn connect(common: &Common) -> anyhow::Result<(Live, Option<SettingsOffer>)> {
    let is_explicit = common.config.is_some();
    let Loaded { configuration, notices } = match checked_settings(common) {
        Ok(loaded) => loaded,
        Err(error) => {
            let live = Live::as_it_stands(common)?;
            if is_explicit || !live.open()?.is_in_use() {
                return Err(error);
            }
            output::notice(format_args!("{error:#}\nThe earlier settings stay in force."));
            return Ok((live, None));
        }
    };
    let live = Live::new(common, configuration.clone())?;
    if !notices.is_empty() && (common.topology.is_some() || !live.open()?.is_in_use()) {
        notices.iter().for_each(output::notice);
    }
    Ok((live, Some(SettingsOffer { configuration, is_explicit })))
}

/// `--root` and `--topology` stand in for this host, and what stands in cannot be changed.
pub fn require_this_host(common: &Common) -> anyhow::Result<()> {
    if common.topology.is_some() || !load::root(common)?.is_live() {
        bail!(
            "this command changes the host it runs on, so it takes neither --root nor --topology\n\
             Only in a pod with hostPID may --root name where the host's / is mounted."
        );
    }
    Ok(())
}

fn call(daemon: &UnixStream, request: &Request) -> std::io::Result<Reply> {
    let mut wait = Wait::new();
    socket::call(daemon, request, |blocker| wait.on(blocker, "the node's daemon"))
}

fn with_every_move(mut reply: Reply) -> Reply {
    if let Ok(outcome) = &mut reply.result {
        let earlier = reply.events.iter().filter_map(|event| match event {
            Event::Moved(moved) | Event::Degraded(moved) => Some(moved),
            _ => None,
        });
        let earlier: Vec<_> = earlier.filter(|it| !outcome.moves.contains(it)).cloned().collect();
        outcome.moves.splice(..0, earlier);
    }
    reply
}

/// Shows what a person should know of a reply's events, and returns its result.
fn tell(reply: Reply) -> Result<Outcome, Failure> {
    let is_the_answer = |event: &Event| match (&reply.result, event) {
        (Err(Failure::Fault(answer)), Event::Failed(fault)) => answer == fault,
        (Ok(outcome), Event::Moved(moved)) => outcome.moves.contains(moved),
        _ => false,
    };
    let notices = reply
        .events
        .iter()
        .filter(|event| event.severity() > LogLevel::Routine && !is_the_answer(event));
    notices.for_each(output::notice);
    reply.result.inspect(|outcome| outcome.warnings.iter().for_each(output::notice))
}
