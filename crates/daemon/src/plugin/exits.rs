//! Learns of a pinned container's end from the kernel. The runtime tells of it only once it has
//! cleared the container away, and the CPUs would stand idle meanwhile.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use cpuherd_engine::cgroup::CgroupPath;
use cpuherd_host::Linux;
use cpuherd_model::ContainerId;
use cpuherd_node::Host;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

/// A container that cannot be watched is left to the runtime.
#[derive(Debug, Default)]
pub struct Exits(BTreeMap<ContainerId, ExitWatch>);

/// A process that was in a container's cgroup. When it ends, so may the container have.
#[derive(Debug)]
struct ExitWatch {
    cgroup: CgroupPath,
    process: OwnedFd,
}

impl ExitWatch {
    fn find(linux: &Linux, pod: &CgroupPath, id: &ContainerId) -> Option<Self> {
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

    /// Watches just these containers, each given with its pod's cgroup.
    pub fn watch<'a>(
        &mut self,
        containers: impl Iterator<Item = (&'a ContainerId, &'a CgroupPath)>,
        linux: &Linux,
    ) {
        let mut known = std::mem::take(&mut self.0);
        for (id, pod) in containers {
            let watch = known.remove(id).or_else(|| ExitWatch::find(linux, pod, id));
            self.0.extend(watch.map(|watch| (id.clone(), watch)));
        }
    }

    pub fn take_ended(&mut self, linux: &Linux) -> Vec<ContainerId> {
        let exited = self.0.extract_if(.., |_, watch| watch.has_ended());
        let is_empty = |watch: &ExitWatch| linux.is_populated(&watch.cgroup) == Ok(false);
        exited.filter(|(_, watch)| is_empty(watch)).map(|(id, _)| id).collect()
    }
}
