//! Events on pods and on the node, each sent once.

use std::collections::VecDeque;
use std::sync::Arc;

use cpuherd_k8s::api::ClusterEvent;
use kube::api::PostParams;
use kube::core::Request;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::backoff::Backoff;
use super::trouble::{Task, Trouble, status};
use super::{Shared, now};

const MOST_WAITING: usize = 256;
const MOST_REMEMBERED: usize = 4096;
const LONGEST_MESSAGE: usize = 1024;
/// Leaves room for the fingerprint within the 253 characters of a name.
const LONGEST_PREFIX: usize = 220;
/// A refusal may pass, as when a role is newer than its pod, but must not hold up the rest.
const TRIES_IF_REFUSED: u32 = 5;

#[derive(Default)]
pub struct Outbox {
    waiting: VecDeque<Queued>,
    is_sending: bool,
    /// The latest fingerprints, which save asking the server about a repeat.
    told: VecDeque<u64>,
}

struct Queued {
    fingerprint: u64,
    time: String,
    event: ClusterEvent,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && !self.is_sending
    }

    /// When it is full, the oldest event makes way.
    pub fn add(&mut self, mut event: ClusterEvent, host: &str) {
        let fingerprint = fingerprint(&event, host);
        if self.told.contains(&fingerprint) {
            return;
        }
        if self.waiting.len() == MOST_WAITING
            && let Some(oldest) = self.waiting.pop_front()
        {
            self.told.retain(|&told| told != oldest.fingerprint);
        }
        if self.told.len() == MOST_REMEMBERED {
            self.told.pop_front();
        }
        self.told.push_back(fingerprint);
        event.message.truncate(event.message.floor_char_boundary(LONGEST_MESSAGE));
        self.waiting.push_back(Queued { fingerprint, time: now(), event });
    }

    fn take(&mut self) -> Option<Queued> {
        self.waiting.pop_front().inspect(|_| self.is_sending = true)
    }
}

pub async fn send(shared: Arc<Shared>) {
    loop {
        shared.until(|pending| !pending.outbox.waiting.is_empty()).await;
        let mut next = None;
        shared.pending.send_modify(|pending| next = pending.outbox.take());
        if let Some(queued) = next {
            deliver(&shared, &queued).await;
        }
        shared.pending.send_modify(|pending| pending.outbox.is_sending = false);
    }
}

async fn deliver(shared: &Shared, queued: &Queued) {
    let mut backoff = Backoff::default();
    loop {
        let error = match create(shared, queued).await {
            Err(error) if !is_needless(&error) => error,
            _ => return shared.report(Task::CreateEvent, None),
        };
        shared.report(Task::CreateEvent, Some(Trouble::of(Task::CreateEvent, &error)));
        let is_refusal = !matches!(status(&error), None | Some(401 | 429 | 500..));
        if is_refusal && backoff.failures + 1 >= TRIES_IF_REFUSED {
            return;
        }
        backoff.pause().await;
    }
}

async fn create(shared: &Shared, queued: &Queued) -> kube::Result<String> {
    let (namespace, object) = queued.to_object(&shared.node);
    let events = Request::new(format!("/api/v1/namespaces/{namespace}/events"));
    let request = events.create(&PostParams::default(), object.to_string().into_bytes());
    shared.client.request_text(request.map_err(kube::Error::BuildRequest)?).await
}

/// Whether the event is there already, or its namespace is gone or going.
fn is_needless(error: &kube::Error) -> bool {
    let kube::Error::Api(status) = error else { return false };
    matches!(status.code, 404 | 409) || status.message.contains("being terminated")
}

/// The same in every process and every version, since it names the event.
fn fingerprint(event: &ClusterEvent, host: &str) -> u64 {
    let subject = event.pod.as_ref().map_or(host, |(_, uid)| uid);
    let identity = json!([subject, event.reason, event.message, event.occasion]).to_string();
    let hash = digest(&SHA256, identity.as_bytes());
    hash.as_ref().first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes))
}

impl Queued {
    /// The event, and its namespace.
    fn to_object(&self, host: &str) -> (&str, Value) {
        let Self { fingerprint, time, event } = self;
        // `kubectl describe` looks for these UIDs: a static pod's own, and for a node its name.
        let (namespace, name, subject) = match &event.pod {
            Some((key, uid)) => (
                key.namespace.as_str(),
                key.name.as_str(),
                json!({
                    "apiVersion": "v1",
                    "kind": "Pod",
                    "namespace": key.namespace,
                    "name": key.name,
                    "uid": uid,
                }),
            ),
            None => (
                "default",
                host,
                json!({ "apiVersion": "v1", "kind": "Node", "name": host, "uid": host }),
            ),
        };
        let prefix = name[..name.floor_char_boundary(LONGEST_PREFIX)].trim_end_matches(['.', '-']);
        let object = json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": { "name": format!("{prefix}.{fingerprint:016x}"), "namespace": namespace },
            "involvedObject": subject,
            "type": if event.is_warning { "Warning" } else { "Normal" },
            "reason": event.reason,
            "message": event.message,
            "source": { "component": "cpuherd", "host": host },
            "reportingComponent": "cpuherd",
            "reportingInstance": host,
            "firstTimestamp": time,
            "lastTimestamp": time,
            "count": 1,
        });
        (namespace, object)
    }
}
