//! This node's view of the API server: its pods' specs, its events and its Node object.
//!
//! No caller waits for the network. With the server away, the last specs stay, the latest events
//! queue, and the Node is brought up to date when it is back.

mod backoff;
mod client;
mod credentials;
mod events;
mod kubeconfig;
mod node;
mod pods;
mod shared;
mod trouble;
mod watch;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use cpuherd_model::{Pod, PodKey};

pub use client::Client;
pub use credentials::Error;

use shared::Shared;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ApiEvent {
    /// The Node's labels, at first and whenever they change.
    Labels(BTreeMap<String, String>),
    /// The node's pods have been listed, or there is a new one. See [`Cluster::pod`].
    Pods,
    /// The cause and the remedy, once for each outage or kind of refusal.
    Unreachable(String),
    /// All that was told as `Unreachable` is over. A start with no trouble sends no event.
    Reachable,
}

/// An event, as `kubectl describe` shows it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Note {
    /// The pod, with the UID that the runtime gives it. `None` for the node.
    pub pod: Option<(PodKey, String)>,
    pub is_warning: bool,
    pub reason: &'static str,
    pub message: String,
    /// Never shown. It tells apart notes that read the same but should each be sent.
    pub occasion: String,
}

/// What the Node object should say.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeReport {
    /// A key that an earlier report had, and this one lacks, is removed.
    pub annotations: BTreeMap<String, String>,
    pub condition: Condition,
    /// The key of a taint that the Node should not have.
    pub remove_taint: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Condition {
    pub kind: &'static str,
    pub is_true: bool,
    pub reason: &'static str,
    pub message: String,
}

/// Its threads end after its last clone is dropped, each when its request does.
#[derive(Clone)]
pub struct Cluster(Arc<Owner>);

struct Owner(Arc<Shared>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.change(|state| state.is_closed = true);
    }
}

impl Cluster {
    /// `notify` is called on the cluster's own threads. It may use the cluster, but not flush it.
    pub fn start(
        client: Client,
        node: &str,
        notify: impl Fn(ApiEvent) + Send + Sync + 'static,
    ) -> Self {
        let shared = Arc::new(Shared::new(client, node, Box::new(notify)));
        for work in [pods::watch, node::watch, node::publish, events::send] {
            let shared = Arc::clone(&shared);
            thread::spawn(move || work(&shared));
        }
        Self(Arc::new(Owner(shared)))
    }

    /// A pod of this node that has not ended, by the UID that the runtime gives it.
    pub fn pod(&self, uid: &str) -> Option<Pod> {
        self.shared().state().pods.get(uid).cloned()
    }

    /// Sends an event, unless the same one has been sent. Another process's counts too, for as long
    /// as the server keeps it.
    pub fn tell(&self, note: Note) {
        let shared = self.shared();
        shared.change(|state| state.outbox.add(note, &shared.node));
    }

    /// Patches what differs, now and whenever the Node drifts. Of a burst, only the last counts.
    pub fn publish(&self, report: NodeReport) {
        let shared = self.shared();
        // The daemon repeats its report whenever it wakes, which must wake no other thread.
        let is_new = !shared.state().publication.wants(&report);
        if is_new {
            shared.change(|state| state.publication.want(report));
        }
    }

    /// Waits until all that was told and published has reached the server, or for `timeout`.
    pub fn flush(&self, timeout: Duration) {
        let shared = self.shared();
        shared.change(|state| state.flushes += 1);
        shared.pause(timeout, |state| state.outbox.is_empty() && state.publication.is_done());
        shared.change(|state| state.flushes -= 1);
    }

    fn shared(&self) -> &Shared {
        &self.0.0
    }
}

/// The time as the API writes it.
fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}
