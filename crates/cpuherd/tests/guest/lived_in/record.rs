//! Records all that says where anything on the host may run, to compare it afterwards.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::shell::sh;

const UNIT_PROPERTIES: &str = "AllowedCPUs,AllowedMemoryNodes,CPUAffinity,NeedDaemonReload,MainPID";

const PF_WQ_WORKER: u32 = 0x20;

pub struct HostRecord {
    /// Of threads, cgroups and units, which come and go by themselves.
    transient: BTreeMap<String, String>,
    /// Of drop-ins, IRQs and workqueues, where coming or going is a difference.
    lasting: BTreeMap<String, String>,
}

#[derive(PartialEq, Eq)]
pub struct Difference {
    pub what: String,
    pub before: Option<String>,
    pub after: Option<String>,
}

/// The cgroups that `cpuherd reset` names.
#[derive(Debug)]
pub struct Leftovers {
    pub listing_every_cpu: Vec<String>,
    pub awaiting_reload: Vec<String>,
}

impl Leftovers {
    pub fn ask() -> Self {
        let answer: Value = serde_json::from_str(&sh("exec cpuherd reset -o json")).unwrap();
        let list = |key| serde_json::from_value(answer["leftBehind"][key].clone()).unwrap();
        Self { listing_every_cpu: list("listingEveryCPU"), awaiting_reload: list("awaitingReload") }
    }

    fn explain(&self, Difference { what, before, after }: &Difference) -> bool {
        let is_property = |cgroup: &String, name| {
            *what == format!("{}'s {name}", cgroup.rsplit('/').next().unwrap())
        };
        let lists = self.listing_every_cpu.iter().any(|cgroup| {
            *what == format!("/sys/fs/cgroup/{cgroup}/cpuset.cpus")
                || is_property(cgroup, "AllowedCPUs")
        });
        let values = (before.as_deref(), after.as_deref());
        (lists && values == (Some(""), Some("0-7")))
            || self.awaiting_reload.iter().any(|cgroup| is_property(cgroup, "NeedDaemonReload"))
    }

    /// Whether a line of systemd's log is about one of them.
    pub fn is_about(&self, line: &str) -> bool {
        let mut cgroups = self.listing_every_cpu.iter();
        cgroups.any(|cgroup| line.contains(&format!("'cpuset.cpus' attribute on '/{cgroup}'")))
    }
}

impl HostRecord {
    /// What earlier tests have left for a reload to clear would go at a moment of its own.
    pub fn take() -> Self {
        super::services::reload();
        Self::now()
    }

    fn now() -> Self {
        Self {
            transient: threads().chain(cpusets()).chain(units()).collect(),
            lasting: drop_ins().chain(kernel_masks()).collect(),
        }
    }

    /// How the host now differs from the record.
    pub fn differences(&self) -> Vec<Difference> {
        let now = Self::now();
        let in_both = self.transient.keys().filter(|what| now.transient.contains_key(*what));
        let all: BTreeSet<_> =
            in_both.chain(self.lasting.keys()).chain(now.lasting.keys()).collect();
        let compared = all.into_iter().map(|what| Difference {
            what: what.clone(),
            before: self.value(what),
            after: now.value(what),
        });
        compared.filter(|one| one.before != one.after).collect()
    }

    /// Nothing may differ but what `cpuherd reset` says is left.
    #[track_caller]
    pub fn assert_same(&self) {
        let (left, mut differences) = (Leftovers::ask(), self.differences());
        differences.retain(|one| !left.explain(one));
        assert_eq!(differences, [], "beside {left:?}");
    }

    fn value(&self, what: &str) -> Option<String> {
        self.transient.get(what).or(self.lasting.get(what)).cloned()
    }
}

impl fmt::Debug for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {:?} became {:?}", self.what, self.before, self.after)
    }
}

