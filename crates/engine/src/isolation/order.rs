//! The order in which cpusets change: all let go before anyone takes, and on v1 a child stays
//! within its parent at every moment.

use std::collections::BTreeMap;

use cpuherd_model::CpuSet;

use super::{Mask, MaskChange, MaskPlanner};
use crate::cgroup::{Action, CgroupVersion, Step};

/// What each mask will have after the steps so far.
type MaskValues = BTreeMap<Mask, CpuSet>;

impl MaskPlanner<'_> {
    pub(super) fn order_cgroups(&mut self) {
        let mut values = self.survey.masks.clone();
        let mut changing: Vec<_> = self
            .entries
            .values()
            .map(|entry| (entry.target.clone(), entry.wanted.clone()))
            .collect();
        let dissolving: Vec<_> = changing
            .extract_if(.., |(mask, given)| matches!(mask, Mask::AuxCpuset(_)) && given.is_empty())
            .collect();

        let mut steps = Vec::new();
        for (mask, given) in changing.iter().rev() {
            let kept = self.kept(mask, given, &values);
            steps.extend(kept.and_then(|kept| self.write(mask, kept, &mut values)));
        }
        for (cgroup, tasks) in &self.survey.misplaced_tasks {
            let action = Action::Isolate(MaskChange::Move(tasks.iter().copied().collect()));
            steps.push(Step { cgroup: cgroup.clone(), by_systemd: false, action });
        }
        self.steps.let_go = std::mem::take(&mut steps);

        // Once a slice lists nothing, systemd may disable the controller below it. The kernel then
        // leaves threads on the CPUs that they had.
        for (mask, given) in changing.iter().rev() {
            if matches!((self.version, mask), (CgroupVersion::V2, Mask::Cpuset(_)))
                && given.is_empty()
            {
                steps.extend(self.write(mask, CpuSet::new(), &mut values));
            }
        }
        for (mask, given) in &changing {
            let wide = given | &self.in_children(mask, &values);
            steps.extend(self.write(mask, wide, &mut values));
        }
        for (mask, given) in changing.into_iter().rev() {
            steps.extend(self.write(&mask, given, &mut values));
        }
        steps.extend(dissolving.iter().map(|(mask, none)| mask.set(&values[mask], none)));
        self.steps.take = steps;
    }

    /// What a mask has once it has let go, if it can do that without taking anything.
    fn kept(&self, mask: &Mask, given: &CpuSet, values: &MaskValues) -> Option<CpuSet> {
        let now = values.get(mask).filter(|now| !now.is_empty());
        match (mask, now) {
            // Tasks are about to be moved into it.
            (Mask::AuxCpuset(_), None) => Some(given.clone()),
            (_, None) => (self.version == CgroupVersion::V2).then(|| given.clone()),
            (_, Some(now)) => {
                let common = now & given;
                let can_run = !common.is_disjoint(&self.usable);
                can_run.then(|| &common | &self.in_children(mask, values))
            }
        }
    }

    /// The CPUs that the kernel does not let a cpuset give up yet.
    fn in_children(&self, mask: &Mask, values: &MaskValues) -> CpuSet {
        let Some(path) = mask.cgroup().filter(|_| self.version == CgroupVersion::V1) else {
            return CpuSet::new();
        };
        let after = values.range(Mask::Cpuset(path.clone())..);
        let cpusets = after.map_while(|(other, cpus)| Some((other.cgroup()?, cpus)));
        cpusets
            .take_while(|(other, _)| other.as_str().starts_with(path.as_str()))
            .filter(|&(other, _)| other != path && other.is_within(path))
            .map(|(_, cpus)| cpus)
            .collect()
    }

    fn write(&mut self, mask: &Mask, to: CpuSet, values: &mut MaskValues) -> Option<Step> {
        let from = values.get(mask).cloned().unwrap_or_default();
        if self.is_same(mask, &from, &to) {
            return None;
        }
        self.entries.get_mut(mask)?.may_hold(&to);
        let step = mask.set(&from, &to);
        values.insert(mask.clone(), to);
        Some(step)
    }
}
