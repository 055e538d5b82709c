//! The names of cpuherd's cgroups under each driver.
//!
//! ```text
//! cpuherd                  cpuherd.slice
//!   burstable                cpuherd-burstable.slice
//!     pod-NAME                 cpuherd-NAME.scope      delegated: systemd stops here
//!       pause                    pause
//!       app-NAME                 app-NAME              or init-NAME, sidecar-NAME
//! ```
//!
//! The names alone tell a workload's level and its containers' roles, so a ledger can be rebuilt
//! from them. The prefixes keep a name such as `tasks` from meeting a control file.

use cpuherd_model::{Container, Driver, Role};

use super::CgroupPath;
use crate::{QosCgroup, Workload, check_name};

const LOWER_LEVELS: [&str; 2] = ["burstable", "besteffort"];
const ROLES: [(Role, &str); 3] =
    [(Role::Init, "init-"), (Role::Sidecar, "sidecar-"), (Role::App, "app-")];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    driver: Driver,
    /// What every unit's name starts with.
    stem: String,
    /// In the order of [`QosCgroup::ALL`].
    levels: [CgroupPath; 3],
}

impl Layout {
    /// Where the cgroup root's own processes go on v2, so that it can enable controllers for its
    /// children.
    pub const INIT_LEAF: &str = "cpuherd-residents";
    /// A workload's sleeping process, which keeps its cgroups in being between containers.
    pub const PAUSE: &str = "pause";
    /// An empty partition, which holds the siblings that a workload's full isolation keeps idle.
    pub const IDLE: &str = "idle";

    pub fn cgroupfs() -> Self {
        let top = CgroupPath::ROOT.join("cpuherd");
        let [burstable, best_effort] = LOWER_LEVELS.map(|name| top.join(name));
        Self {
            driver: Driver::Cgroupfs,
            stem: "cpuherd".to_owned(),
            levels: [top, burstable, best_effort],
        }
    }

    /// Below the slice `parent`, or at the top. A slice's name has to spell out its ancestors.
    pub fn systemd(parent: Option<&str>) -> Self {
        let stem = match parent.and_then(|parent| parent.strip_suffix(".slice")) {
            Some(parent) => format!("{parent}-cpuherd"),
            None => "cpuherd".to_owned(),
        };
        let top = CgroupPath::ROOT.join(&format!("{stem}.slice"));
        let [burstable, best_effort] =
            LOWER_LEVELS.map(|name| top.join(&format!("{stem}-{name}.slice")));
        Self { driver: Driver::Systemd, stem, levels: [top, burstable, best_effort] }
    }

    pub fn driver(&self) -> Driver {
        self.driver
    }

    pub fn top(&self) -> CgroupPath {
        self.level(QosCgroup::Top)
    }

    pub fn level(&self, level: QosCgroup) -> CgroupPath {
        self.levels[level as usize].clone()
    }

    pub fn pod(&self, workload: &Workload) -> CgroupPath {
        let name = workload.name();
        self.levels[workload.owner.level as usize].join(&match self.driver {
            Driver::Cgroupfs => ["pod-", name].concat(),
            Driver::Systemd => [&self.stem, "-", name, ".scope"].concat(),
        })
    }

    pub fn container(&self, workload: &Workload, container: &Container) -> CgroupPath {
        let role = ROLES.iter().find(|(role, _)| *role == container.role);
        let prefix = role.map_or("", |(_, prefix)| prefix);
        self.pod(workload).join(&[prefix, &container.name].concat())
    }

    /// The workload that a folder in one of the levels belongs to.
    pub fn workload_in<'a>(&self, folder: &'a str) -> Option<&'a str> {
        let name = match self.driver {
            Driver::Cgroupfs => folder.strip_prefix("pod-"),
            Driver::Systemd => {
                folder.strip_prefix(&self.stem)?.strip_prefix('-')?.strip_suffix(".scope")
            }
        };
        name.filter(|name| check_name(name).is_ok())
    }

    /// The container that a folder in a workload's cgroup belongs to.
    pub fn container_in(folder: &str) -> Option<(Role, &str)> {
        let found =
            ROLES.iter().find_map(|&(role, prefix)| Some((role, folder.strip_prefix(prefix)?)));
        found.filter(|(_, name)| check_name(name).is_ok())
    }

    /// Where a reserved cgroup is. As for the kubelet, the systemd driver reads `/a/b` as the
    /// slice `a-b.slice`; a path that already names a unit is taken as it is.
    pub fn reserved(&self, setting: &str) -> Option<CgroupPath> {
        let names: Vec<_> = setting.split('/').filter(|name| !name.is_empty()).collect();
        let names = if self.driver == Driver::Systemd && !setting.contains('.') {
            let slice =
                |depth| names[..depth].join("/").replace('-', "_").replace('/', "-") + ".slice";
            (1..=names.len()).map(slice).collect::<Vec<_>>().join("/")
        } else {
            names.join("/")
        };
        format!("/{names}").try_into().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slice_below_another_spells_out_its_parent() {
        let layout = Layout::systemd(Some("machine.slice"));
        assert_eq!(
            layout.level(QosCgroup::Burstable).as_str(),
            "machine-cpuherd.slice/machine-cpuherd-burstable.slice"
        );
        assert_eq!(layout.workload_in("machine-cpuherd-my-db.scope"), Some("my-db"));
        assert_eq!(layout.workload_in("machine-cpuherd-burstable.slice"), None);
    }

    #[test]
    fn reserved_cgroups_are_found_as_the_kubelet_finds_them() {
        let cases = [
            (Layout::systemd(None), "/system", Some("/system.slice")),
            (Layout::systemd(None), "/a/b-c", Some("/a.slice/a-b_c.slice")),
            (Layout::systemd(None), "system.slice/x.service/", Some("/system.slice/x.service")),
            (Layout::cgroupfs(), "/system", Some("/system")),
            (Layout::cgroupfs(), "/", None),
            (Layout::cgroupfs(), "/a/..", None),
        ];
        for (layout, setting, expected) in cases {
            assert_eq!(layout.reserved(setting).as_ref().map(CgroupPath::as_str), expected);
        }
    }
}
