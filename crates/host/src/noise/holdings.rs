//! What a subject's cgroups tell: its CPU time, the quotas over it, and where its memory is.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::time::Duration;

use cpuherd_audit::Subject;
use cpuherd_audit::sample::{Process, QuotaUsage, SubjectUsage, Unseen};
use cpuherd_model::{Bytes, Machine, NodeId, Pid};

use super::Observer;
use crate::{CgroupMounts, FileError, Root};

/// The sizes of huge page, as the hugetlb controller's files spell them.
const HUGE_PAGES: [&str; 4] = ["2MB", "32MB", "512MB", "1GB"];

type Memory = BTreeMap<NodeId, Bytes>;

pub(super) struct Holdings<'a> {
    root: &'a Root,
    mounts: &'a CgroupMounts,
    unseen: BTreeSet<String>,
}

/// A subject, with the processes that were found to be its own.
pub(super) struct SubjectProcesses<'a> {
    subject: &'a Subject,
    processes: Vec<&'a Process>,
}

/// A cgroup's folder in the hierarchy of one controller.
struct Folder<'a> {
    root: &'a Root,
    path: PathBuf,
    is_v1: bool,
}

impl<'a> Holdings<'a> {
    pub fn new(root: &'a Root, mounts: &'a CgroupMounts) -> Self {
        Self { root, mounts, unseen: BTreeSet::new() }
    }

    pub fn usage(&self, owner: &SubjectProcesses) -> Option<Duration> {
        let folder = self.folder("cpuacct", owner.top(|process| &process.cgroups.cpu)?)?;
        if folder.is_v1 {
            folder.text("cpuacct.usage")?.parse().ok().map(Duration::from_nanos)
        } else {
            counter(&folder.text("cpu.stat")?, "usage_usec").map(Duration::from_micros)
        }
    }

    fn quotas(&mut self, owner: &SubjectProcesses) -> BTreeMap<String, QuotaUsage> {
        let cgroups: BTreeSet<_> = owner.processes.iter().map(|one| &one.cgroups.cpu).collect();
        if cgroups.iter().any(|cgroup| self.folder("cpu", cgroup).is_none()) {
            self.unseen.insert("quotas: no mount of the cpu controller shows them".to_owned());
        }
        let own = owner.subject.cgroup().filter(|_| cgroups.is_empty());
        let cgroups = cgroups.into_iter().map(String::as_str).chain(own);
        cgroups.flat_map(|cgroup| quotas(self.root, self.mounts, cgroup)).collect()
    }

    pub fn holding(
        &mut self,
        owner: &SubjectProcesses,
        usage: Option<Duration>,
        machine: &Machine,
        observer: Observer,
    ) -> SubjectUsage {
        let memory = match machine.memory_nodes().len() {
            0 | 1 => None,
            _ => self
                .charged(owner)
                .or_else(|| (observer == Observer::Command).then(|| self.mapped(owner))),
        };
        SubjectUsage {
            usage,
            quotas: self.quotas(owner),
            memory: memory.unwrap_or_default(),
            wakeups: 0,
        }
    }

    pub fn unseen(self) -> impl Iterator<Item = Unseen> {
        self.unseen.into_iter().map(|what| Unseen { what, is_essential: false })
    }

    fn folder(&self, controller: &str, cgroup: &str) -> Option<Folder<'a>> {
        Folder::find(self.root, self.mounts, controller, cgroup)
    }

    /// The page cache is left out: it is charged to whoever read a file first.
    fn charged(&self, owner: &SubjectProcesses) -> Option<Memory> {
        let cgroup = owner.top(|process| &process.cgroups.memory)?;
        let folder = self.folder("memory", cgroup)?;
        let (kinds, unit): (&[&str], _) = if folder.is_v1 {
            (&["hierarchical_anon", "hierarchical_unevictable"], rustix::param::page_size() as u64)
        } else {
            (&["anon", "shmem"], 1)
        };
        let mut memory = Memory::new();
        let mut add_lines = |table: &str, kinds: &[&str], unit| {
            let is_wanted = |line: &&str| {
                line.split([' ', '=']).next().is_some_and(|kind| kinds.contains(&kind))
            };
            table
                .lines()
                .filter(is_wanted)
                .for_each(|line| add_node_counts(&mut memory, line, unit));
        };
        add_lines(&folder.text("memory.numa_stat")?, kinds, unit);
        if let Some(folder) = self.folder("hugetlb", cgroup) {
            let kind = if folder.is_v1 { "hierarchical_total" } else { "total" };
            let tables = HUGE_PAGES.map(|size| folder.text(&format!("hugetlb.{size}.numa_stat")));
            tables.iter().flatten().for_each(|table| add_lines(table, &[kind], 1));
        }
        Some(memory)
    }

    /// From each process's page tables. Memory that two of them share counts twice.
    fn mapped(&mut self, owner: &SubjectProcesses) -> Memory {
        let mut memory = Memory::new();
        for pid in owner.processes.iter().filter_map(|one| Some(one.threads.first()?.process)) {
            if add_mappings(self.root, pid, &mut memory).is_err_and(|error| !error.is_absent()) {
                self.unseen.insert(format!("where the memory of {} is", owner.subject.name));
            }
        }
        memory
    }
}

