//! What each interrupt, workqueue and thread gets.

use cpuherd_model::CpuSet;

use super::{Mask, Narrowed, Plan};

impl Plan<'_> {
    /// Does what Linux does by itself since 6.2: a thread has the part of its own affinity that
    /// its cpuset allows, and gets the rest back when the cpuset grows.
    pub(super) fn threads(&mut self) {
        let has_cpusets = !self.entries.is_empty();
        let cpusets_change = !self.steps.let_go.is_empty() || !self.steps.take.is_empty();
        let mut steps = Vec::new();
        for (mask, now) in &self.survey.masks {
            let Mask::Thread(thread) = mask else { continue };
            let Some(bound) = self.survey.bounds.get(thread) else { continue };
            let known = if self.is_same(mask, now, bound) {
                // It has no affinity, unless it was cpuherd's change that erased it.
                let is_erased =
                    |known: &&Narrowed| known.is_exposed || self.is_same(mask, now, &known.given);
                self.known.get(mask).filter(is_erased).cloned()
            } else {
                Some(self.recognise_or_adopt(mask, now, None))
            };
            let Some(mut entry) = known else { continue };
            let given = self.within(&entry.own, bound);
            let has_it = self.give(&mut entry, now, given);
            let is_done = has_it || entry.asked.as_ref() == Some(&entry.given);
            steps.extend((!is_done).then(|| mask.set(now, &entry.given)));
            entry.asked = entry.asked.filter(|_| !has_it && !cpusets_change);
            entry.is_exposed = cpusets_change || !is_done;
            if has_cpusets || !is_done {
                self.enter(entry);
            }
        }
        // Each value fits the cpuset as it is now, so these cannot wait for its next change.
        self.steps.let_go.splice(..0, steps);
    }

    pub(super) fn kernel(&mut self) {
        for (mask, now) in &self.survey.masks {
            match mask {
                Mask::Balancer(_) => self.balancer(mask, now),
                Mask::Irq(_) => self.kernel_mask(mask, now, Some(&Mask::DefaultIrq)),
                Mask::DefaultIrq | Mask::Workqueues | Mask::KernelThread(_) => {
                    self.kernel_mask(mask, now, None);
                }
                Mask::Unit(_) | Mask::Pen(_) | Mask::Cpuset(_) | Mask::Thread(_) => {}
            }
        }
    }

    /// `own` less what is withheld. If that leaves nothing, it joins the host.
    fn off_isolated_cpus(&self, mask: &Mask, own: &CpuSet) -> CpuSet {
        let rest = match mask {
            Mask::KernelThread(_) => own - &self.claims.from_kernel_threads,
            _ => own - &self.claims.from_kernel,
        };
        if rest != *own && rest.is_disjoint(&self.usable) {
            &self.usable - &self.claims.from_host
        } else {
            rest
        }
    }

    fn kernel_mask(&mut self, mask: &Mask, now: &CpuSet, model: Option<&Mask>) {
        let mut entry = self.recognise_or_adopt(mask, now, model);
        // A kernel thread with one CPU works for that CPU. And no mask takes only offline ones.
        let is_bound = matches!(mask, Mask::KernelThread(_)) && entry.own.len() == 1;
        if is_bound || entry.own.is_disjoint(&self.usable) {
            return;
        }
        let given = self.off_isolated_cpus(mask, &entry.own);
        let has_it = self.give(&mut entry, now, given);
        let given = &entry.given;
        entry.asked = entry.asked.filter(|asked| !has_it && asked == given);
        if !has_it && !entry.has_refused() {
            self.steps.take.push(mask.set(now, &entry.given));
        }
        // An IRQ that needs no change is noted too, for as long as it could pass for a copy of the
        // narrowed default.
        let is_watched = model.is_some_and(|model| {
            !self.claims.from_kernel.is_empty() || self.entries.contains_key(model)
        });
        if !has_it || entry.given != entry.own || is_watched {
            self.enter(entry);
        }
    }

    /// irqbalance reports a ban only after its next round, so it is read once and then believed.
    fn balancer(&mut self, mask: &Mask, allowed: &CpuSet) {
        let known = self.known.get(mask).cloned();
        let is_in_force = !self.claims.from_kernel.is_empty();
        if known.is_none() && !is_in_force {
            return;
        }
        let mut entry = known.unwrap_or_else(|| Narrowed::new(mask, allowed.clone()));
        entry.given =
            if is_in_force { self.off_isolated_cpus(mask, &entry.own) } else { CpuSet::new() };
        let is_told = entry.asked.as_ref() == Some(&entry.given);
        if !is_told {
            self.steps.take.push(mask.set(entry.asked.as_ref().unwrap_or(allowed), &entry.given));
        }
        if is_in_force || !is_told {
            self.enter(entry);
        }
    }
}
