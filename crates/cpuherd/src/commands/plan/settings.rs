//! The settings to plan with, and whether a kubelet would start with them.

use cpuherd_input::InputError;
use cpuherd_model::{Machine, Settings};

use crate::cli::Common;
use crate::{load, output};

pub struct Loaded {
    pub settings: Settings,
    /// Whether there is no file, so that cpuherd's defaults hold.
    pub defaulted: bool,
}

pub fn load(common: &Common, machine: &Machine, for_kubelet: bool) -> anyhow::Result<Loaded> {
    let file = load::settings_on(common, machine).map_err(|error| {
        if for_kubelet && error.is::<InputError>() {
            error.context("the kubelet would not start")
        } else {
            error
        }
    })?;
    file.notices.iter().for_each(output::notice);
    Ok(Loaded { settings: file.settings, defaulted: file.path.is_none() })
}
