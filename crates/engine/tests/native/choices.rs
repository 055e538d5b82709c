//! Which of the legal placements is chosen.

use cpuherd_engine::{Native, Placement};
use cpuherd_fixtures::{Hardware, gib};
use cpuherd_model::Role::{App, Init, Sidecar};
use cpuherd_model::{Bytes, CoreType, Machine, NodeId, NumaNode};
use serde_json::json;

use crate::{Node, command, cpus, hybrid, pod, settings, two_nodes};

fn isolating(list: &str) -> Machine {
    let mut machine = Hardware::default().build();
    machine.cpus.iter_mut().for_each(|cpu| cpu.isolated = cpus(list).contains(cpu.id));
    machine
}

/// CPUs 0-15 and 16-31 on two sockets, with two nodes each.
fn four_nodes() -> Machine {
    Hardware { sockets: 2, nodes: 2, ..Hardware::default() }.build()
}

#[test]
fn cores_caches_and_nodes_stay_whole() {
    let two_caches = Hardware { caches: 2, ..Hardware::default() }.build();
    let smt8 = Hardware { threads: 8, ..Hardware::default() }.build();
    let cases = [
        ("one CPU completes the reserved one's core", two_nodes(), "", 1, "1"),
        ("two get a core to themselves", two_nodes(), "", 2, "2-3"),
        ("three get a core and a spare thread", two_nodes(), "", 3, "1-3"),
        ("a node is not split", two_nodes(), "", 8, "8-15"),
        ("the fuller node is used first", two_nodes(), "8-11", 2, "12-13"),
        ("whole cores count for more than a snug fit", two_nodes(), "2,4,6", 4, "8-11"),
        ("the fuller cache is used first", two_caches.clone(), "8-11", 4, "12-15"),
        ("a cache is not split", two_caches, "2-5", 4, "8-11"),
        ("two nodes are of one socket", four_nodes(), "", 15, "1-15"),
        ("and the emptier socket if need be", four_nodes(), "", 16, "16-31"),
        ("eight threads", smt8.clone(), "", 8, "8-15"),
        ("a part of eight threads", smt8, "", 4, "1-4"),
    ];
    for (why, machine, taken, count, expected) in cases {
        let mut node = Node::new(machine, settings(json!({})));
        node.occupy(taken);
        assert_eq!(node.run(&format!("cpu={count}")), expected, "{why}");
    }
}

#[test]
fn each_cpu_option_changes_the_choice() {
    let cases = [
        ("full-pcpus-only", 10, "2-3,8-15"),
        ("distribute-cpus-across-cores", 3, "2,4,6"),
        ("distribute-cpus-across-numa", 4, "2-5"),
        ("distribute-cpus-across-numa", 10, "1-5,8-12"),
    ];
    for (option, count, expected) in cases {
        let mut node = Node::new(two_nodes(), settings(json!({"cpuOptions": {option: true}})));
        assert_eq!(node.run(&format!("cpu={count}")), expected, "{option}");
    }
}

#[test]
fn align_by_socket_lets_a_restricted_container_use_the_whole_socket() {
    for (by_socket, expected) in [(false, None), (true, Some("4-7,12-15".to_owned()))] {
        let options = json!({"align-by-socket": by_socket});
        let changes = json!({"topologyPolicy": "restricted", "cpuOptions": options});
        let mut node = Node::new(four_nodes(), settings(changes));
        node.occupy("1-3 8-11 16-20 24-28");
        let grants = node.start(&command("wide", "cpu=8")).ok();
        assert_eq!(grants.map(|grants| grants["c0"].cpus.to_string()), expected);
    }
}

#[test]
fn restricted_takes_the_snuggest_nodes_unless_it_is_to_prefer_the_closest() {
    for (closest, expected) in [(false, "2-7,18-23"), (true, "2-5,8-15")] {
        let changes = json!({"topologyPolicy": "restricted", "preferClosestNumaNodes": closest});
        let mut node = Node::new(four_nodes(), settings(changes));
        node.occupy("1 16-17 24-31");
        assert_eq!(node.run("cpu=12"), expected);
    }
}

