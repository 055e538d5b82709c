//! Follows the node's kubelet through its restarts, for the plugin.

mod carried;
mod cpu_options;

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use cpuherd_k8s::KubeletState;
use cpuherd_kubelet::checkpoint::{CPU_FILE, MEMORY_FILE};
use cpuherd_kubelet::configuration::{self, Configuration, DEFAULT_ROOT_DIR};
use cpuherd_model::{CpuPolicy, MemoryPolicy};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use self::carried::Carried;
pub(crate) use self::cpu_options::KeptCpuOptions;
use crate::Root;

const POD_RESOURCES: &str = "pod-resources/kubelet.sock";

#[derive(Clone, Debug)]
pub struct KubeletReader {
    root: Root,
    /// The kubelet's `--root-dir`, as this process can open it.
    folder: PathBuf,
    stamp: Stamp,
    carried: Carried,
    state: KubeletState,
}

/// What changes when the kubelet restarts or its checkpoint is repaired, and is cheap to read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Stamp {
    policy: Option<CpuPolicy>,
    /// When it made its socket.
    started: Option<(i64, i64)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CheckpointPolicy<Policy> {
    policy_name: Policy,
}

fn is_edited_since(root: &Root, configuration: &Configuration, moment: (i64, i64)) -> bool {
    let files = configuration.files.iter().filter_map(|file| root.resolve(file).ok());
    files.filter_map(|file| file.metadata().ok()).any(|it| (it.ctime(), it.ctime_nsec()) > moment)
}

impl KubeletReader {
    /// Reads the kubelet, and writes nothing.
    pub fn new(root: &Root) -> Self {
        let (folder, stamp, carried, state) = Default::default();
        let mut reader = Self { root: root.clone(), folder, stamp, carried, state };
        reader.read(true);
        reader
    }

    pub fn state(&self) -> KubeletState {
        let (cpu_options, cpu_options_fault) =
            (self.carried.options(), self.carried.trouble.clone());
        KubeletState { cpu_options, cpu_options_fault, ..self.state.clone() }
    }

    /// Reads the kubelet again if it has changed, and says whether it had. Either way this saves
    /// its CPU policy options, unless the file has them.
    pub fn refresh(&mut self) -> bool {
        let has_changed = self.read_stamp() != self.stamp;
        if has_changed {
            self.read(false);
        }
        self.carried.save(&self.root);
        has_changed
    }

    /// A checkpoint tells the policy in force, where the settings may tell only the next. Whatever
    /// cannot be read just now stays as it was.
    fn read(&mut self, is_first: bool) {
        let root = self.root.clone();
        let running = configuration::running(&root).map(|running| running.configuration);
        let found = running.or_else(|| configuration::discover(&root));
        let folder = found.as_ref().map_or(DEFAULT_ROOT_DIR.into(), |found| found.root_dir.clone());
        let found = found.filter(|found| found.faults.is_empty() || self.state.settings.is_none());
        let read = found.as_ref().map(|it| cpuherd_input::merged_settings(&it.effective).settings);
        self.folder = root.resolve(&folder).unwrap_or_else(|_| root.shown(&folder));
        self.stamp = self.read_stamp();
        let started = self.stamp.started.filter(|&moment| {
            found.as_ref().is_some_and(|found| !is_edited_since(&root, found, moment))
        });
        self.carried.follow(&root, read.as_ref(), started);

        let settings = read.or(self.state.settings.take());
        let is_static = match self.stamp.policy {
            Some(policy) => policy == CpuPolicy::Static,
            None if is_first => {
                settings.as_ref().is_some_and(|it| it.cpu_policy == CpuPolicy::Static)
            }
            None => self.state.is_static,
        };
        if is_first && !is_static {
            self.carried.recover(&root, found.as_ref(), self.stamp.started);
        }
        let configured = settings.as_ref().map(|settings| settings.memory_policy);
        self.state = KubeletState {
            binds_memory: self.policy_in(MEMORY_FILE).or(configured) == Some(MemoryPolicy::Static),
            was_static: self.was_static(),
            settings,
            is_static,
            ..KubeletState::default()
        };
    }

    fn policy_in<Policy: DeserializeOwned>(&self, checkpoint: &str) -> Option<Policy> {
        let bytes = std::fs::read(self.folder.join(checkpoint)).ok()?;
        serde_json::from_slice(&bytes).ok().map(|file: CheckpointPolicy<Policy>| file.policy_name)
    }

    fn read_stamp(&self) -> Stamp {
        let socket = self.pod_resources().metadata().ok();
        Stamp {
            policy: self.policy_in(CPU_FILE),
            started: socket.map(|socket| (socket.ctime(), socket.ctime_nsec())),
        }
    }

    fn was_static(&self) -> bool {
        let names = self.folder.read_dir().into_iter().flatten().flatten();
        let mut names = names.filter_map(|entry| entry.file_name().into_string().ok());
        names.any(|name| {
            name.starts_with(CPU_FILE) && self.policy_in(&name) == Some(CpuPolicy::Static)
        })
    }

    /// The socket of its pod-resources API.
    pub fn pod_resources(&self) -> PathBuf {
        self.folder.join(POD_RESOURCES)
    }

    /// The files whose change [`KubeletReader::refresh`] looks for.
    pub fn files(&self) -> [PathBuf; 2] {
        [self.folder.join(CPU_FILE), self.pod_resources()]
    }
}

#[cfg(test)]
mod tests;
