//! How the live commands show a workload and a change, as JSON and as text.

use std::collections::BTreeMap;

use cpuherd_engine::cgroup::{CgroupPath, Knob, PartitionState, Value};
use cpuherd_engine::kubernetes::Kubernetes;
use cpuherd_engine::{ClusterPod, Grant, Instance, Ledger, Move, Pinning, Workload};
use cpuherd_host::Linux;
use cpuherd_model::{
    Bytes, Container, CpuSet, Isolation, NodeSet, Pod, QosClass, Quantity, Resource, Settings,
};
use cpuherd_node::{Failure, Host, Leftovers, Outcome};
use serde::Serialize;

use crate::options::{Common, Status};
use crate::output;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadReport {
    pub name: String,
    pub qos_class: QosClass,
    pub degraded: bool,
    /// `None` if it has no exclusive CPUs.
    pub isolation: Option<Isolation>,
    /// `None` if the host is not kept off.
    pub isolated_by: Option<Mechanism>,
    pub containers: BTreeMap<String, ContainerReport>,
}

/// What keeps the host off.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mechanism {
    Partition,
    Masks,
}

impl Mechanism {
    pub fn of(level: Isolation, has_partition: bool) -> Option<Self> {
        (level >= Isolation::Host).then_some(if has_partition {
            Self::Partition
        } else {
            Self::Masks
        })
    }
}

/// A level and its mechanism, for a table.
pub fn isolation_in_words(level: Isolation, mechanism: Option<Mechanism>) -> String {
    match mechanism {
        Some(Mechanism::Partition) => format!("{level} (partition)"),
        Some(Mechanism::Masks) => format!("{level} (masks)"),
        None if level >= Isolation::Host => format!("{level} (not in force)"),
        None => level.to_string(),
    }
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ContainerReport {
    pub exclusive: bool,
    pub degraded: bool,
    pub cpus: CpuSet,
    pub mems: NodeSet,
    pub cgroup: Option<String>,
    /// What the kernel says of its cpuset partition, if it has one.
    pub partition: Option<PartitionState>,
    pub cpu_limit: Option<Quantity>,
    pub memory_limit: Option<Bytes>,
    /// A stable word for `why`.
    pub pinning: &'static str,
    pub why: String,
}

/// What a report is made from, beside the workload.
#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub settings: &'a Settings,
    pub shared_cpus: &'a CpuSet,
    /// `None` for a machine that only stands in for this host.
    pub linux: Option<&'a Linux>,
    /// Whether the workload's cgroups exist as granted, so that their values can be read back.
    pub is_live: bool,
}

impl WorkloadReport {
    pub fn new(workload: &Workload, setting: Setting<'_>) -> Self {
        let report = |(container, grant): (&Container, _)| {
            (container.name.clone(), ContainerReport::new(workload, container, grant, setting))
        };
        let containers: BTreeMap<_, _> = workload.running().map(report).collect();
        Self {
            name: workload.name().to_owned(),
            qos_class: workload.request.qos_class(),
            degraded: containers.values().any(|container| container.degraded),
            isolation: None,
            isolated_by: None,
            containers,
        }
    }

    /// The kubelet's pods that ask for whole CPUs, with the containers that run.
    pub fn of_pods(ledger: &Ledger, setting: Setting<'_>) -> Vec<Self> {
        let Some(record) = &ledger.kubernetes else { return Vec::new() };
        let report = |pod: &ClusterPod| {
            let container = |running: (&Container, _, _)| {
                (running.0.name.clone(), ContainerReport::of_pod(record, pod, running, setting))
            };
            let containers: BTreeMap<_, _> = pod.running_instances().map(container).collect();
            Self {
                name: pod.name(),
                qos_class: pod.owner.qos,
                degraded: containers.values().any(|container| container.degraded),
                isolation: None,
                isolated_by: None,
                containers,
            }
            .under(ledger.isolation_of(&pod.request))
        };
        ledger.allocations.pods.iter().filter(|pod| !pod.grants.is_empty()).map(report).collect()
    }

    /// What one of its containers is called: the workload's own name, if it has no other.
    pub fn title(&self, container: &str) -> String {
        match self.containers.len() {
            1 => output::line(&self.name),
            _ => output::line(format_args!("{}/{container}", self.name)),
        }
    }

