//! Settings for a live node, checked before anything is written.

use cpuherd_model::{Cpu, Machine};
use cpuherd_node::Configuration;

use crate::cli::Common;
use crate::load::{self, DEFAULT_SETTINGS, SettingsFile};

#[derive(Clone, Debug, Default)]
pub struct Checked {
    pub configuration: Configuration,
    /// To be shown when the settings take effect.
    pub notices: Vec<String>,
}

/// The file is recorded by its full path, since it is read again from other folders.
pub(super) fn configuration(file: SettingsFile) -> anyhow::Result<Configuration> {
    Ok(Configuration {
        settings: file.settings,
        file: file.path.map(std::path::absolute).transpose()?,
    })
}

/// The settings, or all their contradictions at once. A CPU that is merely offline makes none.
pub fn checked_settings(common: &Common) -> anyhow::Result<Checked> {
    if common.config.is_none() && !load::root(common)?.exists(DEFAULT_SETTINGS) {
        return Ok(Checked::default());
    }
    let machine = load::machine(common)?;
    let cpus = machine.cpus.iter().map(|cpu| Cpu { online: true, ..cpu.clone() }).collect();
    Checked::new(load::settings_on(common, &Machine { cpus, ..machine })?)
}

impl Checked {
    pub fn new(mut file: SettingsFile) -> anyhow::Result<Self> {
        Ok(Self { notices: std::mem::take(&mut file.notices), configuration: configuration(file)? })
    }
}
