//! Learns of a pinned container's end from the kernel. The runtime tells of it only once it has
//! cleared the container away, and the CPUs would stand idle meanwhile.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use cpuherd_cluster::nri::Container;
use cpuherd_engine::cgroup::CgroupPath;
use cpuherd_host::Linux;
use cpuherd_node::Host;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::{Plugin, Reconciler};

/// By the container's id. One that cannot be watched is left to the runtime.
#[derive(Debug, Default)]
pub struct Exits(BTreeMap<String, ExitWatch>);

/// A process that was in a container's cgroup. When it ends, so may the container have.
#[derive(Debug)]
struct ExitWatch {
    cgroup: CgroupPath,
    process: OwnedFd,
}

impl ExitWatch {
    fn find(linux: &Linux, pod: &CgroupPath, id: &str) -> Option<Self> {
        let cgroup = linux.container_cgroup(pod, id)?;
        let first = linux.processes(&cgroup).ok()?.pop_first()?;
        let process =
            pidfd_open(Pid::from_raw(first.0.cast_signed())?, PidfdFlags::empty()).ok()?;
        Some(Self { cgroup, process })
    }

    fn has_ended(&self) -> bool {
        let mut source = [PollFd::new(&self.process, PollFlags::IN)];
        poll(&mut source, Some(&Timespec::default())) == Ok(1)
    }
}

impl Exits {
    pub fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.0.values().map(|watch| watch.process.as_fd())
    }
}

impl Plugin {
    /// Watches just the pinned containers that run now.
    pub(super) fn watch_exits(&mut self, reconciler: &Reconciler) {
        let mut known = std::mem::take(&mut self.exits.0);
        for pod in Self::record(reconciler).pods.iter().filter(|_| Self::is_enforcing(reconciler)) {
            for (_, instance, grant) in pod.running() {
                let id = &instance.id;
                if grant.is_exclusive()
                    && self.pod_cache.container(id).is_some_and(Container::has_begun)
                {
                    let find = || ExitWatch::find(reconciler.node.host(), &pod.cgroup, id);
                    let watch = known.remove(id).or_else(find);
                    self.exits.0.extend(watch.map(|watch| (id.clone(), watch)));
                }
            }
        }
    }

    pub(super) fn notice_exits(&mut self, reconciler: &mut Reconciler) {
        let ended: Vec<_> = self.exits.0.extract_if(.., |_, watch| watch.has_ended()).collect();
        for (id, watch) in ended {
            if reconciler.node.host().is_populated(&watch.cgroup) == Ok(false) {
                self.end_container(id, reconciler);
            }
        }
    }
}
