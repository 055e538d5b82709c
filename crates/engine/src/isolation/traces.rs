//! What narrowing a v2 cgroup leaves beside its value, and when that is cleared away.
//!
//! systemd saves each property in a drop-in, which overrules the unit's own files from then on. And
//! before Linux 7.0, a cpuset that has processes cannot be emptied again.

use cpuherd_model::CpuSet;

use super::{Mask, MaskChange, MaskPlanner};
use crate::cgroup::{Action, CgroupPath, Step};

/// A cgroup as it was before cpuherd first wrote its CPUs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AsFound {
    pub cgroup: CgroupPath,
    /// A unit's `AllowedCPUs`, unless they came from a run-time drop-in.
    pub from_files: Option<CpuSet>,
    /// Whether its `cpuset.cpus` had anything in it.
    pub listed_cpus: bool,
}

impl MaskPlanner<'_> {
    /// Enters the cgroups that are about to be written. Once all are restored, it clears their traces.
    pub(super) fn traces(&mut self, found: &mut Vec<AsFound>) {
        for (mask, now) in &self.survey.masks {
            if let Mask::Unit(unit) = mask
                && self.known.contains_key(mask)
                && !self.entries.contains_key(mask)
                && self.recognise(mask, now).is_none()
            {
                let action = Action::Isolate(MaskChange::RemoveDropIn);
                self.steps.take.push(Step { cgroup: unit.clone(), by_systemd: false, action });
            }
        }
        let is_narrowed = |mask: &Mask| matches!(mask, Mask::Unit(_) | Mask::Cpuset(_));
        let mut narrowed = self.entries.keys().filter(|mask| is_narrowed(mask)).peekable();
        if narrowed.peek().is_none() && !found.is_empty() {
            let action = Action::Isolate(MaskChange::ClearTraces(found.clone()));
            self.steps.take.push(Step { cgroup: CgroupPath::ROOT, by_systemd: false, action });
        }
        for cgroup in narrowed.filter_map(Mask::cgroup) {
            if found.iter().all(|one| one.cgroup != *cgroup) {
                found.extend(self.survey.as_found.get(cgroup).cloned());
            }
        }
    }
}
