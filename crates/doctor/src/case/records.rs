//! The kubelet's records of pods' resources, which it keeps from 1.33 on.

use std::collections::BTreeMap;

use cpuherd_model::{Requirements, ResourceList};
use serde_json::Value;

use crate::NodeEvidence;

pub(crate) struct PodRecord {
    pub containers: BTreeMap<String, Requirements>,
    /// Recorded from 1.36 on.
    pub pod_level: Requirements,
}

/// By pod UID, from `allocated_pods_state` or `actuated_pods_state`.
pub(crate) fn recorded(node: &NodeEvidence, file: &str) -> BTreeMap<String, PodRecord> {
    let data = || {
        let outer: Value = serde_json::from_slice(node.state.as_ref()?.files.get(file)?).ok()?;
        serde_json::from_str::<Value>(outer["data"].as_str()?).ok()
    };
    let record = |(uid, pod): (&String, &Value)| {
        let containers = fields(&pod["ContainerResources"]);
        let containers = containers.map(|(name, of)| (name.clone(), requirements(of))).collect();
        (uid.clone(), PodRecord { containers, pod_level: requirements(&pod["PodLevelResources"]) })
    };
    fields(&data().unwrap_or_default()["entries"]).map(record).collect()
}

fn fields(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn requirements(of: &Value) -> Requirements {
    let amounts = |list| -> ResourceList {
        let amount = |(name, amount): (&String, &Value)| {
            Some((name.parse().ok()?, amount.as_str()?.parse().ok()?))
        };
        fields(list).filter_map(amount).collect()
    };
    Requirements { requests: amounts(&of["requests"]), limits: amounts(&of["limits"]) }
}
