//! What `run -f` executes.

use std::time::Duration;

use cpuherd_input::{InputError, Runnable, runnable};

use crate::pod_with;

fn read(spec: &str) -> Result<Runnable, InputError> {
    runnable("f", pod_with(spec).as_bytes())
}

#[test]
fn references_expand_as_in_kubernetes() {
    let cases = [
        ("'$(A)/$(B)'", "1/1$(C)"),
        ("'$$(A) $$$(A) $A $'", "$(A) $1 $A $"),
        ("'$(UNSET) $(A'", "$(UNSET) $(A"),
        ("1.10", "1.10"),
        ("007", "007"),
        ("yes", "yes"),
    ];
    for (written, expected) in cases {
        let env = "[{name: A, value: 1}, {name: B, value: $(A)$(C)}, {name: C}]";
        let pod = read(&format!("containers: [{{name: c, env: {env}, args: [{written}]}}]"));
        assert_eq!(pod.unwrap().launch.processes["c"].args, [expected]);
    }
}

#[test]
fn what_a_host_process_does_not_get_is_named_once() {
    let pod = read(
        "restartPolicy: Always, terminationGracePeriodSeconds: 5, containers: [\
         {name: a, image: x, command: [sleep], workingDir: /tmp}, \
         {name: b, image: y, env: [{name: K, valueFrom: {}}]}]",
    )
    .unwrap();
    assert_eq!(pod.launch.grace, Duration::from_secs(5));
    assert_eq!(pod.launch.processes["a"].working_dir, Some("/tmp".into()));
    assert!(pod.launch.processes["b"].env.is_empty() && pod.pod.namespace.is_empty());
    assert_eq!(pod.notices.len(), 3, "{:?}", pod.notices);
    for (notice, expected) in pod.notices.iter().zip(["not restarted", "images", "K is not set"]) {
        assert!(notice.contains(expected), "{notice}");
    }
}

#[test]
fn variables_cannot_double_without_end() {
    let env = "{name: A, value: $(A)$(A)},".repeat(64);
    let error = read(&format!("containers: [{{name: c, env: [{env}]}}]")).unwrap_err();
    assert!(error.to_string().contains("expand past the limit"));
}

#[test]
fn only_one_pod_can_be_run() {
    let pod = pod_with("containers: [{name: c}]");
    for (text, expected) in [(String::new(), "no pod"), (format!("{pod}---\n{pod}"), "2 pods")] {
        assert!(runnable("f", text.as_bytes()).unwrap_err().to_string().contains(expected));
    }
}
