//! What each of the host's threads gets, where the kernel would get it wrong.
//!
//! Since Linux 6.2 a thread has the part of its own affinity that its cpuset allows, and gets the
//! rest back when the cpuset grows. This does the same for earlier kernels. And on any kernel, a
//! thread that loses all its CPUs gets its whole cpuset, with the CPUs of `isolcpus=`.

use cpuherd_model::CpuSet;

use super::{INIT, Mask, MaskPlanner};
use crate::MaskOverride;

impl MaskPlanner<'_> {
    pub(super) fn threads(&mut self) {
        let (wanted, standing) = (self.survey.partitions.cpus(), &self.survey.partitioned);
        let has_cpusets = !self.entries.is_empty() || !wanted.is_empty() || !standing.is_empty();
        let cpusets_change =
            !self.steps.let_go.is_empty() || !self.steps.take.is_empty() || wanted != *standing;
        let are_all_erased = self.are_all_erased();
        let (mut steps, mut entries) = (Vec::new(), Vec::new());
        for (mask, now) in &self.survey.masks {
            let Mask::Thread(thread) = mask else { continue };
            let Some(bound) = self.survey.bounds.get(thread) else { continue };
            let Some(mut entry) = self.thread_entry(mask, now, bound, are_all_erased) else {
                continue;
            };
            let fitting = &entry.original & bound;
            // The kernel takes the part that fits, and a newer one remembers all of it.
            let (asked, given) = if fitting.is_disjoint(&self.usable) {
                (self.housekeeping(bound), self.housekeeping(bound))
            } else {
                (entry.original.clone(), fitting)
            };
            let has_it = self.give(&mut entry, now, given);
            let is_done = has_it || entry.requested.as_ref() == Some(&asked);
            steps.extend((!is_done).then(|| mask.set(now, &asked)));
            entry.requested = entry.requested.filter(|_| !has_it && !cpusets_change);
            entry.is_exposed = cpusets_change || !is_done;
            entries.push(entry);
        }
        // While another pass is due, a thread without an entry would be taken for a new one.
        if has_cpusets || !steps.is_empty() {
            self.entries.extend(entries.into_iter().map(|entry| (entry.target.clone(), entry)));
        }
        // Each value fits the cpuset as it is now, so these cannot wait for its next change.
        self.steps.let_go.splice(..0, steps);
    }

    /// Whether several threads have lost their affinities and none has kept one, as after a CPU has
    /// gone and come back unseen.
    fn are_all_erased(&self) -> bool {
        let erased = self.survey.bounds.iter().filter_map(|(&thread, bound)| {
            let mask = Mask::Thread(thread);
            self.known.get(&mask).filter(|known| !bound.is_subset(&known.wanted))?;
            Some(self.survey.masks.get(&mask)? == bound)
        });
        let erased: Vec<_> = erased.collect();
        erased.len() > 1 && !erased.contains(&false)
    }

    /// `None` for a thread that the kernel can be left to.
    fn thread_entry(
        &self,
        mask: &Mask,
        now: &CpuSet,
        bound: &CpuSet,
        are_all_erased: bool,
    ) -> Option<MaskOverride> {
        let known = self.known.get(mask);
        // A new thread inherits what PID 1 has at that moment, and should have what PID 1 is owed.
        let init =
            self.survey.bounds.first_key_value().filter(|(first, of_init)| {
                first.id == INIT && *of_init == bound && known.is_none()
            });
        let init = init.and_then(|(&thread, _)| self.known.get(&Mask::Thread(thread)));
        let origin = mask.thread().and_then(|thread| self.survey.origins.get(&thread));
        let of_unit = origin.and_then(|origin| origin.unit_affinity.as_ref());
        // The kernel gave a unit that started meanwhile only the part of its `CPUAffinity=` that fits.
        let as_its_unit =
            of_unit.filter(|&cpus| known.is_none() && self.is_same(mask, now, &(cpus & bound)));
        if !self.is_same(mask, now, bound) {
            let parent = origin.and_then(|origin| self.known.get(&Mask::Thread(origin.parent?)));
            let mut models = parent.into_iter().chain(init).filter(|_| known.is_none());
            let model = models.find(|model| self.is_same(mask, now, &model.wanted));
            let own = as_its_unit.or(model.map(|model| &model.original)).unwrap_or(now);
            return self
                .recognise(mask, now)
                .or_else(|| Some(MaskOverride::new(mask.clone(), own.clone())));
        }
        // It has no affinity, unless that was erased: by cpuherd's change, or by hotplug, which
        // leaves the threads alone that cpuherd has not put in a cpuset.
        let is_erased = |known: &&MaskOverride| {
            known.original != self.every_cpu
                && (known.is_exposed
                    || self.is_same(mask, now, &known.wanted)
                    || known.wanted != &known.original & bound
                    || of_unit == Some(&known.original)
                    || are_all_erased)
        };
        if let Some(erased) = known.filter(is_erased) {
            return Some(erased.clone());
        }
        // One that started meanwhile may have lost it to hotplug before it was first seen.
        let is_newborn = known.is_none() && !self.known.is_empty();
        if let Some(own) = as_its_unit.or(of_unit.filter(|_| is_newborn)) {
            return Some(MaskOverride::new(mask.clone(), own.clone()));
        }
        if self.isolated.is_empty() && of_unit.is_none() {
            return None;
        }
        let own = match init.filter(|init| init.is_exposed) {
            Some(init) => init.original.clone(),
            None if now.is_subset(&self.claims.withheld) => {
                &self.housekeeping(&self.every_cpu) | now
            }
            // Noted so that it is not later taken for a new one.
            None => self.every_cpu.clone(),
        };
        Some(MaskOverride::new(mask.clone(), own))
    }
}
