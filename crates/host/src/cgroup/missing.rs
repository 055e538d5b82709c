//! Says where a missing controller stops, and what to change so that it arrives.

use std::path::Path;

use cpuherd_engine::cgroup::{CgroupVersion, Controller};
use cpuherd_node::Fault;

use super::hierarchy::controllers_in;
use super::{Hierarchies, Hierarchy};

impl Hierarchies {
    pub fn explain_missing(&self, controller: Controller) -> Fault {
        if let Some(hierarchy) =
            self.left_out.iter().find(|one| one.controllers.contains(&controller))
        {
            let point = hierarchy.mount_point.display();
            let why =
                if hierarchy.is_read_only { "mounted read-only" } else { "the host's own root" };
            return Fault::new(format_args!("the {controller} controller stops at {point}, which is {why}"))
                .with_remedy(format_args!("Outside this container, give it a {controller} cgroup of its own, mounted read-write at {point}."));
        }
        match self.tracking().filter(|hierarchy| hierarchy.version == CgroupVersion::V2) {
            Some(unified) => not_enabled(unified, controller),
            None => Fault::new(format_args!("the {controller} controller is not mounted")).with_remedy(format_args!(
                "Mount it with `mount -m -t cgroup -o {controller} cgroup /sys/fs/cgroup/{controller}`; \
                 in a container, the host has to have it mounted first. If the kernel \
                 refuses, it has this controller only for cgroup v2: boot with that."
            )),
        }
    }
}

fn not_enabled(unified: &Hierarchy, controller: Controller) -> Fault {
    let has_it =
        |folder: &&Path| controllers_in(&folder.join("cgroup.controllers")).contains(&controller);
    let (root, top) = (unified.root.display(), unified.mount_point.display());
    if let Some(level) = unified.root_and_ancestors().find(has_it) {
        let between: Vec<_> = unified
            .root_and_ancestors()
            .skip(1)
            .take_while(|folder| folder.starts_with(level))
            .collect();
        let files: Vec<_> = between
            .iter()
            .rev()
            .map(|folder| format!("{}/cgroup.subtree_control", folder.display()))
            .collect();
        return Fault::new(format_args!(
            "the {controller} controller stops at {}, which does not hand it down to {root}",
            level.display()
        ))
        .with_remedy(format_args!(
            "If that is a systemd unit's cgroup, give the unit Delegate={controller}. Otherwise write +{controller} to {}.",
            files.join(", then to ")
        ));
    }
    if !unified.is_kernels_root(&unified.mount_point) {
        return Fault::new(format_args!("the {controller} controller stops outside this container, above its cgroup at {top}"))
            .with_remedy(format_args!(
                "On the host, give the container's unit Delegate={controller}, or write +{controller} to \
                 cgroup.subtree_control in each cgroup above it."
            ));
    }
    Fault::new(format_args!("the kernel does not offer the {controller} controller at {top}")).with_remedy(format_args!(
        "Take cgroup_disable={controller} off the kernel's command line, or add cgroup_enable={controller}."
    ))
}
