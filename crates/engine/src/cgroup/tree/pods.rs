//! The cpusets and quotas of the kubelet's cgroups. Only those that exist are in the tree.
//!
//! On v2 the pool is set on each QoS level, and on each pod outside them that has no pin. A pinned
//! pod is left open, and each cgroup in it names its own CPUs. On v1 every cpuset does.

use cpuherd_model::{Container, CpuSet, Resource};

use super::{Builder, Kind};
use crate::Grant;
use crate::cgroup::{CgroupPath, Knob, Snapshot, Value, Values, Version};
use crate::kubernetes::{
    ClusterPod, CurrentMode, Instance, Kubernetes, is_container, is_qos_cgroup, pinned_cpuset,
};

/// What is needed at every step down the kubelet's tree.
#[derive(Clone, Copy)]
struct Walk<'a> {
    record: &'a Kubernetes,
    snapshot: &'a Snapshot,
}

impl Walk<'_> {
    /// A runtime that gives containers no cgroups of their own runs them all in the sandbox's.
    fn is_pause(self, leaf: &CgroupPath, pod: &ClusterPod) -> bool {
        let has_cgroup =
            |id| self.snapshot.children(&pod.cgroup).any(|(one, _)| is_container(one.name(), id));
        is_container(leaf.name(), &pod.sandbox)
            && pod.running().any(|(_, one, _)| has_cgroup(&one.id))
    }

    fn is_lifted(self, cgroup: &CgroupPath) -> bool {
        self.snapshot.value(cgroup, Knob::Quota) == Some(&Value::Max)
    }
}

