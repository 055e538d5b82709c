//! One small archive that stands in for a node: a gzipped tar of its files, without its secrets.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use cpuherd_doctor::secrets::{clean_settings, clean_text};
use cpuherd_kubelet::configuration::{self, Configuration};
use cpuherd_model::Files;
use flate2::Compression;
use flate2::bufread::GzDecoder;
use flate2::write::GzEncoder;
use tar::{EntryType, Header};

use crate::Root;
use crate::evidence::{Entry, FACTS, Given, KEPT_LOG, Source, gather_from, keep_cgroups};

/// Far above any real snapshot. They bound what a wrong archive can put on the disk.
const MOST_BYTES: u64 = 512 << 20;
const MOST_ENTRIES: usize = 500_000;

/// What `topology` reads. A `*` stands for any ending of a name.
const MACHINE: [&str; 12] = [
    "/proc/meminfo",
    "/proc/sys/kernel/{osrelease,pid_max,threads-max}",
    "/proc/sys/kernel/random/boot_id",
    "/sys/devices/cpu_*/cpus",
    "/sys/devices/system/cpu/{online,present,possible,isolated,nohz_full}",
    "/sys/devices/system/cpu/cpu*/cpu_capacity",
    "/sys/devices/system/cpu/cpu*/cpufreq/cpuinfo_max_freq",
    "/sys/devices/system/cpu/cpu*/topology/{core_id,physical_package_id,core_siblings*,thread_siblings*}",
    "/sys/devices/system/cpu/cpu*/cache/index*/{id,level,shared_cpu_*}",
    "/sys/devices/system/node/node*/{cpulist,cpumap,distance,meminfo}",
    "/sys/devices/system/node/node*/hugepages/hugepages-*/nr_hugepages",
    "/sys/kernel/mm/hugepages/hugepages-*/nr_hugepages",
];

pub struct Snapshot {
    entries: BTreeMap<PathBuf, Entry>,
    /// What is on the node, and could not be read.
    pub gaps: Vec<String>,
}

impl Snapshot {
    /// `own_settings` is cpuherd's file, and `state_dir` an unusual folder for its ledger.
    pub fn take(root: &Root, own_settings: &Path, state_dir: Option<&Path>) -> Self {
        let source = Source::new(root);
        // First, so that of a value read twice the one that `doctor` saw is kept.
        keep_cgroups(&source, state_dir);
        let configuration = keep_settings(&source);
        let faults = configuration.iter().flat_map(|found| &found.faults);
        let unreadable = faults.filter(|fault| fault.kind == configuration::FaultKind::Unreadable);
        let mut gaps: Vec<_> = unreadable.map(ToString::to_string).collect();

        let (mut node, facts, log) =
            gather_from(&source, Given { configuration, state_dir, ..Given::default() });
        gaps.append(&mut node.unread);
        source.keep(FACTS, Entry::File(serde_json::to_vec_pretty(&facts).unwrap_or_default()));
        match log {
            Some(log) => source.keep(KEPT_LOG, Entry::File(log.into())),
            None => gaps.push("found no log of the kubelet".to_owned()),
        }
        for path in MACHINE.iter().flat_map(|pattern| matching(root, pattern)) {
            source.text(path);
        }
        source.text(own_settings);
        Self { entries: source.into_entries(), gaps }
    }

    pub fn files(&self) -> usize {
        self.entries.values().filter(|entry| matches!(entry, Entry::File(_))).count()
    }

    pub fn write(&self, to: impl Write) -> io::Result<()> {
        let mut archive = tar::Builder::new(GzEncoder::new(to, Compression::default()));
        for (path, entry) in &self.entries {
            let path: PathBuf = path
                .components()
                .filter(|part| matches!(part, std::path::Component::Normal(_)))
                .collect();
            let (kind, mode, content): (_, _, &[u8]) = match entry {
                Entry::File(bytes) => (EntryType::Regular, 0o644, bytes),
                Entry::Folder => (EntryType::Directory, 0o755, &[]),
                Entry::Link(_) => (EntryType::Symlink, 0o777, &[]),
            };
            let mut header = Header::new_gnu();
            header.set_entry_type(kind);
            header.set_mode(mode);
            header.set_size(content.len() as u64);
            match entry {
                _ if path.as_os_str().is_empty() => {}
                Entry::Link(target) => archive.append_link(&mut header, path, target)?,
                _ => archive.append_data(&mut header, path, content)?,
            }
        }
        archive.into_inner()?.finish()?.flush()
    }

    /// Whether `path` is an archive that [`Snapshot::write`] made, and not just any other.
    pub fn is_one(path: &Path) -> bool {
        let look = || -> io::Result<bool> {
            let bytes = GzDecoder::new(BufReader::new(File::open(path)?)).take(MOST_BYTES);
            for entry in tar::Archive::new(bytes).entries()? {
                if Path::new("/").join(entry?.path()?) == Path::new(FACTS) {
                    return Ok(true);
                }
            }
            Ok(false)
        };
        // What was read from a pipe could not be read again.
        path.is_file() && look().unwrap_or(false)
    }

