//! Finds the NUMA nodes of a pod's GPUs and NICs.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use cpuherd_cluster::nri::{self, Device};
use cpuherd_engine::kubernetes::{NoticeKind, Sighting};
use cpuherd_host::Root;
use cpuherd_model::{Container, NodeId, NodeSet, PodKey, Resource};
use cpuherd_node::Event;

use super::Keeper;

/// The runtime is waiting meanwhile.
const PATIENCE: Duration = Duration::from_millis(500);
/// Device files whose hardware sysfs can find. Others are known only through their device plugin.
const TELLING: [&str; 3] = ["/dev/accel/", "/dev/dri/", "/dev/infiniband/"];

pub fn keep_telling_ones(devices: &mut Vec<Device>) {
    // Only a privileged container has the kernel's log, and then it has every other device too.
    let has_all = devices.iter().any(|device| device.path == "/dev/kmsg");
    devices.retain(|device| {
        !has_all && device.is_char && TELLING.iter().any(|folder| device.path.starts_with(folder))
    });
    devices.shrink_to_fit();
}

/// By pod and container. A pod's devices are fixed when the kubelet admits it.
#[derive(Debug, Default)]
pub struct Devices(BTreeMap<String, BTreeMap<String, NodeSet>>);

impl Devices {
    pub fn forget(&mut self, uid: &str) {
        self.0.remove(uid);
    }

    /// Fills in `pod.devices`, and says for which containers that could not be done.
    pub fn find(
        &mut self,
        pod: &mut Sighting,
        containers: &[&nri::Container],
        root: &Root,
        pod_resources: &Path,
        keeper: &mut Keeper,
    ) {
        let known = self.0.entry(pod.uid.clone()).or_default();
        let key = PodKey { namespace: pod.namespace.clone(), name: pod.name.clone() };
        let of_spec = pod.spec.iter().flat_map(|spec| &spec.containers);
        for container in of_spec.chain(pod.containers.iter().map(|seen| &seen.container)) {
            let name = &container.name;
            if known.contains_key(name) || container.resources.requests.cpu().0 < 1000 {
                continue;
            }
            let from_plugins = cpuherd_cluster::devices::nodes(pod_resources, &key, name, PATIENCE);
            let files =
                containers.iter().filter(|one| one.name == *name).flat_map(|one| &one.devices);
            let mut nodes: NodeSet = files.filter_map(|device| node_of(root, device)).collect();
            nodes.extend(from_plugins.iter().flat_map(NodeSet::iter));
            if let Some(device) = asked_device(container).filter(|_| nodes.is_empty()) {
                let why = from_plugins.map_or_else(
                    |error| error.to_string(),
                    |_| "its device plugin does not say which NUMA node that is on".to_owned(),
                );
                let message =
                    format!("container {name} is placed without regard to {device}: {why}");
                keeper.tell(Event::Pod(pod.notice(NoticeKind::Placement, message)));
            }
            known.insert(name.clone(), nodes);
        }
        pod.devices = known.clone();
    }
}

fn asked_device(container: &Container) -> Option<&Resource> {
    let mut limits = container.resources.limits.iter().map(|(resource, _)| resource);
    limits.find(|resource| matches!(resource, Resource::Other(_)))
}

/// The file says -1 where the firmware does not tell.
fn node_of(root: &Root, device: &Device) -> Option<NodeId> {
    let file = format!("/sys/dev/char/{}:{}/device/numa_node", device.major, device.minor);
    root.read_text(file).ok()?.parse().ok().map(NodeId)
}