impl Builder<'_> {
    pub(super) fn pods(&mut self, snapshot: &Snapshot) {
        let Some(record) = &self.ledger.kubernetes else { return };
        let Some(top) = record.top.as_ref().filter(|top| snapshot.get(top).is_some()) else {
            return;
        };
        if record.current_mode == CurrentMode::Observe {
            return;
        }
        let walk = Walk { record, snapshot };
        self.add_found(walk, top, Kind::Foreign, self.open(), Values::new());
        for (child, _) in snapshot.children(top) {
            if !is_qos_cgroup(child.name()) {
                self.pod(walk, child, false);
                continue;
            }
            let holds_pool = record.is_enforcing() && !record.has_pin_within(child);
            let cpus = if holds_pool { self.inputs.shared_cpus.clone() } else { self.open() };
            self.add_found(walk, child, Kind::Foreign, cpus, Values::new());
            for (pod, _) in snapshot.children(child) {
                self.pod(walk, pod, holds_pool);
            }
        }
        self.nested(&record.nested);
    }

    fn open(&self) -> CpuSet {
        self.tree.all_cpus.clone()
    }

    /// The cpuset of a shared cgroup, given whether one above it holds the pool.
    fn shared(&self, is_covered: bool) -> CpuSet {
        let inherits = is_covered && self.platform.version == Version::V2;
        if inherits { self.open() } else { self.inputs.shared_cpus.clone() }
    }

    /// A v1 cgroup may exist in other hierarchies only. On v2 systemd brings the controller.
    fn add_found(
        &mut self,
        walk: Walk<'_>,
        path: &CgroupPath,
        kind: Kind,
        cpus: CpuSet,
        mut values: Values,
    ) {
        let can_be_set = walk.snapshot.cpus(path).is_some()
            || (self.platform.version == Version::V2 && kind == Kind::Foreign);
        values.extend((can_be_set && !cpus.is_empty()).then_some((Knob::Cpus, Value::Cpus(cpus))));
        self.add(path.clone(), kind, values);
    }

    fn pod(&mut self, walk: Walk<'_>, path: &CgroupPath, is_covered: bool) {
        let current_mode = walk.record.current_mode;
        let entry = walk.record.pods.iter().find(|pod| pod.cgroup == *path);
        let is_pinned = entry.is_some_and(ClusterPod::is_pinned);
        let holds_pool = current_mode == CurrentMode::Enforce && !is_pinned;
        let quota = entry.and_then(|pod| match (current_mode, is_pinned) {
            (CurrentMode::Enforce, true) => Some(Value::Max),
            (CurrentMode::HandOver, true) => None,
            _ if (is_pinned || pod.is_lifted) && walk.is_lifted(path) => pod_quota(pod),
            _ => None,
        });
        let cpus = if holds_pool { self.shared(is_covered) } else { self.open() };
        self.add_found(
            walk,
            path,
            Kind::Foreign,
            cpus,
            quota.map(|quota| (Knob::Quota, quota)).into_iter().collect(),
        );

        let reserved = &self.ledger.reserved_cpus;
        for (leaf, _) in walk.snapshot.children(path) {
            let tenant = entry.and_then(|pod| {
                Some((pod, pod.running().find(|(_, one, _)| is_container(leaf.name(), &one.id))?))
            });
            let pin = tenant.map(|(_, tenant)| tenant).filter(|(.., grant)| grant.is_exclusive());
            let cpus = match (current_mode, pin) {
                (CurrentMode::Enforce, Some((container, _, grant))) => {
                    pinned_cpuset(container, grant, self.inputs.shared_cpus)
                }
                // It only sleeps, and there it need not follow the pool.
                (CurrentMode::Enforce, None)
                    if !holds_pool
                        && entry.is_some_and(|pod| walk.is_pause(leaf, pod))
                        && !reserved.is_empty() =>
                {
                    reserved.clone()
                }
                (CurrentMode::Enforce, None) => self.shared(holds_pool),
                // It would spread over the pins until the kubelet got round to it.
                (CurrentMode::HandOver, None)
                    if walk.snapshot.cpus(leaf).is_some_and(|cpus| {
                        cpus.is_empty() || self.tree.all_cpus.is_subset(cpus)
                    }) =>
                {
                    self.shared(false)
                }
                (CurrentMode::HandOver | CurrentMode::Observe, _) => CpuSet::new(),
                (CurrentMode::Unpin, _) => self.open(),
            };
            let values = tenant.map(|(pod, tenant)| self.container_values(walk, leaf, pod, tenant));
            // The rebuilt filter lacks what a hook has injected. On v1 it denies all for a moment.
            let is_fragile = self.platform.version == Version::V1
                || tenant.is_some_and(|(_, (container, ..))| container.device().is_some());
            let kind = Kind::Container { is_fragile };
            self.add_found(walk, leaf, kind, cpus, values.unwrap_or_default());
        }
    }

    fn container_values(
        &self,
        walk: Walk<'_>,
        leaf: &CgroupPath,
        pod: &ClusterPod,
        (container, instance, grant): (&Container, &Instance, &Grant),
    ) -> Values {
        let current_mode = walk.record.current_mode;
        let quota = match (current_mode, grant.is_exclusive()) {
            (CurrentMode::Enforce, true) => Some(Value::Max),
            (CurrentMode::HandOver, true) => None,
            (_, is_pinned)
                if (is_pinned || instance.changed.contains(&Knob::Quota))
                    && walk.is_lifted(leaf) =>
            {
                pod.quota_of(container).map(|(quota, period)| Value::Bandwidth { quota, period })
            }
            _ => None,
        };
        let mems = if current_mode == CurrentMode::Enforce && !grant.mems.is_empty() {
            Some(&grant.mems)
        } else {
            (current_mode != CurrentMode::HandOver && instance.changed.contains(&Knob::Mems))
                .then_some(&self.tree.all_mems)
        };
        let values = [(Knob::Quota, quota), (Knob::Mems, mems.cloned().map(Value::Mems))];
        let has_file = |knob| walk.snapshot.value(leaf, knob).is_some();
        values
            .into_iter()
            .filter_map(|(knob, value)| Some((knob, value.filter(|_| has_file(knob))?)))
            .collect()
    }
}

/// What the kubelet gave the pod, or else what it would. A resize may have outgrown the first.
fn pod_quota(pod: &ClusterPod) -> Option<Value> {
    let needed = pod.pod.limit(&Resource::Cpu).zip(pod.period).map(|(limit, period)| {
        // It may have containers that have not been seen.
        let unseen = pod.requested.filter(|_| pod.quota.is_none()).unwrap_or_default();
        Value::Bandwidth { quota: limit.to_millis().max(unseen).to_quota(period), period }
    });
    let is_enough = |given: &Value| {
        let mut quotas = pod.running().filter_map(|(container, ..)| pod.quota_of(container));
        !quotas.any(|(quota, period)| given.is_below(&Value::Bandwidth { quota, period }))
    };
    pod.quota.clone().filter(is_enough).or(needed)
}
