//! Runs the node's cycles for the daemon, and works out when the next is due.

use std::time::{Duration, Instant};

use cpuherd_engine::Ledger;
use cpuherd_host::Linux;
use cpuherd_node::{Event, Fault, Node, Outcome, Reply, Request};

use super::log::Log;
use super::watch::Watch;
pub use crate::folders::SWEEP;

/// The least time between cycles that only files ask for, so that a busy rival costs little.
pub const CALM: Duration = Duration::from_millis(100);
/// A command holds the lock only if it could not reach the daemon, and then for one request.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Reconciler {
    pub node: Node<Linux>,
    pub log: Log,
    pub watch: Watch,
    /// When the next cycle is to run, on the clock of [`Reconciler::now`].
    pub due: Duration,
    /// How the last cycle that got through left the node.
    pub outcome: Outcome,
    /// What has happened since [`Reconciler::rest`] was last called.
    events: Vec<Event>,
    /// Whether the last cycle got through, if one has run since then.
    went_well: Option<bool>,
    started: Instant,
}

impl Reconciler {
    pub fn new(node: Node<Linux>, log: Log) -> anyhow::Result<Self> {
        Ok(Self {
            node,
            log,
            watch: Watch::new()?,
            due: Duration::ZERO,
            outcome: Outcome::default(),
            events: Vec::new(),
            went_well: None,
            started: Instant::now(),
        })
    }

    pub fn now(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn ledger(&self) -> &Ledger {
        self.node.ledger()
    }

    /// One cycle, under the lock: a command that cannot reach the socket still takes that.
    pub fn handle(&mut self, request: Request) -> Reply {
        let start = Instant::now();
        let keep_waiting = |holder| {
            if start.elapsed() < LOCK_TIMEOUT {
                return Ok(());
            }
            Err(Fault::new(format_args!("{holder} has held the node's lock for {LOCK_TIMEOUT:?}"))
                .with_remedy("Continue it or end it. Running workloads stay where they are."))
        };
        let reply = match self.node.host_mut().lock(keep_waiting) {
            Ok(mut lock) => {
                self.node.host().sign(&lock);
                let reply = self.node.handle(request, self.now());
                if !self.ledger().is_empty() {
                    lock.keep();
                }
                reply
            }
            Err(fault) => self.node.cannot_start(fault, self.now()),
        };
        reply.events.iter().for_each(|event| self.tell(event.clone()));
        self.went_well = Some(reply.result.is_ok());
        if let Ok(outcome) = &reply.result {
            self.outcome = outcome.clone();
        }
        reply
    }

    /// Whether a cycle has run since [`Reconciler::rest`] was last called.
    pub fn has_cycled(&self) -> bool {
        self.went_well.is_some()
    }

    pub fn tell(&mut self, event: Event) {
        if self.log.event(&event) {
            self.events.push(event);
        }
    }

    /// Does what can wait until everyone has their answer. Gives what has happened, if a cycle ran.
    pub fn rest(&mut self) -> Option<Vec<Event>> {
        self.node.host_mut().rest();
        let went_well = self.went_well.take()?;
        // Something may have changed between the reading back and the start of a new watch.
        let has_blind_spot = self.watch.follow(&self.node) && went_well;
        let now = self.now();
        let next = now + if has_blind_spot { CALM } else { SWEEP };
        self.due = self.node.next_retry().map_or(next, |retry| retry.clamp(now + CALM, next));
        Some(std::mem::take(&mut self.events))
    }
}
