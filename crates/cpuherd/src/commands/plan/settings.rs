//! The settings to plan with, and whether a kubelet would start with them.

use anyhow::bail;
use cpuherd_host::Given;
use cpuherd_input::{InputError, Problem};
use cpuherd_kubelet::Version;
use cpuherd_kubelet::configuration::{Configuration, discover};
use cpuherd_kubelet::startup::objections;
use cpuherd_model::{Machine, Settings};

use crate::cli::Common;
use crate::commands::doctor::evidence;
use crate::{load, output};

pub struct Loaded {
    pub settings: Settings,
    /// Whether there is no file, so that cpuherd's defaults hold.
    pub defaulted: bool,
    /// Why the kubelet would not start, where cpuherd would.
    pub objections: Vec<String>,
    pub version: Version,
}

pub fn has_kubelet(common: &Common) -> anyhow::Result<bool> {
    Ok(evidence::root(common)?.is_some_and(|root| discover(&root).is_some()))
}

/// Those of the node's own kubelet, if it has one and `--config` names no others.
pub fn for_kubelet(
    common: &Common,
    machine: &Machine,
    version: Option<Version>,
) -> anyhow::Result<Loaded> {
    let root = evidence::root(common)?.filter(|_| common.config.is_none());
    let Some((root, found)) = root.and_then(|root| discover(&root).map(|found| (root, found)))
    else {
        return from_file(common, machine, Some(version.unwrap_or(Version::REFERENCE)));
    };
    let given = || Given { configuration: Some(found.clone()), ..Given::default() };
    let version = version.or_else(|| cpuherd_host::gather(&root, given()).version);
    from_node(&found, machine, version.unwrap_or(Version::REFERENCE))
}

fn from_node(found: &Configuration, machine: &Machine, version: Version) -> anyhow::Result<Loaded> {
    if let Some(fault) = found.faults.first() {
        bail!("cannot read the kubelet's settings: {fault}");
    }
    let located = |problem: &Problem| match found.origin(&problem.key) {
        Some(origin) => format!("{origin}: {problem}"),
        None => problem.to_string(),
    };
    let report = cpuherd_input::merged_settings(&found.effective);
    let problems: Vec<_> = report.problems(Some(machine)).iter().map(located).collect();
    if !problems.is_empty() {
        bail!("the kubelet would not start: {}", problems.join("\n"));
    }
    let objections = objections(&found.effective, &report, Some(machine), version);
    let objections = objections.iter().map(|objection| located(&objection.problem)).collect();
    Ok(Loaded { settings: report.settings, defaulted: false, objections, version })
}

/// `kubelet` is the version to be predicted, if one is.
pub fn from_file(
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
    Ok(Loaded {
        settings: file.settings,
        defaulted: file.path.is_none(),
        objections: found,
        version: kubelet.unwrap_or(Version::REFERENCE),
    })
}
