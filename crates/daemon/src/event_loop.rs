//! The one loop: wait, serve what has come, reconcile if anything calls for it, and rest.

use std::ops::ControlFlow;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use cpuherd_host::Hotplug;
use cpuherd_host::signals::Signals;
use cpuherd_node::Request;
use nix::libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use sd_notify::NotifyState;

use crate::reconciler::Reconciler;
use crate::watch::Wakeup;

/// What a process does beside reconciling.
pub trait Duties {
    /// The least time between reconciliations that only files ask for.
    const DEBOUNCE: Duration;

    /// What can be read when [`Duties::serve`] has work.
    fn sources(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    /// When [`Duties::serve`] is next needed though nothing happens.
    fn next_wakeup(&self) -> Option<Duration> {
        None
    }

    fn serve(&mut self, _wakeup: Wakeup, _reconciler: &mut Reconciler) {}

    fn sweep(&mut self, reconciler: &mut Reconciler) {
        reconciler.handle(Request::Reconcile);
    }

    /// Does what can wait until everyone has their answer, and may end the loop.
    fn rest(&mut self, reconciler: &mut Reconciler) -> ControlFlow<()>;
}

/// Without systemd there is nobody to tell, and a message that is lost is sent again.
pub fn notify(state: NotifyState<'_>) {
    let _ = sd_notify::notify(&[state]);
}

pub fn run<D: Duties>(
    duties: &mut D,
    reconciler: &mut Reconciler,
    signals: &Signals,
) -> anyhow::Result<()> {
    let heartbeat = sd_notify::watchdog_enabled().map(|limit| limit / 10);
    let (mut next_beat, mut recheck) = (Duration::ZERO, None);
    loop {
        let now = reconciler.now();
        if let Some(heartbeat) = heartbeat.filter(|_| now >= next_beat) {
            notify(NotifyState::Watchdog);
            next_beat = now + heartbeat;
        }
        let timers = [heartbeat.map(|_| next_beat), duties.next_wakeup()];
        let until = timers.into_iter().flatten().fold(reconciler.due, Duration::min);
        let mut sources = duties.sources();
        sources.push(signals.as_fd());
        let mut wakeup = reconciler.watch.wait(&sources, until.saturating_sub(now))?;

        while let Some(arrival) = signals.take() {
            match arrival.number {
                SIGTERM | SIGINT | SIGQUIT => return Ok(()),
                SIGHUP => wakeup.reload = true,
                _ => {}
            }
        }
        let now = reconciler.now();
        wakeup.sweep = now >= reconciler.due;
        duties.serve(wakeup, reconciler);
        // Any request does what a sweep does.
        if (wakeup.sweep || wakeup.exit || wakeup.hotplug) && !reconciler.has_reconciled() {
            duties.sweep(reconciler);
        }
        if duties.rest(reconciler).is_break() {
            return Ok(());
        }
        if wakeup.hotplug {
            recheck = Some(now + Hotplug::SETTLING);
        }
        recheck = recheck.filter(|&moment| moment > now);
        let timers = [recheck, wakeup.cgroups.then_some(now + D::DEBOUNCE)];
        reconciler.due = timers.into_iter().flatten().fold(reconciler.due, Duration::min);
    }
}
