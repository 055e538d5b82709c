//! Settings for a live node, checked before anything is written.

use std::path::{Path, PathBuf};

use cpuherd_daemon::{Loaded, SettingsLoader};
use cpuherd_input::DEFAULT_SETTINGS;
use cpuherd_model::{Cpu, Machine};
use cpuherd_node::NodeSettings;

use crate::load::{self, SettingsFile};
use crate::options::Common;

/// The file is recorded by its full path, since it is read again from other folders.
pub(super) fn configuration(file: SettingsFile) -> anyhow::Result<NodeSettings> {
    Ok(NodeSettings {
        settings: file.settings,
        file: file.path.map(std::path::absolute).transpose()?,
    })
}

/// The settings, or all their contradictions at once. A CPU that is merely offline makes none.
pub fn checked_settings(common: &Common) -> anyhow::Result<Loaded> {
    if common.config.is_none() && !load::root(common)?.exists(DEFAULT_SETTINGS) {
        return Ok(Loaded::default());
    }
    let machine = load::machine(common)?;
    let cpus = machine.cpus.iter().map(|cpu| Cpu { online: true, ..cpu.clone() }).collect();
    loaded(load::settings_on(common, &Machine { cpus, ..machine })?)
}

fn loaded(mut file: SettingsFile) -> anyhow::Result<Loaded> {
    Ok(Loaded { notices: std::mem::take(&mut file.notices), configuration: configuration(file)? })
}

/// Lets the daemon read settings as this command line would, from whichever file it follows.
pub struct SettingsFiles(pub Common);

impl SettingsFiles {
    fn naming(&self, file: Option<&Path>) -> Common {
        Common { config: file.map(PathBuf::from), ..self.0.clone() }
    }
}

impl SettingsLoader for SettingsFiles {
    fn load(&self, file: Option<&Path>) -> anyhow::Result<Loaded> {
        loaded(load::settings(&self.naming(file))?)
    }

    fn load_checked(&self, file: Option<&Path>) -> anyhow::Result<Loaded> {
        checked_settings(&self.naming(file))
    }
}
