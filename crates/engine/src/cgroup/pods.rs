//! What is changed in the kubelet's cgroups: recorded before it is made, and struck out once it
//! has been put back.

use super::tree::all_mems;
use super::{Action, Inputs, Knob, Snapshot, Step, Value, Version};
use crate::Ledger;
use crate::kubernetes::{CurrentMode, is_container};

pub fn record_pod_changes(ledger: &mut Ledger, snapshot: &Snapshot, inputs: Inputs<'_>) {
    let Some(record) = ledger.kubernetes.as_mut().filter(|record| record.is_enforcing()) else {
        return;
    };
    let all_mems = all_mems(inputs.machine);
    for pod in &mut record.pods {
        let limit =
            |cgroup| snapshot.value(cgroup, Knob::Quota).filter(|&quota| *quota != Value::Max);
        // An in-place resize sets the quota again, and that is then the one to put back.
        let found = limit(&pod.cgroup);
        pod.is_lifted = pod.is_pinned() || (pod.is_lifted && found.is_none());
        pod.quota = found.cloned().or(pod.quota.take());

        for (name, instance) in &mut pod.instances {
            let mut leaves = snapshot.children(&pod.cgroup);
            let leaf = leaves.find(|(leaf, _)| is_container(leaf.name(), &instance.id));
            let Some(((leaf, _), grant)) = leaf.zip(pod.grants.get(name)) else { continue };
            let mems = snapshot.value(leaf, Knob::Mems).and_then(Value::mems);
            let states = [
                (Knob::Quota, grant.is_exclusive(), limit(leaf).is_some()),
                (
                    Knob::Mems,
                    !grant.mems.is_empty(),
                    mems.is_none_or(|mems| mems.is_empty() || *mems == all_mems),
                ),
            ];
            for (knob, is_wanted, is_back) in states {
                if is_wanted {
                    instance.changed.insert(knob);
                } else if is_back {
                    instance.changed.remove(&knob);
                }
            }
        }
    }
}

/// Notes what is done, given the `steps` that remain.
pub fn record_pod_progress(ledger: &mut Ledger, steps: &[Step], version: Version) {
    let Some(record) = &mut ledger.kubernetes else { return };
    let top = record.top.as_ref();
    let mut left = steps.iter().filter(|step| top.is_some_and(|top| step.cgroup.is_within(top)));
    if record.is_enforcing() {
        let is_cpuset = |step: &Step| matches!(step.action, Action::Set { knob: Knob::Cpus, .. });
        let has_open_level =
            record.pods.iter().any(|pod| pod.is_pinned() && pod.cgroup.parent().as_ref() != top);
        record.inherits = version == Version::V2
            && top.is_some()
            && !has_open_level
            && (record.inherits || !left.any(is_cpuset));
    } else if record.current_mode != CurrentMode::Observe && left.next().is_none() {
        let is_kept = record.current_mode == CurrentMode::HandOver;
        record.current_mode = CurrentMode::Observe;
        record.nested.clear();
        for pod in &mut record.pods {
            pod.is_lifted = false;
            for instance in pod.instances.values_mut() {
                instance.changed.clear();
                instance.is_adopted = is_kept;
            }
        }
    }
}
