//! What the plugin needs to know of the node's kubelet: its reservations, its alignment settings,
//! and whether it pins.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use cpuherd_host::Root;
use cpuherd_kubelet::checkpoint::{CPU_FILE, MEMORY_FILE};
use cpuherd_kubelet::configuration::{self, Configuration, DEFAULT_ROOT_DIR};
use cpuherd_model::{CpuPolicy, MemoryPolicy, Quantity, Resource, Settings};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::cpu_options::Carried;

const POD_RESOURCES: &str = "pod-resources/kubelet.sock";

#[derive(Clone, Debug, Default)]
pub struct Kubelet {
    /// `None` if they were not found.
    pub settings: Option<Settings>,
    pub is_static: bool,
    /// Whether its memory policy is Static.
    pub binds_memory: bool,
    pub carried: Carried,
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
struct Checkpoint<Policy> {
    policy_name: Policy,
}

fn is_edited_since(root: &Root, configuration: &Configuration, moment: (i64, i64)) -> bool {
    let files = configuration.files.iter().filter_map(|file| root.resolve(file).ok());
    files.filter_map(|file| file.metadata().ok()).any(|it| (it.ctime(), it.ctime_nsec()) > moment)
}

impl Kubelet {
    /// A checkpoint tells the policy in force, where the settings may tell only the next. Whatever
    /// cannot be read just now is what it was `before`.
    pub fn read(root: &Root, before: Option<&Self>) -> Self {
        let running = configuration::running(root).map(|running| running.configuration);
        let found = running.or_else(|| configuration::discover(root));
        let folder = found.as_ref().map_or(DEFAULT_ROOT_DIR.into(), |found| found.root_dir.clone());
        let earlier = before.and_then(|before| before.settings.clone());
        let found = found.filter(|found| found.faults.is_empty() || earlier.is_none());
        let read = found.as_ref().map(|it| cpuherd_input::merged_settings(&it.effective).settings);
        let mut kubelet = Self {
            folder: root.resolve(&folder).unwrap_or_else(|_| root.shown(&folder)),
            carried: before.map(|before| before.carried.clone()).unwrap_or_default(),
            ..Self::default()
        };
        kubelet.trace = kubelet.trace_now();
        let started = kubelet.trace.started.filter(|&moment| {
            found.as_ref().is_some_and(|found| !is_edited_since(root, found, moment))
        });
        kubelet.carried.follow(root, read.as_ref(), started);
        kubelet.settings = read.or(earlier);
        let is_static = |policy| policy == CpuPolicy::Static;
        kubelet.is_static = (kubelet.trace.policy.map(is_static))
            .or(before.map(|before| before.is_static))
            .or(kubelet.settings.as_ref().map(|settings| is_static(settings.cpu_policy)))
            .unwrap_or(false);
        if before.is_none() && !kubelet.is_static {
            kubelet.carried.recover(root, found.as_ref());
        }
        let configured = kubelet.settings.as_ref().map(|settings| settings.memory_policy);
        kubelet.binds_memory =
            kubelet.policy_in(MEMORY_FILE).or(configured) == Some(MemoryPolicy::Static);
        kubelet
    }

    fn policy_in<Policy: DeserializeOwned>(&self, checkpoint: &str) -> Option<Policy> {
        let bytes = std::fs::read(self.folder.join(checkpoint)).ok()?;
        serde_json::from_slice(&bytes).ok().map(|file: Checkpoint<Policy>| file.policy_name)
    }

    fn trace_now(&self) -> Trace {
        let socket = self.pod_resources().metadata().ok();
        Trace {
            policy: self.policy_in(CPU_FILE),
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
        [self.folder.join(CPU_FILE), self.pod_resources()]
    }

    /// Whether a backup of `repair`'s shows that it once had the static policy.
    pub fn was_static(&self) -> bool {
        let names = self.folder.read_dir().into_iter().flatten().flatten();
        let mut names = names.filter_map(|entry| entry.file_name().into_string().ok());
        names.any(|name| {
            name.starts_with(CPU_FILE) && self.policy_in(&name) == Some(CpuPolicy::Static)
        })
    }

    /// Whether it leaves every CPU to the scheduler.
    pub fn reserves_no_cpu(&self) -> bool {
        self.settings.as_ref().is_some_and(|theirs| !reserves_cpu(theirs))
    }

    /// cpuherd's `own` settings, with the kubelet's reservations in place of theirs, and its
    /// alignment settings where they are silent.
    pub fn complete(&self, own: &Settings) -> Settings {
        let alignment = Settings {
            cpu_options: self.carried.options().unwrap_or_default(),
            ..self.settings.as_ref().unwrap_or(own).clone()
        };
        let mut settings = cpuherd_input::inherit(own, &alignment);
        let Some(theirs) = &self.settings else { return settings };
        settings.reserved_cpus = theirs.reserved_cpus.clone();
        settings.kube_reserved = theirs.kube_reserved.clone();
        settings.system_reserved = theirs.system_reserved.clone();
        settings.eviction_memory = theirs.eviction_memory;
        if !reserves_cpu(theirs) {
            settings.reserved_cpus = own.reserved_cpus.clone();
            settings.system_reserved.set(Resource::Cpu, Quantity::whole(1));
        }
        if self.binds_memory {
            // Just the containers that it binds are bound, starting from its choice of nodes.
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
mod tests;
