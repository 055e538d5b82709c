//! Finds the node: its site, and the hierarchies and the platform that follow from that.

use std::sync::{Arc, Mutex};

use cpuherd_node::{Fault, Site};

use super::Linux;
use crate::cgroup::{Hierarchies, SiteWishes, Surroundings, choose_site};
use crate::systemd::Answers;
use crate::{Root, StateDir};

impl Linux {
    /// A site that `state` records, or that live cgroups show, wins over `wishes`.
    pub fn open(root: &Root, state: &StateDir, wishes: &SiteWishes) -> Result<Self, Fault> {
        Self::find(root, &Surroundings::read(root)?.into(), state, wishes)
    }

    /// Whether its site is still the one in force. The lock's last holder may have chosen another.
    pub fn is_current(&self, wishes: &SiteWishes) -> Result<bool, Fault> {
        if self.cgroups.noted_site().as_ref() == Some(&self.site) {
            return Ok(true);
        }
        let now = Self::find(&self.root, &self.around, &self.state, wishes)?.site;
        Ok((now.driver, &now.roots) == (self.site.driver, &self.site.roots))
    }

    fn find(
        root: &Root,
        around: &Arc<Surroundings>,
        state: &StateDir,
        wishes: &SiteWishes,
    ) -> Result<Self, Fault> {
        let at = |site: Site| -> Result<Self, Fault> {
            let cgroups = Hierarchies::new(root, around, &site)?;
            Ok(Self {
                root: root.clone(),
                around: Arc::clone(around),
                state: state.clone(),
                platform: cgroups.platform(around, &site),
                site,
                wished: None,
                cgroups,
                systemd: Mutex::default(),
                recent: Mutex::default(),
                loaded_units: Answers::default(),
                allowed_cpus: Answers::default(),
            })
        };
        let chosen = choose_site(around, wishes);
        let recorded = state.recorded_site().filter(|site| site.boot_id == around.boot_id);
        if let Some(linux) = recorded.and_then(|site| at(site).ok()).filter(Self::root_exists) {
            return Ok(Self { wished: chosen.ok(), ..linux });
        }
        let fresh = at(chosen?)?;
        let noted = fresh.cgroups.noted_site().and_then(|site| at(site).ok());
        if let Some(linux) = noted.filter(Self::is_in_use) {
            return Ok(Self { wished: Some(fresh.site), ..linux });
        }
        if !fresh.is_in_use() {
            let other = SiteWishes { driver: Some(fresh.site.driver.other()), ..wishes.clone() };
            if let Some(linux) =
                choose_site(around, &other).and_then(at).ok().filter(Self::is_in_use)
            {
                return Ok(Self { wished: Some(fresh.site), ..linux });
            }
        }
        Ok(fresh)
    }
}
