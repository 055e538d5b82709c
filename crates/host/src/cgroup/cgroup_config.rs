//! Chooses the cgroup root and the driver.
//!
//! Under systemd the root is PID 1's cgroup less `init.scope`, so a nested node stays inside its
//! machine. Elsewhere it is the caller's own cgroup, so limits put on the caller still hold.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use cpuherd_engine::cgroup::{CgroupVersion, Controller, Layout};
use cpuherd_engine::isolation::HOUSEKEEPING_CPUSET;
use cpuherd_model::{Bytes, Driver};
use cpuherd_node::{CgroupConfig, Fault};

use super::control::field;
use super::mounts::UNIFIED;
use super::{CgroupMounts, Membership, memberships};
use crate::Root;

pub(super) const SYSTEMD: &str = "name=systemd";
/// Where systemd mounts cgroup2 beside v1 controllers.
const HYBRID: &str = "/sys/fs/cgroup/unified";

/// What flags and settings say. What they leave open is detected.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CgroupOptions {
    pub root: Option<String>,
    pub driver: Option<Driver>,
}

/// The facts that decide the cgroup config and the platform.
#[derive(Clone, Debug)]
pub(crate) struct Surroundings {
    pub boot_id: String,
    pub mounts: CgroupMounts,
    /// Under another root, those of its PID 1.
    pub caller: Vec<Membership>,
    pub is_under_another_root: bool,
    /// PID 1's cgroups, if it is systemd.
    pub systemd: Option<Vec<Membership>>,
    pub swap: Bytes,
    pub most_tasks: u64,
}

impl Surroundings {
    pub fn read(root: &Root) -> Result<Self, Fault> {
        let unreadable =
            |error| Fault::new(error).with_remedy("cpuherd needs /proc to find the cgroups.");
        let caller =
            memberships(root, if root.is_host() { "self" } else { "1" }).map_err(unreadable)?;
        // `hidepid` hides PID 1 from users, and then it is at the top. A PID 1 that is outside this
        // cgroup namespace is not this node's.
        // A container may have its host's /run/systemd mounted, and would then command the host's.
        let is_init = root.read_text("/proc/1/comm").map_or(true, |name| name == "systemd");
        let systemd = (is_init && root.exists("/run/systemd/system"))
            .then(|| memberships(root, "1").unwrap_or_default());
        let meminfo = root.read_text("/proc/meminfo").unwrap_or_default();
        let limit = |name| root.read_text(format!("/proc/sys/kernel/{name}")).ok()?.parse().ok();
        let limits = ["pid_max", "threads-max"].into_iter().filter_map(limit);
        Ok(Self {
            swap: Bytes(field(&meminfo, "SwapTotal:").unwrap_or(0).saturating_mul(1024)),
            most_tasks: limits.min().unwrap_or(u64::MAX),
            boot_id: root.read_text("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
            mounts: CgroupMounts::read(root).map_err(unreadable)?,
            systemd: systemd.filter(|init| !init.iter().any(|line| line.path.starts_with("/.."))),
            caller,
            is_under_another_root: !root.is_host(),
        })
    }

    pub fn version(&self) -> CgroupVersion {
        let on_v1 = Controller::ALL.iter().any(|controller| self.mounts.has(controller.name()));
        if on_v1 { CgroupVersion::V1 } else { CgroupVersion::V2 }
    }

    /// The hierarchies that workloads join: those of the controllers, and those by which systemd
    /// tells whose a process is.
    fn hierarchies(&self) -> Vec<&'static str> {
        let mut names = Vec::new();
        if self.version() == CgroupVersion::V1 {
            names.extend(Controller::ALL.map(Controller::name));
            names.extend(self.systemd.is_some().then_some(SYSTEMD));
        }
        // On a v1 host, other programs mount cgroup2 for themselves, as Cilium does.
        let is_hybrid = self.systemd.is_some()
            && self.mounts.0.iter().any(|it| it.is_of(UNIFIED) && it.point == Path::new(HYBRID));
        names.extend((self.version() == CgroupVersion::V2 || is_hybrid).then_some(UNIFIED));
        names.retain(|name| self.mounts.has(name));
        names
    }

