//! The lab's API server.

use std::process::Command;

use serde_json::{Value, json};

use super::{Pod, await_that, settles};
use crate::shell::finish;

pub const NODE: &str = "/api/v1/nodes/lab";
const ADMIN: &str = "lab";

/// The status and the body of the answer. A patch is a strategic merge.
pub fn request_as(token: &str, method: &str, path: &str, body: &Value) -> (u16, Value) {
    let format = if method == "PATCH" { "strategic-merge-patch+json" } else { "json" };
    let mut curl = Command::new("curl");
    curl.args(["-sS", "--cacert", "/etc/kubernetes/ca.crt", "-w", "\n%{http_code}", "-X", method])
        .args(["-H", &format!("Authorization: Bearer {token}")])
        .args(["-H", &format!("Content-Type: application/{format}")])
        .arg(format!("https://127.0.0.1:6443{path}"));
    if !body.is_null() {
        curl.args(["-d", &body.to_string()]);
    }
    let done = finish(&mut curl);
    let (body, status) = done.stdout.rsplit_once('\n').unwrap();
    (status.parse().unwrap(), serde_json::from_str(body).unwrap_or_else(|_| done.stderr.into()))
}

pub fn request(method: &str, path: &str, body: &Value) -> (u16, Value) {
    request_as(ADMIN, method, path, body)
}

#[track_caller]
fn must(method: &str, path: &str, body: &Value) -> Value {
    let (status, answer) = request(method, path, body);
    assert_eq!(status, 200, "{method} {path}: {answer}");
    answer
}

#[track_caller]
pub fn get(path: &str) -> Value {
    must("GET", path, &Value::Null)
}

#[track_caller]
pub fn patch(path: &str, change: &Value) {
    must("PATCH", path, change);
}

/// It is no failure if the object is there already.
#[track_caller]
pub fn create(collection: &str, object: &Value) {
    let (status, answer) = request("POST", collection, object);
    assert!([201, 409].contains(&status), "POST {collection}: {answer}");
}

pub fn delete(path: &str) {
    request("DELETE", &format!("{path}?gracePeriodSeconds=0"), &Value::Null);
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Sets or removes the node's label `cpuherd.io/mode`.
pub fn label_mode(mode: Option<&str>) {
    patch(NODE, &json!({"metadata": {"labels": {"cpuherd.io/mode": mode}}}));
}

/// The node's condition `CPUPinningReady`, or null.
pub fn condition() -> Value {
    let node = get(NODE);
    let mut conditions = items(&node["status"]["conditions"]).iter();
    conditions.find(|one| one["type"] == "CPUPinningReady").cloned().unwrap_or_default()
}

#[track_caller]
pub fn await_condition(reason: &str) {
    let status = if reason == "Enforcing" { "True" } else { "False" };
    await_that(&format!("the node's condition is {status}, for the reason {reason}"), || {
        let condition = condition();
        condition["reason"] == reason && condition["status"] == status
    });
}

/// The message of each such event, as often as it was reported.
fn messages(selector: &str) -> Vec<String> {
    let events = get(&format!("/api/v1/events?fieldSelector={selector}"));
    let repeated = |event: &Value| {
        let count = event["count"].as_u64().unwrap_or(1).max(1);
        vec![event["message"].as_str().unwrap().to_owned(); usize::try_from(count).unwrap()]
    };
    items(&events["items"]).iter().flat_map(repeated).collect()
}

pub fn pod_events(pod: &Pod, reason: &str) -> Vec<String> {
    let uid = get(&pod.path())["metadata"]["uid"].as_str().unwrap().to_owned();
    messages(&format!("involvedObject.uid={uid},reason={reason}"))
}

pub fn node_events(reason: &str) -> Vec<String> {
    messages(&format!("involvedObject.kind=Node,reason={reason}"))
}

#[track_caller]
pub fn assert_pod_event(pod: &Pod, reason: &str) {
    let what = format!("{} has an event {reason}", pod.name);
    settles(&what, || !pod_events(pod, reason).is_empty(), &true);
}

#[track_caller]
pub fn assert_node_event(reason: &str) {
    settles(&format!("the node has an event {reason}"), || !node_events(reason).is_empty(), &true);
}
