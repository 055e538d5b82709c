//! From a cgroup config to the folders that stand for it in each mounted hierarchy.

use std::path::{Path, PathBuf};

use cpuherd_engine::cgroup::{
    CgroupPath, CgroupVersion, Controller, Controllers, Layout, PartitionSupport, Platform,
};
use cpuherd_model::{Bytes, Driver};
use cpuherd_node::{CgroupConfig, Fault};

use super::cgroup_config::SYSTEMD;
use super::mounts::UNIFIED;
use super::{Surroundings, memberships};
use crate::Root;
use crate::kernel::Kernel;

#[derive(Clone, Debug)]
pub(crate) struct Hierarchy {
    /// Its first controller, `name=systemd` or `unified`.
    pub name: String,
    pub version: CgroupVersion,
    /// On v2, those that the cgroup root has. None in the hierarchies that only systemd uses.
    pub controllers: Controllers,
    pub mount_point: PathBuf,
    pub is_read_only: bool,
    /// The cgroup root, as `/proc/PID/cgroup` names it.
    pub root_name: String,
    pub root: PathBuf,
    /// The top of the node, where outside paths start.
    pub top: PathBuf,
    /// cpuherd's top cgroup, if partitions can be below it: on v2, in the kernel's own root.
    pub own_top: Option<CgroupPath>,
}

/// The one that tracks membership comes last, so a process that is in it is in all of them.
#[derive(Clone, Debug)]
pub(crate) struct Hierarchies {
    pub all: Vec<Hierarchy>,
    /// Those left out because they cannot be written, or are not this container's to write.
    pub left_out: Vec<Hierarchy>,
}

impl Hierarchy {
    pub fn folder(&self, cgroup: &CgroupPath) -> PathBuf {
        match cgroup.as_str().strip_prefix('/') {
            Some(outside) => self.top.join(outside),
            None if cgroup.as_str().is_empty() => self.root.clone(),
            None => self.root.join(cgroup.as_str()),
        }
    }

    /// The cgroup of `process`, which is a number or `self`, as `/proc` names it.
    pub fn membership(&self, root: &Root, process: &str) -> Option<String> {
        let mut lines = memberships(root, process).ok()?.into_iter();
        lines.find(|line| line.is_of(&self.name)).map(|line| line.path)
    }

    /// The same from the cgroup root, if it is within that.
    pub fn cgroup_of(&self, root: &Root, process: &str) -> Option<CgroupPath> {
        let name = self.membership(root, process)?;
        Path::new(&name).strip_prefix(&self.root_name).ok()?.to_str()?.to_owned().try_into().ok()
    }

    /// Whether a folder is the root of the whole hierarchy, and not only of a namespace's view.
    pub fn is_kernels_root(&self, folder: &Path) -> bool {
        match self.version {
            CgroupVersion::V1 => folder.join("release_agent").exists(),
            CgroupVersion::V2 => !folder.join("cgroup.type").exists(),
        }
    }

    /// The cgroup root and its ancestors, as far as the mount shows them.
    pub fn root_and_ancestors(&self) -> impl Iterator<Item = &Path> {
        self.root.ancestors().take_while(|folder| folder.starts_with(&self.mount_point))
    }
}

pub(super) fn controllers_in(file: &Path) -> Controllers {
    let listed = std::fs::read_to_string(file).unwrap_or_default();
    let is_listed =
        |controller: &Controller| listed.split_whitespace().any(|name| name == controller.name());
    Controller::ALL.into_iter().filter(is_listed).collect()
}

fn layout(around: &Surroundings, cgroup_config: &CgroupConfig) -> Layout {
    match cgroup_config.driver {
        Driver::Cgroupfs => Layout::cgroupfs(),
        Driver::Systemd => {
            let own = cgroup_config.roots.get(SYSTEMD).or(cgroup_config.roots.get(UNIFIED));
            own.and_then(|root| around.systemd_layout(root)).unwrap_or(Layout::systemd(None))
        }
    }
}

