//! When a process started, to tell which files it cannot have read.

use cpuherd_model::Pid;

use crate::Root;
use crate::masks::threads::identify;

/// In seconds since 1970. `None` for a copy of a node, whose files have the age of the copy.
pub fn started_at(root: &Root, pid: Pid) -> Option<u64> {
    let kind = rustix::fs::statfs(root.resolve("/proc").ok()?).ok()?.f_type;
    if kind != rustix::fs::PROC_SUPER_MAGIC {
        return None;
    }
    let system = root.read_text("/proc/stat").ok()?;
    let booted: u64 = system.lines().find_map(|line| line.strip_prefix("btime "))?.parse().ok()?;
    Some(booted + identify(root, pid)?.started / rustix::param::clock_ticks_per_second())
}
