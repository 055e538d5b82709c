//! A node's kubelets as a snapshot holds them, in place of their units, files and processes.

use std::path::Path;

use cpuherd_model::{Files, Pid};
use serde::{Deserialize, Serialize};

use super::{Configuration, ConfigurationFault, FaultKind, Origin, RunningKubelet, Sources};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Saved {
    /// The kubelet that would start next.
    pub(super) next: Option<Sources>,
    pub(super) running: Option<(Pid, Sources)>,
}

impl Saved {
    /// Where a snapshot keeps it.
    pub const PATH: &str = "/cpuherd-kubelet.json";

    /// Only what is known to be safe to pass on.
    pub fn new(next: Option<&Configuration>, running: Option<&RunningKubelet>) -> Self {
        let redacted = |found: &Configuration| found.sources.as_deref().map(Sources::redacted);
        Self {
            next: next.and_then(redacted),
            running: running.and_then(|one| Some((one.pid, redacted(&one.configuration)?))),
        }
    }

    /// `None` unless `files` are a snapshot's. One that was unpacked onto a live node does not count.
    pub(super) fn read(files: &dyn Files) -> Option<Self> {
        let bytes = files.read(Path::new(Self::PATH)).ok()?;
        if files.read_link(Path::new("/proc/self")).is_ok() {
            return None;
        }
        Some(serde_json::from_slice(&bytes).unwrap_or_else(|error| {
            let fault = ConfigurationFault {
                kind: FaultKind::Unreadable,
                origin: Origin::at(Path::new(Self::PATH), None),
                cause: format!("it is damaged, or from a newer cpuherd: {error}"),
                remedy: "take the snapshot again with this release".into(),
            };
            Self {
                next: Some(Sources { faults: vec![fault], ..Sources::default() }),
                running: None,
            }
        }))
    }
}