    pub fn under(self, level: Isolation) -> Self {
        let is_pinned = self.containers.values().any(|container| container.exclusive);
        let has_partition = self.containers.values().any(|container| container.partition.is_some());
        let isolated_by = Mechanism::of(level, has_partition).filter(|_| is_pinned);
        Self { isolation: is_pinned.then_some(level), isolated_by, ..self }
    }
}

impl ContainerReport {
    fn of_pod(
        record: &Kubernetes,
        pod: &ClusterPod,
        (container, instance, grant): (&Container, &Instance, &Grant),
        setting: Setting<'_>,
    ) -> Self {
        let cgroup =
            setting.linux.and_then(|linux| linux.container_cgroup(&pod.owner.cgroup, &instance.id));
        let report = Self::at(cgroup, &pod.request, container, grant, setting);
        let instead = |pinning, why| Self { pinning, why, ..report.clone() };
        let why_not = record.why_not.as_deref().unwrap_or("cpuherd only observes");
        match &instance.refusal {
            Some(why) => Self { degraded: true, ..instead("refused", why.clone()) },
            None if !grant.is_exclusive()
                && pod.owner.qos != QosClass::Guaranteed
                && report.pinning == "not-guaranteed" =>
            {
                let why = "the pod is not Guaranteed; give each container limits equal to its \
                           requests, or annotate the pod with cpuherd.io/exclusive: \"true\"";
                instead(report.pinning, why.to_owned())
            }
            None if record.is_enforcing() || !grant.is_exclusive() => report,
            None if instance.is_adopted => {
                instead("observed", format!("it would keep {:#}: {why_not}", grant.cpus))
            }
            None => {
                let why = format!("it would get {:#}: {why_not}", grant.cpus);
                Self { exclusive: false, ..instead("would-pin", why) }
            }
        }
    }

    fn new(
        workload: &Workload,
        container: &Container,
        grant: &Grant,
        setting: Setting<'_>,
    ) -> Self {
        let cgroup =
            setting.linux.map(|linux| linux.platform().layout.container(workload, container));
        let grant = Grant { mems: workload.mems_of(container, grant).clone(), ..grant.clone() };
        let report = Self::at(cgroup, &workload.request, container, &grant, setting);
        if !workload.owner.let_go {
            return report;
        }
        let why = "`cpuherd reset` unpinned it; start it again".to_owned();
        Self { pinning: "let-go", why, degraded: false, ..report }
    }

    fn at(
        cgroup: Option<CgroupPath>,
        pod: &Pod,
        container: &Container,
        grant: &Grant,
        setting: Setting<'_>,
    ) -> Self {
        let limit = |resource| pod.limit_of(container, resource);
        let cgroup = setting.linux.zip(cgroup);
        let granted = || {
            let cpus = if grant.is_exclusive() { &grant.cpus } else { setting.shared_cpus };
            (cpus.clone(), grant.mems.clone())
        };
        let effective = cgroup
            .as_ref()
            .filter(|_| setting.is_live)
            .and_then(|(linux, cgroup)| linux.effective(cgroup));
        let (cpus, mems) = effective.unwrap_or_else(granted);
        let (pinning, why) = match Pinning::of(pod, container, setting.settings, grant) {
            // A fraction given to `run` is a limit with no request.
            Pinning::NoCpuRequest
                if limit(&Resource::Cpu).is_some_and(|cpus| cpus.to_millis().whole().is_none()) =>
            {
                ("fractional-cpu", "it has a fraction of a CPU; ask for a whole number".to_owned())
            }
            pinning => (pinning.code(), pinning.to_string()),
        };
        let pinned = cgroup.as_ref().filter(|_| setting.is_live && grant.is_exclusive());
        let partition = match pinned.map(|(linux, cgroup)| linux.read(cgroup, Knob::Partition)) {
            Some(Ok(Some(Value::Partition(state)))) if state != PartitionState::Member => {
                Some(state)
            }
            _ => None,
        };
        Self {
            partition,
            exclusive: grant.is_exclusive(),
            degraded: pinning == Pinning::Degraded(0).code(),
            cpus,
            mems,
            cgroup: cgroup.map(|(linux, cgroup)| linux.cgroup_name(&cgroup)),
            cpu_limit: limit(&Resource::Cpu),
            memory_limit: limit(&Resource::Memory).map(Quantity::to_bytes),
            pinning,
            why,
        }
    }
}

