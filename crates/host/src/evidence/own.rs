//! cpuherd's own traces on a node: its ledger, and the cgroups that it looks after.

use std::path::{Path, PathBuf};

use cpuherd_engine::Ledger;
use cpuherd_engine::cgroup::{CgroupPath, outside_cgroups};
use cpuherd_kubelet::redact::is_amount;
use cpuherd_node::{Host, recorded_ledger};

use super::{Entry, Source};
use crate::{CgroupOptions, Linux, Root, StateDir};

/// The control files that `status` reads, in both versions, apart from those of huge pages.
#[rustfmt::skip]
const FILES: [&str; 32] = [
    "cgroup.controllers", "cgroup.events", "cgroup.procs", "cgroup.subtree_control", "cgroup.type",
    "cpu.cfs_period_us", "cpu.cfs_quota_us", "cpu.max", "cpu.shares", "cpu.stat", "cpu.weight",
    "cpuset.cpus", "cpuset.cpus.effective", "cpuset.effective_cpus", "cpuset.effective_mems",
    "cpuset.cpus.exclusive", "cpuset.cpus.partition", "cpuset.mems", "cpuset.mems.effective",
    "memory.current", "memory.limit_in_bytes", "memory.max", "memory.memsw.limit_in_bytes",
    "memory.high", "memory.low", "memory.min",
    "memory.oom.group", "memory.stat", "memory.swap.max", "memory.usage_in_bytes",
    "pids.max", "release_agent",
];
/// Where a snapshot keeps the state file in use, whatever its folder and name.
pub(crate) const KEPT_STATE: &str = "/run/cpuherd/state.json";
const SYSTEMD: &str = "/run/systemd/system";

/// `given` is a folder from the command line, and so is not under the root.
fn state_dir(root: &Root, given: Option<&Path>) -> Option<StateDir> {
    let folder = given.map_or(root.resolve(StateDir::DEFAULT).ok(), |given| Some(given.into()));
    folder.map(StateDir::new)
}

/// `None` also for one that is damaged or from another boot: the cgroups then tell what they can.
pub fn ledger(source: &Source, given: Option<&Path>) -> Option<Ledger> {
    let state = state_dir(source.root, given)?;
    let (cgroup_config, ledger) = recorded_ledger(|name| {
        let bytes = state.read(name).ok()??;
        source.keep(KEPT_STATE, Entry::File(bytes.clone()));
        Some(bytes)
    })?;
    let boot_id = source.text("/proc/sys/kernel/random/boot_id");
    boot_id.is_none_or(|now| now == cgroup_config.boot_id).then_some(ledger)
}

/// Keeps what `status` needs to see the node as it is now.
pub fn keep_cgroups(source: &Source, given: Option<&Path>) {
    let root = source.root;
    let open = |state| Linux::open(root, &state, &CgroupOptions::default()).ok();
    let Some(linux) = state_dir(root, given).and_then(open) else { return };
    source.text("/proc/1/comm");
    source.has_folder(Path::new(SYSTEMD));

    let folders = |cgroup: &CgroupPath| -> Vec<PathBuf> {
        let inside =
            |real: PathBuf| Some(Path::new("/").join(real.strip_prefix(root.shown("/")).ok()?));
        linux.every_folder(cgroup).filter_map(inside).collect()
    };
    let (layout, ledger) = (&linux.platform().layout, ledger(source, given).unwrap_or_default());
    let mut trees = outside_cgroups(&ledger, layout);
    trees.insert(layout.top());
    trees.extend(ledger.kubernetes.and_then(|plugin| plugin.top));

    for folder in trees.iter().chain([&CgroupPath::ROOT]).flat_map(folders) {
        for above in folder.ancestors() {
            keep_cgroup(source, above);
        }
    }
    // A container chooses how deep its own cgroups go, so this does not recurse.
    let mut parents: Vec<_> = trees.iter().flat_map(folders).collect();
    while let Some(parent) = parents.pop() {
        for child in source.folders_in(&parent).iter().map(|name| parent.join(name)) {
            keep_cgroup(source, &child);
            parents.push(child);
        }
    }
}

fn keep_cgroup(source: &Source, folder: &Path) {
    let is_wanted = |name: &&String| {
        let parts: Vec<_> = name.split('.').collect();
        FILES.contains(&name.as_str())
            || matches!(parts[..], ["hugetlb", size, "max" | "limit_in_bytes"] | ["hugetlb", size, "rsvd", "max" | "limit_in_bytes"] if is_amount(size))
    };
    if source.has_folder(folder) {
        for name in source.root.list(folder).unwrap_or_default().iter().filter(is_wanted) {
            source.text(folder.join(name));
        }
    }
}
