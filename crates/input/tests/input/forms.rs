//! Encodings, syntaxes and limits.

use cpuherd_input::{machine, manifests, runnable, settings};
use cpuherd_model::MilliCpu;

use crate::{complaint, events, pod_with};

const YAML: &str = "\
kind: Pod
metadata:
  name: p
spec:
  containers:
  - name: c
    resources:
      limits:
        cpu: 2
        memory: 1Gi
";
const JSON: &str = r#"{
  "spec": {"containers": [{
    "name": "c", "env": [{"name": "A", "value": "line\nbreak"}],
    "resources": {"limits": {
      "cpu": 2,
      "memory": "1Gi"}}}]},
  "metadata": {"name": "p"}, "kind": "Pod"
}"#;

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| -> Vec<u8> {
        format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect()
    };
    for text in [YAML, JSON] {
        let windows = text.replace('\n', "\r\n");
        let forms = [
            ("CRLF", windows.clone().into_bytes()),
            ("a BOM", format!("\u{feff}{text}").into_bytes()),
            ("PowerShell", utf16(&windows, u16::to_le_bytes)),
            ("big-endian UTF-16", utf16(text, u16::to_be_bytes)),
            ("a comment in Latin-1", [b"# caf\xe9\n", text.as_bytes()].concat()),
            ("empty documents", format!("---\n# none\n---\n{text}\n---\n").into_bytes()),
        ];
        for (why, bytes) in forms {
            let pods: Vec<_> =
                manifests("f", &bytes).unwrap().events.into_iter().map(|e| e.pod).collect();
            assert_eq!(pods, [events(YAML).remove(0).pod], "{why}");
        }
    }
}

#[test]
fn every_spelling_of_two_cpus_is_two() {
    for text in [YAML, JSON] {
        for two in ["2", "\"2\"", "2.0", "2e0", "\"2000m\"", "\"1999.01m\""] {
            let pod = events(&text.replace(": 2", &format!(": {two}"))).remove(0).pod;
            assert_eq!(pod.requests().cpu(), MilliCpu(2000), "{two}");
        }
    }
}

#[test]
fn flow_style_anchors_and_merges_are_yaml_too() {
    let text = "{kind: Pod, metadata: {name: p}, spec: {containers: [
        &c {name: a, resources: {limits: {cpu: 1.50}}}, {<<: *c, name: b}]}}";
    let pod = events(text).remove(0).pod;
    assert_eq!(pod.containers[1].name, "b");
    assert_eq!(pod.requests().cpu(), MilliCpu(3000));
}

#[test]
fn errors_give_the_line_in_either_syntax() {
    let key = "spec.containers[0].resources.limits.memory";
    let cases = [
        (YAML.replace("1Gi", "1GB"), format!("f:10: {key}: \"1GB\" has a suffix")),
        (JSON.replace("1Gi", "1GB"), format!("f:6: {key}: \"1GB\" has a suffix")),
        (format!("{JSON}\n{}", JSON.replace("1Gi", "1GB")), format!("f:14: {key}:")),
        (JSON.replace("2,", "2"), "f:6: not valid JSON".into()),
        (format!("{JSON}\n{}", &JSON[..40]), "f:11: the JSON ends in the middle".into()),
        (YAML.replace("  name: p", "\tname: p"), "indent with plain spaces".into()),
        (YAML.replace("cpu: 2", "cpu: {{ .Values.cpu }}"), "helm template".into()),
        (format!("```yaml\n{YAML}```"), "remove the Markdown fence".into()),
        (YAML.replacen(": ", ":\u{a0}", 1), "non-breaking spaces".into()),
        (format!("// note\n{JSON}"), "comments start with #".into()),
        ("kind: LIST\nitems: []".into(), "did you mean List?".into()),
        ("kind: Ｐｏｄ".into(), "ASCII letters".into()),
        (JSON[..JSON.find("}}").unwrap() + 2].into(), "the JSON ends in the middle".into()),
        ("NAME READY\nweb 1/1\n".into(), "f:1: this is not a Kubernetes object".into()),
        ("k\0i\0n\0d\0".into(), "save it as UTF-8".into()),
    ];
    for (text, expected) in cases {
        assert!(complaint(&text).contains(&expected), "{expected}: {}", complaint(&text));
    }
}

#[test]
fn input_past_a_limit_is_refused() {
    let level = |n: usize| format!("a{}: &a{0} [{}]\n", n + 1, format!("*a{n},").repeat(9));
    let laughs = format!("a0: &a0 x\n{}", (0..12).map(level).collect::<String>());
    let replicas = "kind: Deployment\nmetadata: {name: d}\n\
        spec: {replicas: 2000000000, template: {spec: {containers: [{name: c}]}}}";
    let cases = [
        (laughs, "aliases go past the limit"),
        (format!("a: {}{}", "[".repeat(100), "]".repeat(100)), "nests deeper than the limit"),
        ("[".repeat(100_000), "nests deeper than the limit"),
        (replicas.into(), "replicas pass the limit"),
    ];
    for (text, expected) in cases {
        assert!(complaint(&text).contains(expected), "{expected}: {}", complaint(&text));
    }
    let large = vec![b' '; cpuherd_input::LARGEST_SETTINGS + 1];
    assert!(settings("f", &large).unwrap_err().to_string().contains("limit of 16 MiB"));
}

#[test]
fn a_file_with_any_one_byte_changed_is_read_or_refused_by_name() {
    let pod = pod_with("containers: [{name: c, args: [$(A)], env: [{name: A, value: é}]}]");
    let numa =
        r#"{"cpus":[{"cpu":0,"numa":0}],"numa":[{"id":0,"distances":[10],"hugepages":{"4":1}}]}"#;
    let own = "cpuCFSQuotaPeriod: 1.5ms\nevictionHard: {memory.available: 5%}\n";
    for text in [YAML, JSON, &pod, numa, own] {
        for at in 0..text.len() {
            for byte in *b"0 -:[{\"\n\xff" {
                let mut bytes = text.as_bytes().to_vec();
                bytes[at] = byte;
                let errors = [
                    runnable("f", &bytes).err(),
                    settings("f", &bytes).err(),
                    machine("f", &bytes).err(),
                ];
                for error in errors.into_iter().flatten() {
                    assert!(error.to_string().lines().last().unwrap().starts_with("f:"), "{error}");
                }
            }
        }
    }
}