#[test]
fn whole_cores_of_different_sizes_add_up() {
    let mut node =
        Node::new(two_nodes(), settings(json!({"cpuOptions": {"full-pcpus-only": true}})));
    node.settle();
    node.set_online("15", false);
    assert_eq!(node.run("cpu=3"), "8-9,14");
}

#[test]
fn the_reservation_takes_what_workloads_want_least() {
    let amount = |cpu: &str| json!({"systemReserved": {"cpu": cpu}});
    let cases = [
        ("rounded up", two_nodes(), amount("1100m"), "0-1"),
        ("whole cores first", two_nodes(), amount("3"), "0-2"),
        ("slow cores", hybrid(), amount("2"), "8-9"),
        ("not isolated CPUs", isolating("0-3"), amount("1"), "4"),
        ("no more than there are", isolating(""), amount("1000"), "0-7"),
        ("named CPUs that exist", two_nodes(), json!({"reservedCpus": "15-20"}), "15"),
        ("nothing under policy none", two_nodes(), json!({"cpuPolicy": "none"}), ""),
    ];
    for (why, machine, changes, expected) in cases {
        assert_eq!(
            Native::new(&machine, &settings(changes)).reserved_cpus(),
            cpus(expected),
            "{why}"
        );
    }
}

#[test]
fn a_container_gets_the_fastest_core_type_that_has_room() {
    let mut node = Node::new(hybrid(), settings(json!({})));
    assert_eq!(node.run("cpu=6"), "0-5");
    let native = node.settle();
    let admission = native.plan(&command("slow", "cpu=3")).unwrap();
    assert_eq!(admission.grants["c0"].cpus, cpus("9-11"));
    assert!(admission.warnings[0].contains("slower cores"));

    let mut frugal = command("frugal", "cpu=1");
    frugal.hints.core_type = Some(CoreType(1));
    let admission = native.plan(&frugal).unwrap();
    assert_eq!((&admission.grants["c0"].cpus, admission.warnings.len()), (&cpus("9"), 0));
}

#[test]
fn isolated_cpus_go_to_single_cpu_requests_first_and_to_others_last() {
    let native = Native::new(&isolating("4-7"), &settings(json!({})));
    assert_eq!(native.shared_cpus(), cpus("0-3"));
    for (count, expected, warnings) in [(1, "4", 0), (2, "2-3", 0), (4, "4-7", 1), (6, "2-7", 1)] {
        let admission = native.plan(&command("pod", &format!("cpu={count}"))).unwrap();
        assert_eq!(admission.grants["c0"].cpus, cpus(expected));
        assert_eq!(admission.warnings.len(), warnings, "{count}");
    }
}

#[test]
fn an_init_container_borrows_the_pods_cpus_and_frees_the_rest() {
    let mut native = Native::new(&two_nodes(), &settings(json!({})));
    let containers =
        [(Sidecar, "cpu=1,memory=1Gi"), (Init, "cpu=4,memory=1Gi"), (App, "cpu=2,memory=1Gi")];
    let grants = native.admit(&pod(&containers)).unwrap().grants;
    let pins: Vec<_> = grants.values().map(|grant| grant.cpus.to_string()).collect();
    assert_eq!(pins, ["1", "2-5", "2-3"]);
    assert_eq!(native.shared_cpus(), cpus("0,4-15"));
}

#[test]
fn a_pod_is_planned_as_a_whole() {
    // Given the best fit for the first 3, node 0 with its 4, the two others would not both fit.
    let mut node = Node::new(two_nodes(), settings(json!({"topologyPolicy": "single-numa-node"})));
    node.occupy("1-3 8-9");
    let sizes = ["cpu=3,memory=1Gi", "cpu=3,memory=1Gi", "cpu=2,memory=1Gi", "cpu=2,memory=1Gi"];
    let grants = node.start(&pod(&sizes.map(|limits| (App, limits)))).unwrap();
    let nodes: Vec<_> =
        grants.values().map(|g| node.machine.nodes_of(&g.cpus).to_string()).collect();
    assert_eq!(nodes, ["1", "1", "0", "0"]);
}

