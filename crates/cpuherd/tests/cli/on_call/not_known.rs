//! `doctor` says "safe" and "will start" only of what it has checked.

use std::fs;

use serde_json::{Value, json};

use crate::node::{CPU_FILE, Node, STATIC, settings, troubles};
use crate::{Outcome, cpuherd_in, data};

const NONE: &str = "reservedSystemCPUs: '0'\n";
const STRICT: &str = "cpuManagerPolicyOptions: {strict-cpu-reservation: 'true'}\n";
const WHOLE_CORES: &str = "cpuManagerPolicyOptions: {full-pcpus-only: 'true'}\n";
const SINGLE_NODE: &str = "topologyManagerPolicy: single-numa-node\n";

fn static_memory(node: u8) -> String {
    format!(
        "{STATIC}memoryManagerPolicy: Static\n\
         reservedMemory: [{{numaNode: {node}, limits: {{memory: 100Mi}}}}]\n"
    )
}

/// Runs `doctor` away from the node, with the files `now` and `next` at hand.
fn away(now: &str, next: &str, flags: &str) -> Outcome {
    let place = Node::empty();
    place.put("now", now).put("next", next);
    fs::copy(data("recorded/2s-24c-split.json"), place.path("machine")).unwrap();
    let words: Vec<_> = ["doctor", "--config", "now"].into_iter().chain(flags.split(' ')).collect();
    cpuherd_in(&place.path(""), &words, "")
}

fn propose(now: &str, next: &str) -> Outcome {
    away(&settings(now), &settings(next), "--topology machine --proposed next -ojson")
}

/// Each change, as `key effect`.
fn effects(answer: &Value) -> Vec<String> {
    let word = |value: &Value| value.as_str().unwrap().to_owned();
    let changes = answer["changes"].as_array().unwrap().iter();
    changes.map(|one| format!("{} {}", word(&one["key"]), word(&one["effect"]))).collect()
}

#[test]
fn a_change_that_the_unseen_checkpoint_may_refuse_is_not_known() {
    let (strict, moved) = (format!("{STATIC}{STRICT}"), STATIC.replace("'0'", "'1'"));
    let cases: &[(&str, &str, &str, &str)] = &[
        (NONE, STATIC, "cpuManagerPolicy", "cpu-policy-changed"),
        (STATIC, NONE, "cpuManagerPolicy", "cpu-policy-changed"),
        (STATIC, &moved, "reservedSystemCPUs", "cpu-reservation-changed"),
        (STATIC, &strict, "cpuManagerPolicyOptions.strict", "cpu-strict-reservation-changed"),
        (&strict, STATIC, "cpuManagerPolicyOptions.strict", "cpu-strict-reservation-changed"),
        (&strict.replace("'0'", "0-1"), &strict, "reservedSystemCPUs", "cpu-reservation-changed"),
        (STATIC, &static_memory(0), "memoryManagerPolicy", "memory-policy-changed"),
        (&static_memory(0), STATIC, "memoryManagerPolicy", "memory-policy-changed"),
        (&static_memory(0), &static_memory(1), "reservedMemory", "memory-reservation-changed"),
    ];
    for (now, next, key, code) in cases {
        let outcome = propose(now, next);
        let answer = outcome.json();
        assert_eq!((outcome.status, &answer["kubeletStarts"]), (3, &Value::Null), "{answer:#}");
        let is_it = |effect: &String| effect.starts_with(key) && effect.ends_with(" unknown");
        assert!(effects(&answer).iter().any(is_it), "{answer:#}");
        assert!(troubles(&answer).contains(&format!("warning {code}")), "{answer:#}");
    }
    let text =
        away(&settings(NONE), &settings(STATIC), "--topology machine --proposed next").stdout;
    assert!(text.starts_with("Whether the kubelet would start is not known"), "{text}");
    assert!(!text.contains("safe"), "{text}");
}

#[test]
fn without_the_pods_only_a_change_that_can_reject_none_is_safe() {
    let wider = STATIC.replace("'0'", "0-1");
    let with = |line: &str| format!("{STATIC}{line}");
    let cases: &[(&str, &str, i32, &str)] = &[
        (STATIC, &with("maxPods: 200"), 0, "maxPods safe"),
        (&wider, STATIC, 0, "reservedSystemCPUs safe"),
        (STATIC, &with("containerLogMaxFiles: 9"), 0, "containerLogMaxFiles unchecked"),
        (STATIC, &with("maxPods: 20"), 3, "maxPods unknown"),
        (NONE, "reservedSystemCPUs: 0-7", 3, "reservedSystemCPUs unknown"),
        (STATIC, &with("kubeReserved: {memory: 9Gi}"), 3, "kubeReserved.memory unknown"),
        (STATIC, &with(SINGLE_NODE), 3, "topologyManagerPolicy unknown"),
        (STATIC, &with(WHOLE_CORES), 3, "cpuManagerPolicyOptions.full-pcpus-only unknown"),
        (STATIC, &STATIC.replace("'0'", "'99'"), 1, "reservedSystemCPUs refused"),
    ];
    for (now, next, status, effect) in cases {
        let outcome = propose(now, next);
        assert_eq!((outcome.status, effects(&outcome.json())), (*status, vec![effect.to_string()]));
    }
}

