//! Follows the settings file. Each new content is judged once; a bad one leaves the old in force.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cpuherd_node::{Configuration, Severity};

use super::log::Log;
use crate::cli::Common;
use crate::live::{Checked, Live, checked_settings};
use crate::load::{self, DEFAULT_SETTINGS};

/// A file that reads the same after this long is not in the middle of being written.
const STILLNESS: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub struct SettingsWatch {
    /// Its `config` is the file that is followed.
    common: Common,
    /// What the file held when it was last judged.
    judged: Option<Vec<u8>>,
}

impl SettingsWatch {
    /// Gives no settings if the file is bad and a ledger has earlier ones to go on with.
    pub fn start(common: &Common, log: &Log) -> anyhow::Result<(Self, Option<Configuration>)> {
        let (node, view) = Live::new(common, Configuration::default())?.view()?;
        let is_in_use = node.host().is_in_use();
        // A restart goes on with the file that is in force, which `reload` may have named.
        let in_force = view.ledger.settings_file.filter(|file| file != DEFAULT_SETTINGS);
        let config = common.config.as_deref().map(std::path::absolute).transpose()?.or(in_force);
        let mut watch = Self { common: Common { config, ..common.clone() }, judged: None };
        watch.judged = watch.content();
        let error = match checked_settings(&watch.common) {
            Ok(checked) => return Ok((watch, Some(announce(checked, log)))),
            Err(error) => error,
        };
        if is_in_use {
            watch.rejected(&format_args!("{error:#}"), log);
            return Ok((watch, None));
        }
        // Settings that only the machine contradicts may have been right for it yesterday.
        let Ok(file) = load::settings(&watch.common) else { return Err(error) };
        log.say(
            Severity::Error,
            "settings-misfit",
            format_args!("{error:#}\nGoing on with as much of them as fits."),
        );
        Ok((watch, Some(announce(Checked::new(file)?, log))))
    }

    pub fn file(&self) -> &Path {
        self.common.config.as_deref().unwrap_or(Path::new(DEFAULT_SETTINGS))
    }

    fn content(&self) -> Option<Vec<u8>> {
        // Reading a pipe a second time would wait for ever.
        let file = Some(self.file()).filter(|file| file.is_file())?;
        load::bytes(file, cpuherd_input::LARGEST_SETTINGS).ok()
    }

    /// Follows the file whose settings a command has just put in force.
    pub fn adopt(&mut self, file: Option<&Path>) {
        self.common.config = file.filter(|&file| file != DEFAULT_SETTINGS).map(PathBuf::from);
        self.judged = self.content();
    }

    /// New, sound settings. Editors delete and truncate on their way, so a file that is gone or
    /// empty counts only if the operator `is_asking`.
    pub fn changed(&mut self, is_asking: bool, log: &Log) -> Option<Configuration> {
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
        let checked = checked_settings(&self.common)
            .inspect_err(|error| self.rejected(&format_args!("{error:#}"), log));
        checked.ok().map(|checked| announce(checked, log))
    }

    pub fn rejected(&self, why: &dyn Display, log: &Log) {
        let file = self.file().display();
        log.say(
            Severity::Error,
            "settings-rejected",
            format_args!("{file} is rejected, and the earlier settings stay in force\n{why}"),
        );
    }
}

fn announce(checked: Checked, log: &Log) -> Configuration {
    checked.notices.iter().for_each(|notice| log.say(Severity::Notice, "settings-notice", notice));
    checked.configuration
}
