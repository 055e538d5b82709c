//! A command that has to wait says for whom, and can then be cancelled.

use std::time::{Duration, Instant};

use cpuherd_host::Blocker;
use nix::sys::signal::{SigSet, SigmaskHow, Signal};

use crate::output;

/// A busy node can take this long, so less is not worth a line.
const QUIET_PERIOD: Duration = Duration::from_secs(10);

pub struct Wait {
    /// The process that is waited for, and since when.
    blocker: Option<(Blocker, Instant)>,
    /// The signal mask to restore, once the wait has been announced.
    mask: Option<SigSet>,
}

impl Wait {
    pub fn new() -> Self {
        Self { blocker: None, mask: None }
    }

    /// Called from time to time while `blocker` holds the command up. `role` says how.
    pub fn on(&mut self, blocker: Blocker, role: &str) {
        let same = self.blocker.take().filter(|(earlier, _)| earlier.pid == blocker.pid);
        let since = same.map_or_else(Instant::now, |(_, since)| since);
        if self.mask.is_none() && (blocker.is_stopped || since.elapsed() >= QUIET_PERIOD) {
            // Nothing is half done while a command waits, and the daemon drops the request of a
            // client that has gone.
            let cancelling = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];
            output::notice(format_args!("waiting for {blocker}, {role}; Ctrl-C cancels"));
            self.mask =
                SigSet::from_iter(cancelling).thread_swap_mask(SigmaskHow::SIG_UNBLOCK).ok();
        }
        self.blocker = Some((blocker, since));
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        if let Some(mask) = self.mask {
            // This fails only for an invalid `how`.
            let _ = mask.thread_set_mask();
        }
    }
}
