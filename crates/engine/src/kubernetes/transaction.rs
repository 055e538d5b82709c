//! Applies pod events to the ledger.

use cpuherd_model::Machine;

use super::annotations::Annotations;
use super::placing::Occasion;
use super::{ClusterPod, Kubernetes, Notice, PodEvent, PodInfo};
use crate::cgroup::Snapshot;
use crate::{Ledger, Move, Refusal};

/// The ledger, while one pod event is being applied.
pub(super) struct Transaction<'a> {
    pub ledger: &'a mut Ledger,
    pub machine: &'a Machine,
    pub notices: Vec<Notice>,
    pub moves: Vec<Move>,
}

impl Ledger {
    /// Applies a pod event. On a refusal the ledger is to be discarded.
    pub fn handle_pod_event(
        &mut self,
        pod_event: &PodEvent,
        machine: &Machine,
        snapshot: &Snapshot,
    ) -> Result<(Vec<Notice>, Vec<Move>), Refusal> {
        let mut transaction =
            Transaction { ledger: self, machine, notices: Vec::new(), moves: Vec::new() };
        match pod_event {
            PodEvent::Synchronize { current_mode, why_not, label, pods } => {
                transaction.turn(*current_mode);
                pods.as_ref().map_or(Ok(()), |pods| transaction.synchronize(pods, snapshot))?;
                transaction.record().why_not.clone_from(why_not);
                transaction.record().label = *label;
            }
            PodEvent::CgroupChanged(cgroup) => transaction.record().top = Some(cgroup.top.clone()),
            PodEvent::Starting(pod) => transaction.place_each(pod, Occasion::Start)?,
            PodEvent::Resizing(pod) => transaction.place_each(pod, Occasion::Resize)?,
            PodEvent::Stopped { uid, id } => {
                transaction.known(uid).into_iter().for_each(|pod| pod.stop(id));
            }
            PodEvent::Ended { uid } => transaction.known(uid).into_iter().for_each(ClusterPod::end),
        }
        Ok((transaction.notices, transaction.moves))
    }
}

impl Transaction<'_> {
    pub fn record(&mut self) -> &mut Kubernetes {
        self.ledger.kubernetes.get_or_insert_default()
    }

    fn known(&mut self, uid: &str) -> Option<&mut ClusterPod> {
        self.record().pods.iter_mut().find(|pod| pod.uid == uid)
    }

    /// The pod's entry, which is made if there is none.
    pub fn entry(&mut self, pod_info: &PodInfo) -> &mut ClusterPod {
        let pods = &mut self.record().pods;
        let at = pods.iter().position(|pod| pod.uid == pod_info.uid).unwrap_or_else(|| {
            pods.push(ClusterPod::new(pod_info));
            pods.len() - 1
        });
        pods[at].sandbox.clone_from(&pod_info.sandbox);
        pods[at].merge_spec(pod_info);
        &mut pods[at]
    }

    pub fn annotations(&self, pod_info: &PodInfo) -> Annotations {
        Annotations::read(pod_info, &self.ledger.settings.kubernetes, self.machine)
    }
}
