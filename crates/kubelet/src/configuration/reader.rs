//! Reads a node's files, and keeps account of what was read and what went wrong.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use cpuherd_input::{Document, InputError};
use cpuherd_model::Files;

use super::{ConfigurationFault, FaultKind, Origin};
use crate::redact;

#[derive(Clone)]
pub struct ConfigurationReader<'a> {
    pub files: &'a dyn Files,
    pub read: BTreeSet<PathBuf>,
    pub deletions: BTreeMap<String, Origin>,
    pub faults: Vec<ConfigurationFault>,
    pub notes: Vec<String>,
}

impl<'a> ConfigurationReader<'a> {
    pub fn new(files: &'a dyn Files) -> Self {
        Self {
            files,
            read: BTreeSet::new(),
            deletions: BTreeMap::new(),
            faults: Vec::new(),
            notes: Vec::new(),
        }
    }

    /// Whether its folder lists it: so too for a link that leads nowhere.
    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        let path = path.as_ref();
        let names = self.list(path.parent().unwrap_or(path));
        names.iter().any(|name| path.file_name().is_some_and(|wanted| wanted == name.as_str()))
    }

    pub fn list(&self, folder: impl AsRef<Path>) -> Vec<String> {
        self.files.list(folder.as_ref()).unwrap_or_default()
    }

    /// A file that need not be there, unless it is `needed_by` something.
    pub fn bytes(&mut self, path: &Path, needed_by: Option<&Origin>) -> Option<Vec<u8>> {
        let bytes = self.files.read(path).map_err(|error| self.failed(path, &error, needed_by));
        self.read.extend(bytes.is_ok().then(|| path.to_owned()));
        bytes.ok()
    }

    pub fn text(&mut self, path: &Path, needed_by: Option<&Origin>) -> Option<String> {
        let bytes = self.bytes(path, needed_by)?;
        Some(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
    }

    pub fn document(&mut self, path: &Path, bytes: &[u8]) -> Option<Document> {
        let malformed = |error: InputError| {
            for problem in error.problems {
                let origin = Origin::at(path, problem.line);
                let cause = redact::without_words_of(bytes, &problem.cause);
                self.fault(FaultKind::Malformed, origin, cause, problem.remedy);
            }
        };
        cpuherd_input::document("", bytes).map_err(malformed).ok()
    }

    pub fn failed(&mut self, path: &Path, error: &io::Error, needed_by: Option<&Origin>) {
        match (error.kind(), needed_by) {
            (ErrorKind::NotFound | ErrorKind::NotADirectory, None) => {}
            (ErrorKind::NotFound | ErrorKind::NotADirectory, Some(origin)) => self.fault(
                FaultKind::Missing,
                origin.clone(),
                format!("{} does not exist", path.display()),
                "restore it, or correct the path",
            ),
            (kind, _) => {
                let remedy =
                    if kind == ErrorKind::PermissionDenied { "run this as root" } else { "" };
                let cause = format!("it cannot be read: {error}");
                self.fault(FaultKind::Unreadable, Origin::at(path, None), cause, remedy);
            }
        }
    }

    pub fn fault(
        &mut self,
        kind: FaultKind,
        origin: Origin,
        cause: impl Into<String>,
        remedy: impl Into<String>,
    ) {
        self.faults.push(ConfigurationFault {
            kind,
            origin,
            cause: cause.into(),
            remedy: remedy.into(),
        });
    }
}
