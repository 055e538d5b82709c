//! The settings that `--proposed` would leave a node with.

use std::path::Path;

use cpuherd_input::LARGEST_SETTINGS;
use cpuherd_kubelet::configuration::{self, Configuration};

use super::evidence::in_place_of;
use crate::load;

/// The settings once the file at `path` is rolled out. Flags and drop-ins still override it.
pub fn settings(path: &Path, current: Option<&Configuration>) -> anyhow::Result<Configuration> {
    let (name, bytes) = (load::name(path), load::bytes(path, LARGEST_SETTINGS)?);
    let alone = configuration::from_file(&name, &bytes)?;
    let layered = current.and_then(|found| found.with_proposed(path, &name, &bytes));
    Ok(layered.unwrap_or_else(|| in_place_of(alone, current.cloned())))
}
