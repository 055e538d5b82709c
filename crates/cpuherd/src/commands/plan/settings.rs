//! The settings to plan with, and whether a kubelet would start with them.

use cpuherd_input::InputError;
use cpuherd_kubelet::Version;
use cpuherd_kubelet::startup::objections;
use cpuherd_model::{Machine, Settings};

use crate::cli::Common;
use crate::{load, output};

pub struct Loaded {
    pub settings: Settings,
    /// Whether there is no file, so that cpuherd's defaults hold.
    pub defaulted: bool,
    /// Why the kubelet would not start, where cpuherd would.
    pub objections: Vec<String>,
}

/// `kubelet` is the version to be predicted, if one is.
pub fn load(
    common: &Common,
    machine: &Machine,
    kubelet: Option<Version>,
) -> anyhow::Result<Loaded> {
    let mut found = Vec::new();
    let file = load::read_settings(common, |name, bytes| {
        let loaded = cpuherd_input::settings_on(name, bytes, machine)?;
        if let Some(version) = kubelet {
            let document = cpuherd_input::document(name, bytes)?.value;
            let mut report = cpuherd_input::merged_settings(&document);
            // The file may be cpuherd's own, which has other defaults.
            report.settings = loaded.settings.clone();
            let all = objections(&document, &report, Some(machine), version);
            found.extend(all.iter().map(|objection| objection.problem.in_file(name)));
        }
        Ok(loaded)
    });
    let file = file.map_err(|error| match kubelet {
        Some(_) if error.is::<InputError>() => error.context("the kubelet would not start"),
        _ => error,
    })?;
    file.notices.iter().for_each(output::notice);
    Ok(Loaded { settings: file.settings, defaulted: file.path.is_none(), objections: found })
}
