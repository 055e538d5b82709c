//! Between NRI's messages and plain values.
//!
//! An odd value in one container reads as unset. To refuse it would leave the whole node unserved.

use cpuherd_k8s::nri::{
    Adjustment, Call, Container, ContainerState, Device, QuotaChange, Resources, Sandbox,
};
use cpuherd_model::{Bytes, ContainerId, Micros, Shares};

use super::Disconnect;
use super::messages::{self, EventKind, Number};

pub fn call(kind: EventKind, request: messages::EventRequest) -> Result<Call, Disconnect> {
    let pod = request.pod.map(Sandbox::from).unwrap_or_default();
    let container = (request.container.map(Container::from))
        .ok_or_else(|| Disconnect::malformed(format_args!("{kind:?} names no container")));
    Ok(match kind {
        EventKind::RunPodSandbox => Call::RunPod(pod),
        EventKind::StopPodSandbox => Call::StopPod(pod),
        EventKind::RemovePodSandbox => Call::RemovePod(pod),
        EventKind::CreateContainer => Call::Create(pod, container?),
        EventKind::StartContainer => Call::Start(pod, container?),
        EventKind::PostStartContainer => Call::Started(pod, container?),
        EventKind::UpdateContainer => {
            Call::Update(pod, container?, resources(request.linux_resources))
        }
        EventKind::PostUpdateContainer => Call::Updated(pod, container?),
        EventKind::StopContainer => Call::Stop(pod, container?),
        EventKind::RemoveContainer => Call::Remove(pod, container?),
    })
}

impl From<messages::PodSandbox> for Sandbox {
    fn from(pod: messages::PodSandbox) -> Self {
        let linux = pod.linux.unwrap_or_default();
        Self {
            id: pod.id.into(),
            uid: pod.uid.into(),
            name: pod.name,
            namespace: pod.namespace,
            annotations: pod.annotations,
            cgroup_parent: linux.cgroup_parent,
            resources: resources(linux.pod_resources),
        }
    }
}

impl From<messages::Container> for Container {
    fn from(container: messages::Container) -> Self {
        let linux = container.linux.unwrap_or_default();
        Self {
            id: container.id.into(),
            sandbox_id: container.pod_sandbox_id.into(),
            name: container.name,
            state: match container.state {
                1 => ContainerState::Created,
                2 => ContainerState::Paused,
                3 => ContainerState::Running,
                4 => ContainerState::Stopped,
                _ => ContainerState::Unknown,
            },
            resources: resources(linux.resources),
            devices: linux.devices.into_iter().filter_map(device).collect(),
        }
    }
}

fn device(device: messages::LinuxDevice) -> Option<Device> {
    let is_char = match device.kind.as_str() {
        "c" | "u" => true,
        "b" => false,
        _ => return None,
    };
    let (major, minor) = (device.major.try_into().ok()?, device.minor.try_into().ok()?);
    Some(Device { path: device.path, is_char, major, minor })
}

fn resources(linux: Option<messages::LinuxResources>) -> Resources {
    let linux = linux.unwrap_or_default();
    let cpu = linux.cpu.unwrap_or_default();
    let positive = |number: Option<Number>| u64::try_from(number?.value).ok().filter(|&n| n > 0);
    Resources {
        shares: positive(cpu.shares).map(Shares),
        quota: positive(cpu.quota).map(Micros),
        period: positive(cpu.period).map(Micros),
        memory: positive(linux.memory.and_then(|memory| memory.limit)).map(Bytes),
        huge_pages: linux
            .hugepage_limits
            .iter()
            .filter_map(|pages| Some((page_size(&pages.page_size)?, Bytes(pages.limit))))
            .collect(),
        cpus: cpu.cpus.parse().unwrap_or_default(),
        mems: cpu.mems.parse().unwrap_or_default(),
    }
}

/// As in the names of the kernel's hugetlb files, where `2MB` is 2 MiB.
fn page_size(text: &str) -> Option<Bytes> {
    [("KB", 10), ("MB", 20), ("GB", 30)].into_iter().find_map(|(unit, shift)| {
        let count: u32 = text.strip_suffix(unit)?.parse().ok()?;
        Some(Bytes(u64::from(count) << shift))
    })
}

pub fn adjustment(change: Adjustment) -> Option<messages::ContainerAdjustment> {
    let linux = changed(&change)
        .map(|resources| messages::LinuxContainerAdjustment { resources: Some(resources) });
    let env: Vec<_> =
        change.env.into_iter().map(|(key, value)| messages::KeyValue { key, value }).collect();
    (linux.is_some() || !env.is_empty()).then_some(messages::ContainerAdjustment { env, linux })
}

/// `None` if nothing changes: even an empty update makes containerd forget a swap limit.
pub fn update(id: ContainerId, change: &Adjustment) -> Option<messages::ContainerUpdate> {
    let linux = messages::LinuxContainerUpdate { resources: Some(changed(change)?) };
    Some(messages::ContainerUpdate {
        container_id: id.0,
        linux: Some(linux),
        ignore_failure: false,
    })
}

fn changed(change: &Adjustment) -> Option<messages::LinuxResources> {
    if change.cpus.is_empty() && change.mems.is_empty() && change.quota.is_none() {
        return None;
    }
    let quota = change.quota.map(|quota| match quota {
        QuotaChange::Lifted => -1,
        QuotaChange::PerPeriod(time) => time.0.try_into().unwrap_or(i64::MAX),
    });
    let cpu = messages::LinuxCpu {
        quota: quota.map(|value| Number { value }),
        cpus: change.cpus.to_string(),
        mems: change.mems.to_string(),
        ..Default::default()
    };
    Some(messages::LinuxResources { cpu: Some(cpu), ..Default::default() })
}
