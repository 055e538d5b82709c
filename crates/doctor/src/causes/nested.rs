//! The node is itself a container.

use super::cgroup_names::root_advice;
use crate::case::Case;
use crate::node::Cgroups;
use crate::{Code, Finding};

pub(super) fn findings(case: &Case) -> Vec<Finding> {
    let Some(cgroups) = &case.node.cgroups else { return Vec::new() };
    let obstacles: Vec<_> = read_only(cgroups).into_iter().chain(busy_root(cgroups)).collect();
    if obstacles.is_empty() { nesting(case, cgroups).into_iter().collect() } else { obstacles }
}

fn read_only(cgroups: &Cgroups) -> Option<Finding> {
    cgroups.read_only.then(|| {
        Finding::fatal(Code::CgroupReadOnly, "the cgroup file system is read-only, so no cgroupRoot works")
            .seen("PID 1 has it mounted ro")
            .remedy("On the outer host, start this container privileged, with a cgroup namespace of its own and /sys/fs/cgroup writable.")
    })
}

/// Unlike the true root, that of a namespace cannot both hold processes and enable controllers.
fn busy_root(cgroups: &Cgroups) -> Option<Finding> {
    let root = cgroups.root().filter(|root| cgroups.is_namespaced() && root.processes > 0)?;
    let summary = "the root of this container's cgroups holds processes, so it cannot hand controllers down and no cgroupRoot works";
    Some(
        Finding::fatal(Code::NestedRootBusy, summary)
            .seen(format_args!("its cgroup.type is {}, and its cgroup.procs is not empty", root.kind.as_ref()?))
            .remedy(
                "Before the kubelet starts, move them to a leaf: `cd /sys/fs/cgroup && mkdir -p init && \
                 xargs -rn1 <cgroup.procs >init/cgroup.procs; sed 's/[a-z]*/+&/g' cgroup.controllers \
                 >cgroup.subtree_control`. Then cgroupRoot: / works.",
            ),
    )
}

fn nesting(case: &Case, cgroups: &Cgroups) -> Option<Finding> {
    let own = cgroups.own_machine().or(cgroups.is_namespaced().then_some("/"))?;
    let allowed = cgroups.groups.get(own).and_then(|cgroup| cgroup.effective_cpus.as_ref());
    let seen = case.node.machine.as_ref().map(cpuherd_model::Machine::usable_cpus);
    let advice = match own {
        "/" => "cgroupRoot: / works here.".to_owned(),
        machine => root_advice(case, cgroups, machine),
    };
    let pods = case.pods_cgroup();
    Some(match (allowed, seen) {
        _ if !pods.starts_with(own) => {
            Finding::warning(Code::NestedNode, "this node is a container, and its pods' cgroup is outside it")
                .seen(format_args!("PID 1 is below {own}, and pods go to {pods}"))
                .remedy(case.advise("cgroupRoot", advice))
        }
        (Some(allowed), Some(seen)) if case.is_static() && !seen.is_subset(allowed) => {
            Finding::warning(Code::NestedNode, "this node is a container, and the kubelet will pin pods to CPUs that it does not have")
                .seen(format_args!("the kubelet sees {seen:#}, and the container may use {allowed}"))
                .remedy(case.advise("reservedSystemCPUs", format_args!("Add {} to reservedSystemCPUs. {advice}", &seen - allowed)))
        }
        _ => Finding::info(Code::NestedNode, "this node is a container")
            .seen(format_args!("its cgroup is {own}"))
            .remedy(advice),
    })
}