fn entries(folder: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn content(file: &Path) -> Option<(String, String)> {
    Some((file.display().to_string(), fs::read_to_string(file).ok()?.trim().to_owned()))
}

/// A workqueue's workers serve one pool after another, so their masks stand for them.
fn threads() -> impl Iterator<Item = (String, String)> {
    let is_process = |path: &PathBuf| !path.is_symlink();
    let all = entries("/proc").filter(is_process).flat_map(|process| entries(process.join("task")));
    all.filter_map(|thread| {
        let status = fs::read_to_string(thread.join("status")).ok()?;
        let field = |key| status.lines().find_map(|line| line.strip_prefix(key)).map(str::trim);
        let (name, id) = (field("Name:")?, field("Pid:")?);
        let stat = fs::read_to_string(thread.join("stat")).ok()?;
        let flags: u32 = stat.rsplit_once(") ")?.1.split(' ').nth(6)?.parse().ok()?;
        let cpus = field("Cpus_allowed_list:").filter(|_| flags & PF_WQ_WORKER == 0)?;
        Some((format!("the affinity of {name} ({id})"), cpus.to_owned()))
    })
}

/// A cgroup without the controller lists nothing, as an empty cpuset does.
fn cpusets() -> impl Iterator<Item = (String, String)> {
    let tops = ["/sys/fs/cgroup/cpuset", "/sys/fs/cgroup"].map(PathBuf::from);
    let mut waiting: Vec<_> = tops.into_iter().filter(|top| top.is_dir()).take(1).collect();
    let folders = std::iter::from_fn(move || {
        let folder = waiting.pop()?;
        waiting.extend(entries(&folder).filter(|entry| entry.is_dir()));
        Some(folder)
    });
    let files = folders.flat_map(|folder| ["cpuset.cpus", "cpuset.mems"].map(|it| folder.join(it)));
    files.map(|file| content(&file).unwrap_or((file.display().to_string(), String::new())))
}

fn units() -> impl Iterator<Item = (String, String)> {
    let shown = sh(&format!(
        "systemctl show -p Id,{UNIT_PROPERTIES} --state active '*.s'{{lice,cope,ervice}}"
    ));
    let mut found = Vec::new();
    for unit in shown.split("\n\n") {
        let mut values: BTreeMap<_, _> = unit.lines().filter_map(|it| it.split_once('=')).collect();
        let id = values.remove("Id").unwrap();
        // A service that has restarted has other threads.
        let status = values
            .remove("MainPID")
            .and_then(|pid| content(format!("/proc/{pid}/status").as_ref()));
        let cpus = status.and_then(|(_, text)| {
            text.lines()
                .find_map(|line| Some(line.strip_prefix("Cpus_allowed_list:\t")?.to_owned()))
        });
        found.extend(cpus.map(|cpus| (format!("the affinity of {id}'s main process"), cpus)));
        found
            .extend(values.iter().map(|(key, &value)| (format!("{id}'s {key}"), value.to_owned())));
    }
    found.into_iter()
}

/// A scope's drop-ins come and go with it.
fn drop_ins() -> impl Iterator<Item = (String, String)> {
    let tops =
        ["run/systemd/transient", "run/systemd/system.control", "etc/systemd/system.control"];
    let folders = tops.into_iter().flat_map(|top| entries(Path::new("/").join(top)));
    let is_of_note = |folder: &PathBuf| {
        !folder.to_string_lossy().ends_with(".scope.d") || folder.ends_with("init.scope.d")
    };
    folders.filter(is_of_note).flat_map(entries).filter_map(|file| content(&file))
}

fn kernel_masks() -> impl Iterator<Item = (String, String)> {
    let irqs =
        entries("/proc/irq").map(|it| if it.is_dir() { it.join("smp_affinity") } else { it });
    let queues = entries("/sys/devices/virtual/workqueue");
    let queues = queues.filter(|it| !it.ends_with("uevent"));
    let queues = queues.map(|it| if it.is_dir() { it.join("cpumask") } else { it });
    irqs.chain(queues).filter_map(|file| content(&file))
}
