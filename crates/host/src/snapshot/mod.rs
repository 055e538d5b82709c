//! One small archive that stands in for a node, and holds only what is known to be safe.
//!
//! It is taken by gathering evidence as `doctor` does. The files read on the way are written again
//! by [`rules`], at their own paths. Of units, processes and logs it keeps only what was concluded.

mod archive;
mod kernel;
mod rules;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cpuherd_doctor::{Log, excerpt};
use cpuherd_k8s::CPU_OPTIONS_FILE;
use cpuherd_kubelet::configuration::{self, FaultKind, Saved};
use serde::Serialize;

use self::archive::{Archive, DEEPEST, from_top};
use crate::evidence::{
    Entry, FACTS, FileFacts, Given, KEPT_LOG, Source, gather_from, keep_cgroups, newer_files,
    state_files,
};
use crate::kubelet::KeptCpuOptions;
use crate::{Root, persistent_pins};

const OWN_SETTINGS: &str = "/etc/cpuherd/config.yaml";

/// What `topology` reads. A `*` stands for a number.
const MACHINE: [&str; 13] = [
    "/proc/meminfo",
    "/proc/sys/kernel/{osrelease,pid_max,threads-max}",
    "/proc/sys/kernel/random/boot_id",
    "/sys/devices/{cpu_core,cpu_atom,cpu_lowpower}/cpus",
    "/sys/devices/system/cpu/{online,present,possible,isolated,nohz_full}",
    "/sys/devices/system/cpu/cpu*/cpu_capacity",
    "/sys/devices/system/cpu/cpu*/cpufreq/cpuinfo_max_freq",
    "/sys/devices/system/cpu/cpu*/topology/{core_id,thread_siblings,thread_siblings_list}",
    "/sys/devices/system/cpu/cpu*/topology/{physical_package_id,core_siblings,core_siblings_list}",
    "/sys/devices/system/cpu/cpu*/cache/index*/{id,level,shared_cpu_list,shared_cpu_map}",
    "/sys/devices/system/node/node*/{cpulist,cpumap,distance,meminfo}",
    "/sys/devices/system/node/node*/hugepages/hugepages-*kB/nr_hugepages",
    "/sys/kernel/mm/hugepages/hugepages-*kB/nr_hugepages",
];

pub struct NodeSnapshot {
    archive: Archive,
    /// What is on the node, and could not be read.
    pub gaps: Vec<String>,
    /// Its log has the message of an exit that cpuherd does not know, which is free text.
    pub has_unknown_exit: bool,
}

impl NodeSnapshot {
    /// `state_dir` is an unusual folder for cpuherd's ledger.
    pub fn take(root: &Root, state_dir: Option<&Path>) -> Self {
        let source = Source::new(root);
        let (next, running) = (configuration::discover(root), configuration::running(root));
        let faults = next.iter().flat_map(|found| &found.faults);
        let unreadable = faults.filter(|fault| fault.kind == FaultKind::Unreadable);
        let gaps = unreadable.map(ToString::to_string).collect();
        let mut snapshot = Self { archive: Archive::default(), gaps, has_unknown_exit: false };
        snapshot.add_json(Saved::PATH, &Saved::new(next.as_ref(), running.as_ref()));

        // First, so that of a value read twice the one that `doctor` saw is kept.
        keep_cgroups(&source, state_dir);
        let given = Given { configuration: next, state_dir, ..Given::default() };
        let (node, facts, log) = gather_from(&source, given);
        snapshot.add_json(FACTS, &facts);
        let newer_files = running.iter().flat_map(|one| newer_files(root, one)).collect();
        snapshot.add_json(FileFacts::PATH, &FileFacts { unread: node.unread.clone(), newer_files });
        snapshot.gaps.extend(node.unread);
        match log {
            // That of an older snapshot is whole.
            Some(log) => snapshot.add(KEPT_LOG, archive::Entry::File(excerpt(&log).into())),
            None => snapshot.gaps.push("found no log of the kubelet".to_owned()),
        }
        snapshot.has_unknown_exit = node.log.as_ref().is_some_and(Log::has_unknown_exit);

        // `config` compares the running kubelet with its checkpoints, which may be elsewhere.
        if let Some(running) = running.filter(|one| {
            node.state.as_ref().is_some_and(|state| state.folder != one.configuration.root_dir)
        }) {
            state_files(&source, Some(&running.configuration));
        }
        for path in MACHINE.iter().flat_map(|pattern| matching(root, pattern)) {
            source.text(path);
        }
        snapshot.gaps.extend(source.bytes(OWN_SETTINGS).err().map(|error| error.to_string()));
        snapshot.add_all(source);
        match KeptCpuOptions::read(root) {
            Ok(kept) => kept.iter().for_each(|it| snapshot.add_json(CPU_OPTIONS_FILE, it)),
            Err(error) => snapshot.gaps.push(error.to_string()),
        }
        // Only the names of these units are read.
        for unit in persistent_pins(root) {
            let path = format!("/etc/systemd/system/cpuherd-pin-{unit}");
            snapshot.add(path, archive::Entry::File(Vec::new()));
        }
        snapshot
    }