impl<'a> SubjectProcesses<'a> {
    pub fn new(subject: &'a Subject, processes: &'a [Process]) -> Self {
        Self { subject, processes: processes.iter().filter(|one| subject.owns(one)).collect() }
    }

    /// The subject's own cgroup in one hierarchy. On v1 it need not have one.
    fn top(&self, cgroup_of: impl Fn(&'a Process) -> &'a String) -> Option<&'a str> {
        if self.processes.is_empty() {
            return self.subject.cgroup();
        }
        self.processes.iter().find_map(|&process| self.subject.top_of(cgroup_of(process)))
    }
}

impl<'a> Folder<'a> {
    fn find(root: &'a Root, mounts: &CgroupMounts, controller: &str, cgroup: &str) -> Option<Self> {
        let is_v1 = mounts.has(controller);
        let mount = mounts.showing(if is_v1 { controller } else { "unified" }, cgroup)?;
        Some(Self { root, path: mount.folder(cgroup)?, is_v1 })
    }

    fn text(&self, file: &str) -> Option<String> {
        self.root.read_text(self.path.join(file)).ok()
    }

    fn quota(&self) -> Option<QuotaUsage> {
        let limit = if self.is_v1 {
            format!("{} {}", self.text("cpu.cfs_quota_us")?, self.text("cpu.cfs_period_us")?)
        } else {
            self.text("cpu.max")?
        };
        // No quota reads `max`, or on v1 `-1`.
        let time = |micros: &str| micros.parse().ok().map(Duration::from_micros);
        let (allowance, period) = limit.split_once(' ')?;
        let (allowance, period) = (time(allowance)?, time(period)?);
        let stat = self.text("cpu.stat")?;
        let throttled = (counter(&stat, "throttled_usec").map(Duration::from_micros))
            .or_else(|| counter(&stat, "throttled_time").map(Duration::from_nanos))?;
        Some(QuotaUsage {
            allowance,
            period,
            throttled,
            throttled_periods: counter(&stat, "nr_throttled")?,
        })
    }
}

/// The quotas of a cgroup and of those above it, by cgroup.
pub fn quotas(root: &Root, mounts: &CgroupMounts, cgroup: &str) -> BTreeMap<String, QuotaUsage> {
    let levels = Path::new(cgroup).ancestors().filter_map(Path::to_str);
    let quota = |level| Folder::find(root, mounts, "cpu", level)?.quota();
    levels.filter_map(|level| Some((level.to_owned(), quota(level)?))).collect()
}

fn counter(table: &str, name: &str) -> Option<u64> {
    table.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

/// Adds up the words of the form `N1=42`, each a count of `unit` bytes.
pub(crate) fn add_node_counts(memory: &mut Memory, line: &str, unit: u64) {
    let amount = |word: &str| {
        let (node, count) = word.strip_prefix('N')?.split_once('=')?;
        Some((NodeId(node.parse().ok()?), count.parse::<u64>().ok()?))
    };
    for (node, count) in line.split(' ').filter_map(amount) {
        let total = memory.entry(node).or_default();
        total.0 = total.0.saturating_add(count.saturating_mul(unit));
    }
}

pub(crate) fn add_mappings(root: &Root, pid: Pid, memory: &mut Memory) -> Result<(), FileError> {
    let file = BufReader::new(root.open(format!("/proc/{pid}/numa_maps"))?);
    for line in file.split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line);
        let is_data =
            [" huge", " file=/dev/shm/", " file=/dev/zero", " file=/SYSV", " file=/memfd:"];
        if !line.contains(" file=") || is_data.iter().any(|mark| line.contains(mark)) {
            let page = line.rsplit_once("kernelpagesize_kB=").and_then(|(_, kib)| kib.parse().ok());
            add_node_counts(memory, &line, page.unwrap_or(4_u64).saturating_mul(1024));
        }
    }
    Ok(())
}
