//! Has the node serve requests under its lock, and works out when it is next to be reconciled.

use std::time::{Duration, Instant};

use cpuherd_engine::Ledger;
use cpuherd_host::Linux;
use cpuherd_node::{Event, Node, Outcome, Reply, Request, SWEEP};

use crate::Logger;
use crate::watch::Watch;

/// A command holds the lock only if it could not reach the daemon, and then for one request.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Reconciler {
    pub node: Node<Linux>,
    pub log: Logger,
    pub watch: Watch,
    /// When the next reconciliation is to run, on the clock of [`Reconciler::now`].
    pub due: Duration,
    /// How the last reconciliation that got through left the node.
    pub outcome: Outcome,
    /// What has happened since [`Reconciler::rest`] was last called.
    events: Vec<Event>,
    /// Whether the last reconciliation got through, if one has run since then.
    went_well: Option<bool>,
    started: Instant,
}

impl Reconciler {
    pub fn new(node: Node<Linux>, log: Logger) -> anyhow::Result<Self> {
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

    /// A command that cannot reach the socket still takes the lock, so this does too.
    pub fn handle(&mut self, request: Request) -> Reply {
        let reply = match self.node.host_mut().lock_within(LOCK_TIMEOUT) {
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
        // The plugin logs these, once each.
        for event in reply.events.iter().filter(|event| !matches!(event, Event::Pod(_))) {
            self.log.event(event);
            self.events.push(event.clone());
        }
        self.went_well = Some(reply.result.is_ok());
        if let Ok(outcome) = &reply.result {
            self.outcome = outcome.clone();
        }
        reply
    }

    /// Whether a reconciliation has run since [`Reconciler::rest`] was last called.
    pub fn has_reconciled(&self) -> bool {
        self.went_well.is_some()
    }

    /// Counts as a reconciliation that found nothing to do.
    pub fn skip(&mut self) {
        self.went_well = Some(true);
    }

    /// Does what can wait until everyone has their answer. Gives what has happened, if a reconciliation ran.
    pub fn rest(&mut self, debounce: Duration) -> Option<Vec<Event>> {
        self.node.host_mut().rest();
        let went_well = self.went_well.take()?;
        // Something may have changed between the reading back and the start of a new watch.
        let has_blind_spot = self.watch.follow(&self.node) && went_well;
        let now = self.now();
        let next = now + if has_blind_spot { debounce } else { SWEEP };
        self.due = self.node.next_retry().map_or(next, |retry| retry.clamp(now + debounce, next));
        Some(std::mem::take(&mut self.events))
    }
}
