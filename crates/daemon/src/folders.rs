//! Watches a changing set of folders.

use std::collections::BTreeSet;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::Context;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

pub const ANY_CHANGE: WatchFlags =
    WatchFlags::MODIFY.union(WatchFlags::CREATE).union(WatchFlags::DELETE);

/// Whether a cgroup's file is one of the kernel's own counters, which change all the time.
pub fn is_counter(name: &str) -> bool {
    name.contains(".events")
}

#[derive(Debug)]
pub struct Folders {
    inotify: OwnedFd,
    watched: BTreeSet<i32>,
}

impl AsFd for Folders {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }
}

impl Folders {
    pub fn new() -> anyhow::Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK);
        let inotify = inotify
            .context("cannot watch files; raise the sysctl fs.inotify.max_user_instances")?;
        Ok(Self { inotify, watched: BTreeSet::new() })
    }

    /// Watches just these, and says whether any is new. One that cannot be is left to the sweep.
    pub fn replace<P: AsRef<Path>>(
        &mut self,
        folders: impl Iterator<Item = (P, WatchFlags)>,
    ) -> bool {
        let add = |(folder, flags): (P, _)| {
            inotify::add_watch(&self.inotify, folder.as_ref(), flags).ok()
        };
        let watched: BTreeSet<_> = folders.filter_map(add).collect();
        // A removed cgroup does not end its watch, which would keep it in the kernel's memory.
        for &stale in self.watched.difference(&watched) {
            let _ = inotify::remove_watch(&self.inotify, stale);
        }
        let has_new = !watched.is_subset(&self.watched);
        self.watched = watched;
        has_new
    }

    /// Drains the events, and says whether any was about a name that `matters`.
    pub fn has_changes(&self, matters: impl Fn(&str) -> bool) -> bool {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
        let mut has_changes = false;
        while let Ok(event) = events.next() {
            let name = event.file_name().and_then(|name| name.to_str().ok());
            has_changes |=
                !event.events().contains(ReadFlags::IGNORED) && name.is_none_or(&matters);
        }
        has_changes
    }
}