#[test]
fn pod_scope_keeps_the_containers_on_one_node_when_it_can() {
    let changes = json!({"topologyPolicy": "best-effort", "topologyScope": "pod"});
    let mut node = Node::new(two_nodes(), settings(changes));
    let grants = node.start(&pod(&[(App, "cpu=4,memory=1Gi"); 2])).unwrap();
    assert_eq!(&grants["c0"].cpus | &grants["c1"].cpus, cpus("8-15"));
}

#[test]
fn a_device_draws_a_workload_to_its_node_or_to_the_nearest_with_cpus() {
    let mut machine = two_nodes();
    let distances = Some(vec![80, 40, 10]);
    machine.numa.push(NumaNode { id: NodeId(7), distances, ..machine.numa[0].clone() });
    let mut node = Node::new(machine, settings(json!({})));
    let near = |node: &str| {
        let mut pod = command("pod", "cpu=6");
        pod.hints.near = node.parse().unwrap();
        pod
    };
    for device in ["1", "7"] {
        let admission = node.settle().plan(&near(device)).unwrap();
        assert_eq!((&admission.grants["c0"].cpus, admission.warnings.len()), (&cpus("8-13"), 0));
    }
    node.occupy("8-11");
    let admission = node.settle().plan(&near("1")).unwrap();
    assert_eq!(admission.grants["c0"].cpus, cpus("2-7"));
    assert!(admission.warnings[0].contains("no room beside its device"));
}

#[test]
fn static_memory_lies_beside_the_cpus() {
    let cases = [
        ("on their node", "cpu=8,memory=1Gi", "8-15", "1"),
        ("with no request too", "cpu=8", "8-15", "1"),
        ("on both their nodes", "cpu=10,memory=1Gi", "2-3,8-15", "0-1"),
        ("and beyond when it must", "cpu=2,memory=20Gi", "2-3", "0-1"),
    ];
    let native = Native::new(&two_nodes(), &settings(json!({"memoryPolicy": "Static"})));
    for (why, limits, on_cpus, on_nodes) in cases {
        let grant = &native.plan(&command("pod", limits)).unwrap().grants["c0"];
        assert_eq!(
            (&grant.cpus, grant.mems.to_string()),
            (&cpus(on_cpus), on_nodes.into()),
            "{why}"
        );
    }
}

#[test]
fn memory_that_is_not_pinned_still_steers_the_cpus() {
    let mut node = Node::new(two_nodes(), settings(json!({})));
    assert_eq!(node.run("cpu=2,memory=12Gi"), "2-3");
    assert_eq!(node.run("cpu=2,memory=12Gi"), "8-9", "node 0 has no room for it");
    assert!(node.running.iter().all(|(_, grants)| grants["c0"].mems.is_empty()));

    let mut machine = two_nodes();
    machine.numa[0].memory_bytes = Some(Bytes(0));
    assert_eq!(Node::new(machine, settings(json!({}))).run("cpu=2"), "8-9", "node 0 has no memory");
}

#[test]
fn there_is_no_limit_on_numa_nodes() {
    let hardware =
        Hardware { sockets: 16, nodes: 8, cores: 2, node_memory: gib(1), ..Hardware::default() };
    let changes = json!({"topologyPolicy": "restricted", "memoryPolicy": "Static"});
    let mut node = Node::new(hardware.build(), settings(changes));
    assert_eq!(node.run("cpu=32,memory=8Gi"), "32-63", "the first socket with no reserved CPU");
    let grants = node.start(&command("large", "cpu=250,memory=70Gi")).unwrap();
    assert_eq!(grants["c0"].mems.len(), 70);
}

#[test]
fn a_machine_that_tells_nothing_is_no_error() {
    let nothing = Native::new(&Machine::default(), &settings(json!({})));
    assert!(nothing.plan(&command("pod", "cpu=1")).is_err());

    let bare: Vec<_> = (0..3).map(|cpu| json!({"cpu": cpu, "online": true})).collect();
    let machine = serde_json::from_value(json!({"cpus": bare, "memoryBytes": gib(4)})).unwrap();
    let changes = json!({"topologyPolicy": "single-numa-node", "memoryPolicy": "Static"});
    let grants =
        Node::new(machine, settings(changes)).start(&command("pod", "cpu=2,memory=1Gi")).unwrap();
    assert_eq!((&grants["c0"].cpus, grants["c0"].mems.len()), (&cpus("1-2"), 0));
}
