//! The order of limits. v1 wants a child's quota within its parent's at every moment.

use super::StepPlanner;
use crate::cgroup::tree::{CgroupKind, Wanted};
use crate::cgroup::{CgroupPath, Controller, Knob, Value};

impl<'a> StepPlanner<'a> {
    /// Every value but the cpusets: raised from the top down, then lowered from the bottom up.
    pub(super) fn limits(&mut self) {
        let unseen = self.unseen_files();
        let mut lowered = Vec::new();
        for (path, wanted) in &self.tree.cgroups {
            self.make_room_for_quotas(path, wanted);
            for (&knob, value) in &wanted.values {
                if knob.controller() == Controller::Cpuset || unseen.contains(&knob) {
                    continue;
                }
                if value.is_below(&self.current(path, knob))
                    && !self.restores_quota(path, wanted, knob, value)
                {
                    lowered.push((path, wanted, knob, value));
                } else {
                    self.set(path, wanted, knob, value);
                }
            }
        }
        for (path, wanted, knob, value) in lowered.into_iter().rev() {
            self.set(path, wanted, knob, value);
        }
    }

    /// Whether a pod's quota was lifted by someone else, and can be set before its containers'.
    /// Any change of its unit makes systemd write the old quota again, which may be too low for them.
    fn restores_quota(&self, path: &CgroupPath, wanted: &Wanted, knob: Knob, to: &Value) -> bool {
        let fits = |quota: &Value| *quota == Value::Max || !to.is_below(quota);
        knob == Knob::Quota
            && matches!(wanted.kind, CgroupKind::Pod(_))
            && *self.current(path, knob) == Value::Max
            && self.snapshot.children(path).all(|(child, _)| fits(&self.current(child, knob)))
    }

    /// A rebuilt pod's quota is left as it stands, unless a new period rounds a container's above
    /// it, which v1 would refuse.
    fn make_room_for_quotas(&mut self, path: &'a CgroupPath, wanted: &Wanted) {
        if !matches!(wanted.kind, CgroupKind::Pod(_)) || wanted.values.contains_key(&Knob::Quota) {
            return;
        }
        for (child, _) in self.snapshot.children(path) {
            let quota = self.tree.value(child, Knob::Quota);
            if let Some(needed @ &Value::Bandwidth { quota, period }) = quota
                && self.current(path, Knob::Quota).is_below(needed)
            {
                self.set(path, wanted, Knob::Quota, &self.platform.pod_quota(quota, period));
            }
        }
    }

    /// Swap accounting and group OOM kills are parts of the memory controller that a kernel may
    /// lack. Until some cgroup shows their files, they wait for the next look.
    fn unseen_files(&self) -> Vec<Knob> {
        let is_seen =
            |knob: &Knob| self.snapshot.0.values().any(|one| one.values.contains_key(knob));
        [Knob::Swap, Knob::OomGroup].into_iter().filter(|knob| !is_seen(knob)).collect()
    }
}
