//! The kubelet among a node's processes.

use std::path::{Path, PathBuf};

use cpuherd_model::{Files, Pid};

use super::Origin;
use super::locate::KubeletLaunch;
use super::words::Word;

/// The node's own kubelet. Those of nodes nested in it have deeper process namespaces.
pub fn find(files: &dyn Files) -> Option<(Pid, KubeletLaunch)> {
    let names = files.list(Path::new("/proc")).ok()?;
    let pids = names.iter().filter_map(|name| name.parse().ok()).map(Pid);
    let may_be = |&pid: &Pid| {
        text(files, pid, "comm").is_none_or(|name| name.contains("kube"))
            && is_nodes_own(files, pid, "kube")
    };
    pids.filter(may_be)
        .filter_map(|pid| Some((pid, launch(files, pid)?)))
        .min_by_key(|&(pid, _)| pid)
}

fn path(pid: Pid, name: &str) -> PathBuf {
    format!("/proc/{pid}/{name}").into()
}

fn text(files: &dyn Files, pid: Pid, name: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&files.read(&path(pid, name)).ok()?).into_owned())
}

fn launch(files: &dyn Files, pid: Pid) -> Option<KubeletLaunch> {
    let origin = Origin::at(&path(pid, "cmdline"), None);
    let word = |text: &str| Word { text: text.to_owned(), origin: origin.clone() };
    let words: Vec<_> = text(files, pid, "cmdline")?.split_terminator('\0').map(word).collect();
    // Not `journalctl -u kubelet`, nor a wrapper that is waiting for it.
    let program = Path::new(&words.first()?.text).file_name()?;
    if program != "kubelet" && program != "hyperkube" {
        return None;
    }
    let cgroups = text(files, pid, "cgroup").unwrap_or_default();
    let leaves = cgroups.lines().filter_map(|line| line.rsplit('/').next());
    let unit = leaves.rev().find(|name| name.ends_with(".service")).map(str::to_owned);
    Some(KubeletLaunch { unit, ..KubeletLaunch::of_command(&words)? })
}

/// Whether `pid` is the node's own `program`, and neither a nested node's nor an imitation.
pub fn is_nodes_own(files: &dyn Files, pid: Pid, program: &str) -> bool {
    is_privileged(files, pid, program)
        && status(files, pid, "NSpid:").is_none_or(|levels| levels.len() == 1)
}

/// Whether `pid` is root's, or the user's of PID 1, and its program has `program` in its name.
///
/// Any user can give a process any name, even that of a `sudo` which is then root's. Nothing is read
/// that waits for the process's memory lock, which its owner can hold.
pub fn is_privileged(files: &dyn Files, pid: Pid, program: &str) -> bool {
    let user = |pid| status(files, pid, "Uid:")?.into_iter().next();
    let is_it =
        |path: PathBuf| path.file_name().is_some_and(|it| it.to_string_lossy().contains(program));
    user(pid).is_none_or(|uid| uid == "0" || Some(uid) == user(Pid(1)))
        && files.read_link(&path(pid, "exe")).map_or(true, is_it)
}

fn status(files: &dyn Files, pid: Pid, name: &str) -> Option<Vec<String>> {
    let status = text(files, pid, "status")?;
    let line = status.lines().find_map(|line| line.strip_prefix(name))?;
    Some(line.split_whitespace().map(str::to_owned).collect())
}
