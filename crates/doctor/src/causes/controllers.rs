//! A cgroup controller is missing, and the kubelet's message blames a folder.

use std::collections::BTreeSet;

use cpuherd_model::Driver;

use crate::case::Case;
use crate::node::{Cgroups, ProcessRole, parent};
use crate::{Code, Finding};

pub(super) fn findings(case: &Case) -> Vec<Finding> {
    let Some(cgroups) = &case.node.cgroups else { return Vec::new() };
    let blocked = realtime(case, cgroups);
    let missing = blocked.is_none().then(|| not_enabled(case, cgroups)).flatten();
    [unavailable(case, cgroups), blocked, missing, duplicates(cgroups)]
        .into_iter()
        .flatten()
        .collect()
}

/// Of the controllers that the kubelet insists on, those which this node has and `path` lacks.
/// `None` if there is no such cgroup.
pub(super) fn lacking(cgroups: &Cgroups, path: &str) -> Option<Vec<&'static str>> {
    const INSISTED: [&str; 7] =
        ["cpu", "cpuacct", "cpuset", "hugetlb", "memory", "pids", "systemd"];
    let (root, cgroup) = (cgroups.root()?, cgroups.groups.get(path)?);
    let is_lacking =
        |name: &&str| root.controllers.contains(*name) && !cgroup.controllers.contains(*name);
    Some(INSISTED.into_iter().filter(is_lacking).collect())
}

/// Where each of the `controllers` stops on its way down to `path`.
pub(super) fn stops(cgroups: &Cgroups, path: &str, controllers: &[&str]) -> Vec<String> {
    let stop = |controller: &&str| {
        let has = |path: &&str| {
            cgroups.groups.get(*path).is_some_and(|at| at.controllers.contains(*controller))
        };
        let last =
            std::iter::successors(parent(path), |path| parent(path)).find(has).unwrap_or("/");
        if cgroups.unified {
            format!("{controller} stops at {last}, whose cgroup.subtree_control lacks it")
        } else {
            format!("{path} does not exist in the {controller} hierarchy")
        }
    };
    controllers.iter().map(stop).collect()
}

fn words<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    names.into_iter().map(String::as_str).collect::<Vec<_>>().join(" ")
}

fn unavailable(case: &Case, cgroups: &Cgroups) -> Option<Finding> {
    let root = cgroups.root()?;
    let absent = |names: &[&'static str]| -> Vec<_> {
        names.iter().copied().filter(|&name| !root.controllers.contains(name)).collect()
    };
    // On v2 a stock kubelet starts without cpuset, and only its pinning fails.
    let vital = match (cgroups.unified, case.is_static()) {
        (false, _) => absent(&["cpu", "cpuacct", "cpuset", "memory", "pids"]),
        (true, _) if !case.settings.cgroups_per_qos => Vec::new(),
        (true, true) => absent(&["cpu", "cpuset", "memory", "pids"]),
        (true, false) => absent(&["cpu", "memory", "pids"]),
    };
    if vital.is_empty() {
        return None;
    }
    let names = vital.join(" ");
    let finding = if cgroups.is_namespaced() {
        Finding::fatal(Code::ControllerNotDelegated, format_args!("this node is a container that was not given {names}"))
            .remedy(
                "On the outer host, delegate them to this container's unit (rootless: Delegate=cpu cpuset io memory \
                 pids in a drop-in for user@.service), and start the container again.",
            )
    } else if cgroups.unified {
        Finding::fatal(Code::ControllerUnavailable, format_args!("the kernel does not offer {names} on cgroup v2"))
            .remedy("Remove cgroup_disable= from the kernel's command line (on a Raspberry Pi add cgroup_enable=memory), unmount any v1 hierarchy that holds them, and reboot.")
    } else {
        let mounts: Vec<_> = vital
            .iter()
            .map(|name| format!("mount -m -t cgroup -o {name} cgroup /sys/fs/cgroup/{name}"))
            .collect();
        Finding::fatal(
            Code::ControllerUnavailable,
            format_args!("no cgroup hierarchy is mounted for {names}"),
        )
        .remedy(format_args!("Run `{}`, or reboot.", mounts.join("; ")))
    };
    Some(finding.seen(format_args!("the root cgroup has: {}", words(&root.controllers))))
}

