//! The state file: a ledger, where it applies, and a format number.
//!
//! No content of it stops cpuherd. One that cannot be used is set aside, and one from a newer
//! release is left as it is while this release keeps a file of its own beside it.

mod backup;
mod format1;
mod stored;

use std::hash::{DefaultHasher, Hasher};

use cpuherd_engine::Ledger;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

pub use self::backup::Backup;
use self::format1::{FORMAT, StateFile};
use self::stored::Stored;
use crate::{CgroupConfig, Event, Fault, Host};

const FILE: &str = "state.json";
const FILE_BESIDE_NEWER: &str = "state.format-1.json";

/// The part of a state file that every format shares.
#[derive(Deserialize)]
struct Header {
    format: u64,
}

/// Remembers what the file held last, so that it is parsed and written only when that changes.
#[derive(Debug, Default)]
pub(crate) struct Store {
    /// See [`StateFile::beside`].
    beside: Option<u64>,
    /// The file beside is still there, although the newer one has gone.
    has_leftover: bool,
    content: Option<Vec<u8>>,
    /// What `content` was encoded from, if it was. Comparing costs far less than encoding.
    source: Option<(CgroupConfig, Ledger)>,
}

fn newer_format(content: Option<&[u8]>) -> Option<u64> {
    let header: Header = serde_json::from_slice(content?).ok()?;
    Some(header.format).filter(|&format| format > FORMAT)
}

pub(crate) fn digest(content: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(content);
    hasher.finish()
}

/// The cgroup config in the state file, if it can be read. `read` gives the content of a file by name.
pub fn recorded_cgroup_config(read: impl Fn(&str) -> Option<Vec<u8>>) -> Option<CgroupConfig> {
    let cgroup_config = |file| {
        let stored: StateFile<IgnoredAny> = serde_json::from_slice(&read(file)?).ok()?;
        (stored.format <= FORMAT).then(|| stored.cgroup_config.load())
    };
    cgroup_config(FILE).or_else(|| cgroup_config(FILE_BESIDE_NEWER))
}

/// The ledger in the state file as it was written, for those who only look.
pub fn recorded_ledger(read: impl Fn(&str) -> Option<Vec<u8>>) -> Option<(CgroupConfig, Ledger)> {
    let ledger = |file| {
        let stored: StateFile = serde_json::from_slice(&read(file)?).ok()?;
        (stored.format <= FORMAT).then(|| (stored.cgroup_config.load(), stored.ledger.load()))
    };
    ledger(FILE).or_else(|| ledger(FILE_BESIDE_NEWER))
}

/// A state file as cpuherd understands it, with nothing else. One that cannot be used stays so.
pub fn rewritten_state(content: &[u8]) -> Value {
    let read = |_: &str| Some(content.to_vec());
    let format = serde_json::from_slice(content).ok().map(|header: Header| header.format);
    let cgroup_config: Option<format1::CgroupConfig> = Stored::save(&recorded_cgroup_config(read));
    let ledger = recorded_ledger(read).map(|(_, ledger)| format1::Ledger::save(&ledger));
    json!({"format": format, "site": cgroup_config, "ledger": ledger})
}

/// The form in which it is noted on the lock.
impl CgroupConfig {
    pub fn encode(&self) -> Option<Vec<u8>> {
        serde_json::to_vec(&format1::CgroupConfig::save(self)).ok()
    }

    pub fn decode(content: &[u8]) -> Option<Self> {
        serde_json::from_slice(content).map(format1::CgroupConfig::load).ok()
    }
}

fn decode(
    content: &[u8],
    cgroup_config: &CgroupConfig,
    beside: Option<u64>,
) -> Result<Ledger, String> {
    let stored: StateFile =
        serde_json::from_slice(content).map_err(|error| format!("is damaged ({error})"))?;
    if stored.beside != beside {
        return Err("is older than the one that a newer cpuherd wrote".to_owned());
    }
    let (ledger, recorded) = (stored.ledger.load(), stored.cgroup_config.load());
    if recorded.boot_id != cgroup_config.boot_id {
        return Err("is from another boot".to_owned());
    }
    if (&recorded.roots, recorded.driver) != (&cgroup_config.roots, cgroup_config.driver) {
        return Err("is for cgroups that are gone".to_owned());
    }
    for (index, workload) in ledger.allocations.commands.iter().enumerate() {
        workload.check_names().map_err(|error| format!("is damaged ({error})"))?;
        if ledger.allocations.commands[..index]
            .iter()
            .any(|earlier| earlier.name() == workload.name())
        {
            return Err(format!("is damaged (it has {} twice)", workload.name()));
        }
    }
    Ok(ledger)
}

