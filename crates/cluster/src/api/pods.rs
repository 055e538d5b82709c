//! The specs of this node's pods.

use std::collections::BTreeMap;

use cpuherd_model::Pod;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::ApiEvent;
use super::shared::Shared;
use super::trouble::Task;
use super::watch::{Source, Update};

/// By the UID that the API server gives them.
#[derive(Default)]
pub struct Pods(BTreeMap<String, Entry>);

#[derive(Deserialize)]
#[serde(from = "Object")]
struct Entry {
    uid: String,
    /// For the mirror of a static pod, the UID that the kubelet and the runtime use.
    mirrors: Option<String>,
    /// `None` if the spec asks for something that the model cannot hold.
    pod: Option<Pod>,
}

impl Pods {
    pub fn get(&self, uid: &str) -> Option<&Pod> {
        // Anyone can annotate a pod as a mirror, so a pod's own UID comes first.
        let mirror = || self.0.values().find(|entry| entry.mirrors.as_deref() == Some(uid));
        self.0.get(uid).or_else(mirror)?.pod.as_ref()
    }

    /// Returns true if there may be a pod that was not known before.
    fn apply(&mut self, update: Update<Entry>) -> bool {
        match update {
            Update::All(entries) => {
                self.0 = entries.into_iter().map(|entry| (entry.uid.clone(), entry)).collect();
                true
            }
            Update::Changed(entry) => self.0.insert(entry.uid.clone(), entry).is_none(),
            Update::Deleted(entry) => {
                self.0.remove(&entry.uid);
                false
            }
        }
    }
}

pub fn watch(shared: &Shared) {
    let source = Source {
        task: Task::WatchPods,
        resource: "pods",
        selector: format!(
            "spec.nodeName={},status.phase!=Succeeded,status.phase!=Failed",
            shared.node
        ),
        // A fresh list makes many servers read every pod of the cluster from etcd, for each node.
        may_be_stale: true,
    };
    source.follow(shared, |update: Update<Entry>| {
        let has_new = shared.state().pods.apply(update);
        if has_new {
            (shared.notify)(ApiEvent::Pods);
        }
    });
}

impl From<Object> for Entry {
    fn from(Object { metadata, spec }: Object) -> Self {
        let Metadata { name, namespace, uid, annotations } = metadata;
        let manifest = json!({
            "kind": "Pod",
            "metadata": { "name": name, "namespace": namespace },
            "spec": spec,
        });
        let read = cpuherd_input::manifests(&name, manifest.to_string().as_bytes());
        let pod = read.ok().and_then(|mut read| read.events.pop()).map(|event| event.pod);
        Self { uid, mirrors: annotations.mirror, pod }
    }
}

/// The keys that the model is made from. The rest is skipped as it streams by, so it costs no
/// memory, and a key from a newer Kubernetes is not taken for a misspelt one.
#[derive(Deserialize)]
struct Object {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Deserialize)]
struct Metadata {
    name: String,
    namespace: String,
    uid: String,
    #[serde(default)]
    annotations: Annotations,
}

#[derive(Default, Deserialize)]
struct Annotations {
    #[serde(rename = "kubernetes.io/config.mirror")]
    mirror: Option<String>,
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
