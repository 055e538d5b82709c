//! Where news of pods enters the ledger.

use cpuherd_model::Machine;

use super::annotations::Annotations;
use super::placing::Occasion;
use super::{ClusterPod, Kubernetes, News, Notice, Sighting};
use crate::cgroup::Snapshot;
use crate::{Ledger, Move, Refusal};

/// The ledger, while news of pods is being entered.
pub(super) struct Desk<'a> {
    pub ledger: &'a mut Ledger,
    pub machine: &'a Machine,
    pub notices: Vec<Notice>,
    pub moves: Vec<Move>,
}

impl Ledger {
    /// Enters news of pods. On a refusal the ledger is to be discarded.
    pub fn hear(
        &mut self,
        news: &News,
        machine: &Machine,
        snapshot: &Snapshot,
    ) -> Result<(Vec<Notice>, Vec<Move>), Refusal> {
        let mut desk = Desk { ledger: self, machine, notices: Vec::new(), moves: Vec::new() };
        match news {
            News::Census { stance, why_not, label, pods } => {
                desk.turn(*stance);
                pods.as_ref().map_or(Ok(()), |pods| desk.census(pods, snapshot))?;
                desk.record().why_not.clone_from(why_not);
                desk.record().label = *label;
            }
            News::Stirred(cgroup) => desk.record().top = Some(cgroup.top.clone()),
            News::Starting(pod) => desk.place_each(pod, Occasion::Start)?,
            News::Resizing(pod) => desk.place_each(pod, Occasion::Resize)?,
            News::Stopped { uid, id } => desk.known(uid).into_iter().for_each(|pod| pod.stop(id)),
            News::Ended { uid } => desk.known(uid).into_iter().for_each(ClusterPod::end),
        }
        Ok((desk.notices, desk.moves))
    }
}

impl Desk<'_> {
    pub fn record(&mut self) -> &mut Kubernetes {
        self.ledger.kubernetes.get_or_insert_default()
    }

    fn known(&mut self, uid: &str) -> Option<&mut ClusterPod> {
        self.record().pods.iter_mut().find(|pod| pod.uid == uid)
    }

    /// The pod's entry, which is made if there is none.
    pub fn entry(&mut self, sighting: &Sighting) -> &mut ClusterPod {
        let pods = &mut self.record().pods;
        let at = pods.iter().position(|pod| pod.uid == sighting.uid).unwrap_or_else(|| {
            pods.push(ClusterPod::new(sighting));
            pods.len() - 1
        });
        pods[at].sandbox.clone_from(&sighting.sandbox);
        pods[at].merge_spec(sighting);
        &mut pods[at]
    }

    pub fn annotations(&self, sighting: &Sighting) -> Annotations {
        Annotations::read(sighting, &self.ledger.settings.kubernetes, self.machine)
    }
}