/// With `CONFIG_RT_GROUP_SCHED`, one real-time thread outside the root makes `+cpu` fail.
fn realtime(case: &Case, cgroups: &Cgroups) -> Option<Finding> {
    let root = cgroups.root().filter(|_| cgroups.unified && case.settings.cgroups_per_qos)?;
    if !root.controllers.contains("cpu") || root.enabled_controllers.contains("cpu") {
        return None;
    }
    let outside = case.node.processes_in(ProcessRole::Realtime).filter_map(|process| {
        let cgroup = process.cgroup.as_ref().filter(|&cgroup| cgroup != "/")?;
        Some(format!("{} (PID {}) has a real-time thread in {cgroup}", process.name, process.pid))
    });
    // Only a kubelet that has tried and failed shows that this kernel is of that kind.
    let has_tried = cgroups.groups.contains_key(&case.pods_cgroup());
    let summary = "a real-time thread keeps the cpu controller from being enabled";
    let finding = if has_tried {
        Finding::fatal(Code::RealtimeBlocksCpu, summary)
    } else {
        Finding::warning(
            Code::RealtimeBlocksCpu,
            format_args!("{summary}, if the kernel has CONFIG_RT_GROUP_SCHED"),
        )
    };
    finding
        .remedy("Stop that program, or take its real-time policy away with `chrt -a -o -p 0 PID`, then start the kubelet.")
        .if_seen(outside)
}

fn not_enabled(case: &Case, cgroups: &Cgroups) -> Option<Finding> {
    let path = case.pods_cgroup();
    let lacking = lacking(cgroups, &path)
        .filter(|lacking| !lacking.is_empty() && case.settings.cgroups_per_qos)?;
    let summary = format!("the pods' cgroup {path} lacks {}", lacking.join(" "));
    let by_systemd =
        cgroups.unified && case.driver == Driver::Systemd && lacking.contains(&"cpuset");
    // Under the policy none, the kubelet asks systemd for the controller and so mends this itself.
    let finding = if by_systemd && case.is_static() {
        Finding::fatal(
            Code::ControllerMissing,
            format_args!("{summary}: systemd takes it away while no unit asks for it"),
        )
    } else {
        Finding::warning(Code::ControllerMissing, summary)
    };
    let remedy = if by_systemd {
        let cpus = case
            .node
            .machine
            .as_ref()
            .map_or("ALL".to_owned(), |machine| machine.usable_cpus().to_string());
        let slice = path.rsplit('/').next().unwrap_or_default();
        format!(
            "Add Delegate=yes to the unit of the runtime or the kubelet. Until the next boot, \
             `systemctl set-property --runtime {slice} AllowedCPUs={cpus}` does as well."
        )
    } else {
        "Restart the kubelet, which makes the cgroup again. If that fails, enable the controller where it stops.".to_owned()
    };
    Some(finding.seen_in(stops(cgroups, &path, &lacking)).remedy(remedy))
}

fn duplicates(cgroups: &Cgroups) -> Option<Finding> {
    // Controllers that are mounted together would each tell the same story.
    let mounts: BTreeSet<_> = cgroups.duplicates.values().collect();
    let line = |points: &Vec<std::path::PathBuf>| {
        let points: Vec<_> = points.iter().map(|point| point.display().to_string()).collect();
        format!("one hierarchy is at {}", points.join(" and "))
    };
    Finding::warning(
        Code::CgroupMountsDuplicated,
        "a cgroup hierarchy is mounted more than once, and the kubelet may pick the wrong mount",
    )
    .remedy("Unmount the copies outside /sys/fs/cgroup, which a container has usually leaked.")
    .if_seen(mounts.into_iter().map(line))
}
