//! What happens to running workloads when the machine or the settings change.

use cpuherd_engine::{Grant, Placement};
use cpuherd_fixtures::{Hardware, gib};
use cpuherd_model::Role::{App, Init};
use cpuherd_model::{Cpu, NodeId};
use serde_json::json;

use crate::{Node, command, cpus, pod, settings, two_nodes};

fn node_with(pins: &[&str]) -> Node {
    let mut node = Node::new(two_nodes(), settings(json!({})));
    node.occupy(&pins.join(" "));
    node
}

fn first_grant(node: &mut Node) -> Grant {
    node.settle();
    node.running[0].1["c0"].clone()
}

#[test]
fn a_running_workload_is_not_judged_by_new_settings() {
    let mut node = node_with(&["3-12"]);
    node.settings = settings(json!({
        "topologyPolicy": "single-numa-node",
        "cpuOptions": {"full-pcpus-only": true},
        "systemReserved": {"cpu": "12"},
        "maxPods": 0,
    }));
    assert_eq!(node.pins(), ["3-12"]);
    assert_eq!(node.reserved, cpus("0-2,13-15"), "the reservation waits for the rest");
    node.running.clear();
    assert_eq!(node.settle().reserved_cpus().len(), 12);
}

#[test]
fn a_reservation_by_amount_stays_where_it_was() {
    let mut node = node_with(&[]);
    node.reserved = cpus("9");
    assert_eq!(node.settle().reserved_cpus(), cpus("9"));
    node.settings = settings(json!({"systemReserved": {"cpu": "2"}}));
    assert_eq!(node.settle().reserved_cpus(), cpus("8-9"));
}

#[test]
fn an_owner_that_loses_a_cpu_gets_the_nearest_free_one() {
    let cases: [(&str, &[&str], &str, &str); 3] = [
        ("its own core's other thread", &["10-12"], "10", "11-13"),
        ("its own node", &["10-11", "8-9,12-14"], "10", "11,15"),
        ("another node", &["10-11", "8-9,12-15"], "10", "1,11"),
    ];
    for (why, pins, lost, expected) in cases {
        let mut node = node_with(pins);
        node.set_online(lost, false);
        assert_eq!(node.pins()[0], expected, "{why}");
    }
}

#[test]
fn an_owner_stays_with_its_memory_when_the_lost_cpus_place_is_forgotten() {
    let mut node = node_with(&["12"]);
    node.settings = settings(json!({"memoryPolicy": "Static"}));
    node.settle();
    let lost = &mut node.machine.cpus[12];
    *lost = Cpu { core: None, socket: None, numa: None, l3: None, online: false, ..lost.clone() };
    let grant = first_grant(&mut node);
    assert_eq!(node.machine.nodes_of(&grant.cpus), grant.mems);
    assert_eq!(grant.mems.to_string(), "1");
}

#[test]
fn an_owner_is_degraded_until_there_is_room_and_moves_nobody() {
    let mut node = node_with(&["1-7", "8-15"]);
    node.set_online("3", false);
    assert_eq!(node.pins(), ["", "8-15"]);
    assert_eq!(node.settle().shared_cpus(), cpus("0-2,4-7"));
    node.set_online("3", true);
    assert_eq!(node.pins(), ["1-7", "8-15"]);
}

#[test]
fn the_latest_owner_gives_way_when_the_pool_would_be_empty() {
    let mut node = node_with(&["1-7", "8-15"]);
    node.set_online("0", false);
    assert_eq!(node.pins(), ["1-7", ""]);
}

#[test]
fn a_strict_reservation_yields_before_a_pin_does() {
    let mut node = node_with(&["1-15"]);
    node.settings.cpu_options.strict_cpu_reservation = true;
    assert_eq!(node.pins(), ["1-15"]);
    assert_eq!(node.settle().shared_cpus(), cpus("0"));
}

#[test]
fn newly_reserved_cpus_are_given_up() {
    let mut node = node_with(&["2-5"]);
    node.settings.reserved_cpus = cpus("2-3");
    assert_eq!(node.pins(), ["0-1,4-5"]);
}

#[test]
fn policy_none_unpins_and_static_pins_again() {
    let mut node = node_with(&["3-4", "5-12"]);
    node.settings = settings(json!({"cpuPolicy": "none"}));
    assert_eq!(node.pins(), ["", ""]);
    assert_eq!(node.settle().shared_cpus(), cpus("0-15"));
    node.settings = settings(json!({}));
    assert_eq!(node.pins(), ["2-3", "8-15"]);
}

#[test]
fn of_two_claims_on_a_cpu_the_earlier_wins() {
    let mut node = node_with(&["2-3", "4-5"]);
    node.running[1].1.get_mut("c0").unwrap().cpus = cpus("3-4");
    assert_eq!(node.pins(), ["2-3", "4-5"]);
}

#[test]
fn an_init_container_holds_its_cpus_until_it_has_finished() {
    let mut node = node_with(&[]);
    node.start(&pod(&[(Init, "cpu=4,memory=1Gi"), (App, "cpu=2,memory=1Gi")])).unwrap();
    assert_eq!(node.settle().shared_cpus(), cpus("0-1,6-15"));
    node.finish_init_containers(0);
    assert_eq!(node.settle().shared_cpus(), cpus("0-1,4-15"));
    assert_eq!(node.running[0].1.len(), 1);
}

#[test]
fn memory_follows_the_policy_and_the_nodes() {
    let mut node = Node::new(
        Hardware { sockets: 2, nodes: 2, ..Hardware::default() }.build(),
        settings(json!({})),
    );
    node.start(&command("pod", "cpu=8,memory=4Gi")).unwrap();
    let place = |node: &mut Node| {
        let Grant { mems, booked, .. } = first_grant(node);
        (mems.to_string(), booked.iter().map(|(&id, on)| (id, on.memory())).collect::<Vec<_>>())
    };
    let on = |id: u32| (id.to_string(), vec![(NodeId(id), gib(4))]);

    node.settings = settings(json!({"memoryPolicy": "Static"}));
    assert_eq!(place(&mut node), on(1), "beside its CPUs");

    let rebuilt = node.running[0].1.get_mut("c0").unwrap();
    (rebuilt.mems, rebuilt.booked) = ("3".parse().unwrap(), [].into());
    assert_eq!(place(&mut node), on(3), "where the cgroup says that it is");

    node.machine.bounds.nodes = "0,2".parse().ok();
    assert_eq!(place(&mut node), on(0), "on the nearest node that is left");

    node.settings = settings(json!({}));
    assert_eq!(place(&mut node), (String::new(), vec![]), "anywhere");
}