impl Hierarchies {
    pub fn new(
        root: &Root,
        around: &Surroundings,
        cgroup_config: &CgroupConfig,
    ) -> Result<Self, Fault> {
        let mut all = Vec::<Hierarchy>::new();
        for (name, cgroup) in &cgroup_config.roots {
            let found = around
                .mounts
                .showing(name, cgroup)
                .and_then(|mount| Some((mount, mount.folder(cgroup)?)));
            let Some((mount, folder)) = found else {
                return Err(Fault::new(format_args!(
                    "no mount of the {name} cgroup hierarchy shows {cgroup}"
                ))
                .with_remedy("After entering a cgroup namespace, mount /sys/fs/cgroup again."));
            };
            let top = around.systemd_top(name).and_then(|top| mount.folder(&top));
            let mut hierarchy = Hierarchy {
                name: name.clone(),
                version: if name == UNIFIED { CgroupVersion::V2 } else { CgroupVersion::V1 },
                controllers: Controller::ALL
                    .into_iter()
                    .filter(|one| mount.is_of(one.name()))
                    .collect(),
                mount_point: root.shown(&mount.point),
                is_read_only: mount.is_read_only,
                root_name: cgroup.clone(),
                root: root.shown(folder),
                top: root.shown(top.as_ref().unwrap_or(&mount.point)),
                own_top: None,
            };
            if around.version() == CgroupVersion::V2 {
                let is_real = hierarchy.is_kernels_root(&hierarchy.root);
                hierarchy.own_top = is_real.then(|| layout(around, cgroup_config).top());
                hierarchy.controllers = controllers_in(&hierarchy.root.join("cgroup.controllers"));
                if cgroup_config.driver == Driver::Systemd && hierarchy.top != hierarchy.root {
                    // systemd brings down any of its own controllers when a unit asks for it.
                    let at_top = controllers_in(&hierarchy.top.join("cgroup.controllers"));
                    hierarchy.controllers.extend(
                        at_top.into_iter().filter(|one| one.is_known_to_systemd(CgroupVersion::V2)),
                    );
                }
            }
            if !all.iter().any(|known| known.mount_point == hierarchy.mount_point) {
                all.push(hierarchy);
            }
        }
        // Hotplug moves processes between cpusets, and systemd between its own, so neither tracks.
        let rank = [Controller::Pids, Controller::Memory, Controller::Cpu, Controller::Cpuset];
        all.sort_by_key(|hierarchy| {
            rank.map(|controller| hierarchy.controllers.contains(&controller))
        });
        let any_is_writable =
            all.iter().any(|one| !one.is_read_only && !one.controllers.is_empty());
        // A host that made its container no cgroup in some v1 hierarchy leaves it in the kernel's
        // own root there, which every such container shares.
        let is_nested = all.last().is_some_and(|one| !one.is_kernels_root(&one.mount_point));
        let is_unusable = |one: &mut Hierarchy| {
            (one.is_read_only && any_is_writable)
                || (is_nested && one.version == CgroupVersion::V1 && one.is_kernels_root(&one.root))
        };
        let left_out = all.extract_if(.., is_unusable).collect();
        Ok(Self { all, left_out })
    }

    pub fn of(&self, controller: Controller) -> Option<&Hierarchy> {
        self.all.iter().find(|hierarchy| hierarchy.controllers.contains(&controller))
    }

    /// The hierarchy that says which processes a cgroup has.
    pub fn tracking(&self) -> Option<&Hierarchy> {
        self.all.last()
    }

    /// The hierarchy that systemd tracks its units by.
    pub fn of_units(&self) -> Option<&Hierarchy> {
        self.all.iter().find(|hierarchy| hierarchy.controllers.is_empty()).or(self.tracking())
    }

    pub fn platform(
        &self,
        root: &Root,
        around: &Surroundings,
        cgroup_config: &CgroupConfig,
    ) -> Platform {
        let cpu = self.of(Controller::Cpu).filter(|cpu| cpu.version == CgroupVersion::V1);
        let has_realtime_groups =
            cpu.is_some_and(|cpu| cpu.root.join("cpu.rt_runtime_us").exists());
        let cpusets = self.of(Controller::Cpuset);
        let may_partition = cpusets.is_some_and(|one| one.own_top.is_some());
        Platform {
            version: around.version(),
            layout: layout(around, cgroup_config),
            systemd_controllers: Controller::to_ask_of_systemd(
                around.version(),
                has_realtime_groups,
            ),
            partitions: if may_partition {
                Kernel::of(root).partitions()
            } else {
                PartitionSupport::None
            },
            controllers: self
                .all
                .iter()
                .flat_map(|hierarchy| hierarchy.controllers.iter().copied())
                .collect(),
            has_systemd: around.systemd.is_some(),
            root_is_real: self.tracking().is_none_or(|one| {
                one.version == CgroupVersion::V1 || one.is_kernels_root(&one.root)
            }),
            charges_huge_pages: around.version() == CgroupVersion::V2
                && around.mounts.0.iter().any(|mount| mount.charges_huge_pages),
            page_size: Bytes(rustix::param::page_size() as u64),
            swap: around.swap,
            pids: around.most_tasks,
        }
    }
}
