//! Cpusets that a container made below its own, on cgroup v1.
//!
//! There a parent cannot let go of a CPU that a child lists, and a child never gains one by
//! itself. So each child is fitted to its parent, and what its owner asked for is remembered,
//! to be given back when the parent grows again. On v2 the kernel does all this.

use std::collections::BTreeMap;

use cpuherd_model::{CpuSet, Id, IdSet, NodeSet};
use serde::{Deserialize, Serialize};

use super::tree::all_mems;
use super::{CgroupPath, CgroupVersion, Knob, Snapshot, Tree, TreeInputs, Value};
use crate::Ledger;
use crate::kubernetes::{PodCgroup, is_qos_cgroup};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nested {
    /// What its owner set. `None` if that was all of its parent, which it then follows.
    pub asked: Option<CpuSet>,
    /// What it had before the change to `given` began.
    pub before: CpuSet,
    pub given: CpuSet,
    pub mems: NodeSet,
}

impl Nested {
    /// Whether `now` can be cpuherd's doing, or hotplug's, and so was not set by its owner.
    fn explains(&self, now: &CpuSet, online: &CpuSet) -> bool {
        let throughout = &(&self.before & &self.given) & online;
        now.is_subset(&(&self.before | &self.given))
            && (now.is_empty() || throughout.is_subset(now))
    }
}

/// Decides what each nested cpuset gets, and enters that in the ledger.
pub fn record_nested_cpusets(ledger: &mut Ledger, snapshot: &Snapshot, inputs: TreeInputs<'_>) {
    if inputs.platform.version == CgroupVersion::V2 {
        return;
    }
    let online = inputs.machine.usable_cpus();
    let all_mems = all_mems(inputs.machine);
    for workload in &mut ledger.allocations.commands {
        let leaves = workload.running().map(|(container, grant)| {
            let cpus = if grant.is_exclusive() { &grant.cpus } else { inputs.shared_cpus };
            let mems = Some(workload.mems_of(container, grant)).filter(|mems| !mems.is_empty());
            (inputs.platform.layout.container(workload, container), cpus, mems.unwrap_or(&all_mems))
        });
        workload.owner.nested = fitted(&workload.owner.nested, leaves, snapshot, &online);
    }
    if ledger.kubernetes.is_some() {
        let tree = Tree::new(ledger, snapshot, inputs);
        let leaves = tree.paths().filter(|path| is_in_a_pod(path)).filter_map(|path| {
            let mems = tree.value(path, Knob::Mems).or(snapshot.value(path, Knob::Mems));
            Some((path.clone(), tree.value(path, Knob::Cpus)?.cpus()?, mems?.mems()?))
        });
        let record = ledger.kubernetes.get_or_insert_default();
        record.nested = fitted(&record.nested, leaves, snapshot, &online);
    }
}

/// Whether a cgroup is directly in a pod of the kubelet's.
fn is_in_a_pod(path: &CgroupPath) -> bool {
    let pod = path.parent().filter(CgroupPath::is_outside);
    pod.is_some_and(|pod| !is_qos_cgroup(pod.name()) && PodCgroup::new(pod.as_str()).is_some())
}

/// What is below each of `leaves`, fitted to the CPUs and nodes that the leaf is to have.
fn fitted<'a>(
    known: &BTreeMap<CgroupPath, Nested>,
    leaves: impl IntoIterator<Item = (CgroupPath, &'a CpuSet, &'a NodeSet)>,
    snapshot: &Snapshot,
    online: &CpuSet,
) -> BTreeMap<CgroupPath, Nested> {
    let mut nested = BTreeMap::<CgroupPath, Nested>::new();
    for (leaf, leaf_cpus, leaf_mems) in leaves {
        for (path, observed) in snapshot.below(&leaf) {
            let cpus = observed.values.get(&Knob::Cpus).and_then(Value::cpus);
            let mems = observed.values.get(&Knob::Mems).and_then(Value::mems);
            let (Some(cpus), Some(mems), Some(parent)) = (cpus, mems, path.parent()) else {
                continue;
            };
            let asked = match known.get(path) {
                Some(known) if known.explains(cpus, online) => known.asked.clone(),
                _ if cpus.is_empty() && mems.is_empty() => continue, // not yet set up
                // It runs nothing, but its memory nodes still bind its parent.
                _ if cpus.is_empty() => Some(CpuSet::new()),
                _ => (snapshot.cpus(&parent) != Some(cpus)).then(|| cpus.clone()),
            };
            let (room, room_mems) = nested
                .get(&parent)
                .map_or((leaf_cpus, leaf_mems), |above| (&above.given, &above.mems));
            let given = within(asked.as_ref().unwrap_or(room), room);
            // A copy of its parent's nodes must not stay bound when the parent's binding is lifted.
            let follows = snapshot.value(&parent, Knob::Mems).and_then(Value::mems) == Some(mems);
            let mems =
                within(if follows && !mems.is_empty() { room_mems } else { mems }, room_mems);
            nested.insert(path.clone(), Nested { asked, before: cpus.clone(), given, mems });
        }
    }
    nested
}

/// As v2 would have it: the part of `asked` that fits, or all the room if none does. An empty
/// set stays empty.
fn within<T: Id>(asked: &IdSet<T>, room: &IdSet<T>) -> IdSet<T> {
    if !asked.is_empty() && asked.is_disjoint(room) { room.clone() } else { asked & room }
}
