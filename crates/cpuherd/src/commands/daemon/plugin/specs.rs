//! What the runtime's own record of a container, its spec, should say.
//!
//! The runtime writes the spec to the cgroup at the start and at every update, and tells it to
//! systemd. So a spec names CPUs only where they do not change with the pool: an exclusive pin.

use cpuherd_cluster::nri::{self, Change, Quota};
use cpuherd_engine::Grant;
use cpuherd_engine::kubernetes::{ClusterPod, Kubernetes, is_mixed, pinned_cpuset};
use cpuherd_model::{Container, CpuSet, NodeSet};

/// The node, as far as specs depend on it.
#[derive(Clone, Copy)]
pub struct Specs<'a> {
    pub record: &'a Kubernetes,
    pub shared_cpus: &'a CpuSet,
    pub all_mems: &'a NodeSet,
    /// Whether a container that lists every CPU gets only its parent's, as on cgroup v2.
    pub inherits: bool,
}

type Tenant<'a> = (&'a ClusterPod, &'a Container, &'a Grant);

impl<'a> Specs<'a> {
    fn tenant(self, id: &str) -> Option<Tenant<'a>> {
        self.record.pods.iter().find_map(|pod| {
            let (container, _, grant) = pod.running().find(|(_, instance, _)| instance.id == id)?;
            Some((pod, container, grant))
        })
    }

    /// The CPUs that a pinned container may use.
    pub fn pinned_cpus(self, id: &str) -> Option<CpuSet> {
        let (_, container, grant) = self.tenant(id).filter(|(.., grant)| grant.is_exclusive())?;
        Some(pinned_cpuset(container, grant, self.shared_cpus))
    }

    pub fn at_creation(self, id: &str) -> Change {
        let Some((_, container, grant)) = self.tenant(id) else { return Change::default() };
        let mut change = Change { mems: grant.mems.clone(), ..Change::default() };
        if grant.is_exclusive() {
            change.quota = Some(Quota::Lifted);
            change.env.push(("CPUHERD_EXCLUSIVE_CPUS".to_owned(), grant.cpus.to_string()));
            if is_mixed(container, grant) {
                change.env.push(("CPUHERD_SHARED_CPUS".to_owned(), self.shared_cpus.to_string()));
            } else {
                change.cpus = grant.cpus.clone();
            }
        }
        change
    }

    /// What must go along with an update, so that it undoes nothing. The kubelet's quota is let
    /// through and lifted afterwards, since the pod's status takes its new limit from there.
    pub fn at_update(self, container: &nri::Container) -> Change {
        let mut change = Change { quota: None, ..self.correction(container) };
        let listed = &container.resources.cpus;
        if change.cpus.is_empty() && !listed.is_empty() && !self.may_list_all(container) {
            let cpus = self.pinned_cpus(&container.id).unwrap_or_else(|| self.shared_cpus.clone());
            change.cpus = if cpus == *listed { CpuSet::new() } else { cpus };
        }
        change
    }

    /// Whether the container is in a pod that confines it to the pool.
    fn may_list_all(self, container: &nri::Container) -> bool {
        self.inherits && self.tenant(&container.id).is_none_or(|(pod, ..)| !pod.is_pinned())
    }

    /// What is wrong with a spec, while pods are being pinned.
    pub fn correction(self, container: &nri::Container) -> Change {
        let (has, wanted) = (&container.resources, self.at_creation(&container.id));
        if wanted.quota.is_none() && wanted.mems.is_empty() {
            let unpinned = self.undoing(container);
            return Change {
                cpus: if self.may_list_all(container) { unpinned.cpus } else { CpuSet::new() },
                ..unpinned
            };
        }
        Change {
            cpus: if wanted.cpus == has.cpus { CpuSet::new() } else { wanted.cpus },
            mems: if wanted.mems == has.mems { NodeSet::new() } else { wanted.mems },
            quota: wanted.quota.filter(|_| has.quota.is_some()),
            env: Vec::new(),
        }
    }

    /// What is wrong with a spec, once pods are not to be pinned. An empty set means no change, so
    /// a spec is cleared by naming everything.
    pub fn undoing(self, container: &nri::Container) -> Change {
        let (has, tenant) = (&container.resources, self.tenant(&container.id));
        let is_narrow = !has.cpus.is_empty() && !self.record.all_cpus.is_subset(&has.cpus);
        let had_mems =
            tenant.is_some_and(|(.., grant)| !grant.mems.is_empty()) && !has.mems.is_empty();
        let quota = tenant.and_then(|(pod, container, _)| pod.quota_of(container));
        Change {
            cpus: if is_narrow { self.record.all_cpus.clone() } else { CpuSet::new() },
            mems: if had_mems && has.mems != *self.all_mems {
                self.all_mems.clone()
            } else {
                NodeSet::new()
            },
            quota: quota.filter(|_| has.quota.is_none()).map(|(quota, _)| Quota::PerPeriod(quota)),
            env: Vec::new(),
        }
    }
}

/// The spec of `container`, once the runtime has made `change`.
pub fn apply(container: &mut nri::Container, change: &Change) {
    let has = &mut container.resources;
    if !change.cpus.is_empty() {
        has.cpus = change.cpus.clone();
    }
    if !change.mems.is_empty() {
        has.mems = change.mems.clone();
    }
    match change.quota {
        Some(Quota::Lifted) => has.quota = None,
        Some(Quota::PerPeriod(quota)) => has.quota = Some(quota),
        None => {}
    }
}
