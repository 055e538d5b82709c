//! Follows the settings file. Each new content is judged once; a bad one leaves the old in force.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cpuherd_input::{DEFAULT_SETTINGS, LARGEST_SETTINGS};
use cpuherd_node::{LogLevel, NodeSettings};

use crate::Logger;

/// A file that reads the same after this long is not in the middle of being written.
const STILLNESS: Duration = Duration::from_millis(50);

#[derive(Clone, Debug, Default)]
pub struct Loaded {
    pub configuration: NodeSettings,
    /// To be shown when the settings take effect.
    pub notices: Vec<String>,
}

/// Reads settings as commands do. No `file` means the default one, which need not exist.
pub trait SettingsLoader {
    /// Settings that are sound in themselves.
    fn load(&self, file: Option<&Path>) -> anyhow::Result<Loaded>;

    /// Settings that also fit the machine.
    fn load_checked(&self, file: Option<&Path>) -> anyhow::Result<Loaded>;
}

pub struct SettingsWatch {
    files: Box<dyn SettingsLoader>,
    named: Option<PathBuf>,
    /// What the file held when it was last judged.
    judged: Option<Vec<u8>>,
}

impl SettingsWatch {
    /// Gives no settings if the file is bad and the node `is_in_use`, with earlier ones.
    pub fn start(
        files: Box<dyn SettingsLoader>,
        file: Option<&Path>,
        is_in_use: bool,
        log: &Logger,
    ) -> anyhow::Result<(Self, Option<NodeSettings>)> {
        let mut watch = Self { files, named: file.map(PathBuf::from), judged: None };
        watch.judged = watch.content();
        let error = match watch.files.load_checked(file) {
            Ok(loaded) => return Ok((watch, Some(announce(loaded, log)))),
            Err(error) => error,
        };
        if is_in_use {
            watch.rejected(&format_args!("{error:#}"), log);
            return Ok((watch, None));
        }
        // Settings that only the machine contradicts may have been right for it yesterday.
        let Ok(loaded) = watch.files.load(file) else { return Err(error) };
        let message = format_args!("{error:#}\nGoing on with as much of them as fits.");
        log.write(LogLevel::Error, "settings-misfit", message);
        Ok((watch, Some(announce(loaded, log))))
    }

    pub(crate) fn file(&self) -> &Path {
        self.named.as_deref().unwrap_or(Path::new(DEFAULT_SETTINGS))
    }

    fn content(&self) -> Option<Vec<u8>> {
        let about = self.file().metadata().ok()?;
        // Reading a pipe a second time would wait for ever.
        let is_readable = about.is_file() && about.len() <= LARGEST_SETTINGS as u64;
        is_readable.then(|| std::fs::read(self.file()).ok())?
    }

    /// Follows the file whose settings a command has just put in force.
    pub(crate) fn adopt(&mut self, file: Option<&Path>) {
        self.named = file.filter(|&file| file != DEFAULT_SETTINGS).map(PathBuf::from);
        self.judged = self.content();
    }

    /// New, sound settings. Editors delete and truncate on their way, so a file that is gone or
    /// empty counts only if the operator `is_asking`.
    pub(crate) fn changed(&mut self, is_asking: bool, log: &Logger) -> Option<NodeSettings> {
        let content = self.content();
        if !is_asking {
            if content == self.judged || content.as_ref().is_none_or(Vec::is_empty) {
                return None;
            }
            std::thread::sleep(STILLNESS);
            if self.content() != content {
                return None;
            }
        }
        self.judged = content;
        let loaded = self
            .files
            .load_checked(self.named.as_deref())
            .inspect_err(|error| self.rejected(&format_args!("{error:#}"), log));
        loaded.ok().map(|loaded| announce(loaded, log))
    }

    pub(crate) fn rejected(&self, why: &dyn Display, log: &Logger) {
        let file = self.file().display();
        log.write(
            LogLevel::Error,
            "settings-rejected",
            format_args!("{file} is rejected, and the earlier settings stay in force\n{why}"),
        );
    }
}

fn announce(loaded: Loaded, log: &Logger) -> NodeSettings {
    loaded.notices.iter().for_each(|notice| log.write(LogLevel::Notice, "settings-notice", notice));
    loaded.configuration
}
