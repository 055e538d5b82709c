//! What each unit, cpuset and auxiliary cpuset gets.
//!
//! It is enough to narrow the children of the cgroup root, with two exceptions. On v1 a cpuset
//! cannot let go of a CPU that one below it lists. And on v2 the slices above a pinned unit have to
//! list its CPUs, so their other children are narrowed in their place.

use std::collections::BTreeMap;

use cpuherd_model::CpuSet;

use super::{HOUSEKEEPING_CPUSET, Mask, MaskPlanner, aux_cpuset_of};
use crate::MaskOverride;
use crate::cgroup::{CgroupPath, CgroupVersion};

/// What a cgroup allows those below it.
#[derive(Clone)]
struct Allowance {
    mask: Option<Mask>,
    /// For all but pinned units.
    common: CpuSet,
    in_all: CpuSet,
}

impl MaskPlanner<'_> {
    pub(super) fn cgroups(&mut self) {
        let in_all = if self.version == CgroupVersion::V1 { &self.usable } else { &self.every_cpu };
        let root = Allowance {
            mask: None,
            common: in_all - &self.claims.from_host,
            in_all: in_all.clone(),
        };
        let mut rooms = BTreeMap::<CgroupPath, Allowance>::new();
        for (path, cpus) in self.aux_cpusets(&root) {
            let (mask, common) = (Some(Mask::AuxCpuset(path.clone())), cpus.clone());
            rooms.insert(path, Allowance { mask, common, in_all: cpus });
        }
        for (mask, now) in &self.survey.masks {
            let (Mask::Unit(path) | Mask::Cpuset(path)) = mask else { continue };
            let above = path.ancestors().find_map(|ancestor| rooms.get(&ancestor)).unwrap_or(&root);
            let below = match self.version {
                CgroupVersion::V1 => self.v1_cpuset(mask, path, now, above),
                CgroupVersion::V2 => self.v2_cpuset(mask, path, now, above),
            };
            rooms.insert(path.clone(), below);
        }
    }

    /// Enters the auxiliary cpusets that exist or are needed, and says what each allows.
    fn aux_cpusets(&mut self, root: &Allowance) -> BTreeMap<CgroupPath, CpuSet> {
        let mut needed = BTreeMap::new();
        let host = CgroupPath::ROOT.join(HOUSEKEEPING_CPUSET);
        let has_tasks = self.survey.masks.contains_key(&Mask::AuxCpuset(host.clone()))
            || self.survey.misplaced_tasks.contains_key(&host);
        if has_tasks && !self.claims.from_host.is_empty() {
            needed.insert(host, root.common.clone());
        }
        if self.version == CgroupVersion::V1 {
            needed.extend(
                self.claims.units.iter().map(|(unit, pin)| (aux_cpuset_of(unit), pin.clone())),
            );
        }
        let mut given = needed.clone();
        for mask in self.survey.masks.keys() {
            if let Mask::AuxCpuset(path) = mask
                && !needed.contains_key(path)
            {
                // One in which someone has made a cpuset cannot go, so it only stops confining.
                let mut others = self.survey.masks.keys().filter(|other| *other != mask);
                let must_stay = others.any(|one| one.cgroup().is_some_and(|it| it.is_within(path)));
                given.insert(
                    path.clone(),
                    if must_stay { root.common.clone() } else { CpuSet::new() },
                );
            }
        }
        for (path, cpus) in &given {
            let mask = Mask::AuxCpuset(path.clone());
            let is_open = self.claims.leave_cpusets()
                && !cpus.is_empty()
                && self.survey.masks.get(&mask) == Some(cpus);
            if !is_open {
                self.enter(MaskOverride {
                    wanted: cpus.clone(),
                    ..MaskOverride::new(mask.clone(), CpuSet::new())
                });
            }
        }
        given
    }

    /// All that is below a pinned cgroup shares its pin.
    fn common(&self, path: &CgroupPath, unpinned: impl FnOnce() -> CpuSet) -> CpuSet {
        self.claims.units.get(path).cloned().unwrap_or_else(unpinned)
    }

    fn v1_cpuset(
        &mut self,
        mask: &Mask,
        path: &CgroupPath,
        now: &CpuSet,
        above: &Allowance,
    ) -> Allowance {
        let mut entry = self.recognise_or_adopt(mask, now, above.mask.as_ref());
        if entry.original.is_empty() && !now.is_empty() {
            // It is a copy of an auxiliary cpuset, which stands for all that there is.
            entry.original = self.every_cpu.clone();
        }
        let runs_nothing = entry.original.is_disjoint(&self.usable) && now.is_empty();
        let common = self.common(path, || {
            if runs_nothing { CpuSet::new() } else { self.within(&entry.original, &above.common) }
        });
        // A container has a cpuset of its own, which takes the place of an auxiliary one.
        let given = &common | &self.claims.pins_within(path);
        let has_it = self.give(&mut entry, now, given.clone());
        // Even one that needs no change is noted, or it could later pass for a copy of its parent.
        if !has_it || !self.claims.leave_cpusets() {
            self.enter(entry);
        }
        Allowance { mask: Some(mask.clone()), common, in_all: given }
    }

    fn v2_cpuset(
        &mut self,
        mask: &Mask,
        path: &CgroupPath,
        now: &CpuSet,
        above: &Allowance,
    ) -> Allowance {
        let mut entry = self.recognise_or_adopt(mask, now, None);
        let pins = self.claims.pins_within(path);
        let common = self.common(path, || self.within(&entry.original, &above.common));
        let in_all = &common | &pins;
        let is_a_partition = above.mask.is_none()
            && pins.is_empty()
            && entry.original.is_disjoint(&self.usable)
            && !entry.original.is_disjoint(&self.partitioned);
        let is_right_by_itself =
            is_a_partition || self.within(&entry.original, &above.in_all) == in_all;
        let given = if is_right_by_itself { entry.original.clone() } else { in_all.clone() };
        if !self.give(&mut entry, now, given) || !is_right_by_itself {
            self.enter(entry);
        }
        Allowance { mask: Some(mask.clone()), common, in_all }
    }
}
