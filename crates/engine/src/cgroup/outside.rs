//! The overrides of reserved cgroups' limits, and of the root's controllers.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};

use cpuherd_model::{Driver, Enforcement, Resource, ResourceList, Settings};

use super::tree::controllers_in_use;
use super::{CgroupPath, CgroupVersion, Controller, Knob, Layout, Snapshot, TreeInputs, Value};
use crate::{Allocatable, Ledger, Override, Target};

/// The outside cgroups that have to be observed for this ledger.
pub fn outside_cgroups(ledger: &Ledger, layout: &Layout) -> BTreeSet<CgroupPath> {
    let overridden = ledger.overrides.of_cgroups().map(|(cgroup, ..)| cgroup.clone());
    overridden.chain(reserved_cgroups(&ledger.settings, layout)).collect()
}

/// The cgroups on which the settings enforce a reservation.
pub fn reserved_cgroups(settings: &Settings, layout: &Layout) -> impl Iterator<Item = CgroupPath> {
    settings.enforce.iter().filter_map(|&what| cgroup_of(what, settings, layout))
}

/// Enters in the ledger what is about to be changed, and drops what has been restored.
pub fn record_outside_changes(ledger: &mut Ledger, snapshot: &Snapshot, inputs: TreeInputs<'_>) {
    record_values(ledger, snapshot, inputs);
    if inputs.platform.version == CgroupVersion::V2 {
        record_controllers(ledger, snapshot, inputs);
    }
}

fn record_values(ledger: &mut Ledger, snapshot: &Snapshot, inputs: TreeInputs<'_>) {
    let mut wanted = if inputs.in_use { reservations(ledger, inputs) } else { BTreeMap::new() };
    let current = |cgroup: &CgroupPath, knob: Knob| {
        snapshot
            .value(cgroup, knob)
            .cloned()
            .unwrap_or_else(|| knob.initial(inputs.platform.version))
    };
    ledger.overrides.values.retain_mut(|entry| {
        let Target::Cgroup(cgroup, knob) = &entry.target else { return true };
        let (now, wanted) = (current(cgroup, *knob), wanted.remove(&(cgroup.clone(), *knob)));
        let is_kept = wanted.is_some() || entry.is_own_change(&now);
        entry.want(wanted.unwrap_or_else(|| entry.original.clone()), &now);
        is_kept
    });
    for ((cgroup, knob), wanted) in wanted {
        let original = current(&cgroup, knob);
        let entry = Override::new(Target::Cgroup(cgroup, knob), original);
        ledger.overrides.insert(Override { wanted, ..entry });
    }
}

fn record_controllers(ledger: &mut Ledger, snapshot: &Snapshot, inputs: TreeInputs<'_>) {
    let Some(root) = snapshot.get(&CgroupPath::ROOT) else { return };
    let platform = inputs.platform;
    if inputs.in_use {
        let by_hand =
            controllers_in_use(platform, inputs.machine).into_iter().filter(|controller| {
                platform.driver() == Driver::Cgroupfs
                    || !controller.is_known_to_systemd(CgroupVersion::V2)
            });
        for controller in by_hand.filter(|one| !root.subtree_control.contains(one)) {
            ledger.overrides.insert(Override::of_controller(controller));
        }
    } else if snapshot.get(&platform.layout.top()).is_none() && ledger.overrides.host_is_restored()
    {
        // Until it is restored, a value of cpuherd's would pass for another user's.
        ledger.overrides.values.retain(|entry| {
            let Target::Controller(controller) = entry.target else { return true };
            root.subtree_control.contains(&controller)
                && !has_other_users(controller, snapshot, inputs)
        });
    }
}

/// Taking a controller back would wipe whatever the root's other children have set with it.
fn has_other_users(controller: Controller, snapshot: &Snapshot, inputs: TreeInputs<'_>) -> bool {
    let usable = inputs.machine.usable_cpus();
    let root = CgroupPath::ROOT;
    snapshot.children(&root).any(|(path, child)| {
        // A cpuset that isolation gave back lists every CPU. Only systemd would miss that.
        let is_unit = inputs.platform.has_systemd && path.name().contains('.');
        let is_idle =
            |value: &Value| !is_unit && value.cpus().is_some_and(|all| usable.is_subset(all));
        let is_set = |(knob, value): (&Knob, &Value)| {
            knob.controller() == controller
                && *value != knob.initial(CgroupVersion::V2)
                && !is_idle(value)
        };
        child.subtree_control.contains(&controller) || child.values.iter().any(is_set)
    })
}

fn cgroup_of(what: Enforcement, settings: &Settings, layout: &Layout) -> Option<CgroupPath> {
    let setting = match what {
        Enforcement::Pods => &None,
        Enforcement::SystemReserved | Enforcement::SystemReservedCompressible => {
            &settings.system_reserved_cgroup
        }
        Enforcement::KubeReserved | Enforcement::KubeReservedCompressible => {
            &settings.kube_reserved_cgroup
        }
    };
    layout.reserved(setting.as_deref()?)
}

/// The limits that `enforceNodeAllocatable` puts on the reserved cgroups.
fn reservations(ledger: &Ledger, inputs: TreeInputs<'_>) -> BTreeMap<(CgroupPath, Knob), Value> {
    let platform = inputs.platform;
    let node = LazyCell::new(|| Allocatable::new(inputs.machine, &ledger.settings));
    let mut values = BTreeMap::new();
    for &what in &ledger.settings.enforce {
        let (reserved, compressible_only): (&ResourceList, _) = match what {
            Enforcement::Pods => continue,
            Enforcement::SystemReserved => (&node.system_reserved, false),
            Enforcement::SystemReservedCompressible => (&node.system_reserved, true),
            Enforcement::KubeReserved => (&node.kube_reserved, false),
            Enforcement::KubeReservedCompressible => (&node.kube_reserved, true),
        };
        let Some(cgroup) = cgroup_of(what, &ledger.settings, &platform.layout) else { continue };
        for (resource, amount) in reserved.iter().filter(|(_, amount)| !amount.is_zero()) {
            let (knob, value) = match resource {
                Resource::Cpu => (Knob::Weight, platform.weight(amount.to_millis().to_shares())),
                _ if compressible_only => continue,
                Resource::Memory => (Knob::Memory, platform.pages(Some(amount.to_bytes()))),
                Resource::Pid => (Knob::Pids, platform.tasks(Some(amount.to_count()))),
                _ => continue,
            };
            if platform.supports(knob) {
                values.insert((cgroup.clone(), knob), value);
            }
        }
    }
    values
}