    /// Unpacks files, folders and links into `folder`, and nothing outside it.
    pub fn unpack(archive: &Path, folder: &Path) -> io::Result<()> {
        let too_large =
            || io::Error::new(ErrorKind::FileTooLarge, "it holds far more than a snapshot does");
        let bytes = GzDecoder::new(BufReader::new(File::open(archive)?)).take(MOST_BYTES);
        let (mut archive, mut size) = (tar::Archive::new(bytes), 0_u64);
        for (count, entry) in archive.entries()?.enumerate() {
            let mut entry = entry?;
            size = size.saturating_add(entry.size());
            if size >= MOST_BYTES || count >= MOST_ENTRIES {
                return Err(too_large());
            }
            let path = entry.path()?.into_owned();
            match entry.header().entry_type() {
                // Its mode is left out, since a read-only folder could be neither filled nor removed.
                EntryType::Directory if is_plainly_inside(folder, &path) => {
                    fs::create_dir_all(folder.join(path))?;
                }
                EntryType::Regular | EntryType::Symlink => drop(entry.unpack_in(folder)?),
                _ => {}
            }
        }
        // Only reading to the end checks the archive's checksum.
        io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop)
    }
}

/// Whether `path` stays below `folder`, with no `..` and no link on the way.
fn is_plainly_inside(folder: &Path, path: &Path) -> bool {
    use std::path::Component::{CurDir, Normal};
    path.components().all(|part| matches!(part, CurDir | Normal(_)))
        && path
            .ancestors()
            .all(|part| part.as_os_str().is_empty() || !folder.join(part).is_symlink())
}

/// The paths that fit a pattern, whose last part may be a choice in braces.
fn matching(root: &Root, pattern: &str) -> Vec<PathBuf> {
    pattern.split('/').skip(1).fold(vec![PathBuf::from("/")], |folders, part| {
        let choices = || part.trim_matches(['{', '}']).split(',');
        let inside = |folder: &PathBuf| -> Vec<PathBuf> {
            if !part.contains('*') {
                return choices().map(|name| folder.join(name)).collect();
            }
            let fits = |name: &String| {
                choices().any(|choice| {
                    choice.strip_suffix('*').map_or(name == choice, |start| name.starts_with(start))
                })
            };
            root.list(folder)
                .unwrap_or_default()
                .into_iter()
                .filter(fits)
                .map(|name| folder.join(name))
                .collect()
        };
        folders.iter().flat_map(inside).collect()
    })
}

/// Notes what the search for the kubelet's settings touches.
struct Trail<'a> {
    root: &'a Root,
    files: RefCell<BTreeMap<PathBuf, Vec<u8>>>,
    folders: RefCell<BTreeSet<PathBuf>>,
}

impl Files for Trail<'_> {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        let bytes = Files::read(self.root, path)?;
        if !path.starts_with("/proc") {
            self.files.borrow_mut().insert(path.to_owned(), bytes.clone());
        }
        Ok(bytes)
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        let names = Files::list(self.root, folder)?;
        self.folders.borrow_mut().insert(folder.to_owned());
        Ok(names)
    }

    fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
        Files::read_link(self.root, path)
    }
}

/// Keeps enough for that search to end the same way in the snapshot.
fn keep_settings(source: &Source) -> Option<Configuration> {
    let root = source.root;
    let trail = Trail { root, files: RefCell::default(), folders: RefCell::default() };
    let (found, running) = (configuration::discover(&trail), configuration::running(&trail));
    let drop_ins = found.as_ref().and_then(|found| found.flag("config-dir"));
    for folder in trail.folders.into_inner() {
        let has_drop_ins = drop_ins.is_some_and(|top| folder.starts_with(top));
        for name in root.list(&folder).unwrap_or_default() {
            let (path, is_kubelets) = (
                folder.join(&name),
                ["kube", "k3s", "rke2"].iter().any(|word| name.contains(word)),
            );
            match root.read_link(&path) {
                // Such a link enables a unit.
                Ok(target)
                    if is_kubelets && folder.extension().is_some_and(|kind| kind == "wants") =>
                {
                    source.keep(path, Entry::Link(target));
                }
                // Of a file that the kubelet ignores, only the name matters.
                _ if has_drop_ins && root.open(&path).is_ok() => {
                    source.keep(path, Entry::File(Vec::new()));
                }
                _ => {}
            }
        }
        source.keep(folder, Entry::Folder);
    }
    for (path, bytes) in clean_settings(trail.files.into_inner()) {
        source.keep(path, Entry::File(bytes));
    }
    if let Some(pid) = running.map(|running| running.pid) {
        let words = root.read_text(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        source.keep(
            format!("/proc/{pid}/cmdline"),
            Entry::File(format!("{}\0", clean_text(&words)).into()),
        );
        source.text(format!("/proc/{pid}/comm"));
        source.text(format!("/proc/{pid}/cgroup"));
    }
    found
}
