//! Where unit files are, and two ways to avoid parsing them all at every start.

use std::fs::File;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use super::answers::{LOADED, Mark, mark};
use super::pinning::is_service;
use crate::Root;

/// systemd's search path. Of files with one name, the first counts.
const FOLDERS: [&str; 12] = [
    "/etc/systemd/system.control",
    "/run/systemd/system.control",
    "/run/systemd/transient",
    "/run/systemd/generator.early",
    "/etc/systemd/system",
    "/etc/systemd/system.attached",
    "/run/systemd/system",
    "/run/systemd/system.attached",
    "/run/systemd/generator",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/run/systemd/generator.late",
];
/// Where `/usr` is not merged, packages put their units here.
const UNMERGED: &str = "/lib/systemd/system";

pub(super) fn search_path(root: &Root) -> impl Iterator<Item = (usize, &'static str)> {
    let unmerged = root.read_link("/lib").is_err().then_some(UNMERGED);
    FOLDERS.into_iter().chain(unmerged).enumerate()
}

/// Whether systemd's own settings or the kernel's arguments give it a `CPUAffinity=`.
pub(crate) fn manager_has_affinity(root: &Root) -> bool {
    let files = ["/etc", "/run", "/usr/local/lib", "/usr/lib"].into_iter().flat_map(|top| {
        let folder = format!("{top}/systemd/system.conf.d");
        let drop_ins = root.list(&folder).unwrap_or_default().into_iter();
        drop_ins
            .map(move |name| format!("{folder}/{name}"))
            .chain([format!("{top}/systemd/system.conf")])
    });
    let sets_it = |line: &str| {
        line.split_once('=')
            .is_some_and(|(key, cpus)| key.trim() == "CPUAffinity" && !cpus.trim().is_empty())
    };
    root.read_text("/proc/cmdline")
        .is_ok_and(|arguments| arguments.contains("systemd.cpu_affinity="))
        || files.filter_map(|file| root.read_text(file).ok()).any(|text| text.lines().any(sets_it))
}

pub(super) fn is_slice(name: &str) -> bool {
    name.rsplit_once('.').is_some_and(|(_, kind)| kind == "slice")
}

/// All that changes when the files of a service or a slice do. Packages replace their files, which
/// shows in the folder, so only other files are looked at one by one.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct UnitFilesStamp(Vec<(PathBuf, Option<Mark>)>);

impl UnitFilesStamp {
    pub fn of(root: &Root) -> Self {
        let mut paths = vec![PathBuf::from(LOADED)];
        for (_, folder) in search_path(root) {
            let is_packaged =
                folder.ends_with("/lib/systemd/system") && !folder.contains("/local/");
            if is_packaged {
                paths.push(folder.into());
                continue;
            }
            for name in root.list(folder).unwrap_or_default() {
                let (path, unit) = (Path::new(folder).join(&name), name.strip_suffix(".d"));
                if unit
                    .is_some_and(|unit| is_service(unit) || is_slice(unit) || !unit.contains('.'))
                {
                    paths.extend(
                        root.list(&path).unwrap_or_default().iter().map(|it| path.join(it)),
                    );
                } else if is_service(&name) || is_slice(&name) {
                    paths.push(path);
                }
            }
        }
        Self(paths.into_iter().map(|path| (path.clone(), mark(root, path))).collect())
    }
}

/// Those of `names` that are plain files with neither setting. Every start looks at hundreds, so
/// each gets the fewest system calls.
pub(super) fn files_without_cpus<'a>(
    root: &Root,
    folder: &str,
    names: impl Iterator<Item = &'a String>,
) -> Vec<String> {
    let Some(folder) = root.resolve(folder).ok().and_then(|real| File::open(real).ok()) else {
        return Vec::new();
    };
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let mut bytes = vec![0; 16 << 10];
    let has_no_cpus = |name: &&String| {
        let file = rustix::fs::openat(&folder, *name, flags, Mode::empty());
        let length = file.and_then(|file| rustix::io::read(file, &mut bytes[..]));
        let whole = length.ok().filter(|&length| length < bytes.len());
        let text = whole.and_then(|length| str::from_utf8(&bytes[..length]).ok());
        text.is_some_and(|text| !text.contains("CPUAffinity") && !text.contains("AllowedCPUs"))
    };
    names.filter(|name| name.strip_suffix(".d").is_none()).filter(has_no_cpus).cloned().collect()
}
