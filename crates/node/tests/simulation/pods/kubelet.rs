//! A kubelet with CPU policy `none` and its runtime: they make cgroups, and know nothing of pins.

use std::collections::BTreeMap;

use cpuherd_engine::cgroup::{Knob, Value, Version};
use cpuherd_engine::kubernetes::{ContainerInfo, PodCgroup, PodInfo};
use cpuherd_model::{
    Container, Micros, NodeSet, Pid, Pod, QosClass, Quantity, Resource, ResourceList, Role,
};

use crate::kernel::Kernel;

pub const TOP: &str = "kubepods";
const PERIOD: Micros = Micros(100_000);

#[derive(Clone, Debug)]
pub struct KubePod {
    pub spec: Pod,
    pub annotations: BTreeMap<String, String>,
    /// Whether the API server tells cpuherd of it.
    pub is_known: bool,
    pub cgroup: String,
    /// How many of its containers have been started.
    pub begun: usize,
    /// Each container that runs. Its process also gives it its id.
    pub running: BTreeMap<String, Pid>,
}

pub fn quota(limit: Option<Quantity>) -> Value {
    let of = |limit: Quantity| Value::Bandwidth {
        quota: limit.to_millis().to_quota(PERIOD),
        period: PERIOD,
    };
    limit.map_or(Value::Max, of)
}

/// As runc makes one: on v1 with its parent's cpuset, on v2 with every controller.
pub fn make(kernel: &mut Kernel, parent: &str, name: &str) -> String {
    let path = [parent, name].join("/").trim_start_matches('/').to_owned();
    kernel.hierarchies.iter_mut().for_each(|one| one.mkdir(&path).unwrap());
    if kernel.version == Version::V2 {
        kernel.enable_controllers(parent, &kernel.tracking().controllers.clone()).unwrap();
    } else {
        for knob in [Knob::Cpus, Knob::Mems] {
            kernel.write(&path, knob, &kernel.read(parent, knob).unwrap()).unwrap();
        }
    }
    path
}

pub fn spawn(kernel: &mut Kernel, path: &str, pid: Pid) {
    kernel.processes.insert(pid, 0);
    (0..kernel.hierarchies.len()).for_each(|at| kernel.attach(at, path, pid).unwrap());
}

pub fn destroy(kernel: &mut Kernel, path: &str) {
    kernel
        .tracking()
        .processes_within(path)
        .collect::<Vec<_>>()
        .into_iter()
        .for_each(|pid| kernel.exit(pid));
    for hierarchy in &mut kernel.hierarchies {
        for one in hierarchy.subtree(path).rev().cloned().collect::<Vec<_>>() {
            hierarchy.rmdir(&one).unwrap();
        }
    }
}

impl KubePod {
    pub fn parent(spec: &Pod) -> String {
        match spec.qos_class() {
            QosClass::Guaranteed => TOP.to_owned(),
            lower => format!("{TOP}/{lower}").to_lowercase(),
        }
    }

    pub fn leaf(&self, pid: Pid) -> String {
        format!("{}/id{pid}", self.cgroup)
    }

    pub fn container(&self, name: &str) -> &Container {
        self.spec.container(name).unwrap()
    }

    /// The pod with these containers, told as the runtime tells it.
    pub fn pod_info<'a>(
        &self,
        containers: impl IntoIterator<Item = (&'a String, &'a Pid)>,
    ) -> PodInfo {
        let seen = |(name, pid): (&String, &Pid)| {
            let mut container = Container { role: Role::App, ..self.container(name).clone() };
            if self.spec.qos_class() != QosClass::Guaranteed {
                let cpu = container.resources.requests.amount(&Resource::Cpu);
                container.resources.requests = ResourceList::from_iter([(Resource::Cpu, cpu)]);
            }
            ContainerInfo {
                id: format!("id{pid}"),
                container,
                period: Some(PERIOD),
                mems: NodeSet::new(),
            }
        };
        PodInfo {
            uid: self.spec.name.clone(),
            namespace: "default".to_owned(),
            name: self.spec.name.clone(),
            cgroup: PodCgroup::new(&self.cgroup).unwrap(),
            sandbox: "sandbox".to_owned(),
            annotations: self.annotations.clone(),
            spec: self.is_known.then(|| self.spec.clone()),
            requested: Some(self.spec.requests().cpu()),
            huge_pages: ResourceList::default(),
            devices: BTreeMap::new(),
            containers: containers.into_iter().map(seen).collect(),
        }
    }
}
