//! What is audited: some CPUs, and whoever is meant to have them alone.

use cpuherd_doctor::container_id;
use cpuherd_model::{CpuSet, Isolation};

use crate::sample::{Process, ThreadKind};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subject {
    /// No two are the same.
    pub name: String,
    pub cpus: CpuSet,
    pub members: Members,
    pub manager: Manager,
    /// What it has been promised.
    pub isolation: Isolation,
    /// It has no CPUs of its own, and `cpus` are those that it may use.
    pub is_shared: bool,
}

/// Which processes belong on a subject's CPUs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Members {
    /// Those in this cgroup or below it.
    Cgroup(String),
    /// Those that have a thread which may run nowhere else, as after `taskset`.
    Confined,
}

/// Who gave a subject its CPUs, which decides what can be done about noise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manager {
    /// `cpuherd run`.
    Run,
    /// `cpuherd pin`.
    Pin,
    /// `cpuherd daemon --nri`.
    Plugin,
    Kubelet,
    Nobody,
}

impl Subject {
    /// One that has only been promised that no other workload runs there.
    pub fn new(name: String, cpus: CpuSet, members: Members, manager: Manager) -> Self {
        Self { name, cpus, members, manager, isolation: Isolation::Workloads, is_shared: false }
    }

    pub fn shared(name: String, cpus: CpuSet, cgroup: String, manager: Manager) -> Self {
        Self { is_shared: true, ..Self::new(name, cpus, Members::Cgroup(cgroup), manager) }
    }

    pub fn cgroup(&self) -> Option<&str> {
        if let Members::Cgroup(cgroup) = &self.members { Some(cgroup) } else { None }
    }

    pub fn owns(&self, process: &Process) -> bool {
        let of = &process.cgroups;
        match &self.members {
            Members::Cgroup(_) => {
                [&of.cpuset, &of.unit, &of.cpu].into_iter().any(|one| self.top_of(one).is_some())
            }
            Members::Confined => process.threads.iter().any(|thread| {
                thread.kind == ThreadKind::User && thread.allowed.is_subset(&self.cpus)
            }),
        }
    }

    /// The subject's own cgroup, as it is spelled in `cgroup`, if that is it or is below it.
    pub fn top_of<'a>(&self, cgroup: &'a str) -> Option<&'a str> {
        let Members::Cgroup(own) = &self.members else { return None };
        // From inside a cgroup namespace the way to a container reads otherwise. Its name does not.
        let name = own.rsplit('/').next().filter(|name| container_id(name).is_some());
        let end = match name {
            Some(name) => cgroup.find(name)? + name.len(),
            None => cgroup.starts_with(own).then_some(own.len())?,
        };
        let (top, below) = cgroup.split_at(end);
        (below.is_empty() || below.starts_with('/')).then_some(top)
    }
}
