//! The plugin's [`Environment`] on a real node.

use std::path::PathBuf;
use std::time::Duration;

use cpuherd_cluster::api::ApiClient;
use cpuherd_cluster::{Network, pod_resources};
use cpuherd_engine::Ledger;
use cpuherd_engine::cgroup::{CgroupPath, CgroupVersion};
use cpuherd_host::KubeletReader;
use cpuherd_k8s::nri::Device;
use cpuherd_k8s::{Effect, Environment, KubeletState, PodResources};
use cpuherd_model::NodeId;
use cpuherd_node::{Host, Outcome, Reply, Request};

use super::inbox::InboxSender;
use crate::reconciler::Reconciler;

/// The runtime is waiting meanwhile.
const KUBELET_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Peers {
    pub network: Network,
    pub api: Option<ApiClient>,
    pub kubelet: KubeletReader,
    /// The runtime's.
    pub socket: PathBuf,
    pub sender: InboxSender,
}

struct LiveEnvironment<'a> {
    peers: &'a mut Peers,
    reconciler: &'a mut Reconciler,
}

impl Peers {
    pub fn with<'a>(&'a mut self, reconciler: &'a mut Reconciler) -> impl Environment {
        LiveEnvironment { peers: self, reconciler }
    }
}

impl Environment for LiveEnvironment<'_> {
    fn now(&self) -> Duration {
        self.reconciler.now()
    }

    fn host(&self) -> &dyn Host {
        self.reconciler.node.host()
    }

    fn ledger(&self) -> &Ledger {
        self.reconciler.ledger()
    }

    fn outcome(&self) -> &Outcome {
        &self.reconciler.outcome
    }

    fn request(&mut self, request: Request) -> Reply {
        self.reconciler.handle(request)
    }

    fn changed_kubelet(&mut self) -> Option<KubeletState> {
        self.peers.kubelet.refresh().then(|| self.peers.kubelet.state())
    }

    fn pod_resources(&self) -> Result<PodResources, String> {
        let socket = self.peers.kubelet.pod_resources();
        pod_resources::list(&self.peers.network, &socket, KUBELET_TIMEOUT)
            .map_err(|it| it.to_string())
    }

    /// The file says -1 where the firmware does not tell.
    fn device_node(&self, device: &Device) -> Option<NodeId> {
        let file = format!("/sys/dev/char/{}:{}/device/numa_node", device.major, device.minor);
        self.reconciler.node.host().root().read_text(file).ok()?.parse().ok().map(NodeId)
    }

    fn cgroup_stat(&self, top: &CgroupPath) -> Option<Vec<u8>> {
        let linux = self.reconciler.node.host();
        let folder =
            linux.folders(top).next().filter(|_| linux.platform().version == CgroupVersion::V2)?;
        std::fs::read(folder.join("cgroup.stat")).ok()
    }

    fn emit(&mut self, effect: Effect) {
        match effect {
            Effect::Log { severity, code, message } => {
                self.reconciler.log.write(severity, code, message);
            }
            Effect::Event(event) => {
                if let Some(api) = &self.peers.api {
                    api.send(event);
                }
            }
            Effect::Resync(adjustments) => {
                self.peers.sender.resync(self.peers.socket.clone(), adjustments);
            }
        }
    }
}
