//! Finds the node: its cgroup config, and the hierarchies and the platform that follow from that.

use std::sync::{Arc, Mutex};

use cpuherd_node::{CgroupConfig, Fault};

use super::Linux;
use crate::cgroup::{CgroupOptions, Hierarchies, Surroundings, choose_cgroup_config};
use crate::systemd::Answers;
use crate::{Root, StateDir};

impl Linux {
    /// A config that `state` records, or that live cgroups show, wins over `options`.
    pub fn open(root: &Root, state: &StateDir, options: &CgroupOptions) -> Result<Self, Fault> {
        Self::find(root, &Surroundings::read(root)?.into(), state, options)
    }

    /// Whether its cgroup config is still the one in force. The lock's last holder may have chosen
    /// another.
    pub fn is_current(&self, options: &CgroupOptions) -> Result<bool, Fault> {
        if self.cgroups.noted_cgroup_config().as_ref() == Some(&self.cgroup_config) {
            return Ok(true);
        }
        let now = Self::find(&self.root, &self.around, &self.state, options)?.cgroup_config;
        Ok((now.driver, &now.roots) == (self.cgroup_config.driver, &self.cgroup_config.roots))
    }

    fn find(
        root: &Root,
        around: &Arc<Surroundings>,
        state: &StateDir,
        options: &CgroupOptions,
    ) -> Result<Self, Fault> {
        let at = |cgroup_config: CgroupConfig| -> Result<Self, Fault> {
            let cgroups = Hierarchies::new(root, around, &cgroup_config)?;
            Ok(Self {
                root: root.clone(),
                around: Arc::clone(around),
                state: state.clone(),
                platform: cgroups.platform(root, around, &cgroup_config),
                cgroup_config,
                requested: None,
                cgroups,
                systemd: Mutex::default(),
                recent: Mutex::default(),
                loaded_units: Answers::default(),
                allowed_cpus: Answers::default(),
            })
        };
        let chosen = choose_cgroup_config(around, options);
        let recorded = state
            .recorded_cgroup_config()
            .filter(|cgroup_config| cgroup_config.boot_id == around.boot_id);
        if let Some(linux) =
            recorded.and_then(|cgroup_config| at(cgroup_config).ok()).filter(Self::root_exists)
        {
            return Ok(Self { requested: chosen.ok(), ..linux });
        }
        let fresh = at(chosen?)?;
        let noted =
            fresh.cgroups.noted_cgroup_config().and_then(|cgroup_config| at(cgroup_config).ok());
        if let Some(linux) = noted.filter(Self::is_in_use) {
            return Ok(Self { requested: Some(fresh.cgroup_config), ..linux });
        }
        if !fresh.is_in_use() {
            let other = CgroupOptions {
                driver: Some(fresh.cgroup_config.driver.other()),
                ..options.clone()
            };
            if let Some(linux) =
                choose_cgroup_config(around, &other).and_then(at).ok().filter(Self::is_in_use)
            {
                return Ok(Self { requested: Some(fresh.cgroup_config), ..linux });
            }
        }
        Ok(fresh)
    }
}
