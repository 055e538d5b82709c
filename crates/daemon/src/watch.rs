//! What wakes the loop. No event is trusted for its content: each only calls for a reconciliation.
//!
//! A write to a managed cgroup raises an inotify event whoever makes it, so this also covers
//! whatever systemd rewrites on a reload.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use cpuherd_engine::cgroup::{CgroupPath, Layout};
use cpuherd_host::{Hotplug, Linux};
use cpuherd_node::{Host, Node};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::WatchFlags;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::folders::{ANY_CHANGE, Folders, is_counter};

const KEPT_IN_PODS: [&str; 3] = ["cpuset.", "cpu.max", "cpu.cfs_"];

#[derive(Clone, Copy, Debug, Default)]
#[expect(clippy::struct_excessive_bools, reason = "any of them can come together")]
pub struct Wakeup {
    pub exit: bool,
    pub hotplug: bool,
    pub cgroups: bool,
    pub settings: bool,
    /// SIGHUP.
    pub reload: bool,
    /// A reconciliation is due.
    pub sweep: bool,
}

#[derive(Debug)]
pub struct Watch {
    cgroups: Folders,
    /// The kubelet's, of which only cpusets and quotas are cpuherd's concern.
    pods: Folders,
    settings: Folders,
    /// Not every container may have one. The sweep then finds hotplug.
    uevents: Option<Hotplug>,
    /// One process of each workload. When it ends, so may the workload have.
    processes: Vec<OwnedFd>,
}

impl Watch {
    pub fn new() -> anyhow::Result<Self> {
        // Each workload takes a descriptor, and the usual soft limit is 1,024.
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
        let raised = rustix::process::Rlimit { current: limit.maximum, ..limit };
        let _ = rustix::process::setrlimit(rustix::process::Resource::Nofile, raised);
        Ok(Self {
            cgroups: Folders::new()?,
            pods: Folders::new()?,
            settings: Folders::new()?,
            uevents: Hotplug::listen(),
            processes: Vec::new(),
        })
    }

    /// Watches the files' folders, since editors and Kubernetes replace a file and do not write it.
    pub fn settings(&mut self, files: impl Iterator<Item = PathBuf>) {
        let flags = WatchFlags::CLOSE_WRITE | WatchFlags::MOVED_TO | WatchFlags::CREATE;
        let places: Vec<_> =
            files.flat_map(|file| [file.canonicalize().ok(), Some(file)]).collect();
        let folders = places
            .iter()
            .flatten()
            .filter_map(|place| place.ancestors().skip(1).find(|folder| folder.is_dir()));
        self.settings.replace(folders.map(|folder| (folder, flags)));
    }

    /// Watches what the node now manages. Returns whether it could have missed something meanwhile.
    pub fn follow(&mut self, node: &Node<Linux>) -> bool {
        let linux = node.host();
        let flags =
            |cgroup: &CgroupPath| if cgroup.is_outside() { WatchFlags::MODIFY } else { ANY_CHANGE };
        let top = node.ledger().kubepods();
        let (of_pods, managed): (Vec<_>, Vec<_>) =
            node.managed().partition(|cgroup| top.is_some_and(|top| cgroup.is_within(top)));
        let of_pods = of_pods.into_iter().flat_map(|cgroup| linux.cpu_folders(cgroup));
        let has_new_pod = self.pods.replace(of_pods.map(|folder| (folder, WatchFlags::MODIFY)));
        let managed = managed
            .into_iter()
            .flat_map(|cgroup| linux.folders(cgroup).map(|folder| (folder, flags(cgroup))));
        let root = CgroupPath::ROOT;
        let root = linux.folders(&root).map(|folder| (folder, WatchFlags::MODIFY));
        let state = (
            linux.state_dir().path().to_owned(),
            WatchFlags::CLOSE_WRITE | WatchFlags::MOVED_TO | WatchFlags::DELETE,
        );
        let thresholds = linux.thresholds(node.ledger()).into_iter().map(|one| (one, ANY_CHANGE));
        let folders = managed.chain(root).chain(thresholds).chain([state]);
        let mut has_blind_spot = self.cgroups.replace(folders) || has_new_pod;

        self.processes.clear();
        for pod in node
            .ledger()
            .allocations
            .commands
            .iter()
            .map(|workload| linux.platform().layout.pod(workload))
        {
            let first = [pod.join(Layout::PAUSE), pod.clone()]
                .iter()
                .find_map(|cgroup| linux.processes(cgroup).ok()?.pop_first());
            let pid = first.and_then(|pid| Pid::from_raw(pid.0.cast_signed()));
            match pid.map(|pid| pidfd_open(pid, PidfdFlags::empty())) {
                Some(Ok(process)) => self.processes.push(process),
                Some(Err(Errno::SRCH)) => has_blind_spot = true,
                // Either it has just ended, or its processes are in another PID namespace.
                None => has_blind_spot |= linux.is_populated(&pod) == Ok(false),
                // Linux before 5.3 has no pidfd. A `run` reports its own end, and the sweep the rest.
                Some(Err(_)) => {}
            }
        }
        has_blind_spot
    }

    /// Waits for an event, or until one of the `others` can be read.
    pub fn wait(&self, others: &[BorrowedFd<'_>], timeout: Duration) -> anyhow::Result<Wakeup> {
        let folders = [&self.cgroups, &self.pods, &self.settings].map(AsFd::as_fd);
        let others = folders.into_iter().chain(others.iter().copied());
        let sources = self
            .processes
            .iter()
            .map(AsFd::as_fd)
            .chain(self.uevents.iter().map(AsFd::as_fd))
            .chain(others);
        let mut sources: Vec<_> =
            sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)).collect();
        match poll(&mut sources, Some(&Timespec::try_from(timeout)?)) {
            Ok(0) | Err(Errno::INTR) => return Ok(Wakeup::default()),
            ready => ready?,
        };
        Ok(Wakeup {
            exit: sources[..self.processes.len()]
                .iter()
                .any(|process| !process.revents().is_empty()),
            hotplug: self.uevents.as_ref().is_some_and(Hotplug::has_happened),
            // A failed save leaves only a hidden file.
            cgroups: self.cgroups.has_changes(|name| !is_counter(name) && !name.starts_with('.'))
                | self
                    .pods
                    .has_changes(|name| KEPT_IN_PODS.iter().any(|kept| name.starts_with(kept))),
            settings: self.settings.has_changes(|_| true),
            ..Wakeup::default()
        })
    }
}
