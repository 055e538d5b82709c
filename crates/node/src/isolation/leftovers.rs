//! What isolation could not take back, in words.

use std::fmt;

use cpuherd_engine::MaskOverride;
use cpuherd_engine::cgroup::{Action, CgroupPath, Step};
use cpuherd_engine::isolation::MaskChange;
use cpuherd_model::CpuSet;
use serde::{Deserialize, Serialize};

use super::survey::v2_mask;
use crate::reconciliation::Reconciliation;
use crate::{Event, Host};

/// Those that a sentence names. The rest are counted.
const MOST_NAMED: usize = 3;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leftovers {
    /// Their `cpuset.cpus` list every CPU, and were empty.
    pub listing_every_cpu: Vec<CgroupPath>,
    /// Those that these lists lack all the same, as the kernel did not allow them at the time.
    pub lacking_cpus: CpuSet,
    /// systemd has yet to notice that a drop-in of theirs is gone.
    pub awaiting_reload: Vec<CgroupPath>,
}

impl Leftovers {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

fn names(cgroups: &[CgroupPath]) -> String {
    let named: Vec<_> = cgroups.iter().take(MOST_NAMED).map(CgroupPath::unit).collect();
    match cgroups.len() - named.len() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

impl fmt::Display for Leftovers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("isolation has left traces")?;
        if self.lacking_cpus.is_empty() {
            f.write_str(", which limit nothing")?;
        } else {
            write!(
                f,
                "\nThe host's cpusets could not list {:#}, because of someone else's partition or \
                 an offline CPU. Once that is over, `cpuherd reset --yes` or the daemon adds them.",
                self.lacking_cpus
            )?;
        }
        if !self.listing_every_cpu.is_empty() {
            let other = if self.lacking_cpus.is_empty() { "" } else { "other " };
            write!(
                f,
                "\ncpuset.cpus lists every {other}CPU in {}, and systemd logs at a reload that it cannot \
                 empty it. Linux allows that from 7.0. To clear it, reboot, or stop what keeps the \
                 cpuset controller on (container runtimes, cpuherd) and run `systemctl daemon-reload`.",
                names(&self.listing_every_cpu)
            )?;
        }
        if !self.awaiting_reload.is_empty() {
            write!(
                f,
                "\nsystemctl warns that the files of {} changed on disk. To clear that, run \
                 `systemctl daemon-reload`; it can take injected devices from running containers.",
                names(&self.awaiting_reload)
            )?;
        }
        Ok(())
    }
}

impl<H: Host> Reconciliation<'_, H> {
    /// Names what is left once `step` has cleared what it can, unless it was there before.
    pub fn report_leftovers(&mut self, step: &Step) {
        let Action::Isolate(MaskChange::ClearTraces(found)) = &step.action else { return };
        let cgroups: Vec<_> = found.iter().map(|one| one.cgroup.clone()).collect();
        let mut left = self.host.leftovers(&cgroups);
        let listed =
            |cgroup: &CgroupPath| found.iter().any(|it| it.cgroup == *cgroup && it.listed_cpus);
        let is_old = left.lacking_cpus.is_empty()
            && left.awaiting_reload.iter().all(|it| left.listing_every_cpu.contains(it))
            && left.listing_every_cpu.iter().all(listed);
        left.listing_every_cpu.retain(|cgroup| !listed(cgroup));
        self.events.extend((!is_old).then_some(Event::LeftBehind(left)));
    }

    /// Enters each outdated placeholder as an override of nothing, which is then undone like any other.
    pub fn adopt_outdated_placeholders(&mut self) {
        for (cgroup, wanted) in self.host.outdated_placeholders() {
            let (mask, overrides) = (v2_mask(self.host, cgroup), &mut self.ledger.overrides);
            if overrides.of_mask(&mask).is_none() {
                overrides
                    .masks
                    .push(MaskOverride { wanted, ..MaskOverride::new(mask, CpuSet::new()) });
            }
        }
    }
}
