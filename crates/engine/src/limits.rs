//! From a container's requests and limits to the values that the kernel enforces.

use cpuherd_model::{
    Bytes, Container, Micros, Pod, QosClass, Quantity, Resource, Role, Settings, Shares,
};

const GUARANTEED_OOM_SCORE: i16 = -997;
const BEST_EFFORT_OOM_SCORE: i16 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quota {
    /// There is no CPU limit to enforce.
    Unset,
    /// The CPUs are exclusive, so a quota could only throttle their owner by mistake.
    Lifted,
    PerPeriod(Micros),
}

/// The values that a kubelet would send to its runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContainerLimits {
    pub shares: Shares,
    pub quota: Quota,
    pub memory: Option<Bytes>,
    pub oom_score_adj: i16,
}

impl ContainerLimits {
    /// `node_memory` is the node's capacity, against which the OOM score is scaled.
    pub fn new(
        pod: &Pod,
        container: &Container,
        exclusive: bool,
        settings: &Settings,
        node_memory: Bytes,
    ) -> Self {
        let limit =
            |resource| container.resources.limit(resource).or(pod.resources.limit(resource));
        let cpu_limit = limit(&Resource::Cpu);
        let cpu_request = container.resources.requests.get(&Resource::Cpu).or(cpu_limit);
        let quota = match cpu_limit {
            _ if !settings.cpu_quota => Quota::Unset,
            _ if exclusive => Quota::Lifted,
            Some(limit) => Quota::PerPeriod(limit.to_millis().to_quota(settings.cpu_quota_period)),
            None => Quota::Unset,
        };
        Self {
            shares: cpu_request.unwrap_or_default().to_millis().to_shares(),
            quota,
            memory: limit(&Resource::Memory).map(Quantity::to_bytes),
            oom_score_adj: oom_score_adj(pod, container, node_memory),
        }
    }
}

fn oom_score_adj(pod: &Pod, container: &Container, node_memory: Bytes) -> i16 {
    match pod.qos_class() {
        _ if pod.node_critical => GUARANTEED_OOM_SCORE,
        QosClass::Guaranteed => GUARANTEED_OOM_SCORE,
        QosClass::BestEffort => BEST_EFFORT_OOM_SCORE,
        QosClass::Burstable => burstable_oom_score(pod, container, node_memory),
    }
}

/// The more of the node a container asked for, the later it is killed.
fn burstable_oom_score(pod: &Pod, container: &Container, node_memory: Bytes) -> i16 {
    let request = |container: &Container| container.resources.requests.memory().0;
    // A sidecar must outlive the containers it serves.
    let apps =
        pod.containers.iter().filter(|c| container.role == Role::Sidecar && c.role == Role::App);
    let own = request(container).max(apps.map(request).min().unwrap_or(0));
    let claimed = pod.peak(|container| &container.resources.requests).memory();
    let unclaimed = pod.resources.requests.memory().0.saturating_sub(claimed.0);
    let counted = own.saturating_add(unclaimed / pod.containers.len().max(1) as u64);
    let per_mille = u128::from(counted) * 1000 / u128::from(node_memory.0.max(1));
    let score = 1000 - i16::try_from(per_mille).unwrap_or(1000);
    score.clamp(1000 + GUARANTEED_OOM_SCORE, BEST_EFFORT_OOM_SCORE - 1)
}
