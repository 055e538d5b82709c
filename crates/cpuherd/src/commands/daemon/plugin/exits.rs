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

use super::{Keeper, Plugin};

/// By the container's id. One that cannot be watched is left to the runtime.
#[derive(Debug, Default)]
pub struct Exits(BTreeMap<String, Witness>);

/// A process that was in a container's cgroup. When it ends, so may the container have.
#[derive(Debug)]
struct Witness {
    cgroup: CgroupPath,
    process: OwnedFd,
}

impl Witness {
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
        self.0.values().map(|witness| witness.process.as_fd())
    }
}

impl Plugin {
    /// Watches just the pinned containers that run now.
    pub(super) fn watch_exits(&mut self, keeper: &Keeper) {
        let mut known = std::mem::take(&mut self.exits.0);
        for pod in Self::record(keeper).pods.iter().filter(|_| Self::is_enforcing(keeper)) {
            for (_, instance, grant) in pod.running() {
                let id = &instance.id;
                if grant.is_exclusive()
                    && self.roster.container(id).is_some_and(Container::has_begun)
                {
                    let find = || Witness::find(keeper.node.host(), &pod.cgroup, id);
                    let witness = known.remove(id).or_else(find);
                    self.exits.0.extend(witness.map(|witness| (id.clone(), witness)));
                }
            }
        }
    }

    pub(super) fn notice_exits(&mut self, keeper: &mut Keeper) {
        let ended: Vec<_> = self.exits.0.extract_if(.., |_, witness| witness.has_ended()).collect();
        for (id, witness) in ended {
            if keeper.node.host().is_populated(&witness.cgroup) == Ok(false) {
                self.end_container(id, keeper);
            }
        }
    }
}