impl Store {
    fn file(&self) -> &'static str {
        if self.beside.is_some() { FILE_BESIDE_NEWER } else { FILE }
    }

    /// Whether the last load found no file that it could use.
    pub fn is_blank(&self) -> bool {
        self.content.is_none()
    }

    /// The ledger in the file, unless it is unusable or is the one last loaded or saved.
    pub fn load(
        &mut self,
        host: &mut impl Host,
        may_write: bool,
        events: &mut Vec<Event>,
    ) -> Result<Option<Ledger>, Fault> {
        let mut content = host.read_state(FILE)?;
        if content.is_some() && content == self.content {
            self.remove_leftover(host, may_write);
            return Ok(None);
        }
        self.source = None;
        let newer = newer_format(content.as_deref());
        self.beside = newer.and(content.as_deref()).map(digest);
        self.has_leftover = newer.is_none() && host.read_state(FILE_BESIDE_NEWER)?.is_some();
        self.remove_leftover(host, may_write);
        if let Some(format) = newer {
            content = host.read_state(FILE_BESIDE_NEWER)?;
            if content.is_none() && may_write {
                events.push(Event::StateIsNewer { format, beside: FILE_BESIDE_NEWER.to_owned() });
            }
        }
        let is_new = content != self.content;
        let decoded = content
            .as_deref()
            .filter(|_| is_new)
            .map(|content| decode(content, host.cgroup_config(), self.beside));
        match decoded.transpose() {
            Ok(ledger) => {
                self.content = content;
                Ok(ledger)
            }
            Err(why) => {
                self.content = None;
                if may_write {
                    events.push(match host.set_state_aside(self.file()) {
                        Ok(moved_to) => Event::StateSetAside { why, moved_to },
                        Err(fault) => Event::Failed(fault),
                    });
                }
                Ok(None)
            }
        }
    }

    /// Nothing reads it any more, so if it cannot go now, it can go next time.
    fn remove_leftover(&mut self, host: &mut impl Host, may_write: bool) {
        if self.has_leftover && may_write {
            self.has_leftover = host.remove_state(FILE_BESIDE_NEWER).is_err();
        }
    }

    /// Writes `ledger` if the file does not have it yet. `None` removes the file.
    pub fn save(&mut self, host: &mut impl Host, ledger: Option<&Ledger>) -> Result<(), Fault> {
        let source = ledger.map(|ledger| (host.cgroup_config(), ledger));
        if source.is_some()
            && source == self.source.as_ref().map(|(cgroup_config, ledger)| (cgroup_config, ledger))
        {
            return Ok(());
        }
        let encode = |ledger| {
            serde_json::to_vec(&StateFile {
                format: FORMAT,
                cgroup_config: Stored::save(host.cgroup_config()),
                ledger: format1::Ledger::save(ledger),
                beside: self.beside,
            })
        };
        let content = ledger.map(encode).transpose().map_err(Fault::new)?;
        if content != self.content {
            match &content {
                Some(content) => host.write_state(self.file(), content)?,
                None => host.remove_state(self.file())?,
            }
            self.content = content;
        }
        self.source = ledger.map(|ledger| (host.cgroup_config().clone(), ledger.clone()));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every later release has to read it, so it is never edited.
    const FORMAT_1: &str = include_str!("../../tests/data/state-format-1.json");

    fn decoded(text: &str) -> Result<Ledger, String> {
        decode(text.as_bytes(), &recorded_cgroup_config(|_| Some(FORMAT_1.into())).unwrap(), None)
    }

    #[test]
    fn format_1_keeps_its_pins_and_what_is_to_be_put_back() {
        let ledger = decoded(FORMAT_1).unwrap();
        assert_eq!(ledger.workload("db").unwrap().exclusive_cpus().to_string(), "2-3");
        assert_eq!(ledger.settings.reserved_cpus.to_string(), "0");
        assert_eq!(ledger.overrides.values[0].original.to_string(), "max");
    }

    #[test]
    fn a_file_that_cannot_be_used_says_why() {
        let cases = [
            ("this-boot", "another", "is from another boot"),
            ("systemd", "cgroupfs", "is for cgroups that are gone"),
            ("\"db\"", "\"../db\"", "is damaged"),
            ("/system.slice", "/../etc", "is damaged"),
            ("2-3", "two", "is damaged"),
            ("\"format\": 1", "\"format\": 1, \"beside\": 5", "is older"),
        ];
        for (old, new, why) in cases {
            let got = decoded(&FORMAT_1.replace(old, new)).unwrap_err();
            assert!(got.starts_with(why), "{new}: {got}");
        }
    }
}
