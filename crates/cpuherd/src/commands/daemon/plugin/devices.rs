//! Finds the NUMA nodes of a pod's GPUs and NICs.

use std::cell::OnceCell;
use std::path::PathBuf;
use std::time::Duration;

use cpuherd_cluster::devices::{self, Listing};
use cpuherd_cluster::nri::{self, Device};
use cpuherd_engine::kubernetes::{NoticeKind, PodInfo};
use cpuherd_host::Root;
use cpuherd_model::{NodeId, NodeSet, PodKey};
use cpuherd_node::Event;

use super::Reconciler;

/// The runtime is waiting meanwhile.
const TIMEOUT: Duration = Duration::from_millis(500);
/// Device files whose hardware sysfs can find. Others are known only through their device plugin.
const TELLING: [&str; 3] = ["/dev/accel/", "/dev/dri/", "/dev/infiniband/"];

pub fn keep_telling_ones(devices: &mut Vec<Device>) {
    *devices = telling(devices).cloned().collect();
}

fn telling(devices: &[Device]) -> impl Iterator<Item = &Device> {
    // Only a privileged container has the kernel's log, and then it has every other device too.
    let has_all = devices.iter().any(|device| device.path == "/dev/kmsg");
    devices.iter().filter(move |device| {
        !has_all && device.is_char && TELLING.iter().any(|folder| device.path.starts_with(folder))
    })
}

/// The kubelet lists all of its pods when it is asked, so it is not where the spec tells.
fn may_have_device(pod: &PodInfo, name: &str) -> bool {
    let container = pod.spec.as_ref().and_then(|spec| spec.container(name));
    container.is_none_or(|container| container.device().is_some())
}

/// One occasion of looking for devices, which asks the kubelet at most once.
pub struct Devices<'a> {
    root: &'a Root,
    pod_resources: PathBuf,
    listing: OnceCell<Result<Listing, devices::Error>>,
}

impl<'a> Devices<'a> {
    pub fn new(root: &'a Root, pod_resources: PathBuf) -> Self {
        Self { root, pod_resources, listing: OnceCell::new() }
    }

    /// Fills in `pod.devices` for the containers that get CPUs, and says where that cannot be done.
    pub fn find(
        &self,
        pod: &mut PodInfo,
        containers: &[&nri::Container],
        reconciler: &mut Reconciler,
    ) {
        let key = PodKey { namespace: pod.namespace.clone(), name: pod.name.clone() };
        let settings = &reconciler.ledger().settings.kubernetes;
        let entitled = pod.known_containers().filter(|one| pod.is_entitled(one, settings));
        for container in entitled.cloned().collect::<Vec<_>>() {
            let name = &container.name;
            let from_plugins = if may_have_device(pod, name) {
                let list = || devices::list(&self.pod_resources, TIMEOUT);
                let listing = self.listing.get_or_init(list).as_ref();
                listing.map_err(Clone::clone).and_then(|all| all.nodes(&key, name))
            } else {
                Ok(NodeSet::new())
            };
            let files = containers
                .iter()
                .filter(|one| one.name == *name)
                .flat_map(|one| telling(&one.devices));
            let mut nodes: NodeSet = files.filter_map(|device| self.node_of(device)).collect();
            nodes.extend(from_plugins.iter().flat_map(NodeSet::iter));
            if let Some(device) = container.device().filter(|_| nodes.is_empty()) {
                let why = from_plugins.map_or_else(
                    |error| error.to_string(),
                    |_| "its device plugin does not say which NUMA node that is on".to_owned(),
                );
                let message =
                    format!("container {name} is placed without regard to {device}: {why}");
                reconciler.tell(Event::Pod(pod.notice(NoticeKind::Placement, message)));
            }
            pod.devices.insert(container.name, nodes);
        }
    }

    /// The file says -1 where the firmware does not tell.
    fn node_of(&self, device: &Device) -> Option<NodeId> {
        let file = format!("/sys/dev/char/{}:{}/device/numa_node", device.major, device.minor);
        self.root.read_text(file).ok()?.parse().ok().map(NodeId)
    }
}

#[cfg(test)]
mod tests {
    use cpuherd_model::{Container, Pod, Requirements};

    use super::super::pod_info::pod_info;
    use super::*;

    #[test]
    fn the_kubelet_is_asked_unless_the_spec_rules_a_device_out() {
        let spec = |limits: &str| {
            let resources = Requirements::exactly(limits.parse().unwrap());
            let container = Container { name: "app".into(), resources, ..Container::default() };
            Pod { containers: vec![container], ..Pod::default() }
        };
        let sandbox = nri::Sandbox { cgroup_parent: "/kubepods/pod1".into(), ..Default::default() };
        let cases = [(None, true), (Some("cpu=1"), false), (Some("cpu=1,example.com/gpu=1"), true)];
        for (limits, expected) in cases {
            let pod = PodInfo { spec: limits.map(spec), ..pod_info(&sandbox, &[]).unwrap() };
            assert_eq!(may_have_device(&pod, "app"), expected, "{limits:?}");
        }
    }
}
