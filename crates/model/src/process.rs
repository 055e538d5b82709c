//! What a pod's containers execute when they are run as host processes.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launch {
    /// By container name.
    pub processes: BTreeMap<String, Entrypoint>,
    /// How long a container has between SIGTERM and SIGKILL.
    pub grace: Duration,
}

impl Launch {
    /// Kubernetes' default for `terminationGracePeriodSeconds`.
    pub const DEFAULT_GRACE: Duration = Duration::from_secs(30);
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Entrypoint {
    /// `command`: empty when the manifest relies on the image's entry point.
    pub command: Vec<OsString>,
    pub args: Vec<OsString>,
    /// Added to the caller's environment.
    pub env: Vec<(String, String)>,
    pub working_dir: Option<PathBuf>,
}