#[test]
fn a_checkpoint_is_taken_to_be_gone_only_on_a_node_that_was_seen_whole() {
    let node = Node::healthy();
    fs::remove_dir_all(node.path("sys/fs/cgroup/kubepods.slice")).unwrap();
    fs::remove_file(node.path(CPU_FILE)).unwrap();
    node.settings(NONE);
    let status = || node.run("doctor --proposed -", &settings(STATIC)).status;
    assert_eq!(status(), 3, "a partial copy");
    node.process(1, "systemd").put("proc/1/cgroup", "0::/init.scope");
    assert_eq!(status(), 0, "a node whose kubelet is stopped");
}

#[test]
fn a_file_without_settings_is_not_a_node_with_defaults() {
    let forbidden =
        json!({"kind": "Status", "apiVersion": "v1", "message": "no\nway", "code": 403});
    let cases = [
        ("", "it is empty"),
        ("# nothing\n", "it is empty"),
        ("{}", "it is empty"),
        (r#"{"kubeletconfig": {}}"#, "it is empty"),
        (&forbidden.to_string(), "an error from the API server (no\\nway)"),
        ("error: You must be logged in to the server (Unauthorized)", "it has no kind"),
        ("Unauthorized", "it has no kind"),
        ("kind: ConfigMap", "its kind is ConfigMap"),
    ];
    for (now, why) in cases {
        for flags in ["--topology machine -ojson", "--topology machine --proposed next -ojson"] {
            let outcome = away(now, &settings("maxPods: 200"), flags);
            let answer = outcome.json();
            assert_eq!((outcome.status, &answer["kubeletStarts"]), (3, &Value::Null), "{now}");
            assert!(outcome.stderr.contains(why), "{}", outcome.stderr);
            assert!(!answer["changes"].to_string().contains("\"safe\""), "{answer:#}");
        }
    }
}

#[test]
fn settings_from_elsewhere_are_not_judged_against_this_machine() {
    let far = settings(&STATIC.replace("'0'", "'4000'"));
    for flags in ["-ojson", "--proposed next -ojson"] {
        let outcome = away(&far, &far.replace("4000", "4001"), flags);
        // A machine that has a kubelet is taken for the node, and says so.
        if outcome.stderr.contains("judging this machine") {
            assert_eq!(outcome.status, 1);
            continue;
        }
        assert_eq!(outcome.status, 3, "{}", outcome.stdout);
        assert!(outcome.stdout.contains("--topology"), "{}", outcome.stdout);
    }
    assert_eq!(away(&far, "", "--topology machine").status, 1);
    assert_eq!(away(&settings(STATIC), "", "--topology machine").status, 0);
}

#[test]
fn a_release_that_is_not_known_gets_no_verdict() {
    let node = Node::healthy();
    let next = settings(&format!("{STATIC}maxPods: 200"));
    for (release, status, starts) in
        [("1.35", 0, json!(true)), ("1.40", 3, Value::Null), ("1.5", 3, Value::Null)]
    {
        let node = if release == "1.5" { &Node::empty() } else { &node };
        node.settings(STATIC);
        for command in ["doctor", "doctor --proposed -"] {
            let outcome = node.run(&format!("{command} --kubelet-version {release} -ojson"), &next);
            let answer = outcome.json();
            assert_eq!((outcome.status, &answer["kubeletStarts"]), (status, &starts), "{answer:#}");
            let is_safe = answer["changes"].to_string().contains("\"safe\"");
            assert_eq!(is_safe, status == 0 && command != "doctor", "{answer:#}");
        }
    }
}

#[test]
fn dropping_an_alignment_is_never_simply_safe() {
    let pod_scope = format!("{SINGLE_NODE}topologyManagerScope: pod");
    let cases = [
        (WHOLE_CORES, "", "cpuManagerPolicyOptions.full-pcpus-only", "may share a core"),
        (SINGLE_NODE, "", "topologyManagerPolicy", "more NUMA nodes"),
        (SINGLE_NODE, "topologyManagerPolicy: best-effort", "topologyManagerPolicy", "more NUMA"),
        (&pod_scope, SINGLE_NODE, "topologyManagerScope", "different NUMA nodes"),
    ];
    for (now, next, key, loss) in cases {
        let node = Node::healthy();
        node.settings(&format!("{STATIC}{now}"));
        let outcome = node.run("doctor --proposed - -ojson", &settings(&format!("{STATIC}{next}")));
        let answer = outcome.json();
        assert_eq!((outcome.status, effects(&answer)), (0, vec![format!("{key} placement")]));
        assert_eq!(troubles(&answer), ["warning alignment-dropped"]);
        assert!(answer["findings"][0].to_string().contains(loss), "{answer:#}");
    }

    let node = Node::healthy();
    node.settings(&format!("{STATIC}{WHOLE_CORES}"));
    let answer = node.run("doctor --proposed - -ojson", &settings(NONE)).json();
    assert!(effects(&answer).contains(&"cpuManagerPolicyOptions.full-pcpus-only placement".into()));
    assert!(answer.to_string().contains("set cpuManagerPolicyOptions in cpuherd's settings"));
}
