//! `daemon --nri`: cpuherd as the container runtime's plugin, beside a kubelet that does not pin.
//!
//! The runtime's calls become requests to the same cycle that commands use. All that is kept here
//! can be had again from the runtime, the kubelet and the disk, so a restart loses nothing.

mod calls;
mod cpu_options;
mod deadline;
mod devices;
mod exits;
mod inbox;
mod judge;
mod kubelet;
mod publish;
mod recount;
mod roster;
mod settings;
mod sighting;
mod specs;
mod strangers;
mod verdict;

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use cpuherd_cluster::api::{self, Client, Cluster};
use cpuherd_cluster::nri::{self, Census};
use cpuherd_engine::kubernetes::Kubernetes;
use cpuherd_host::Root;
use cpuherd_model::{Bytes, Mode, NodeSet};
use cpuherd_node::{Configuration, Fault, Host, Severity};

use self::deadline::Fallback;
use self::exits::Exits;
use self::inbox::{Call, Inbox, Message};
pub use self::kubelet::Kubelet;
use self::recount::{Recount, SECOND_LOOK};
use self::roster::Roster;
use self::settings::Progress;
use self::specs::Specs;
use self::strangers::Strangers;
use self::verdict::{MODE_LABEL, Verdict};
use super::keeper::{Keeper, SWEEP};

/// How long the start waits for the node's label and pods, and the end for the API server.
const API_PATIENCE: Duration = Duration::from_secs(3);
/// A runtime that is away for longer is not merely restarting.
const RESTART: Duration = Duration::from_secs(30);

#[derive(Debug, Args)]
#[command(next_help_heading = "Kubernetes")]
pub struct Options {
    /// Also pin the kubelet's pods, as a plugin of containerd or CRI-O
    #[arg(long)]
    pub nri: bool,

    /// The runtime's socket [default: /var/run/nri/nri.sock]
    #[arg(long, value_name = "PATH", requires = "nri")]
    nri_socket: Option<PathBuf>,

    /// This node's name in the cluster [default: `$NODE_NAME`, or the host's name]
    #[arg(long, value_name = "NAME", requires = "nri")]
    node_name: Option<String>,

    /// How to reach the API server [default: the pod's service account, if any]
    #[arg(long, value_name = "FILE", requires = "nri")]
    kubeconfig: Option<PathBuf>,
}

pub struct Plugin {
    root: Root,
    socket: PathBuf,
    inbox: Inbox,
    cluster: Option<Cluster>,
    fallback: Fallback,
    /// The last call missed its deadline, and that has been logged.
    is_late: bool,
    kubelet: Kubelet,
    /// The settings in force, before the kubelet's are put in.
    own: Configuration,
    progress: Progress,
    label: Option<Mode>,
    /// The last that the ledger was told of.
    verdict: Option<Verdict>,
    /// Whether the runtime has synchronized, or else why not.
    connection: Result<(), Option<Fault>>,
    /// When the connection was lost and why, until that has lasted.
    outage: Option<(Duration, Fault)>,
    roster: Roster,
    exits: Exits,
    recount: Recount,
    strangers: Strangers,
    /// The ledger has yet to be told of something on the roster.
    is_behind: bool,
    /// When it may next be told, after it could not be recorded.
    next_attempt: Duration,
    /// Pins were taken back, so no spec may keep one.
    is_undoing: bool,
    all_mems: NodeSet,
    page_sizes: BTreeSet<Bytes>,
    last_sweep: Duration,
}

impl Plugin {
    pub fn new(arguments: &Options, root: Root, keeper: &mut Keeper) -> anyhow::Result<Self> {
        let inbox = Inbox::new().context("cannot make an eventfd")?;
        let client = match &arguments.kubeconfig {
            Some(file) => Some(Client::from_kubeconfig(file)?),
            None => Client::in_cluster()?,
        };
        let cluster = client.map(|client| {
            let host = || rustix::system::uname().nodename().to_string_lossy().to_lowercase();
            let node = arguments.node_name.clone().or(std::env::var("NODE_NAME").ok());
            let post = inbox.post.clone();
            Cluster::start(client, &node.unwrap_or_else(host), move |news| {
                post.send(Message::Api(news));
            })
        });
        let ledger = keeper.node.view()?.ledger;
        let mut plugin = Self {
            socket: arguments.nri_socket.clone().map_or_else(|| root.resolve(nri::SOCKET), Ok)?,
            kubelet: Kubelet::read(&root, None),
            own: Configuration { settings: ledger.settings, file: ledger.settings_file },
            label: ledger.kubernetes.and_then(|record| record.label).filter(|_| cluster.is_some()),
            root,
            inbox,
            fallback: Fallback::new(cluster.clone()),
            is_late: false,
            cluster,
            progress: Progress::Pending,
            verdict: None,
            connection: Err(None),
            outage: None,
            roster: Roster::default(),
            exits: Exits::default(),
            recount: Recount::default(),
            strangers: Strangers::default(),
            is_behind: false,
            next_attempt: Duration::ZERO,
            is_undoing: false,
            all_mems: NodeSet::new(),
            page_sizes: BTreeSet::new(),
            last_sweep: Duration::ZERO,
        };
        plugin.kubelet.carried.save(&plugin.root);
        if plugin.kubelet.is_static {
            // Before any other cycle, which would enforce what the ledger says.
            plugin.judge(keeper);
        }
        Ok(plugin)
    }

