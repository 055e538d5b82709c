//! What a refusal says.

use cpuherd_engine::{Native, Refusal, Rule};
use cpuherd_model::{Machine, PlacementHints, Pod, Role};
use serde_json::{Value, json};

use crate::{Node, command, cpus, hybrid, pod, settings, two_nodes};

fn refusal(machine: Machine, changes: Value, pod: &Pod) -> Refusal {
    let mut node = Node::new(machine, settings(changes));
    node.occupy("12-15");
    node.start(pod).unwrap_err()
}

#[test]
fn a_refusal_names_the_rule_that_failed_and_the_largest_request_that_fits() {
    let single = || json!({"topologyPolicy": "single-numa-node"});
    let option = |name: &str| json!({"cpuOptions": {name: true}});
    let reserving = json!({"memoryPolicy": "Static", "reservedMemory": {"0": {"memory": "8Gi"}}});
    let any = PlacementHints::default;
    let named = PlacementHints { cpus: cpus("10-13"), ..any() };
    let near = PlacementHints { near: "1".parse().unwrap(), ..any() };
    let cases = [
        (json!({}), "cpu=12", any(), Rule::Allocatable, "OutOfcpu", 11),
        (json!({}), "cpu=4", named, Rule::NamedCpus, "UnexpectedAdmissionError", 2),
        (
            option("strict-cpu-reservation"),
            "cpu=11",
            any(),
            Rule::SharedPool,
            "UnexpectedAdmissionError",
            10,
        ),
        (option("full-pcpus-only"), "cpu=3", any(), Rule::WholeCores, "SMTAlignmentError", 10),
        (reserving, "cpu=1,memory=25Gi", any(), Rule::Memory, "UnexpectedAdmissionError", 11),
        (single(), "cpu=8", any(), Rule::Topology, "TopologyAffinityError", 7),
        (single(), "cpu=6", near, Rule::Near, "TopologyAffinityError", 4),
        // Nine CPUs never fit on one node, so they may have two.
        (
            json!({"topologyPolicy": "restricted"}),
            "cpu=8",
            any(),
            Rule::Topology,
            "TopologyAffinityError",
            11,
        ),
    ];
    for (changes, limits, hints, rule, reason, largest) in cases {
        let pod =
            Pod { hints: PlacementHints { exclusive: true, ..hints }, ..command("pod", limits) };
        let refusal = refusal(two_nodes(), changes, &pod);
        let explanation = refusal.explanation.as_ref().unwrap();
        let fits = explanation.largest.as_ref().unwrap().exclusive_cpus;
        assert_eq!(
            (explanation.rule, &*refusal.reason.to_string(), fits),
            (rule, reason, largest),
            "{refusal}"
        );
    }
}

#[test]
fn a_pod_may_have_256_containers_to_pin() {
    let of_size = |count| pod(&vec![(Role::App, "cpu=1m,memory=1Mi"); count]);
    let native = Native::new(&two_nodes(), &settings(json!({"memoryPolicy": "Static"})));
    assert_eq!(native.plan(&of_size(256)).unwrap().grants.len(), 256);
    assert_eq!(native.plan(&of_size(257)).unwrap_err().explanation.unwrap().rule, Rule::PodSize);
}

#[test]
fn core_types_are_not_mixed_unless_the_cpus_are_named() {
    let mut pod = command("pod", "cpu=10");
    assert_eq!(refusal(hybrid(), json!({}), &pod).explanation.unwrap().rule, Rule::CoreType);
    pod.hints.cpus = cpus("0-15");
    assert!(Node::new(hybrid(), settings(json!({}))).start(&pod).is_ok());
}

#[test]
fn a_refusal_reads_the_same_to_people_and_to_scripts() {
    let changes = json!({"topologyPolicy": "single-numa-node", "memoryPolicy": "Static"});
    let refusal = refusal(two_nodes(), changes, &command("pod", "cpu=4,memory=20Gi"));
    let text = "\
container c0 needs 4 exclusive CPUs with 20Gi of memory on 1 NUMA node under single-numa-node, and there is no room
asked for: 4 exclusive CPUs with 20Gi of memory
free on node 0: 7 CPUs (1-7), 3 whole cores, 16Gi of memory
free on node 1: 4 CPUs (8-11), 2 whole cores, 16Gi of memory
the largest that fits: 7 exclusive CPUs with 16Gi of memory";
    assert_eq!(refusal.to_string(), text);

    let document = serde_json::to_value(&refusal).unwrap();
    let node =
        json!({"node": 1, "freeCPUs": "8-11", "wholeCores": 2, "freeMemory": {"memory": "16Gi"}});
    assert_eq!(document["explanation"]["nodes"][1], node);
    assert_eq!(
        document["explanation"]["largest"],
        json!({"exclusiveCPUs": 7, "memory": {"memory": "16Gi"}})
    );
    assert_eq!(serde_json::from_value::<Refusal>(document).unwrap(), refusal);
}