    /// The top of this node in a hierarchy, under systemd.
    pub(super) fn systemd_top(&self, hierarchy: &str) -> Option<String> {
        let init = self.systemd.as_ref()?;
        let of = |name| {
            Some(parent_of(HOUSEKEEPING_CPUSET, parent_of("init.scope", path_in(init, name)?)))
        };
        let own = of(SYSTEMD).or_else(|| of(UNIFIED)).unwrap_or("/");
        // systemd keeps no cgroups in these, so its machine has one only if the host made one.
        let is_unmanaged = Controller::ALL
            .iter()
            .any(|one| one.name() == hierarchy && !one.is_known_to_systemd(CgroupVersion::V1));
        Some(of(hierarchy).filter(|&path| is_unmanaged && path != "/").unwrap_or(own).to_owned())
    }

    /// The names of cpuherd's units below `root`, if systemd can make units there.
    pub(super) fn systemd_layout(&self, root: &str) -> Option<Layout> {
        let below = Path::new(root).strip_prefix(self.systemd_top(SYSTEMD)?).ok()?;
        let is_slice = |name| Path::new(name).extension().is_some_and(|kind| kind == "slice");
        let parent = below.file_name().and_then(|name| name.to_str());
        below.iter().all(is_slice).then(|| Layout::systemd(parent))
    }

    /// A cgroup path, however it was typed: also as a folder under a mount point.
    fn normalise(&self, typed: &str) -> Result<String, Fault> {
        let mounts = self.mounts.0.iter();
        let under_mount = mounts.rev().find_map(|mount| {
            Some(Path::new(&mount.top).join(Path::new(typed).strip_prefix(&mount.point).ok()?))
        });
        let path = Path::new("/").join(under_mount.unwrap_or_else(|| typed.into()));
        if path.components().any(|part| part == Component::ParentDir) {
            return Err(Fault::new(format_args!("the cgroup root {typed:?} has \"..\" in it"))
                .with_remedy("Write it as /proc/self/cgroup does, such as /machine.slice."));
        }
        Ok(path.components().collect::<std::path::PathBuf>().to_string_lossy().into_owned())
    }
}

fn path_in<'a>(memberships: &'a [Membership], hierarchy: &str) -> Option<&'a str> {
    memberships.iter().find(|line| line.is_of(hierarchy)).map(|line| line.path.as_str())
}

/// What comes before the first cgroup called `name`, or all of `path` if it has none.
fn parent_of<'a>(name: &str, path: &'a str) -> &'a str {
    let mut ancestors = Path::new(path).ancestors().filter(|ancestor| ancestor.ends_with(name));
    let parent = ancestors.by_ref().last().and_then(Path::parent);
    parent.and_then(Path::to_str).unwrap_or(path)
}

pub(crate) fn choose_cgroup_config(
    around: &Surroundings,
    options: &CgroupOptions,
) -> Result<CgroupConfig, Fault> {
    let named = options.root.as_deref().map(|typed| around.normalise(typed)).transpose()?;
    let root_in = |hierarchy: &str| {
        named.clone().or_else(|| around.systemd_top(hierarchy)).unwrap_or_else(|| {
            let own = path_in(&around.caller, hierarchy).unwrap_or("/");
            // That node is wanted whole, and its PID 1 may be anywhere: Talos has it in `/init`.
            if around.is_under_another_root
                && let Some(mount) = around.mounts.showing(hierarchy, own)
            {
                return mount.top.clone();
            }
            // A caller that cpuherd itself has placed belongs to the root that it was placed under.
            let own = parent_of(HOUSEKEEPING_CPUSET, own);
            parent_of(Layout::INIT_LEAF, parent_of(Layout::cgroupfs().top().name(), own)).to_owned()
        })
    };
    let roots: BTreeMap<_, _> =
        around.hierarchies().into_iter().map(|name| (name.to_owned(), root_in(name))).collect();
    let systemd_can = around.systemd_layout(&root_in(SYSTEMD)).is_some();
    let driver = match options.driver {
        Some(Driver::Systemd) if !systemd_can => {
            let cause = match &named {
                Some(root) if around.systemd.is_some() => {
                    format!("the cgroup root {root} is not a slice")
                }
                _ => "systemd is not PID 1 here".to_owned(),
            };
            return Err(Fault::new(format_args!("cgroupDriver is systemd, but {cause}"))
                .with_remedy("Set it to cgroupfs, or leave it out to have it detected."));
        }
        Some(driver) => driver,
        None if systemd_can => Driver::Systemd,
        None => Driver::Cgroupfs,
    };
    Ok(CgroupConfig { boot_id: around.boot_id.clone(), driver, roots, made: Vec::new() })
}

#[cfg(test)]
mod tests {
    use super::*;

