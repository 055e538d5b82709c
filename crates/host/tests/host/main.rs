//! Reading a node's files, from trees made for the purpose and from real machines.
#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

mod devices;
mod noise;
mod root;
mod topology;

use std::fs;
use std::path::PathBuf;

use cpuherd_host::Root;

/// A node's root, in a temporary folder.
struct Tree(tempfile::TempDir);

impl Tree {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn root(&self) -> Root {
        Root::new(self.0.path()).unwrap()
    }

    fn file(&self, path: &str, text: impl std::fmt::Display) -> &Self {
        fs::write(self.place(path), format!("{text}\n")).unwrap();
        self
    }

    fn link(&self, path: &str, target: &str) -> &Self {
        std::os::unix::fs::symlink(target, self.place(path)).unwrap();
        self
    }

    fn place(&self, path: &str) -> PathBuf {
        let path = self.0.path().join(path.trim_start_matches('/'));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }
}
