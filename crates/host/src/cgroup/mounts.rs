//! Where the cgroup hierarchies are mounted, and which cgroups a process is in.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use procfs_core::process::MountInfo;
use procfs_core::{FromBufRead, ProcessCGroups};

use crate::{FileError, Root};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CgroupMount {
    pub point: PathBuf,
    /// The cgroup that shows at the mount point, as `/proc/PID/cgroup` would name it.
    pub top: String,
    /// A v1 mount's options, which name its controllers. `None` for cgroup v2.
    pub options: Option<BTreeSet<String>>,
    pub is_read_only: bool,
    /// Whether it has `memory_hugetlb_accounting`, as it does from systemd 259.
    pub charges_huge_pages: bool,
}

/// In the order of mounting, less those that a later one covers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CgroupMounts(pub Vec<CgroupMount>);

/// One line of `/proc/PID/cgroup`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Membership {
    /// Empty for cgroup v2.
    pub controllers: Vec<String>,
    pub path: String,
}

/// The name that stands for the v2 hierarchy where v1 ones go by a controller.
pub(super) const UNIFIED: &str = "unified";

impl CgroupMount {
    /// `hierarchy` is a controller, `name=systemd` or `unified`.
    pub fn is_of(&self, hierarchy: &str) -> bool {
        self.options.as_ref().map_or(hierarchy == UNIFIED, |options| options.contains(hierarchy))
    }

    /// The folder of a cgroup, if this mount shows it.
    pub fn folder(&self, cgroup: &str) -> Option<PathBuf> {
        let below = Path::new(cgroup).strip_prefix(&self.top).ok()?;
        let climbs = below.components().any(|part| part.as_os_str() == "..");
        (!climbs).then(|| self.point.components().chain(below.components()).collect())
    }
}

impl CgroupMounts {
    /// The caller's mounts, or under another root those of its PID 1.
    pub fn read(root: &Root) -> Result<Self, FileError> {
        let process = if root.is_host() { "self" } else { "1" };
        Ok(Self::parse(&root.read_text(format!("/proc/{process}/mountinfo"))?))
    }

    pub fn parse(mountinfo: &str) -> Self {
        let mut mounts = Vec::<CgroupMount>::new();
        let lines = mountinfo.lines().filter(|line| line.contains(" - cgroup"));
        for mount in lines.filter_map(|line| MountInfo::from_line(line).ok()) {
            let point = PathBuf::from(unescape(&mount.mount_point.to_string_lossy()));
            let option = |(key, value): (String, Option<String>)| match value {
                Some(value) => format!("{key}={value}"),
                None => key,
            };
            mounts.retain(|earlier| earlier.point != point);
            mounts.push(CgroupMount {
                point,
                top: unescape(&mount.root),
                is_read_only: mount.mount_options.contains_key("ro"),
                charges_huge_pages: mount.super_options.contains_key("memory_hugetlb_accounting"),
                options: (mount.fs_type == "cgroup")
                    .then(|| mount.super_options.into_iter().map(option).collect()),
            });
        }
        Self(mounts)
    }

    /// The best mount that shows a cgroup: a writable one, in the usual place, with the most of
    /// the hierarchy above it.
    pub fn showing(&self, hierarchy: &str, cgroup: &str) -> Option<&CgroupMount> {
        let candidates =
            self.0.iter().filter(|mount| mount.is_of(hierarchy) && mount.folder(cgroup).is_some());
        candidates.min_by_key(|mount| {
            (mount.is_read_only, !mount.point.starts_with("/sys/fs/cgroup"), mount.top.len())
        })
    }

    pub fn has(&self, hierarchy: &str) -> bool {
        self.0.iter().any(|mount| mount.is_of(hierarchy))
    }
}

/// The kernel escapes just these four in a mount's paths. The backslash comes last, so that
/// systemd's own `\x2d`, which arrives as `\134x2d`, is not read twice.
fn unescape(field: &str) -> String {
    let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
    escapes.iter().fold(field.to_owned(), |text, (escape, plain)| text.replace(escape, plain))
}

/// The cgroups of `process`, which is a number or `self`.
pub fn memberships(root: &Root, process: &str) -> Result<Vec<Membership>, FileError> {
    let path = format!("/proc/{process}/cgroup");
    let lines = ProcessCGroups::from_buf_read(root.read_text(&path)?.as_bytes())
        .map_err(|error| root.error("read", &path, std::io::Error::other(error)))?;
    Ok(lines
        .into_iter()
        .map(|line| Membership { controllers: line.controllers, path: line.pathname })
        .collect())
}

impl Membership {
    pub fn is_of(&self, hierarchy: &str) -> bool {
        if self.controllers.is_empty() {
            hierarchy == UNIFIED
        } else {
            self.controllers.iter().any(|controller| controller == hierarchy)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machines_writable_subtree_wins_over_the_read_only_whole() {
        let mounts = CgroupMounts::parse(
            "1 0 0:2 / /sys/fs/cgroup ro - cgroup2 cgroup2 rw\n\
             2 1 0:2 /m.slice/a\\134x2db.scope /sys/fs/cgroup/m.slice/a\\134x2db.scope rw - cgroup2 cgroup2 rw",
        );
        let cgroup = "/m.slice/a\\x2db.scope/payload";
        let mount = mounts.showing(UNIFIED, cgroup).unwrap();
        assert!(!mount.is_read_only);
        assert_eq!(
            mount.folder(cgroup).unwrap(),
            Path::new("/sys/fs/cgroup/m.slice/a\\x2db.scope/payload")
        );
        assert!(mounts.showing(UNIFIED, "/m.slice").unwrap().is_read_only);
    }

    #[test]
    fn a_cgroup_outside_the_namespace_has_no_folder() {
        let own = CgroupMounts::parse("1 0 0:2 / /sys/fs/cgroup rw - cgroup2 none rw");
        assert_eq!(own.showing(UNIFIED, "/../../init.scope"), None);
        let inherited = CgroupMounts::parse("1 0 0:2 /../.. /sys/fs/cgroup rw - cgroup2 none rw");
        assert_eq!(inherited.showing(UNIFIED, "/"), None);
    }

    #[test]
    fn v1_hierarchies_go_by_any_of_their_controllers() {
        let mounts = CgroupMounts::parse(
            "1 0 0:3 /docker/a /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n\
             2 0 0:4 / /sys/fs/cgroup/systemd rw - cgroup cgroup rw,xattr,name=systemd",
        );
        let folder = mounts.showing("cpu", "/docker/a").unwrap().folder("/docker/a");
        assert_eq!(folder.unwrap().to_str(), Some("/sys/fs/cgroup/cpu,cpuacct"));
        assert!(mounts.has("name=systemd") && !mounts.has("cpuset") && !mounts.has(UNIFIED));
    }
}
