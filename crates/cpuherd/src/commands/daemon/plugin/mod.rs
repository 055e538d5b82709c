//! `daemon --nri`: cpuherd as the container runtime's plugin, beside a kubelet that does not pin.
//!
//! The runtime's calls become requests to the same cycle that commands use. All that is kept here
//! can be had again from the runtime, the kubelet and the disk, so a restart loses nothing.

mod calls;
mod cpu_options;
mod deadline;
mod desired_mode;
mod devices;
mod exits;
mod inbox;
mod kubelet;
mod pod_cache;
mod pod_info;
mod publish;
mod resync;
mod settings;
mod specs;
mod untracked;
mod update_mode;

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use cpuherd_cluster::api::{self, Client, Cluster};
use cpuherd_cluster::nri::{self, RuntimeState};
use cpuherd_engine::kubernetes::Kubernetes;
use cpuherd_host::Root;
use cpuherd_model::{Bytes, Mode, NodeSet};
use cpuherd_node::{Configuration, Fault, Host, Severity};

use self::deadline::Fallback;
use self::desired_mode::{DesiredMode, MODE_LABEL};
use self::exits::Exits;
use self::inbox::{Call, Inbox, Message};
pub use self::kubelet::Kubelet;
use self::pod_cache::PodCache;
use self::resync::{RESYNC_DELAY, Resync};
use self::settings::Progress;
use self::specs::Specs;
use self::untracked::UntrackedCgroups;
use super::reconciler::{Reconciler, SWEEP};

