//! Changes outside cpuherd's own cgroups: each is recorded before it is made, and undone later
//! unless someone else has set the same value meanwhile.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};

use cpuherd_model::{Driver, Enforcement, Resource, ResourceList, Settings};
use serde::{Deserialize, Serialize};

use super::tree::controllers_in_use;
use super::{CgroupPath, Controller, Inputs, Knob, Layout, Snapshot, Value, Version};
use crate::{Allocatable, Ledger};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Borrowed {
    pub cgroup: CgroupPath,
    pub knob: Knob,
    pub before: Value,
    /// `None` while it is being put back.
    pub wanted: Option<Value>,
    /// Each value of cpuherd's that the file may hold.
    pub written: Vec<Value>,
}

/// The outside cgroups that have to be observed for this ledger.
pub fn outside_cgroups(ledger: &Ledger, layout: &Layout) -> BTreeSet<CgroupPath> {
    let borrowed = ledger.borrowed.iter().map(|borrowed| borrowed.cgroup.clone());
    borrowed.chain(reserved_cgroups(&ledger.settings, layout)).collect()
}

/// The cgroups on which the settings enforce a reservation.
pub fn reserved_cgroups(settings: &Settings, layout: &Layout) -> impl Iterator<Item = CgroupPath> {
    settings.enforce.iter().filter_map(|&what| cgroup_of(what, settings, layout))
}

/// Enters in the ledger what is about to be changed, and strikes out what has been put back.
pub fn record_outside_changes(ledger: &mut Ledger, snapshot: &Snapshot, inputs: Inputs<'_>) {
    record_values(ledger, snapshot, inputs);
    if inputs.platform.version == Version::V2 {
        record_controllers(ledger, snapshot, inputs);
    }
}

fn record_values(ledger: &mut Ledger, snapshot: &Snapshot, inputs: Inputs<'_>) {
    let mut wanted = if inputs.in_use { reservations(ledger, inputs) } else { BTreeMap::new() };
    let current = |cgroup: &CgroupPath, knob: Knob| {
        snapshot
            .value(cgroup, knob)
            .cloned()
            .unwrap_or_else(|| knob.initial(inputs.platform.version))
    };
    ledger.borrowed.retain_mut(|borrowed| {
        let now = current(&borrowed.cgroup, borrowed.knob);
        borrowed.wanted = wanted.remove(&(borrowed.cgroup.clone(), borrowed.knob));
        let is_ours = borrowed.written.contains(&now);
        match &borrowed.wanted {
            Some(value) if *value == now => borrowed.written = vec![now],
            Some(value) if !borrowed.written.contains(value) => {
                borrowed.written.push(value.clone());
            }
            Some(_) => {}
            None => return is_ours && now != borrowed.before,
        }
        true
    });
    ledger.borrowed.extend(wanted.into_iter().map(|((cgroup, knob), value)| Borrowed {
        before: current(&cgroup, knob),
        cgroup,
        knob,
        wanted: Some(value.clone()),
        written: vec![value],
    }));
}

fn record_controllers(ledger: &mut Ledger, snapshot: &Snapshot, inputs: Inputs<'_>) {
    let Some(root) = snapshot.get(&CgroupPath::ROOT) else { return };
    let platform = inputs.platform;
    if inputs.in_use {
        let by_hand =
            controllers_in_use(platform, inputs.machine).into_iter().filter(|controller| {
                platform.driver() == Driver::Cgroupfs
                    || !controller.is_known_to_systemd(Version::V2)
            });
        ledger
            .enabled_controllers
            .extend(by_hand.filter(|controller| !root.subtree_control.contains(controller)));
    } else if snapshot.get(&platform.layout.top()).is_none() && ledger.owes_no_value() {
        // Until it is put back, a value of cpuherd's would pass for another user's.
        let is_ours = |controller: &Controller| {
            root.subtree_control.contains(controller)
                && !has_other_users(*controller, snapshot, inputs)
        };
        ledger.enabled_controllers.retain(is_ours);
    }
}

/// Taking a controller back would wipe whatever the root's other children have set with it.
fn has_other_users(controller: Controller, snapshot: &Snapshot, inputs: Inputs<'_>) -> bool {
    let usable = inputs.machine.usable_cpus();
    let root = CgroupPath::ROOT;
    snapshot.children(&root).any(|(path, child)| {
        // A cpuset that isolation gave back lists every CPU. Only systemd would miss that.
        let is_unit = inputs.platform.has_systemd && path.name().contains('.');
        let is_idle =
            |value: &Value| !is_unit && value.cpus().is_some_and(|all| usable.is_subset(all));
        let is_set = |(knob, value): (&Knob, &Value)| {
            knob.controller() == controller
                && *value != knob.initial(Version::V2)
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
fn reservations(ledger: &Ledger, inputs: Inputs<'_>) -> BTreeMap<(CgroupPath, Knob), Value> {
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
