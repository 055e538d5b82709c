//! What the runtime's own record of a container, its spec, should say.
//!
//! The runtime writes the spec to the cgroup at the start and at every update, and tells it to
//! systemd. So a spec names CPUs only where they do not change with the pool: an exclusive pin.

use std::collections::BTreeMap;

use cpuherd_cluster::nri::{self, Change, Quota};
use cpuherd_engine::Grant;
use cpuherd_engine::cgroup::Version;
use cpuherd_engine::kubernetes::{ClusterPod, Kubernetes, is_mixed, pinned_cpuset};
use cpuherd_model::{Container, CpuSet, NodeSet};

/// The node, as far as specs depend on it.
pub struct Specs<'a> {
    /// The running containers that are in the ledger, by id.
    tenants: BTreeMap<&'a str, Tenant<'a>>,
    all_cpus: &'a CpuSet,
    shared_cpus: &'a CpuSet,
    all_mems: &'a NodeSet,
    /// Whether a container that lists every CPU gets only its parent's, as on cgroup v2.
    inherits: bool,
}

type Tenant<'a> = (&'a ClusterPod, &'a Container, &'a Grant);

impl<'a> Specs<'a> {
    pub fn new(
        record: &'a Kubernetes,
        shared_cpus: &'a CpuSet,
        all_mems: &'a NodeSet,
        version: Version,
    ) -> Self {
        let tenants = record.pods.iter().flat_map(|pod| {
            pod.running().map(move |(container, run, grant)| (&*run.id, (pod, container, grant)))
        });
        let (all_cpus, inherits) = (&record.all_cpus, version == Version::V2);
        Self { tenants: tenants.collect(), all_cpus, shared_cpus, all_mems, inherits }
    }

    /// The ids of the containers that are in the ledger. The spec of any other can be wrong only
    /// by naming CPUs.
    pub fn tenants(&self) -> impl Iterator<Item = &'a str> {
        self.tenants.keys().copied()
    }

    fn tenant(&self, id: &str) -> Option<Tenant<'a>> {
        self.tenants.get(id).copied()
    }

    /// The CPUs that a pinned container may use.
    pub fn pinned_cpus(&self, id: &str) -> Option<CpuSet> {
        let (_, container, grant) = self.tenant(id).filter(|(.., grant)| grant.is_exclusive())?;
        Some(pinned_cpuset(container, grant, self.shared_cpus))
    }

    pub fn at_creation(&self, id: &str) -> Change {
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
    pub fn at_update(&self, container: &nri::Container) -> Change {
        let mut change = Change { quota: None, ..self.correction(container) };
        let listed = &container.resources.cpus;
        if change.cpus.is_empty() && !listed.is_empty() && !self.may_list_all(container) {
            let cpus = self.pinned_cpus(&container.id).unwrap_or_else(|| self.shared_cpus.clone());
            change.cpus = if cpus == *listed { CpuSet::new() } else { cpus };
        }
        change
    }

    /// Whether the container is in a pod that confines it to the pool.
    fn may_list_all(&self, container: &nri::Container) -> bool {
        self.inherits && self.tenant(&container.id).is_none_or(|(pod, ..)| !pod.is_pinned())
    }

    /// What is wrong with a spec, while pods are being pinned.
    pub fn correction(&self, container: &nri::Container) -> Change {
        let (has, wanted) = (&container.resources, self.at_creation(&container.id));
        let mems = if wanted.mems == has.mems { NodeSet::new() } else { wanted.mems.clone() };
        if wanted.quota.is_none() {
            let unpinned = self.undoing(container);
            return Change {
                cpus: if self.may_list_all(container) { unpinned.cpus } else { CpuSet::new() },
                mems: if wanted.mems.is_empty() { unpinned.mems } else { mems },
                ..unpinned
            };
        }
        Change {
            cpus: if wanted.cpus == has.cpus { CpuSet::new() } else { wanted.cpus },
            mems,
            quota: wanted.quota.filter(|_| has.quota.is_some()),
            env: Vec::new(),
        }
    }

    /// What is wrong with a spec, once pods are not to be pinned. An empty set means no change, so
    /// a spec is cleared by naming everything.
    pub fn undoing(&self, container: &nri::Container) -> Change {
        let (has, tenant) = (&container.resources, self.tenant(&container.id));
        let is_narrow = !has.cpus.is_empty() && !self.all_cpus.is_subset(&has.cpus);
        let bound = tenant.filter(|(.., grant)| !grant.mems.is_empty() && !has.mems.is_empty());
        let instance = bound.and_then(|(pod, container, _)| pod.instances.get(&container.name));
        let mems = instance.map(|instance| instance.original_mems(self.all_mems));
        let quota = tenant.and_then(|(pod, container, _)| pod.quota_of(container));
        Change {
            cpus: if is_narrow { self.all_cpus.clone() } else { CpuSet::new() },
            mems: mems.filter(|&mems| *mems != has.mems).cloned().unwrap_or_default(),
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

#[cfg(test)]
mod tests {
    use cpuherd_cluster::nri::{Resources, Sandbox};
    use cpuherd_engine::Ledger;
    use cpuherd_engine::cgroup::Snapshot;
    use cpuherd_engine::kubernetes::{CurrentMode, PodEvent};
    use cpuherd_fixtures::Hardware;
    use cpuherd_model::{Bytes, Micros, Shares};

    use super::super::pod_info::pod_info;
    use super::*;

    #[test]
    fn an_update_takes_no_container_off_its_cpus() {
        let resources = Resources {
            shares: Some(Shares(1024)),
            memory: Some(Bytes(1 << 30)),
            ..Resources::default()
        };
        let mut container = nri::Container { id: "a".into(), resources, ..Default::default() };
        let sandbox = Sandbox { cgroup_parent: "/kubepods/pod1".into(), ..Sandbox::default() };
        let record = Kubernetes { current_mode: CurrentMode::Enforce, ..Kubernetes::default() };
        let mut ledger = Ledger { kubernetes: Some(record), ..Ledger::default() };
        let pod_event = PodEvent::Starting(pod_info(&sandbox, &[&container]).unwrap());
        ledger
            .handle_pod_event(&pod_event, &Hardware::default().build(), &Snapshot::default())
            .unwrap();
        let (record, pool, mems) = (ledger.kubernetes.unwrap(), CpuSet::new(), NodeSet::new());
        let specs = Specs::new(&record, &pool, &mems, Version::V2);
        apply(&mut container, &specs.at_creation("a"));
        let pin = container.resources.cpus.clone();
        assert_eq!(pin.len(), 1);

        let new_limit = Resources { quota: Some(Micros(100_000)), ..Resources::default() };
        let other_cpus = Resources { cpus: "0-3".parse().unwrap(), ..Resources::default() };
        let cases = [("a new limit", new_limit, CpuSet::new()), ("other CPUs", other_cpus, pin)];
        for (why, new, cpus) in cases {
            container.resources.update(&new);
            assert_eq!(specs.at_update(&container), Change { cpus, ..Change::default() }, "{why}");
        }
    }
}
