//! Gives containers every CPU again, once the static policy is gone.

use cpuherd_model::Driver;

use super::{Repair, RepairChange, cpu};
use crate::case::Case;
use crate::causes::writers;
use crate::finding::one_line;

pub(super) fn clear(case: &Case, repair: &mut Repair) {
    let is_unified = case.node.cgroups.as_ref().is_some_and(|cgroups| cgroups.unified);
    for one in writers::stale_containers(case) {
        let Some(after) = writers::ceiling(case, one) else { continue };
        let container = one_line(one);
        let is_named = repair.moves.iter().any(|moved| moved.container == container);
        repair.moves.extend(one.pin.iter().filter(|_| !is_named).map(|it| cpu::unpinned(one, it)));
        let is_scope = is_unified && one.driver == Driver::Systemd && !one.stray;
        let scope = one.path.rsplit('/').next().filter(|_| is_scope);
        // From the top down, as cgroup v1 demands. systemd does not know of the inner one.
        for (cgroup, unit) in [(Some(one.cgroup), scope), (one.inner, None)] {
            let Some(cgroup) = cgroup else { continue };
            let before = cgroup.cpus.iter().filter(|it| !it.is_empty() && !after.is_subset(it));
            repair.changes.extend(before.map(|before| RepairChange::Cpuset {
                path: cgroup.cpuset_folder.join("cpuset.cpus"),
                container: container.clone(),
                unit: unit.map(str::to_owned),
                before: before.clone(),
                after: after.clone(),
            }));
        }
    }
}
