//! How pure code is handed a node's files.

use std::io;
use std::path::{Path, PathBuf};

/// A node's files, read-only. Paths are absolute, as the node itself sees them.
pub trait Files {
    /// The content of a file, following links.
    fn read(&self, path: &Path) -> io::Result<Vec<u8>>;

    /// The names in a folder, sorted.
    fn list(&self, folder: &Path) -> io::Result<Vec<String>>;

    /// Where a symbolic link points, as it is written.
    fn read_link(&self, path: &Path) -> io::Result<PathBuf>;
}

/// Files in memory, by path. Folders are implied, and there are no links.
impl<T: AsRef<[u8]>> Files for std::collections::BTreeMap<PathBuf, T> {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        Ok(self.get(path).ok_or(io::ErrorKind::NotFound)?.as_ref().to_vec())
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        let inside = self.keys().filter_map(|path| path.strip_prefix(folder).ok()?.iter().next());
        let mut names: Vec<_> = inside.map(|name| name.to_string_lossy().into_owned()).collect();
        names.dedup();
        if names.is_empty() { Err(io::ErrorKind::NotFound.into()) } else { Ok(names) }
    }

    fn read_link(&self, _: &Path) -> io::Result<PathBuf> {
        Err(io::ErrorKind::NotFound.into())
    }
}
