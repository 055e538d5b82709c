//! Watches the Node object, and keeps it saying what was last published.

mod patches;

use std::time::{Duration, Instant};

use patches::Node;
pub use patches::Publication;

use super::ApiEvent;
use super::backoff::Backoff;
use super::client::Failure;
use super::shared::Shared;
use super::trouble::{Task, Trouble};
use super::watch::{Source, Update};

/// How long a burst of reports has to end.
const SETTLING: Duration = Duration::from_millis(100);
/// Between patches, since every watcher of nodes in the cluster is sent each one.
const SPACING: Duration = Duration::from_secs(1);
const TASKS: [Task; 2] = [Task::PatchStatus, Task::RemoveTaint];

pub fn watch(shared: &Shared) {
    let source = Source {
        task: Task::WatchNode,
        resource: "nodes",
        selector: format!("metadata.name={}", shared.node),
        // An old label could turn enforcement off for a moment.
        may_be_stale: false,
    };
    let mut told = None;
    source.follow(shared, |update: Update<Node>| {
        let (node, is_listed) = match update {
            Update::All(mut nodes) => (nodes.pop(), true),
            Update::Changed(node) => (Some(node), false),
            Update::Deleted(_) => (None, false),
        };
        let labels = node.as_ref().map(|node| node.metadata.labels.clone());
        shared.change(|state| match node {
            Some(node) if !is_listed => state.publication.see(node),
            node => state.publication.node = node,
        });
        shared.report(Task::FindNode, labels.is_none().then(|| Trouble::no_node(&shared.node)));
        if let Some(labels) = labels.filter(|labels| told.as_ref() != Some(labels)) {
            told = Some(labels.clone());
            (shared.notify)(ApiEvent::Labels(labels));
        }
    });
}

pub fn publish(shared: &Shared) {
    let mut backoff = Backoff::default();
    let mut earliest = Instant::now();
    // After a failure it goes round once more even with nothing to patch, to say that all is well.
    while let Some(()) =
        shared.wait_for(|state| (backoff.failures > 0 || state.publication.differs()).then_some(()))
    {
        let wait = earliest.saturating_duration_since(Instant::now()).max(SETTLING);
        shared.pause(wait, |state| state.flushes > 0);
        let mut has_failed = false;
        for task in TASKS {
            let failure = patch(shared, task).err();
            has_failed |= failure.is_some();
            // The Node may only have changed under the patch, which the next try will show.
            let is_race = backoff.failures == 0
                && matches!(failure.as_ref().and_then(Failure::status), Some(404 | 409 | 422));
            if !is_race {
                shared.report(task, failure.map(|failure| Trouble::of(task, &failure)));
            }
        }
        earliest = Instant::now() + SPACING;
        if has_failed {
            backoff.pause(shared);
        } else {
            backoff = Backoff::default();
        }
    }
}

fn patch(shared: &Shared, task: Task) -> Result<(), Failure> {
    let mut state = shared.state();
    let (patch, part, kind) = match task {
        Task::RemoveTaint => (state.publication.taint_patch(), "", "json"),
        _ => (state.publication.status_patch(), "/status", "strategic-merge"),
    };
    let Some(patch) = patch.filter(|_| !state.is_closed) else { return Ok(()) };
    state.publication.is_patching = true;
    drop(state);
    let target = format!("nodes/{}{part}", shared.node);
    let patched = shared.client.patch(&target, &format!("application/{kind}-patch+json"), &patch);
    shared.change(|state| {
        state.publication.is_patching = false;
        patched.map(|node| state.publication.see(node))
    })
}
