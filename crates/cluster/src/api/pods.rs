//! The specs of this node's pods.

use std::collections::BTreeMap;
use std::sync::Arc;

use cpuherd_k8s::api::{ApiEvent, PodSpec, WatchUpdate};
use cpuherd_model::{Pod, PodUid};
use kube::runtime::watcher::ListSemantic;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Shared;
use super::trouble::Task;
use super::watch::{Watchable, follow};

pub async fn watch(shared: Arc<Shared>) {
    let selector =
        format!("spec.nodeName={},status.phase!=Succeeded,status.phase!=Failed", shared.node);
    follow(&shared, &selector, |update: WatchUpdate<WatchedPod>| {
        (shared.notify)(ApiEvent::Pods(match update {
            WatchUpdate::Replace(all) => {
                WatchUpdate::Replace(all.into_iter().map(|it| it.spec).collect())
            }
            WatchUpdate::Apply(pod) => WatchUpdate::Apply(pod.spec),
            WatchUpdate::Delete(pod) => WatchUpdate::Delete(pod.spec),
        }));
    })
    .await;
}

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "PodObject")]
struct WatchedPod {
    resource_version: String,
    spec: PodSpec,
}

impl Watchable for WatchedPod {
    const KIND: &'static str = "Pod";
    const PLURAL: &'static str = "pods";
    const TASK: Task = Task::WatchPods;
    /// A fresh list makes many servers read every pod of the cluster from etcd, for each node.
    const LIST: ListSemantic = ListSemantic::Any;

    fn resource_version(&self) -> &str {
        &self.resource_version
    }
}

impl From<PodObject> for WatchedPod {
    fn from(PodObject { metadata, spec }: PodObject) -> Self {
        let Metadata { name, namespace, uid, resource_version, annotations } = metadata;
        let pod = cpuherd_input::pod_spec(&format!("{namespace}/{name}"), &json!(spec));
        let pod =
            pod.map(|pod| Box::new(Pod { name, namespace, ..pod })).map_err(|it| it.to_string());
        Self { resource_version, spec: PodSpec { uid, mirrors: annotations.mirror, pod } }
    }
}

/// The keys that the model is made from. The rest is skipped, so it costs no
/// memory, and a key from a newer Kubernetes is not taken for a misspelt one.
#[derive(Deserialize)]
struct PodObject {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: String,
    namespace: String,
    uid: PodUid,
    resource_version: String,
    #[serde(default)]
    annotations: Annotations,
}

#[derive(Default, Deserialize)]
struct Annotations {
    #[serde(rename = "kubernetes.io/config.mirror")]
    mirror: Option<PodUid>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    init_containers: Option<Vec<Container>>,
    containers: Option<Vec<Container>>,
    resources: Option<Requirements>,
    overhead: Option<Amounts>,
    priority: Option<i64>,
    priority_class_name: Option<String>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Container {
    name: String,
    resources: Option<Requirements>,
    restart_policy: Option<String>,
}

#[derive(Deserialize, Serialize)]
struct Requirements {
    requests: Option<Amounts>,
    limits: Option<Amounts>,
}

type Amounts = BTreeMap<String, String>;
