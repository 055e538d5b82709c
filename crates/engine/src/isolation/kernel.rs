//! What each interrupt, workqueue and kernel thread gets.

use cpuherd_model::CpuSet;

use super::{Mask, MaskPlanner};
use crate::MaskOverride;

impl MaskPlanner<'_> {
    pub(super) fn kernel(&mut self) {
        let kthreadd = self.survey.masks.keys().find(|mask| mask.is_kthreadd());
        for (mask, now) in &self.survey.masks {
            match mask {
                Mask::Balancer(_) => self.balancer(mask, now),
                Mask::Irq(_) => self.kernel_mask(mask, now, Some(&Mask::DefaultIrq)),
                Mask::KernelThread(_) if !mask.is_kthreadd() => {
                    self.kernel_mask(mask, now, kthreadd);
                }
                Mask::DefaultIrq | Mask::Workqueues | Mask::KernelThread(_) => {
                    self.kernel_mask(mask, now, None);
                }
                _ => {}
            }
        }
    }

    /// `cpus` less those of `isolcpus=`, unless it has no others.
    pub(super) fn housekeeping(&self, cpus: &CpuSet) -> CpuSet {
        Some(cpus - &self.isolated).filter(|rest| !rest.is_empty()).unwrap_or_else(|| cpus.clone())
    }

    /// `own` less what is withheld. If that leaves nothing, it joins the host.
    fn off_isolated_cpus(&self, mask: &Mask, own: &CpuSet) -> CpuSet {
        let rest = match mask {
            Mask::KernelThread(_) => own - &self.claims.from_kernel_threads,
            _ => own - &self.claims.from_kernel,
        };
        if rest != *own && rest.is_disjoint(&self.usable) {
            self.housekeeping(&(&self.usable - &self.claims.withheld))
        } else {
            rest
        }
    }

    /// From Linux 6.2 a new kernel thread inherits the affinity that `kthreadd` was given, and keeps
    /// it when `kthreadd` is given another.
    fn adopt_inherited(&self, mask: &Mask, now: &CpuSet, kthreadd: &Mask) -> Option<MaskOverride> {
        let parent = self.known.get(kthreadd).filter(|_| !self.known.contains_key(mask))?;
        let mut given = parent.earlier.iter().chain([&parent.wanted]);
        let inherited = given.find(|value| self.is_same(mask, now, value))?.clone();
        Some(MaskOverride {
            wanted: inherited,
            ..MaskOverride::new(mask.clone(), parent.original.clone())
        })
    }

    /// What a kernel thread had before partitions, cpuherd's or others', took CPUs from it. Nearly all
    /// start with every CPU, and the rest with those of a NUMA node.
    fn before_partitions(&self, mask: &Mask, now: &CpuSet) -> CpuSet {
        let taken = &self.survey.partitioned;
        if taken.is_empty() && self.partitioned.is_empty() {
            return now.clone();
        }
        let explains = |own: &CpuSet| {
            // One that is left with nothing gets what the host has.
            let is_displaced = (own - taken).is_disjoint(&self.usable);
            self.may_show_as(mask, if is_displaced { &self.every_cpu } else { own }, now)
        };
        let of_node = mask.thread().and_then(|thread| self.survey.node_cpus.get(&thread));
        let every_cpu = &self.every_cpu | &self.partitioned;
        let starts = of_node.into_iter().chain([&every_cpu]);
        let mut candidates = starts.flat_map(|own| [own.clone(), self.housekeeping(own)]);
        let found = candidates.find(|own| !own.is_disjoint(&self.usable) && explains(own));
        found.unwrap_or_else(|| now.clone())
    }

    /// `model` is the mask that a new one of this kind copies.
    fn kernel_mask(&mut self, mask: &Mask, now: &CpuSet, model: Option<&Mask>) {
        let is_thread = matches!(mask, Mask::KernelThread(_));
        let mut entry = if is_thread {
            let inherited = model.and_then(|kthreadd| self.adopt_inherited(mask, now, kthreadd));
            let adopted = || MaskOverride::new(mask.clone(), self.before_partitions(mask, now));
            inherited.or_else(|| self.recognise(mask, now)).unwrap_or_else(adopted)
        } else {
            self.recognise_or_adopt(mask, now, model)
        };
        // One that needs no change is noted too, for as long as it could pass for a copy.
        let is_watched = model.is_some_and(|model| {
            self.entries.contains_key(model) || !(is_thread || self.claims.from_kernel.is_empty())
        });
        // A kernel thread with one CPU works for that CPU. And no mask takes only offline ones.
        if (is_thread && entry.original.len() == 1) || entry.original.is_disjoint(&self.usable) {
            if is_thread && is_watched && entry.original.len() == 1 {
                self.enter(entry);
            }
            return;
        }
        let mut given = self.off_isolated_cpus(mask, &entry.original);
        if is_thread && self.survey.drops_offline_cpus && given != entry.original {
            given &= &self.usable;
        }
        let unseen = self.unseen_differences(&entry, now, &given);
        let looks_right = self.give(&mut entry, now, given);
        let has_it = looks_right && unseen.is_empty();
        for value in &unseen {
            entry.may_hold(value);
        }
        let given = &entry.wanted;
        entry.requested = entry.requested.filter(|asked| !has_it && asked == given);
        if !has_it && !entry.has_refused() {
            let from = if looks_right { given } else { now };
            self.steps.take.push(mask.set(from, given));
        }
        if !has_it || entry.wanted != entry.original || is_watched {
            self.enter(entry);
        }
    }

    /// The earlier values that a thread may still have, since its affinity shows neither offline CPUs
    /// nor those of partitions. Unless `given` is written, the difference shows when they come back.
    fn unseen_differences(
        &self,
        entry: &MaskOverride,
        now: &CpuSet,
        given: &CpuSet,
    ) -> Vec<CpuSet> {
        let earlier = entry.earlier.iter().chain([&entry.wanted]);
        let may_have =
            |value: &&CpuSet| *value != given && self.may_show_as(&entry.target, value, now);
        earlier.filter(may_have).cloned().collect()
    }

    /// irqbalance reports a ban only after its next round, so it is read once and then believed.
    fn balancer(&mut self, mask: &Mask, allowed: &CpuSet) {
        let known = self.known.get(mask).cloned();
        let is_in_force = !self.claims.from_kernel.is_empty();
        if known.is_none() && !is_in_force {
            return;
        }
        let mut entry = known.unwrap_or_else(|| MaskOverride::new(mask.clone(), allowed.clone()));
        entry.wanted =
            if is_in_force { self.off_isolated_cpus(mask, &entry.original) } else { CpuSet::new() };
        let is_told = entry.requested.as_ref() == Some(&entry.wanted);
        if !is_told {
            self.steps
                .take
                .push(mask.set(entry.requested.as_ref().unwrap_or(allowed), &entry.wanted));
        }
        if is_in_force || !is_told {
            self.enter(entry);
        }
    }
}
