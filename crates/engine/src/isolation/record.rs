//! What the overrides of masks tell, and how an attempt to write one changes them.

use std::collections::BTreeMap;

use cpuherd_model::CpuSet;

use super::{Mask, MaskChange, ThreadId};
use crate::cgroup::{Action, CgroupPath, Step, Value};
use crate::{MaskOverride, Overrides};

impl MaskOverride {
    /// Whether the kernel was asked to move it, and did not.
    pub(super) fn has_refused(&self) -> bool {
        self.target.may_refuse() && self.requested.as_ref() == Some(&self.wanted)
    }
}

impl Overrides {
    /// What each mask is to keep. A thread's is left out: it is the kernel that changes that one.
    pub(crate) fn wanted_masks(&self) -> BTreeMap<Mask, Value> {
        let kept = self
            .masks
            .iter()
            .filter(|entry| !matches!(entry.target, Mask::Thread(_) | Mask::Init(_)));
        kept.map(|entry| (entry.target.clone(), Value::Cpus(entry.wanted.clone()))).collect()
    }

    /// What the owner of a cpuset or a unit has set, given the value that it has `now`.
    pub fn owners_value<'a>(
        &'a self,
        cgroup: &CgroupPath,
        now: &'a CpuSet,
        usable: &CpuSet,
    ) -> &'a CpuSet {
        let entry = self.masks.iter().find(|entry| entry.target.cgroup() == Some(cgroup));
        entry
            .filter(|entry| &entry.wanted & usable == now & usable)
            .map_or(now, |entry| &entry.original)
    }

    /// Whether a thread is on record with an affinity of its own.
    pub fn has_affinity(&self, thread: ThreadId) -> bool {
        self.position(&Mask::Thread(thread)).is_some()
    }

    pub fn of_mask(&self, mask: &Mask) -> Option<&MaskOverride> {
        self.position(mask).map(|at| &self.masks[at])
    }

    fn position(&self, mask: &Mask) -> Option<usize> {
        self.masks.iter().position(|entry| entry.target == *mask)
    }

    /// Whether a change only gives a mask back to its owner, which needs no new record.
    pub fn is_undone_by(&self, change: &MaskChange) -> bool {
        match change {
            MaskChange::Set { mask, to, .. } => {
                self.of_mask(mask).is_some_and(|entry| entry.original == *to)
            }
            &MaskChange::SetInherited { since, ref to, .. } => {
                self.of_mask(&Mask::Init(since)).is_some_and(|entry| entry.original == *to)
            }
            MaskChange::RemoveDropIn | MaskChange::ClearTraces(_) => true,
            MaskChange::Move(_) => false,
        }
    }

    /// Notes that a step was tried, where trying again would be useless. Returns true if its
    /// failure is expected, and so is no fault. It is not called for a transient failure.
    pub fn note_attempt(&mut self, step: &Step, has_failed: bool) -> bool {
        match &step.action {
            Action::Isolate(MaskChange::ClearTraces(_)) if !has_failed => self.found.clear(),
            Action::Isolate(MaskChange::SetInherited { to, .. }) if !has_failed => {
                let init = self.masks.iter_mut().filter(|entry| entry.target.is_init());
                init.for_each(|entry| entry.requested = Some(to.clone()));
            }
            _ => {}
        }
        if step.changes_host_cpusets() {
            // This may have erased an affinity that was set earlier in the same pass.
            let threads = self.masks.iter_mut().filter(|it| matches!(it.target, Mask::Thread(_)));
            threads.for_each(|entry| entry.requested = None);
        }
        let Action::Isolate(change @ MaskChange::Set { mask, from, to }) = &step.action else {
            return false;
        };
        let is_final = match mask {
            Mask::Balancer(_) => !has_failed,
            Mask::Thread(_) => true,
            // From Linux 7.0 its affinity is reset whenever an isolated partition ends, which anyone
            // may cause. So to find the old value again does not mean that the write was refused.
            _ if mask.is_kthreadd() && !has_failed => false,
            _ => mask.may_refuse() && !self.is_undone_by(change),
        };
        if let Some(at) = self.position(mask) {
            let entry = &mut self.masks[at];
            if is_final {
                entry.requested = Some(to.clone());
            }
            // Reading it back does not show offline CPUs.
            if !has_failed && matches!(mask, Mask::KernelThread(_)) {
                // A thread that was born meanwhile has inherited what `kthreadd` had.
                entry.earlier.retain(|value| mask.is_kthreadd() && value == from && from != to);
            }
        }
        is_final
    }
}
