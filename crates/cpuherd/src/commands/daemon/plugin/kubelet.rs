//! What the plugin needs to know of the node's kubelet: its reservations, and whether it pins.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use cpuherd_host::Root;
use cpuherd_kubelet::configuration;
use cpuherd_model::{CpuPolicy, MemoryPolicy, Quantity, Resource, Settings};
use serde::Deserialize;

const DEFAULT_FOLDER: &str = "/var/lib/kubelet";
const CHECKPOINT: &str = "cpu_manager_state";
const POD_RESOURCES: &str = "pod-resources/kubelet.sock";

#[derive(Clone, Debug, Default)]
pub struct Kubelet {
    /// `None` if they were not found.
    pub settings: Option<Settings>,
    pub is_static: bool,
    /// Its `--root-dir`, as this process can open it.
    folder: PathBuf,
    trace: Trace,
}

/// What changes when the kubelet restarts or its checkpoint is repaired, and is cheap to read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Trace {
    policy: Option<CpuPolicy>,
    /// When it made its socket.
    started: Option<(i64, i64)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Checkpoint {
    policy_name: CpuPolicy,
}

impl Kubelet {
    /// The checkpoint tells the policy in force, where the settings may tell only the next. While
    /// there is none, the policy is what it was `before`.
    pub fn read(root: &Root, before: Option<&Self>) -> Self {
        let running = configuration::running(root).map(|running| running.configuration);
        let found = running.or_else(|| configuration::discover(root));
        let folder = found.as_ref().map_or(DEFAULT_FOLDER.into(), |found| found.root_dir.clone());
        let mut kubelet = Self {
            settings: found.map(|found| cpuherd_input::merged_settings(&found.effective).settings),
            folder: root.resolve(&folder).unwrap_or_else(|_| root.shown(&folder)),
            ..Self::default()
        };
        kubelet.trace = kubelet.trace_now();
        let is_static = |policy| policy == CpuPolicy::Static;
        kubelet.is_static = (kubelet.trace.policy.map(is_static))
            .or(before.map(|before| before.is_static))
            .or(kubelet.settings.as_ref().map(|settings| is_static(settings.cpu_policy)))
            .unwrap_or(false);
        kubelet
    }

    fn trace_now(&self) -> Trace {
        let checkpoint = std::fs::read(self.folder.join(CHECKPOINT)).unwrap_or_default();
        let socket = self.pod_resources().metadata().ok();
        Trace {
            policy: serde_json::from_slice(&checkpoint)
                .ok()
                .map(|file: Checkpoint| file.policy_name),
            started: socket.map(|socket| (socket.ctime(), socket.ctime_nsec())),
        }
    }

    pub fn has_changed(&self) -> bool {
        self.trace_now() != self.trace
    }

    pub fn pod_resources(&self) -> PathBuf {
        self.folder.join(POD_RESOURCES)
    }

    /// The files whose change [`Kubelet::has_changed`] looks for.
    pub fn files(&self) -> [PathBuf; 2] {
        [self.folder.join(CHECKPOINT), self.pod_resources()]
    }

    /// Whether it leaves every CPU to the scheduler.
    pub fn reserves_no_cpu(&self) -> bool {
        self.settings.as_ref().is_some_and(|theirs| !reserves_cpu(theirs))
    }

    /// cpuherd's `own` settings, with the kubelet's reservations in place of theirs.
    pub fn complete(&self, own: &Settings) -> Settings {
        let mut settings = own.clone();
        let Some(theirs) = &self.settings else { return settings };
        settings.reserved_cpus = theirs.reserved_cpus.clone();
        settings.kube_reserved = theirs.kube_reserved.clone();
        settings.system_reserved = theirs.system_reserved.clone();
        settings.eviction_memory = theirs.eviction_memory;
        if !reserves_cpu(theirs) {
            settings.reserved_cpus = own.reserved_cpus.clone();
            settings.system_reserved.set(Resource::Cpu, Quantity::whole(1));
        }
        if theirs.memory_policy == MemoryPolicy::Static {
            // It writes the memory nodes itself.
            settings.memory_policy = MemoryPolicy::None;
        }
        if !theirs.reserved_memory.is_empty() {
            settings.reserved_memory = theirs.reserved_memory.clone();
        }
        settings
    }
}

fn reserves_cpu(settings: &Settings) -> bool {
    let amounts = [&settings.kube_reserved, &settings.system_reserved];
    !settings.reserved_cpus.is_empty() || amounts.iter().any(|amounts| amounts.cpu().0 > 0)
}

#[cfg(test)]
mod tests {
    use cpuherd_model::TopologyPolicy;

    use super::*;

    fn beside(theirs: Settings) -> Settings {
        Kubelet { settings: Some(theirs), ..Kubelet::default() }.complete(&Settings::default())
    }

    #[test]
    fn only_reservations_come_from_the_kubelet() {
        let settings = beside(Settings {
            reserved_cpus: "6-7".parse().unwrap(),
            topology_policy: TopologyPolicy::Restricted,
            ..Settings::kubelet_defaults()
        });
        let expected = Settings {
            reserved_cpus: "6-7".parse().unwrap(),
            system_reserved: "".parse().unwrap(),
            ..Settings::default()
        };
        assert_eq!(settings, expected);
    }

    #[test]
    fn one_cpu_is_reserved_where_the_kubelet_reserves_none() {
        assert_eq!(beside(Settings::kubelet_defaults()).system_reserved.cpu().0, 1000);
    }
}
