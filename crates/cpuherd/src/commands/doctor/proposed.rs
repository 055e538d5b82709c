//! The settings that `--proposed` would leave a node with.

use std::io;
use std::path::{Path, PathBuf};

use cpuherd_host::Root;
use cpuherd_input::LARGEST_SETTINGS;
use cpuherd_kubelet::configuration::{self, Configuration};
use cpuherd_model::Files;

use super::evidence::in_place_of;
use crate::load;

/// The settings once the file at `path` is rolled out. Flags and drop-ins still override it.
pub fn settings(
    path: &Path,
    root: Option<&Root>,
    current: Option<&Configuration>,
) -> anyhow::Result<Configuration> {
    let bytes = load::bytes(path, LARGEST_SETTINGS)?;
    let alone = configuration::from_file(&load::name(path), &bytes)?;
    let discovered =
        root.and_then(|root| configuration::discover(root)).filter(|found| Some(found) == current);
    let overlay = root
        .zip(discovered)
        .and_then(|(root, found)| Some(Overlay { root, path: place_of(path, &found)?, bytes }));
    let layered = overlay.and_then(|overlay| {
        // What is wrong with the proposal is to be mended there, and not in the node's own file.
        Some(configuration::discover(&overlay)?.with_file_called(&overlay.path, &load::name(path)))
    });
    Ok(layered.unwrap_or_else(|| in_place_of(alone, current.cloned())))
}

/// A `.conf` file is a drop-in of that name. Any other replaces the main file, if there is one.
fn place_of(proposed: &Path, found: &Configuration) -> Option<PathBuf> {
    let (main, drop_ins) =
        (found.flag("config").map(Path::new), found.flag("config-dir").map(Path::new));
    let name = proposed.file_name()?;
    let is_drop_in = proposed.extension().is_some_and(|kind| kind == "conf")
        && main.and_then(Path::file_name) != Some(name);
    match (main, drop_ins) {
        (_, Some(folder)) if is_drop_in => {
            let namesake = found.files.iter().find(|file| file.file_name() == Some(name));
            Some(namesake.cloned().unwrap_or_else(|| folder.join(name)))
        }
        (Some(file), _) => Some(file.to_owned()),
        (None, folder) => Some(folder?.join("99-proposed.conf")),
    }
}

/// A node's files, with one added or replaced.
struct Overlay<'a> {
    root: &'a Root,
    path: PathBuf,
    bytes: Vec<u8>,
}

impl Files for Overlay<'_> {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        if path == self.path { Ok(self.bytes.clone()) } else { Files::read(self.root, path) }
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        let mut names = Files::list(self.root, folder)?;
        let added = self.path.file_name().filter(|_| self.path.parent() == Some(folder));
        names.extend(added.map(|name| name.to_string_lossy().into_owned()));
        names.sort_unstable();
        names.dedup();
        Ok(names)
    }

    fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
        Files::read_link(self.root, path)
    }
}
