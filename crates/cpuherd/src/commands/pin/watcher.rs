//! The watcher: a transient unit that runs while any service is pinned, and calls for a cycle
//! whenever systemd starts something.
//!
//! A pinned service's slice has to list its CPUs, so a new service in that slice starts on them. And
//! on v1 a restarted service starts outside its cpuset. A daemon sees to both, but `pin` needs none.

use std::time::{Duration, Instant};

use cpuherd_node::Request;
use nix::libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::WatchFlags;

use crate::cli::{Common, Status};
use crate::folders::{ANY_CHANGE, Folders, SWEEP, is_counter};
use crate::live::Live;
use crate::output;
use crate::signals::Signals;

/// The least time between cycles. It doubles for as long as they fail.
const CALM: Duration = Duration::from_millis(20);

pub fn execute(common: &Common) -> anyhow::Result<Status> {
    let mut live = Live::as_it_stands(common)?;
    live.require_write_access(common)?;
    let (signals, mut folders) = (Signals::open()?, Folders::new()?);
    let (mut calm, mut complaint) = (CALM, None);
    loop {
        let (node, view) = live.view()?;
        let linux = node.host();
        let cgroups = linux.thresholds(&view.ledger).into_iter().map(|path| (path, ANY_CHANGE));
        let state =
            (linux.state_dir().path().to_owned(), WatchFlags::MOVED_TO | WatchFlags::DELETE);
        let has_blind_spot = folders.replace(cgroups.chain([state]));
        drop(node);

        let mut trouble = None;
        if view.has_remains || !view.differences.is_empty() {
            trouble = live.trouble_with(&Request::Reconcile);
            trouble.iter().filter(|_| trouble != complaint).for_each(output::notice);
        }
        if complaint.is_some() && trouble.is_none() {
            output::notice("the pinned units are in order again");
        }
        calm = if trouble.is_some() { (calm * 2).min(SWEEP) } else { CALM };
        complaint = trouble;
        if view.ledger.units.is_empty() {
            return Ok(Status::YES);
        }

        if !has_blind_spot && complaint.is_none() {
            let until = Instant::now() + SWEEP;
            while wait(&signals, Some(&folders), until.saturating_duration_since(Instant::now()))?
                && !folders.has_changes(|name| !is_counter(name))
            {}
        }
        wait(&signals, None, calm)?;
        folders.has_changes(|_| true);
        while let Some(arrival) = signals.next() {
            if matches!(arrival.number, SIGTERM | SIGINT | SIGQUIT | SIGHUP) {
                return Ok(Status::YES);
            }
        }
    }
}

/// Returns whether it was the folders alone that ended the wait.
fn wait(signals: &Signals, folders: Option<&Folders>, timeout: Duration) -> anyhow::Result<bool> {
    let mut sources = vec![PollFd::new(signals, PollFlags::IN)];
    sources.extend(folders.map(|folders| PollFd::new(folders, PollFlags::IN)));
    // An interruption only means looking again.
    let ready = poll(&mut sources, Some(&Timespec::try_from(timeout)?)).unwrap_or(0);
    Ok(ready > 0 && sources[0].revents().is_empty() && !timeout.is_zero())
}
