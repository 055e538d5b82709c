//! The record of each change to something that is not cpuherd's own.
//!
//! An override is entered before its target is written, and dropped when the target is seen to have
//! its original value again, or one that someone else has set since. Which overrides are wanted is
//! decided for each kind of target in the file that [`Target`] and [`Mask`] name.

use cpuherd_model::{ContainerId, CpuSet, PodUid};

use crate::cgroup::{CgroupPath, Controller, Controllers, Knob, Value};
use crate::isolation::{AsFound, Mask};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Override<T = Target, V = Value> {
    pub target: T,
    /// What the target's owner set.
    pub original: V,
    /// What it is to have now. This is `original` while it is being restored.
    pub wanted: V,
    /// The other values of cpuherd's that it may hold, until it is seen to have `wanted`.
    pub earlier: Vec<V>,
    /// What was last asked of a target that may refuse, or that cannot be read back.
    pub requested: Option<V>,
    /// Whether the kernel may be about to erase its value, as it does a thread's affinity.
    pub is_exposed: bool,
}

/// The override of a unit's `AllowedCPUs`, a cpuset, a thread, an IRQ or the workqueues' mask.
pub type MaskOverride = Override<Mask, CpuSet>;

/// A value in someone else's cgroup.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    /// A limit that enforces a reservation. See `cgroup/outside.rs`.
    Cgroup(CgroupPath, Knob),
    /// A controller in the root's `cgroup.subtree_control`, which is 1 when enabled. Likewise.
    Controller(Controller),
    /// The quota of one of the kubelet's pods. See `cgroup/pods.rs`.
    PodQuota(PodUid),
    /// The quota or the memory nodes of a container, whose cgroup may not exist yet. Likewise.
    Container(ContainerId, Knob),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Overrides {
    pub values: Vec<Override>,
    /// In the order of their masks.
    pub masks: Vec<MaskOverride>,
    /// The v2 cgroups that have been narrowed, until the last is restored.
    pub found: Vec<AsFound>,
}

impl<T, V: Clone + PartialEq> Override<T, V> {
    /// One that asks for no change yet.
    pub fn new(target: T, original: V) -> Self {
        let wanted = original.clone();
        Self { target, original, wanted, earlier: Vec::new(), requested: None, is_exposed: false }
    }

    /// Notes a value that cpuherd may have left in the target.
    pub fn may_hold(&mut self, value: &V) {
        if ![&self.original, &self.wanted].contains(&value) && !self.earlier.contains(value) {
            self.earlier.push(value.clone());
        }
    }

    /// Whether `value` is cpuherd's doing, and so is to be undone.
    pub(crate) fn is_own_change(&self, value: &V) -> bool {
        *value != self.original && (*value == self.wanted || self.earlier.contains(value))
    }

    /// Makes `wanted` the value of a target that has `now`.
    pub(crate) fn want(&mut self, wanted: V, now: &V) {
        let before = std::mem::replace(&mut self.wanted, wanted);
        if self.wanted == *now {
            self.earlier.clear();
        } else {
            self.may_hold(&before);
        }
    }
}

impl Override {
    pub fn of_controller(controller: Controller) -> Self {
        let disabled = Self::new(Target::Controller(controller), Value::Number(0));
        Self { wanted: Value::Number(1), ..disabled }
    }
}

impl Overrides {
    pub fn is_empty(&self) -> bool {
        self.values.is_empty() && self.masks.is_empty() && self.found.is_empty()
    }

    pub fn get(&self, target: &Target) -> Option<&Override> {
        self.values.iter().find(|entry| entry.target == *target)
    }

    /// An earlier record of the same target stands, since it has the older original.
    pub fn insert(&mut self, entry: Override) {
        if self.get(&entry.target).is_none() {
            self.values.push(entry);
        }
    }

    /// The overrides of [`Target::Cgroup`].
    pub fn of_cgroups(&self) -> impl Iterator<Item = (&CgroupPath, Knob, &Override)> {
        self.values.iter().filter_map(|entry| match &entry.target {
            Target::Cgroup(cgroup, knob) => Some((cgroup, *knob, entry)),
            _ => None,
        })
    }

    /// The controllers that cpuherd has enabled in the cgroup root.
    pub fn controllers(&self) -> Controllers {
        let controller = |entry: &Override| match entry.target {
            Target::Controller(controller) => Some(controller),
            _ => None,
        };
        self.values.iter().filter_map(controller).collect()
    }

    /// Whether the host's cgroups and masks have nothing of cpuherd's left in them.
    pub(crate) fn host_is_restored(&self) -> bool {
        self.masks.is_empty() && self.of_cgroups().next().is_none()
    }
}
