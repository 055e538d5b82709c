//! Where a vendor's kubelet starts by other rules than upstream's.

use super::{Objection, Topic};
use crate::configuration::Distribution;

/// With this file, OpenShift keeps its own pods on the reserved CPUs.
pub const WORKLOAD_PINNING_FILE: &str = "/etc/kubernetes/openshift-workload-pinning";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fork {
    #[default]
    Upstream,
    OpenShift {
        /// [`WORKLOAD_PINNING_FILE`] exists.
        workload_pinning: bool,
    },
}

impl Fork {
    pub fn of(distribution: Distribution, workload_pinning: bool) -> Self {
        match distribution {
            Distribution::OpenShift => Self::OpenShift { workload_pinning },
            _ => Self::Upstream,
        }
    }

    /// Whether it starts in spite of what stops an upstream kubelet.
    pub fn tolerates(self, objection: &Objection) -> bool {
        self != Self::Upstream && objection.topic == Topic::UnknownGate
    }

    pub fn has_workload_pinning(self) -> bool {
        self == Self::OpenShift { workload_pinning: true }
    }
}