#[derive(Debug, Serialize)]
struct ChangeReport<'a> {
    applied: bool,
    moves: Vec<MoveReport<'a>>,
    changes: &'a [String],
    #[serde(rename = "sharedCPUs")]
    shared_cpus: &'a CpuSet,
    #[serde(rename = "leftBehind", skip_serializing_if = "Option::is_none")]
    left_behind: Option<LeftoverReport<'a>>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct LeftoverReport<'a> {
    #[serde(rename = "listingEveryCPU")]
    listing_every_cpu: &'a [CgroupPath],
    #[serde(rename = "lackingCPUs")]
    lacking_cpus: &'a CpuSet,
    awaiting_reload: &'a [CgroupPath],
}

/// An empty list of CPUs stands for the shared pool, and one of nodes for any.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct MoveReport<'a> {
    workload: &'a str,
    container: &'a str,
    from_cpus: &'a CpuSet,
    to_cpus: &'a CpuSet,
    from_mems: &'a NodeSet,
    to_mems: &'a NodeSet,
}

impl<'a> ChangeReport<'a> {
    fn new(outcome: &'a Outcome, applied: bool) -> Self {
        let Outcome { moves, changes, shared_cpus, .. } = outcome;
        let moves = moves.iter().map(|Move { owner, container, from, to }| MoveReport {
            workload: owner.name(),
            container,
            from_cpus: &from.cpus,
            to_cpus: &to.cpus,
            from_mems: &from.mems,
            to_mems: &to.mems,
        });
        Self { applied, moves: moves.collect(), changes, shared_cpus, left_behind: None }
    }
}

/// The answer of `stop`.
#[derive(Debug, Serialize)]
pub struct StopReport<'a> {
    pub stopped: Vec<&'a str>,
}

/// Prints what a request changed, or in a dry run would. `closing` is the text's last line.
pub fn change(
    common: &Common,
    result: Result<Outcome, Failure>,
    applied: bool,
    closing: &str,
) -> anyhow::Result<Status> {
    undoing(common, result, applied, closing, None)
}

/// The same, with what could not be undone.
pub fn undoing(
    common: &Common,
    result: Result<Outcome, Failure>,
    applied: bool,
    closing: &str,
    left: Option<&Leftovers>,
) -> anyhow::Result<Status> {
    let outcome = match result {
        Err(Failure::Refused(refusal)) => {
            output::notice(refusal);
            return Ok(Status::NO);
        }
        result => result?,
    };
    let left_behind = left.map(|left| LeftoverReport {
        listing_every_cpu: &left.listing_every_cpu,
        lacking_cpus: &left.lacking_cpus,
        awaiting_reload: &left.awaiting_reload,
    });
    let report = ChangeReport { left_behind, ..ChangeReport::new(&outcome, applied) };
    output::answer(common.output, &report, || {
        let mut lines: Vec<_> = outcome.moves.iter().map(output::line).collect();
        if lines.is_empty() {
            lines.push("No running workload moves.".to_owned());
        }
        if !applied {
            lines.extend(
                outcome.changes.iter().map(|change| output::line(format_args!("  {change}"))),
            );
        }
        lines.push(closing.to_owned());
        if let Some(left) = left.filter(|left| !left.is_empty()) {
            lines.extend(format!("Earlier {left}").lines().map(crate::map::wrap));
        }
        lines.join("\n")
    })?;
    Ok(if applied && !outcome.is_settled { Status::NO } else { Status::YES })
}

#[cfg(test)]
mod tests {
    use cpuherd_engine::OwnerId;
    use cpuherd_fixtures::releases::Release;
    use serde_json::json;

    use super::*;

    /// `run --detach` and `pin` print parts of what `status` does, which needs no live node.
    #[test]
    fn the_answers_of_commands_that_change_a_node_keep_each_releases_shape() {
        for release in Release::all() {
            let (owner, container) = (OwnerId::Command("db".into()), "main".into());
            let moved = Move { owner, container, from: Grant::default(), to: Grant::default() };
            let changes = vec!["remove a cgroup".into()];
            let outcome = Outcome { moves: vec![moved], changes, ..Outcome::default() };
            let answers = json!({
                "resize, reload, reset, unpin": ChangeReport::new(&outcome, true),
                "stop": StopReport { stopped: vec!["db"] },
            });
            release.assert_shape_kept("live-changes.json", &answers);
        }
    }
}
