//! Keeps what systemd said of stopped units, so that a settled node does not wake it.
//!
//! A stopped unit has no cgroup to read, and systemd loads it from disk for every question.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::SystemdError;
use super::properties::{DROP_IN, SAVED_IN};
use crate::Root;

/// Touched whenever systemd has read its files. Old releases do not have it.
pub(super) const LOADED: &str = "/run/systemd/systemd-units-load";
const SAVED_FOR_GOOD_IN: &str = "/etc/systemd/system.control";

/// A file's inode and time. systemd replaces a file to change it.
pub(super) type Mark = (u64, i64, i64);

pub(super) fn mark(root: &Root, path: impl AsRef<Path>) -> Option<Mark> {
    let file = root.shown(path).metadata().ok()?;
    Some((file.ino(), file.mtime(), file.mtime_nsec()))
}

/// The files that change whenever a unit comes or goes, or its `AllowedCPUs` do.
#[derive(Debug, PartialEq, Eq)]
struct Stamp {
    loaded: Option<Mark>,
    own: [Option<Mark>; 4],
}

impl Stamp {
    fn of(root: &Root, unit: &str) -> Self {
        let mark = |path: &str| mark(root, path);
        let drop_in = |folder| mark(&format!("{folder}/{unit}.d/{DROP_IN}"));
        let [transient, control] = SAVED_IN;
        let own = [
            mark(&format!("{transient}/{unit}")),
            drop_in(transient),
            drop_in(control),
            drop_in(SAVED_FOR_GOOD_IN),
        ];
        Self { loaded: mark(LOADED), own }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Answers<T>(Mutex<BTreeMap<String, (Stamp, T)>>);

impl<T: Clone> Answers<T> {
    fn kept(&self) -> MutexGuard<'_, BTreeMap<String, (Stamp, T)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get_or_ask(
        &self,
        root: &Root,
        unit: &str,
        ask: impl FnOnce() -> Result<T, SystemdError>,
    ) -> Result<T, SystemdError> {
        // Before the question, so that a change meanwhile outdates the answer.
        let stamp = Stamp::of(root, unit);
        if let Some((_, answer)) = self.kept().get(unit).filter(|(then, _)| *then == stamp) {
            return Ok(answer.clone());
        }
        let answer = ask()?;
        self.kept().insert(unit.to_owned(), (stamp, answer.clone()));
        Ok(answer)
    }

    /// For what cpuherd has just set itself.
    pub fn note(&self, root: &Root, unit: &str, answer: T) {
        self.kept().insert(unit.to_owned(), (Stamp::of(root, unit), answer));
    }

    /// Drops the outdated ones, and all of them where a reload leaves no sign.
    pub fn prune(&self, root: &Root) {
        self.kept()
            .retain(|unit, (then, _)| then.loaded.is_some() && *then == Stamp::of(root, unit));
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn an_answer_stands_until_one_of_the_units_files_changes() {
        let top = tempfile::tempdir().unwrap();
        let (root, answers) = (Root::new(top.path()).unwrap(), Answers::default());
        let answer_is_new = |number: usize| {
            answers.prune(&root);
            answers.get_or_ask(&root, "a.slice", || Ok(number)).unwrap() == number
        };
        let replace = |path: &str| {
            let (file, draft) = (root.shown(path), top.path().join("draft"));
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(&draft, "").unwrap();
            fs::rename(draft, file).unwrap();
        };
        assert!(answer_is_new(100) && answer_is_new(101), "a reload would go unseen");

        let files = [
            LOADED,
            LOADED,
            "/run/systemd/transient/a.slice",
            "/run/systemd/transient/a.slice.d/50-AllowedCPUs.conf",
            "/run/systemd/system.control/a.slice.d/50-AllowedCPUs.conf",
            "/etc/systemd/system.control/a.slice.d/50-AllowedCPUs.conf",
        ];
        for (number, file) in files.into_iter().enumerate() {
            replace(file);
            assert!(answer_is_new(number), "{file}");
            replace("/run/systemd/system.control/b.slice.d/50-AllowedCPUs.conf");
            assert!(!answer_is_new(99), "{file}");
        }
    }
}
