//! Keeps a copy of some objects current: a list, then watches from where the last one ended.

use std::io::{BufRead, Read};
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::backoff::Backoff;
use super::client::Failure;
use super::shared::Shared;
use super::trouble::{Task, Trouble};

const PAGE: &str = "100";
/// More than the server stores of any object.
const LARGEST_EVENT: u64 = 4 << 20;
/// A watch that lasts this long was sound, so the next is opened at once.
const SOUND: Duration = Duration::from_secs(10);

pub struct Source {
    pub task: Task,
    pub resource: &'static str,
    pub selector: String,
    /// Whether a list may come from the server's cache, and so be a little old.
    pub may_be_stale: bool,
}

pub enum Update<T> {
    /// These, and no others.
    All(Vec<T>),
    Changed(T),
    Deleted(T),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Position {
    resource_version: String,
    r#continue: String,
}

#[derive(Deserialize)]
struct List<T> {
    metadata: Position,
    items: Option<Vec<T>>,
}

#[derive(Deserialize)]
struct Event<T> {
    r#type: String,
    object: T,
}

/// What every event's object has, a bookmark's and an error's too.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Outline {
    metadata: Position,
    code: u16,
    message: String,
}

impl Source {
    /// Runs until the cluster is closed.
    pub fn follow<T: DeserializeOwned>(&self, shared: &Shared, mut apply: impl FnMut(Update<T>)) {
        let mut version = None;
        let mut backoff = Backoff::default();
        while !shared.state().is_closed {
            let began = Instant::now();
            let outcome = self.resume(shared, &mut version, &mut apply);
            if let Err(failure) = &outcome {
                // Our version is too old for the server (410), or too new for it (504).
                if matches!(failure, Failure::Unreadable(_))
                    || matches!(failure.status(), Some(410 | 504))
                {
                    version = None;
                }
                if failure.status() != Some(410) {
                    shared.report(self.task, Some(Trouble::of(self.task, failure)));
                }
            }
            let was_answered = outcome.err().is_none_or(|failure| failure.status() == Some(410));
            if was_answered && began.elapsed() >= SOUND {
                backoff = Backoff::default();
            } else {
                backoff.pause(shared);
            }
        }
    }

    /// One watch, after a list if there is no `version` to go on from.
    fn resume<T: DeserializeOwned>(
        &self,
        shared: &Shared,
        version: &mut Option<String>,
        apply: &mut impl FnMut(Update<T>),
    ) -> Result<(), Failure> {
        let version = if let Some(version) = version {
            version
        } else {
            let (items, listed) = self.list(shared)?;
            apply(Update::All(items));
            version.insert(listed)
        };
        let seconds = fastrand::u32(300..600).to_string();
        let query = [
            ("fieldSelector", self.selector.as_str()),
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", version),
            ("timeoutSeconds", &seconds),
        ];
        let mut stream = shared.client.get(self.resource, &query)?;
        shared.report(self.task, None);
        while let Some(line) = next_line(&mut stream).filter(|_| !shared.state().is_closed) {
            let Event::<Outline> { r#type, object: outline } = serde_json::from_slice(&line)?;
            let object = || serde_json::from_slice(&line).map(|event: Event<T>| event.object);
            match r#type.as_str() {
                "ADDED" | "MODIFIED" => apply(Update::Changed(object()?)),
                "DELETED" => apply(Update::Deleted(object()?)),
                "ERROR" => {
                    return Err(Failure::Refused {
                        status: outline.code,
                        message: outline.message,
                    });
                }
                _ => {}
            }
            *version = outline.metadata.resource_version;
        }
        Ok(())
    }

    fn list<T: DeserializeOwned>(&self, shared: &Shared) -> Result<(Vec<T>, String), Failure> {
        let mut items = Vec::new();
        let mut from = self.may_be_stale.then(|| ("resourceVersion", "0".to_owned()));
        loop {
            let mut query = vec![("fieldSelector", self.selector.as_str()), ("limit", PAGE)];
            query.extend(from.as_ref().map(|(key, value)| (*key, value.as_str())));
            let page: List<T> = serde_json::from_reader(shared.client.get(self.resource, &query)?)?;
            items.extend(page.items.into_iter().flatten());
            if page.metadata.r#continue.is_empty() {
                return Ok((items, page.metadata.resource_version));
            }
            from = Some(("continue", page.metadata.r#continue));
        }
    }
}

/// `None` when the stream ends or breaks. Proxies break them often, and if the server is really
/// away, the next request says so.
fn next_line(stream: &mut impl BufRead) -> Option<Vec<u8>> {
    let mut line = Vec::new();
    let length = stream.take(LARGEST_EVENT).read_until(b'\n', &mut line).ok()?;
    (line.ends_with(b"\n") || length as u64 == LARGEST_EVENT).then_some(line)
}