/// How long the start waits for the node's label and pods, and the end for the API server.
const API_TIMEOUT: Duration = Duration::from_secs(3);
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
    desired_mode: Option<DesiredMode>,
    /// Whether the runtime has synchronized, or else why not.
    connection: Result<(), Option<Fault>>,
    /// When the connection was lost and why, until that has lasted.
    outage: Option<(Duration, Fault)>,
    pod_cache: PodCache,
    exits: Exits,
    resync: Resync,
    untracked: UntrackedCgroups,
    /// The ledger has yet to be told of something in the pod cache.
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
    pub fn new(
        arguments: &Options,
        root: Root,
        reconciler: &mut Reconciler,
    ) -> anyhow::Result<Self> {
        let inbox = Inbox::new().context("cannot make an eventfd")?;
        let client = match &arguments.kubeconfig {
            Some(file) => Some(Client::from_kubeconfig(file)?),
            None => Client::in_cluster()?,
        };
        let cluster = client.map(|client| {
            let host = || rustix::system::uname().nodename().to_string_lossy().to_lowercase();
            let node = arguments.node_name.clone().or(std::env::var("NODE_NAME").ok());
            let post = inbox.post.clone();
            Cluster::start(client, &node.unwrap_or_else(host), move |pod_event| {
                post.send(Message::Api(pod_event));
            })
        });
        let ledger = reconciler.node.view()?.ledger;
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
            desired_mode: None,
            connection: Err(None),
            outage: None,
            pod_cache: PodCache::default(),
            exits: Exits::default(),
            resync: Resync::default(),
            untracked: UntrackedCgroups::default(),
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
            plugin.update_mode(reconciler);
        }
        Ok(plugin)
    }

    /// Connects, once the settings are in force.
    pub fn connect(&mut self, reconciler: &mut Reconciler) {
        // If cpuherd's own file was rejected, nothing has put the kubelet's settings in force yet.
        drop(self.apply_kubelet_settings(reconciler));
        self.announce_reservations(reconciler);
        self.announce_options(None, reconciler);
        let deadline = reconciler.now() + API_TIMEOUT;
        let (mut has_label, mut has_pods) = (false, false);
        while self.cluster.is_some()
            && !(has_label && has_pods)
            && let Some(message) = self.inbox.wait(deadline.saturating_sub(reconciler.now()))
        {
            has_label |= matches!(message, Message::Api(api::ApiEvent::Labels(_)));
            has_pods |= matches!(message, Message::Api(api::ApiEvent::Pods));
            self.take(message, reconciler);
        }
        self.inbox.post.serve_runtime(self.socket.clone(), self.fallback.clone());
    }

    fn record(reconciler: &Reconciler) -> &Kubernetes {
        static NONE: LazyLock<Kubernetes> = LazyLock::new(Kubernetes::default);
        reconciler.ledger().kubernetes.as_ref().unwrap_or(&NONE)
    }

    fn is_enforcing(reconciler: &Reconciler) -> bool {
        Self::record(reconciler).is_enforcing()
    }

    fn specs<'a>(&'a self, reconciler: &'a Reconciler) -> Specs<'a> {
        let version = reconciler.node.host().platform().version;
        Specs::new(
            Self::record(reconciler),
            &reconciler.outcome.shared_cpus,
            &self.all_mems,
            version,
        )
    }

    /// The files to watch, for [`Plugin::follow_kubelet`].
    pub fn files(&self) -> [PathBuf; 2] {
        self.kubelet.files()
    }

    /// Deals with the other threads' events, and with containers that have ended.
    pub fn attend(&mut self, reconciler: &mut Reconciler) {
        self.notice_exits(reconciler);
        for message in self.inbox.take() {
            self.take(message, reconciler);
        }
        if reconciler.now() >= self.last_sweep + SWEEP {
            self.last_sweep = reconciler.now();
            self.follow_kubelet(reconciler);
            self.compare_with_kernel(reconciler);
        }
        self.update_mode(reconciler);
    }

    fn take(&mut self, message: Message, reconciler: &mut Reconciler) {
        match message {
            Message::Synchronized(runtime_state) => self.synchronized(runtime_state, reconciler),
            Message::Call(call) => {
                let Call { event, since, deadline, answer } = *call;
                let name = calls::name(&event);
                let is_late = answer.send(self.answer(event, reconciler)).is_err();
                reconciler.log.metrics.answered(name, since.elapsed().min(deadline - since));
                self.note_lateness(is_late, since.elapsed(), reconciler);
                self.untracked.invalidate();
            }
            Message::Disconnected(why) => self.disconnected(why, reconciler),
            Message::Resynced(runtime_state) => self.resynced(runtime_state, reconciler),
            Message::Api(api::ApiEvent::Labels(labels)) => {
                self.follow_label(labels.get(MODE_LABEL), reconciler);
            }
            Message::Api(api::ApiEvent::Pods) => self.is_behind |= self.has_late_spec(reconciler),
            Message::Api(api::ApiEvent::Unreachable(why)) => {
                reconciler.log.say(Severity::Warning, "api-unreachable", why);
            }
            Message::Api(api::ApiEvent::Reachable) => {
                reconciler.log.say(Severity::Notice, "recovered", "the API server answers again");
            }
        }
    }

    /// The runtime went ahead without the answer to a late call, so a resync follows.
    fn note_lateness(&mut self, is_late: bool, took: Duration, reconciler: &Reconciler) {
        self.is_behind |= is_late;
        match (std::mem::replace(&mut self.is_late, is_late), is_late) {
            (false, true) => {
                let message = format_args!(
                    "a call from the runtime took {took:.1?}, so it got the default answer\n\
                     Containers that need exclusive CPUs wait meanwhile. Check that systemd answers."
                );
                reconciler.log.say(Severity::Warning, "late", message);
            }
            (true, false) => {
                let message = "the runtime's calls are answered in time again";
                reconciler.log.say(Severity::Notice, "recovered", message);
            }
            _ => {}
        }
    }

    /// Whether the API server now has the spec of a pod that was entered without one.
    fn has_late_spec(&self, reconciler: &Reconciler) -> bool {
        let mut without = Self::record(reconciler).pods.iter().filter(|pod| !pod.has_spec);
        self.cluster.as_ref().is_some_and(|api| without.any(|pod| api.pod(&pod.uid).is_some()))
    }

    /// An outage is logged when it begins, and once more if it lasts for another reason.
    fn disconnected(&mut self, why: Fault, reconciler: &Reconciler) {
        let now = reconciler.now();
        if !matches!(self.connection, Err(Some(_))) {
            reconciler.log.say(Severity::Warning, "disconnected", &why);
            self.outage = Some((now, why.clone()));
        } else if let Some((_, first)) = self.outage.take_if(|(since, _)| now > *since + RESTART)
            && first != why
        {
            reconciler.log.say(Severity::Error, "disconnected", &why);
        }
        self.connection = Err(Some(why));
    }

    fn synchronized(&mut self, runtime_state: RuntimeState, reconciler: &mut Reconciler) {
        let (runtime, count) = (&runtime_state.runtime, runtime_state.containers.len());
        let message =
            format!("synchronized with {} {}; containers: {count}", runtime.name, runtime.version);
        let is_fenced = runtime.is_fenced();
        (self.pod_cache, self.connection, self.is_behind) =
            (PodCache::new(runtime_state), Ok(()), true);
        self.untracked = UntrackedCgroups::new(is_fenced);
        self.resync.due = (!is_fenced).then(|| reconciler.now() + RESYNC_DELAY);
        self.follow_kubelet(reconciler);
        self.update_mode(reconciler);
        reconciler.log.say(Severity::Routine, "synchronized", message);
    }

    /// When [`Plugin::attend`] is next needed though nothing happens.
    pub fn due(&self) -> Duration {
        let sweep = self.last_sweep + SWEEP;
        self.next_resync().map_or(sweep, |resync| resync.min(sweep))
    }

    /// What can be read when there is something to attend to.
    pub fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.exits.sources().chain([self.inbox.as_fd()])
    }
}
