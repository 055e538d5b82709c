//! How cpuherd treats the kubelet's pods.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KubernetesSettings {
    pub mode: Mode,
    pub when_unplaceable: WhenUnplaceable,
    /// Those whose pods may use cpuherd's annotations. `*` stands for all.
    pub annotation_namespaces: BTreeSet<String>,
    /// The alignment keys and options that cpuherd's file names. The kubelet decides the others.
    pub explicit: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Reports who would move.
    Observe,
    #[default]
    Enforce,
    /// Unpins every container, whoever pinned it, and then observes.
    Unpin,
}

/// What becomes of a container that is entitled to CPUs and cannot have them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WhenUnplaceable {
    #[default]
    Fail,
    Share,
}

impl Mode {
    pub const NAMES: [(&str, Self); 3] =
        [("observe", Self::Observe), ("enforce", Self::Enforce), ("unpin", Self::Unpin)];
}

impl KubernetesSettings {
    pub const ANNOTATION_PREFIX: &str = "cpuherd.io/";

    pub fn allows_annotations_in(&self, namespace: &str) -> bool {
        [namespace, "*"].iter().any(|&name| self.annotation_namespaces.contains(name))
    }
}
