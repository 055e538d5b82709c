//! The watcher: a transient unit that runs while any service is pinned, and reconciles whenever
//! systemd starts something.
//!
//! A pinned service's slice has to list its CPUs, so a new service in that slice starts on them. And
//! on v1 a restarted service starts outside its cpuset. A daemon sees to both, but `pin` needs none.

use std::ops::ControlFlow;
use std::time::Duration;

use cpuherd_host::Linux;
use cpuherd_host::signals::Signals;
use cpuherd_node::{LogLevel, Node, Request};

use crate::event_loop::{self, Duties};
use crate::reconciler::Reconciler;
use crate::{Logger, Opener};

/// Returns once no unit is pinned.
pub fn watch_units(node: Node<Linux>, open: Opener) -> anyhow::Result<()> {
    let signals = Signals::open()?;
    let mut reconciler = Reconciler::new(node, Logger::new(LogLevel::Notice))?;
    event_loop::run(&mut UnitWatcher { open, is_done: false }, &mut reconciler, &signals)
}

struct UnitWatcher {
    open: Opener,
    is_done: bool,
}

impl Duties for UnitWatcher {
    const DEBOUNCE: Duration = Duration::from_millis(20);

    /// Commands change the ledger meanwhile, so this looks first, and takes the lock only for work.
    fn sweep(&mut self, reconciler: &mut Reconciler) {
        let view = (self.open)().and_then(|linux| {
            reconciler.node.reopen(linux);
            reconciler.node.view()
        });
        let is_settled = view.as_ref().is_ok_and(|it| !it.has_remains && it.differences.is_empty());
        if reconciler.node.host().state_dir().has_daemon() {
            reconciler.node.forget_retries();
            reconciler.skip();
        } else if is_settled && reconciler.node.next_retry().is_none() {
            reconciler.skip();
        } else {
            // A command may end the last pin, and remove the state file, before this has the lock.
            // The ledger that was just read would then bring that pin back.
            if let Ok(linux) = (self.open)() {
                reconciler.node.reopen(linux);
            }
            reconciler.handle(Request::Reconcile);
        }
        self.is_done =
            view.is_ok_and(|it| it.ledger.allocations.in_host_cgroups().next().is_none());
    }

    fn rest(&mut self, reconciler: &mut Reconciler) -> ControlFlow<()> {
        reconciler.rest(Self::DEBOUNCE);
        if self.is_done { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}
