//! What the cluster's threads share, and how they wait for it to change.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::events::Outbox;
use super::node::Publication;
use super::pods::Pods;
use super::trouble::{Outages, Task, Trouble};
use super::{ApiEvent, Client};

pub struct Shared {
    pub client: Client,
    pub node: String,
    pub notify: Box<dyn Fn(ApiEvent) + Send + Sync>,
    state: Mutex<State>,
    changed: Condvar,
    /// Held while an event is sent, so that events come in order.
    outages: Mutex<Outages>,
}

/// Never held across a request, or while an event is sent.
#[derive(Default)]
pub struct State {
    pub pods: Pods,
    pub outbox: Outbox,
    pub publication: Publication,
    /// How many callers are waiting in `flush`.
    pub flushes: usize,
    pub is_closed: bool,
}

impl Shared {
    pub fn new(client: Client, node: &str, notify: Box<dyn Fn(ApiEvent) + Send + Sync>) -> Self {
        let (state, changed, outages) = Default::default();
        Self { client, node: node.to_owned(), notify, state, changed, outages }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let outcome = change(&mut self.state());
        self.changed.notify_all();
        outcome
    }

    /// Waits until `find` finds something. `None` once the cluster is closed.
    pub fn wait_for<T>(&self, mut find: impl FnMut(&mut State) -> Option<T>) -> Option<T> {
        let mut state = self.state();
        while !state.is_closed {
            if let Some(found) = find(&mut state) {
                return Some(found);
            }
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        None
    }

    /// Waits for `time`, or until the cluster is closed or `is_over`.
    pub fn pause(&self, time: Duration, is_over: impl Fn(&State) -> bool) {
        let goes_on = |state: &mut State| !state.is_closed && !is_over(state);
        drop(self.changed.wait_timeout_while(self.state(), time, goes_on));
    }

    /// Notes how a task last went, and sends an event if that is a change.
    pub fn report(&self, task: Task, trouble: Option<Trouble>) {
        let mut outages = self.outages.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(notify) = outages.note(task, trouble) {
            (self.notify)(notify);
        }
    }
}