    /// Connects, once the settings are in force.
    pub fn connect(&mut self, keeper: &mut Keeper) {
        // If cpuherd's own file was rejected, nothing has put the kubelet's settings in force yet.
        drop(self.apply_kubelet_settings(keeper));
        self.announce_reservations(keeper);
        self.announce_options(None, keeper);
        let deadline = keeper.now() + API_PATIENCE;
        let (mut has_label, mut has_pods) = (false, false);
        while self.cluster.is_some()
            && !(has_label && has_pods)
            && let Some(message) = self.inbox.wait(deadline.saturating_sub(keeper.now()))
        {
            has_label |= matches!(message, Message::Api(api::News::Labels(_)));
            has_pods |= matches!(message, Message::Api(api::News::Pods));
            self.take(message, keeper);
        }
        self.inbox.post.serve_runtime(self.socket.clone(), self.fallback.clone());
    }

    fn record(keeper: &Keeper) -> &Kubernetes {
        static NONE: LazyLock<Kubernetes> = LazyLock::new(Kubernetes::default);
        keeper.ledger().kubernetes.as_ref().unwrap_or(&NONE)
    }

    fn is_enforcing(keeper: &Keeper) -> bool {
        Self::record(keeper).is_enforcing()
    }

    fn specs<'a>(&'a self, keeper: &'a Keeper) -> Specs<'a> {
        let version = keeper.node.host().platform().version;
        Specs::new(Self::record(keeper), &keeper.outcome.shared_cpus, &self.all_mems, version)
    }

    /// The files to watch, for [`Plugin::follow_kubelet`].
    pub fn files(&self) -> [PathBuf; 2] {
        self.kubelet.files()
    }

    /// Deals with all that other threads have heard, and with containers that have ended.
    pub fn attend(&mut self, keeper: &mut Keeper) {
        self.notice_exits(keeper);
        for message in self.inbox.take() {
            self.take(message, keeper);
        }
        if keeper.now() >= self.last_sweep + SWEEP {
            self.last_sweep = keeper.now();
            self.follow_kubelet(keeper);
            self.compare_with_kernel(keeper);
        }
        self.judge(keeper);
    }

    fn take(&mut self, message: Message, keeper: &mut Keeper) {
        match message {
            Message::Synchronized(census) => self.synchronized(census, keeper),
            Message::Call(call) => {
                let Call { event, since, deadline, answer } = *call;
                let name = calls::name(&event);
                let is_late = answer.send(self.answer(event, keeper)).is_err();
                keeper.log.metrics.answered(name, since.elapsed().min(deadline - since));
                self.note_lateness(is_late, since.elapsed(), keeper);
                self.strangers.stir();
            }
            Message::Disconnected(why) => self.disconnected(why, keeper),
            Message::Counted(census) => self.counted(census, keeper),
            Message::Api(api::News::Labels(labels)) => {
                self.follow_label(labels.get(MODE_LABEL), keeper);
            }
            Message::Api(api::News::Pods) => self.is_behind |= self.has_late_spec(keeper),
            Message::Api(api::News::Unreachable(why)) => {
                keeper.log.say(Severity::Warning, "api-unreachable", why);
            }
            Message::Api(api::News::Reachable) => {
                keeper.log.say(Severity::Notice, "recovered", "the API server answers again");
            }
        }
    }

    /// The runtime went ahead without the answer to a late call, so a resync follows.
    fn note_lateness(&mut self, is_late: bool, took: Duration, keeper: &Keeper) {
        self.is_behind |= is_late;
        match (std::mem::replace(&mut self.is_late, is_late), is_late) {
            (false, true) => {
                let message = format_args!(
                    "a call from the runtime took {took:.1?}, so it got the default answer\n\
                     Containers that need exclusive CPUs wait meanwhile. Check that systemd answers."
                );
                keeper.log.say(Severity::Warning, "late", message);
            }
            (true, false) => {
                let message = "the runtime's calls are answered in time again";
                keeper.log.say(Severity::Notice, "recovered", message);
            }
            _ => {}
        }
    }

    /// Whether the API server now has the spec of a pod that was entered without one.
    fn has_late_spec(&self, keeper: &Keeper) -> bool {
        let mut without = Self::record(keeper).pods.iter().filter(|pod| !pod.has_spec);
        self.cluster.as_ref().is_some_and(|api| without.any(|pod| api.pod(&pod.uid).is_some()))
    }

    /// An outage is logged when it begins, and once more if it lasts for another reason.
    fn disconnected(&mut self, why: Fault, keeper: &Keeper) {
        let now = keeper.now();
        if !matches!(self.connection, Err(Some(_))) {
            keeper.log.say(Severity::Warning, "disconnected", &why);
            self.outage = Some((now, why.clone()));
        } else if let Some((_, first)) = self.outage.take_if(|(since, _)| now > *since + RESTART)
            && first != why
        {
            keeper.log.say(Severity::Error, "disconnected", &why);
        }
        self.connection = Err(Some(why));
    }

    fn synchronized(&mut self, census: Census, keeper: &mut Keeper) {
        let (runtime, count) = (&census.runtime, census.containers.len());
        let message =
            format!("synchronized with {} {}; containers: {count}", runtime.name, runtime.version);
        let is_fenced = runtime.is_fenced();
        (self.roster, self.connection, self.is_behind) = (Roster::new(census), Ok(()), true);
        self.strangers = Strangers::new(is_fenced);
        self.recount.due = (!is_fenced).then(|| keeper.now() + SECOND_LOOK);
        self.follow_kubelet(keeper);
        self.judge(keeper);
        keeper.log.say(Severity::Routine, "synchronized", message);
    }

    /// When [`Plugin::attend`] is next needed though nothing happens.
    pub fn due(&self) -> Duration {
        let sweep = self.last_sweep + SWEEP;
        self.next_recount().map_or(sweep, |recount| recount.min(sweep))
    }

    /// What can be read when there is something to attend to.
    pub fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.exits.sources().chain([self.inbox.as_fd()])
    }
}
