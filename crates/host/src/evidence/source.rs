//! Reads under a root, and remembers what it read for a snapshot to be made from.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::{FileError, Root};

pub(crate) struct Source<'a> {
    pub root: &'a Root,
    taken: RefCell<BTreeMap<PathBuf, Entry>>,
    failures: RefCell<Vec<String>>,
}

pub(crate) enum Entry {
    File(Vec<u8>),
    Folder,
}

impl<'a> Source<'a> {
    pub fn new(root: &'a Root) -> Self {
        Self { root, taken: RefCell::default(), failures: RefCell::default() }
    }

    /// `None` if there is no such file. Any other failure is also noted for the report.
    pub fn bytes(&self, path: impl AsRef<Path>) -> Result<Option<Vec<u8>>, FileError> {
        match self.root.read(&path) {
            Ok(bytes) => {
                self.keep(path.as_ref(), Entry::File(bytes.clone()));
                Ok(Some(bytes))
            }
            Err(error) if error.is_absent() => Ok(None),
            Err(error) => {
                self.failures.borrow_mut().push(error.to_string());
                Err(error)
            }
        }
    }

    /// A kernel file, which may vanish or refuse at any time.
    pub fn text(&self, path: impl AsRef<Path>) -> Option<String> {
        let text = self.root.read_text(&path).ok()?;
        self.keep(path.as_ref(), Entry::File(format!("{text}\n").into()));
        Some(text)
    }

    pub fn has_folder(&self, path: &Path) -> bool {
        let exists = self.root.resolve(path).is_ok_and(|real| real.is_dir());
        if exists {
            self.keep(path, Entry::Folder);
        }
        exists
    }

    /// The names of the folders in a folder, links to them left out.
    pub fn folders_in(&self, path: &Path) -> Vec<String> {
        let entries = self.root.resolve(path).ok().and_then(|real| real.read_dir().ok());
        let folders = entries
            .into_iter()
            .flatten()
            .flatten()
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }

    pub fn keep(&self, path: impl Into<PathBuf>, entry: Entry) {
        self.taken.borrow_mut().insert(path.into(), entry);
    }

    pub fn failures(&self) -> Vec<String> {
        self.failures.borrow().clone()
    }

    pub fn into_entries(self) -> BTreeMap<PathBuf, Entry> {
        self.taken.into_inner()
    }
}
