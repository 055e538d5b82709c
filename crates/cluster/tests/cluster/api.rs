use std::sync::mpsc::{Receiver, channel};

use cpuherd_cluster::api::{ApiEvent, Cluster, Condition, NodeReport, Note};
use cpuherd_model::{PodKey, QosClass, Role};
use serde_json::{Value, json};

use crate::server::{Server, TIMEOUT, client};

const PODS: &str = "GET /api/v1/pods";
const NODES: &str = "GET /api/v1/nodes";

fn start() -> (Server, Cluster, Receiver<ApiEvent>) {
    let (server, (sender, api_events)) = (Server::start(), channel());
    let cluster = Cluster::start(server.client.clone(), "n1", move |one| drop(sender.send(one)));
    (server, cluster, api_events)
}

fn list(items: &[Value], more: &str) -> Value {
    json!({ "metadata": { "resourceVersion": "5", "continue": more }, "items": items })
}

fn event(kind: &str, object: &Value) -> Value {
    json!({ "type": kind, "object": object })
}

fn bookmark() -> Value {
    event("BOOKMARK", &json!({ "metadata": { "resourceVersion": "9" } }))
}

fn pod(uid: &str) -> Value {
    let resources = json!({ "limits": { "cpu": "2", "memory": "1Gi" } });
    let annotations = json!({ "kubernetes.io/config.mirror": format!("static-{uid}") });
    json!({
        "metadata": { "name": uid, "namespace": "ns", "uid": uid, "annotations": annotations },
        "spec": {
            "initContainers": [{ "name": "s", "restartPolicy": "Always", "resources": resources }],
            "containers": [{ "name": "app", "resources": resources, "images": "a newer key" }],
        },
    })
}

#[test]
fn pods_follow_pages_watches_bookmarks_and_expiry() {
    let (mut server, cluster, api_events) = start();
    let first = server.next(PODS).answer(200, &list(&[pod("a")], "more")).head;
    assert!(first.contains("spec.nodeName%3Dn1") && !first.contains("secret"), "{first}");
    assert!(server.next(PODS).answer(200, &list(&[pod("b")], "")).head.contains("continue=more"));
    let watch = server.next(PODS).answer(200, &event("ADDED", &pod("c")));
    let watch = watch.then(&event("MODIFIED", &pod("c")));
    drop(watch.then(&event("DELETED", &pod("b"))).then(&bookmark()));

    let resumed = server.next(PODS);
    assert!(resumed.head.contains("resourceVersion=9"), "{}", resumed.head);
    let known = || ["a", "b", "static-c"].map(|uid| cluster.pod(uid).is_some());
    assert_eq!(known(), [true, false, true]);
    let spec = cluster.pod("a").unwrap();
    assert_eq!((spec.qos_class(), spec.containers[0].role), (QosClass::Guaranteed, Role::Sidecar));

    resumed.answer(200, &event("ERROR", &json!({ "status": "Failure", "code": 410 })));
    server.next(PODS).answer(200, &list(&[pod("b")], ""));
    let _watch = server.next(PODS);
    assert_eq!(known(), [false, true, false]);
    let told: Vec<_> = api_events.try_iter().collect();
    assert_eq!(told, [const { ApiEvent::Pods }; 3], "one for each list, and one for the new pod");
}

#[test]
fn each_trouble_is_told_once_and_so_is_its_end() {
    let (mut server, _cluster, api_events) = start();
    for status in [503, 403, 403] {
        server.next(PODS).answer(status, &json!({ "message": "no" }));
    }
    server.next(PODS).answer(200, &list(&[], ""));
    let _watch = server.next(PODS).answer(200, &bookmark());
    for expected in ["does not answer", "grant list and watch on pods", "Reachable"] {
        let mut all = std::iter::repeat_with(|| api_events.recv_timeout(TIMEOUT).unwrap());
        let told = format!("{:?}", all.find(|one| *one != ApiEvent::Pods));
        assert!(told.contains(expected), "{told}");
    }
}