    const V2: &str = "1 0 0:2 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw";
    const V1: &str = "1 0 0:2 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n\
                      2 0 0:3 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n\
                      3 0 0:4 / /sys/fs/cgroup/systemd rw - cgroup cgroup rw,name=systemd";

    fn lines(text: &str) -> Vec<Membership> {
        let line = |line: &str| {
            let (controllers, path) = line.split_once(':').unwrap();
            let controllers = controllers.split_terminator(',').map(String::from).collect();
            Membership { controllers, path: path.into() }
        };
        text.split(' ').map(line).collect()
    }

    fn surroundings(mounts: &str, caller: &str, init: Option<&str>) -> Surroundings {
        Surroundings {
            is_under_another_root: false,
            boot_id: String::new(),
            mounts: CgroupMounts::parse(mounts),
            caller: lines(caller),
            systemd: init.map(lines),
            swap: Bytes(0),
            most_tasks: 0,
        }
    }

    fn cgroup_config(mounts: &str, caller: &str, init: Option<&str>, root: Option<&str>) -> String {
        chosen(&surroundings(mounts, caller, init), root)
    }

    fn chosen(around: &Surroundings, root: Option<&str>) -> String {
        let cgroup_config = choose_cgroup_config(
            around,
            &CgroupOptions { root: root.map(String::from), driver: None },
        )
        .unwrap();
        format!(
            "{:?} {}",
            cgroup_config.driver,
            cgroup_config.roots.into_values().collect::<Vec<_>>().join(" ")
        )
    }

    #[test]
    fn the_root_keeps_a_node_inside_what_it_was_given() {
        let machine = r":/machine.slice/machine-a\x2db.scope/payload/init.scope";
        let cases = [
            (cgroup_config(V2, ":/user.slice/x.scope", Some(":/init.scope"), None), "Systemd /"),
            (
                cgroup_config(V2, ":/", Some(machine), None),
                r"Systemd /machine.slice/machine-a\x2db.scope/payload",
            ),
            (cgroup_config(V2, ":/ci/job", None, None), "Cgroupfs /ci/job"),
            (cgroup_config(V2, ":/ci/cpuherd-residents", None, None), "Cgroupfs /ci"),
            (cgroup_config(V1, "cpuset:/cpuherd-host memory:/", None, None), "Cgroupfs / /"),
            (
                cgroup_config(V1, ":/", Some("cpuset:/cpuherd-host name=systemd:/"), None),
                "Systemd / / /",
            ),
            (cgroup_config(V2, ":/cpuherd/pod-a/app-main", None, None), "Cgroupfs /"),
            (cgroup_config(V1, "cpuset:/ memory:/job", None, None), "Cgroupfs / /job"),
            (
                cgroup_config(
                    V1,
                    ":/",
                    Some("cpuset:/left memory:/m.scope name=systemd:/m.scope/init.scope"),
                    None,
                ),
                "Systemd /left /m.scope /m.scope",
            ),
        ];
        for (got, expected) in cases {
            assert_eq!(got, expected);
        }
    }

    #[test]
    fn another_roots_node_is_all_that_its_mount_shows() {
        let in_docker = "1 0 0:2 /docker/a /sys/fs/cgroup rw - cgroup2 cgroup2 rw";
        for (mounts, init, expected) in
            [(V2, ":/init", "Cgroupfs /"), (in_docker, ":/docker/a/init", "Cgroupfs /docker/a")]
        {
            let around =
                Surroundings { is_under_another_root: true, ..surroundings(mounts, init, None) };
            assert_eq!(chosen(&around, None), expected);
        }
    }

    #[test]
    fn only_systemds_own_cgroup2_mount_makes_a_host_hybrid() {
        for (point, expected) in [(HYBRID, true), ("/run/cilium/cgroupv2", false)] {
            let mounts = format!("{V1}\n4 0 0:5 / {point} rw - cgroup2 none rw");
            let around = surroundings(&mounts, ":/", Some("name=systemd:/init.scope :/"));
            assert_eq!(around.hierarchies().contains(&UNIFIED), expected, "{point}");
        }
    }

    #[test]
    fn systemd_drives_only_a_root_that_is_a_slice() {
        let chosen = |root| cgroup_config(V2, ":/", Some(":/init.scope"), Some(root));
        assert_eq!(chosen("machine.slice/"), "Systemd /machine.slice");
        assert_eq!(
            chosen("/sys/fs/cgroup/machine.slice/a.scope"),
            "Cgroupfs /machine.slice/a.scope"
        );
    }
}
