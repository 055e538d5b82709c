//! Events on pods and on the node, each sent once.

use std::collections::VecDeque;

use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::backoff::Backoff;
use super::client::Failure;
use super::shared::Shared;
use super::trouble::{Task, Trouble};
use super::{Note, now};

const MOST_WAITING: usize = 256;
const MOST_REMEMBERED: usize = 4096;
const LONGEST_MESSAGE: usize = 1024;
/// Leaves room for the fingerprint within the 253 characters of a name.
const LONGEST_PREFIX: usize = 220;
/// A refusal may pass, as when a role is newer than its pod, but must not hold up the rest.
const TRIES_IF_REFUSED: u32 = 5;

#[derive(Default)]
pub struct Outbox {
    waiting: VecDeque<Letter>,
    is_sending: bool,
    /// The latest fingerprints, which save asking the server about a repeat.
    told: VecDeque<u64>,
}

struct Letter {
    fingerprint: u64,
    time: String,
    note: Note,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && !self.is_sending
    }

    /// When it is full, the oldest note makes way.
    pub fn add(&mut self, mut note: Note, host: &str) {
        let fingerprint = fingerprint(&note, host);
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
        note.message.truncate(note.message.floor_char_boundary(LONGEST_MESSAGE));
        self.waiting.push_back(Letter { fingerprint, time: now(), note });
    }

    fn take(&mut self) -> Option<Letter> {
        self.waiting.pop_front().inspect(|_| self.is_sending = true)
    }
}

pub fn send(shared: &Shared) {
    while let Some(letter) = shared.wait_for(|state| state.outbox.take()) {
        deliver(shared, &letter);
        shared.change(|state| state.outbox.is_sending = false);
    }
}

fn deliver(shared: &Shared, letter: &Letter) {
    let (namespace, event) = letter.to_event(&shared.node);
    let path = format!("namespaces/{namespace}/events");
    let mut backoff = Backoff::default();
    while !shared.state().is_closed {
        let failure = match shared.client.create(&path, &event) {
            Err(failure) if !is_needless(&failure) => failure,
            _ => return shared.report(Task::CreateEvent, None),
        };
        shared.report(Task::CreateEvent, Some(Trouble::of(Task::CreateEvent, &failure)));
        let is_refusal = !matches!(failure.status(), None | Some(401 | 429 | 500..));
        if is_refusal && backoff.failures + 1 >= TRIES_IF_REFUSED {
            return;
        }
        backoff.pause(shared);
    }
}

/// Whether the event is there already, or its namespace is gone or going.
fn is_needless(failure: &Failure) -> bool {
    match failure {
        Failure::Refused { status: 403, message } => message.contains("being terminated"),
        other => matches!(other.status(), Some(404 | 409)),
    }
}

/// The same in every process and every version, since it names the event.
fn fingerprint(note: &Note, host: &str) -> u64 {
    let subject = note.pod.as_ref().map_or(host, |(_, uid)| uid);
    let identity = json!([subject, note.reason, note.message, note.occasion]).to_string();
    let hash = digest(&SHA256, identity.as_bytes());
    hash.as_ref().first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes))
}

impl Letter {
    /// The event, and its namespace.
    fn to_event(&self, host: &str) -> (&str, Value) {
        let Self { fingerprint, time, note } = self;
        // `kubectl describe` looks for these UIDs: a static pod's own, and for a node its name.
        let (namespace, name, subject) = match &note.pod {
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
        let event = json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": { "name": format!("{prefix}.{fingerprint:016x}"), "namespace": namespace },
            "involvedObject": subject,
            "type": if note.is_warning { "Warning" } else { "Normal" },
            "reason": note.reason,
            "message": note.message,
            "source": { "component": "cpuherd", "host": host },
            "reportingComponent": "cpuherd",
            "reportingInstance": host,
            "firstTimestamp": time,
            "lastTimestamp": time,
            "count": 1,
        });
        (namespace, event)
    }
}