#[test]
fn an_event_is_sent_once_under_a_name_that_outlives_the_process() {
    let key = PodKey { namespace: "ns".into(), name: "web".into() };
    let note = Note { pod: Some((key, "uid".into())), reason: "Pinned", ..Note::default() };
    let names = [201, 409].map(|status| {
        let (mut server, cluster, api_events) = start();
        cluster.tell(note.clone());
        cluster.tell(note.clone());
        cluster.tell(Note { pod: None, ..note.clone() });
        let sent = server.next("POST /api/v1/namespaces/ns/events").answer(status, &json!({})).body;
        assert_eq!(sent["involvedObject"]["uid"], "uid");
        let next = server.next("POST").answer(status, &json!({})).body;
        assert_eq!(next["metadata"]["namespace"], "default");
        assert_eq!(next["involvedObject"]["uid"], "n1");
        cluster.flush(TIMEOUT);
        assert_eq!(api_events.try_recv().ok(), None);
        sent["metadata"]["name"].clone()
    });
    assert_eq!(names[0], names[1]);
}

#[test]
fn the_node_gets_only_what_differs_and_drift_is_repaired() {
    let (mut server, cluster, api_events) = start();
    let node = |version: &str, free: &str, taints: &[&str]| {
        let taints: Vec<_> = taints.iter().map(|key| json!({ "key": key })).collect();
        let annotations = json!({ "free": free, "other": "x" });
        json!({
            "metadata": { "resourceVersion": version, "annotations": annotations },
            "spec": { "taints": taints },
            "status": { "conditions": [{ "type": "Fit", "status": "True", "reason": "Yes" }] },
        })
    };
    let condition = Condition { kind: "Fit", is_true: true, reason: "Yes", message: String::new() };
    let annotations = [("free".into(), "4".into())].into();
    let report = NodeReport { annotations, condition, remove_taint: Some("ours".into()) };
    cluster.publish(report.clone());
    server.next(NODES).answer(200, &list(&[node("5", "6", &["theirs", "ours"])], ""));
    let watch = server.next(NODES).answer(200, &bookmark());

    let status = "PATCH /api/v1/nodes/n1/status";
    let patch = server.next(status).answer(200, &node("6", "4", &["theirs", "ours"])).body;
    assert_eq!(patch, json!({ "metadata": { "annotations": { "free": "4" } } }));
    let steps = server.next("PATCH /api/v1/nodes/n1 ").answer(200, &node("7", "4", &[])).body;
    assert_eq!(steps[0], json!({ "op": "test", "path": "/spec/taints/1/key", "value": "ours" }));
    assert_eq!(steps[1], json!({ "op": "remove", "path": "/spec/taints/1" }));

    let _watch = watch.then(&event("MODIFIED", &node("8", "0", &[])));
    assert_eq!(server.next(status).answer(200, &node("9", "4", &[])).body, patch);
    cluster.publish(NodeReport {
        condition: Condition { is_true: false, ..report.condition },
        ..report
    });
    let changed = &server.next(status).body["status"]["conditions"][0];
    assert!(changed["status"] == "False" && changed["lastTransitionTime"].is_string());
    assert_eq!(api_events.try_iter().collect::<Vec<_>>(), [ApiEvent::Labels([].into())]);
}

#[test]
fn a_kubeconfig_that_cannot_be_used_says_why() {
    let cases = [
        ("http://127.0.0.1", json!({ "exec": { "command": "login" } }), "`exec`"),
        ("http://127.0.0.1", json!({ "client-key-data": "!" }), "not base64"),
        ("http://127.0.0.1", json!({ "client-key-data": "eA==" }), "half of a key pair"),
        ("https://127.0.0.1", json!({}), "no authority"),
        ("127.0.0.1", json!({}), "not a URL"),
    ];
    for (server, user, expected) in cases {
        let error = client(server, &user).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
