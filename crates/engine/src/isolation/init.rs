//! What PID 1's affinity is while a service is pinned on v2.
//!
//! The service's slices have to list its CPUs, so a new service there would start on them, and so
//! would a new top-level slice. But from Linux 6.2 each inherits the affinity of PID 1, and keeps
//! it in any cpuset. The pinned service has no CPU in common with that, and so gets its whole cpuset.

use cpuherd_model::CpuSet;

use super::{Mask, MaskChange, MaskPlanner};
use crate::MaskOverride;
use crate::cgroup::{Action, CgroupPath, Step};

impl MaskPlanner<'_> {
    pub(super) fn init(&mut self) {
        let mut masks = self.survey.masks.iter();
        let Some((mask @ &Mask::Init(since), own)) = masks.find(|(mask, _)| mask.is_init()) else {
            return;
        };
        // The cpuset of PID 1 hides its affinity, so what was written is believed.
        let known = self.known.get(mask).cloned();
        let mut entry = known.unwrap_or_else(|| MaskOverride::new(mask.clone(), own.clone()));
        let pins: CpuSet = self.claims.units.values().collect();
        let given =
            self.within(&(&entry.original - &(&pins & &self.claims.from_host)), &entry.original);
        let before = std::mem::replace(&mut entry.wanted, given);
        // Each stays on record, since a process that inherited it may not show that until later.
        entry.may_hold(&before);
        let is_untouched = entry.wanted == entry.original && entry.earlier.is_empty();
        let is_done = is_untouched || entry.requested.as_ref() == Some(&entry.wanted);
        if !is_done {
            entry.requested = None;
            let (earlier, to) = (entry.earlier.clone(), entry.wanted.clone());
            let action = Action::Isolate(MaskChange::SetInherited { since, earlier, to });
            self.steps.take.push(Step { cgroup: CgroupPath::ROOT, by_systemd: false, action });
        }
        if !is_done || entry.wanted != entry.original {
            self.enter(entry);
        }
    }
}
