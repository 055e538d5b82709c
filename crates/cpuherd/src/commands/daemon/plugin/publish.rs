//! What the cluster is told: events, the node's condition, and its free CPUs.

use std::collections::BTreeMap;

use cpuherd_cluster::api::{Condition, NodeReport, Note};
use cpuherd_engine::Owner;
use cpuherd_engine::kubernetes::{CurrentMode, Kubernetes, NoticeKind};
use cpuherd_model::{Mode, PodKey};
use cpuherd_node::{Event, Host, Outcome};
use serde_json::json;

use super::desired_mode::DesiredMode;
use super::{API_TIMEOUT, Plugin, Reconciler};

const CONDITION: &str = "CPUPinningReady";
const FREE_CPUS: &str = "cpuherd.io/free-cpus";
const STARTUP_TAINT: &str = "cpuherd.io/not-ready";

impl Plugin {
    pub(super) fn tell_cluster(&self, note: Option<Note>) {
        if let Some((cluster, note)) = self.cluster.as_ref().zip(note) {
            cluster.tell(note);
        }
    }

    /// Does what can wait until the runtime has its answer. Gives why the daemon is not ready.
    pub fn rest(&mut self, events: &[Event], reconciler: &Reconciler) -> Option<String> {
        let boot = &reconciler.node.host().cgroup_config().boot_id;
        for event in events {
            self.tell_cluster(note(event, Self::record(reconciler), boot));
        }
        self.watch_exits(reconciler);
        let settings = &reconciler.ledger().settings.kubernetes;
        self.fallback.publish(Self::is_enforcing(reconciler).then_some(settings));
        if self.connection.is_ok() {
            self.resync(reconciler);
        }
        let in_force = self.desired_mode.map_or(Mode::Observe, DesiredMode::mode);
        reconciler.log.metrics.show_plugin(self.connection.is_ok(), in_force);
        // An uninstall waits for this, and must not cut it short.
        let is_unpinning = self.is_undoing
            && (Self::record(reconciler).current_mode == CurrentMode::Unpin
                || self.has_specs_to_correct(reconciler));
        let (reason, message) = match (&self.connection, self.desired_mode) {
            (Err(Some(why)), _) => ("RuntimeDisconnected", why.to_string()),
            _ if is_unpinning => ("Unpinning", "it is still unpinning containers".to_owned()),
            (Ok(()), Some(desired_mode)) => (desired_mode.reason(), desired_mode.to_string()),
            _ => return Some("it has not yet synchronized with the container runtime".to_owned()),
        };
        let is_pinning = self.connection.is_ok() && Self::is_enforcing(reconciler);
        if let Some(cluster) = &self.cluster {
            cluster.publish(report(
                is_pinning,
                reason,
                message.replace('\n', " "),
                &reconciler.outcome,
            ));
        }
        (self.connection.is_err() || is_unpinning).then_some(message)
    }

    /// Whoever is waiting for an answer goes ahead without one.
    pub fn stop(self, reconciler: &Reconciler) {
        drop(self.inbox);
        if let Some(cluster) = self.cluster {
            let message =
                "cpuherd is not running; pins stay, and new containers get none".to_owned();
            cluster.publish(report(false, "Stopped", message, &reconciler.outcome));
            cluster.flush(API_TIMEOUT);
        }
    }
}

fn report(
    is_pinning: bool,
    reason: &'static str,
    message: String,
    outcome: &Outcome,
) -> NodeReport {
    let free: usize = outcome.room.iter().map(|room| room.free).sum();
    let room = json!({ "free": free, "numa": outcome.room });
    NodeReport {
        annotations: BTreeMap::from([(FREE_CPUS.to_owned(), room.to_string())]),
        condition: Condition { kind: CONDITION, is_true: is_pinning, reason, message },
        remove_taint: is_pinning.then(|| STARTUP_TAINT.to_owned()),
    }
}

/// `occasion` keeps a note from passing for a repeat of an earlier one.
pub fn on_node(is_warning: bool, reason: &'static str, message: String, occasion: &str) -> Note {
    Note { pod: None, is_warning, reason, message, occasion: occasion.to_owned() }
}

fn note(event: &Event, record: &Kubernetes, occasion: &str) -> Option<Note> {
    let on_pod = |key, uid: &str, is_warning, reason, message| Note {
        pod: Some((key, uid.to_owned())),
        is_warning,
        reason,
        message,
        occasion: String::new(),
    };
    let message = || event.to_string().replace('\n', " ");
    match event {
        Event::Pod(notice) => {
            let key = PodKey { namespace: notice.namespace.clone(), name: notice.name.clone() };
            let kind = notice.kind;
            Some(on_pod(key, &notice.uid, kind.is_warning(), kind.reason(), notice.message.clone()))
        }
        Event::Moved(moved) | Event::Degraded(moved) => {
            let pod = record.pods.iter().rfind(|pod| pod.id() == moved.owner)?;
            let is_degraded = matches!(event, Event::Degraded(_));
            let reason = if is_degraded { NoticeKind::NotPinned.reason() } else { "Moved" };
            Some(on_pod(pod.pod.key(), &pod.uid, is_degraded, reason, message()))
        }
        Event::Failed(_) | Event::Contested { .. } => {
            Some(on_node(true, "Trouble", message(), occasion))
        }
        _ => None,
    }
}
