//! Format 1 of the state file, and of its copy on the lock.
//!
//! A `run` or a pin's watcher outlives an upgrade, and then reads and writes these files with the
//! code of its own release. So a field may be added with a default, but never renamed or removed.

mod allocations;
mod overrides;
mod pods;
mod settings;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use cpuherd_engine::cgroup::Controller;
use cpuherd_engine::{self as engine, Allocations, Override, Overrides};
use cpuherd_model::{
    self as model, CoreId, CoreType, CpuId, CpuSet, Driver, Isolation, L3Id, NodeId, SocketId,
};
use serde::{Deserialize, Serialize};

use self::allocations::{Adopted, PinnedUnit, Workload};
use self::overrides::{AsFound, CgroupOverride, MaskOverride};
use self::pods::Kubernetes;
use self::settings::Settings;
use super::stored::{Stored, is_default, stored_struct};

pub const FORMAT: u64 = 1;

#[derive(Serialize, Deserialize)]
pub struct StateFile<L = Ledger> {
    pub format: u64,
    #[serde(rename = "site")]
    pub cgroup_config: CgroupConfig,
    pub ledger: L,
    /// The digest of the newer file that this one stands beside. Once the newer release has run
    /// again, this one is out of date.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub beside: Option<u64>,
}

stored_struct!(CgroupConfig for crate::CgroupConfig {
    boot_id: String,
    driver: Driver,
    roots: BTreeMap<String, String>,
    #[serde(default)]
    made: Vec<PathBuf>,
});

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ledger {
    settings: Settings,
    settings_file: Option<PathBuf>,
    reserved_cpus: CpuSet,
    #[serde(default)]
    places: Vec<Cpu>,
    workloads: Vec<Workload>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    units: Vec<PinnedUnit>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    kubernetes: Option<Kubernetes>,
    #[serde(rename = "borrowed")]
    cgroups: Vec<CgroupOverride>,
    #[serde(default, skip_serializing_if = "IsolationState::is_empty")]
    isolation: IsolationState,
    #[serde(rename = "handedDown")]
    controllers: BTreeSet<Controller>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    found_right: Option<u64>,
    /// Release 0.1.0 drops this, as it does every field that it does not know.
    #[serde(default, skip_serializing_if = "is_default")]
    is_past_first_release: bool,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct IsolationState {
    idle_cpus: CpuSet,
    masks: Vec<MaskOverride>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    found: Vec<AsFound>,
}

impl IsolationState {
    fn is_empty(&self) -> bool {
        self.idle_cpus.is_empty() && self.masks.is_empty() && self.found.is_empty()
    }
}

stored_struct!(Cpu for model::Cpu {
    #[serde(rename = "cpu")]
    id: CpuId,
    core: Option<CoreId>,
    socket: Option<SocketId>,
    numa: Option<NodeId>,
    l3: Option<L3Id>,
    online: bool,
    core_type: Option<CoreType>,
    #[serde(default)]
    isolated: bool,
});

impl Stored for Ledger {
    type Internal = engine::Ledger;

    fn save(ledger: &engine::Ledger) -> Self {
        let engine::Ledger {
            settings,
            settings_file,
            allocations: Allocations { commands, units, pods },
            overrides,
            kubernetes,
            reserved_cpus,
            idle_cpus,
            places,
            found_right,
            has_older_writers,
        } = ledger;
        let (masks, found) = (Stored::save(&overrides.masks), Stored::save(&overrides.found));
        Self {
            settings: Stored::save(settings),
            settings_file: settings_file.clone(),
            reserved_cpus: reserved_cpus.clone(),
            places: Stored::save(places),
            workloads: Stored::save(commands),
            units: Stored::save(units),
            kubernetes: kubernetes.as_ref().map(|record| Kubernetes::save(record, pods, overrides)),
            cgroups: overrides.of_cgroups().map(CgroupOverride::save).collect(),
            isolation: IsolationState { idle_cpus: idle_cpus.clone(), masks, found },
            controllers: overrides.controllers(),
            found_right: *found_right,
            is_past_first_release: !has_older_writers,
        }
    }

    fn load(self) -> engine::Ledger {
        let mut values: Vec<_> = self.cgroups.into_iter().map(CgroupOverride::load).collect();
        values.extend(self.controllers.into_iter().map(Override::of_controller));
        let (kubernetes, pods) = self.kubernetes.map(|record| record.load(&mut values)).unzip();
        engine::Ledger {
            settings: self.settings.load(),
            settings_file: self.settings_file,
            allocations: Allocations {
                commands: self.workloads.load(),
                units: self.units.load(),
                pods: pods.unwrap_or_default(),
            },
            overrides: Overrides {
                values,
                masks: self.isolation.masks.load(),
                found: self.isolation.found.load(),
            },
            kubernetes,
            reserved_cpus: self.reserved_cpus,
            idle_cpus: self.isolation.idle_cpus,
            places: self.places.load(),
            found_right: self.found_right,
            has_older_writers: !self.is_past_first_release,
        }
    }
}

stored_struct!(Backup for super::backup::Backup {
    masks: Vec<MaskOverride>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    found: Vec<AsFound>,
    units: Vec<PinnedUnit>,
    #[serde(rename = "wishes")]
    levels: BTreeMap<String, Isolation>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    adopted: BTreeMap<String, Adopted>,
});
