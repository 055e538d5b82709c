//! The units that `pin --persist` writes, which pin a service again in each boot.

use std::collections::BTreeSet;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::{fs, os};

use atomic_write_file::AtomicWriteFile;
use cpuherd_node::Fault;

use super::pinning::{Services, is_service};
use crate::Root;

const UNITS: &str = "/etc/systemd/system";
pub(crate) const BOOT_UNIT: &str = "cpuherd-pin-";

/// One word of `ExecStart`, in which systemd expands nothing.
fn quoted(word: &str) -> String {
    let escaped = word.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    format!("\"{}\"", escaped.replace('%', "%%").replace('$', "$$"))
}

impl Services {
    /// Has `command` run before `unit` first starts in each boot. Returns whether that is a change.
    pub fn persist(&self, unit: &str, command: &[String]) -> Result<bool, Fault> {
        let (file, link) = boot_files(&self.root, unit);
        let words: Vec<_> = command.iter().map(|word| quoted(word)).collect();
        let paths = command.iter().filter_map(|word| {
            word.strip_prefix("--config=").or_else(|| word.strip_prefix("--state-dir="))
        });
        let needed: Vec<_> = words.first().cloned().into_iter().chain(paths.map(quoted)).collect();
        let content = format!(
            "# Written by `cpuherd pin --persist`. `cpuherd unpin` removes it.\n\
             [Unit]\nDescription=Exclusive CPUs for {unit}\nDefaultDependencies=no\n\
             RequiresMountsFor={}\nBefore={unit}\n\n\
             [Service]\nType=oneshot\nRemainAfterExit=yes\nSlice=system.slice\nExecStart={}\n",
            needed.join(" "),
            words.join(" ")
        );
        if link.exists() && fs::read_to_string(&file).is_ok_and(|old| old == content) {
            return Ok(false);
        }
        let write = || {
            let mut new = AtomicWriteFile::open(&file)?;
            new.write_all(content.as_bytes())?;
            new.commit()?;
            link.parent().map_or(Ok(()), fs::create_dir_all)?;
            match os::unix::fs::symlink(&file, &link) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
                _ => Ok(true),
            }
        };
        write().map_err(|error| Fault::io("write", &file, &error))
    }

    pub fn unpersist(&self, unit: &str) -> Result<(), Fault> {
        let (file, link) = boot_files(&self.root, unit);
        // The unit's file goes last, since it is the record of the link.
        for path in [&link, &file] {
            match fs::remove_file(path) {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    return Err(Fault::io("remove", path, &error));
                }
                _ => {}
            }
        }
        _ = link.parent().map(fs::remove_dir);
        let name = boot_unit(unit);
        self.systemd.stop(&name).map_err(|error| error.to_fault("stop", &name))
    }
}

/// An instance's `@` is kept, so its boot unit is an instance too, with a file of its own.
fn boot_unit(unit: &str) -> String {
    [BOOT_UNIT, unit].concat()
}

/// The boot unit's file, and the link by which `unit` wants it.
fn boot_files(root: &Root, unit: &str) -> (PathBuf, PathBuf) {
    let (folder, name) = (root.shown(UNITS), boot_unit(unit));
    (folder.join(&name), folder.join(format!("{unit}.wants")).join(name))
}

/// The units that are pinned again in each boot.
pub fn persistent_pins(root: &Root) -> BTreeSet<String> {
    let names = root.list(UNITS).unwrap_or_default();
    let units = names.iter().filter_map(|name| name.strip_prefix(BOOT_UNIT));
    units.filter(|unit| is_service(unit)).map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn systemd_expands_nothing_in_a_quoted_word() {
        assert_eq!(quoted("a b\\x2d\"%i$HOME\n"), r#""a b\\x2d\"%%i$$HOME\n""#);
    }
}