    fn add_all(&mut self, source: Source) {
        for (path, entry) in source.into_entries() {
            match entry {
                Entry::Folder => self.add(path, archive::Entry::Folder),
                Entry::File(bytes) => match rules::rewrite(&path, &bytes) {
                    Some(bytes) => self.add(path, archive::Entry::File(bytes)),
                    None => self.gaps.push(format!("{} is not known to be safe", path.display())),
                },
            }
        }
    }

    fn add_json(&mut self, path: &str, content: &impl Serialize) {
        match serde_json::to_vec_pretty(content) {
            Ok(bytes) => self.add(path, archive::Entry::File(bytes)),
            Err(error) => self.gaps.push(format!("cannot write {path}: {error}")),
        }
    }

    fn add(&mut self, path: impl AsRef<Path>, entry: archive::Entry) {
        let path = from_top(path.as_ref());
        // A container chooses how deep its own cgroups go.
        if (1..=DEEPEST).contains(&path.iter().count()) {
            self.archive.0.insert(path, entry);
        }
    }

    pub fn files(&self) -> usize {
        self.archive.0.values().filter(|entry| matches!(entry, archive::Entry::File(_))).count()
    }

    pub fn write(&self, to: impl Write) -> io::Result<()> {
        self.archive.write(to)
    }

    /// Whether `path` is an archive that [`NodeSnapshot::write`] made, and not just any other.
    pub fn is_one(path: &Path) -> bool {
        // What was read from a pipe could not be read again.
        path.is_file() && Archive::has(path, Path::new(FACTS))
    }

    /// Reads an archive into memory, unless it is damaged, too large or leads out of its folder.
    pub fn read(path: &Path) -> io::Result<Self> {
        Ok(Self { archive: Archive::read(path)?, gaps: Vec::new(), has_unknown_exit: false })
    }

    /// Fills an empty `folder` with files that only their owner can read.
    pub fn unpack(&self, folder: &Path) -> io::Result<()> {
        self.archive.unpack(folder)
    }
}

/// The paths that fit a pattern, each part of which may be a choice in braces or have one `*`.
fn matching(root: &Root, pattern: &str) -> Vec<PathBuf> {
    pattern.split('/').skip(1).fold(vec![PathBuf::from("/")], |folders, part| {
        let inside = |folder: &PathBuf| -> Vec<PathBuf> {
            let Some((start, end)) = part.split_once('*') else {
                return part
                    .trim_matches(['{', '}'])
                    .split(',')
                    .map(|name| folder.join(name))
                    .collect();
            };
            let fits = |name: &String| {
                let number = name.strip_prefix(start).and_then(|rest| rest.strip_suffix(end));
                number.is_some_and(|number| number.parse::<u32>().is_ok())
            };
            let names = root.list(folder).unwrap_or_default().into_iter();
            names.filter(fits).map(|name| folder.join(name)).collect()
        };
        folders.iter().flat_map(inside).collect()
    })
}
