//! A pod's spec that arrives after its first container.

use cpuherd_engine::ClusterPod;
use cpuherd_engine::kubernetes::{CurrentMode, PodEvent, PodInfo};
use cpuherd_model::{MemoryPolicy, Role};

use super::alignment::strict;
use super::{Node, pod};
use crate::two_nodes;

/// The container `c0`, with the spec of a pod that has a GPU and huge pages in it.
fn with_spec(cpus: u32) -> PodInfo {
    let first = "cpu=2,memory=1Gi,example.com/gpu=1,hugepages-2Mi=8Mi";
    let spec = crate::pod(&[(Role::Sidecar, first), (Role::App, "cpu=1,memory=1Gi")]);
    PodInfo { spec: Some(spec), ..pod("a", "", &format!("c0={cpus}"), &[]) }
}

fn entry(node: &Node) -> &ClusterPod {
    node.ledger.pod(&"a".into()).unwrap()
}

#[test]
fn it_is_merged_by_whatever_comes_next_and_the_pin_stays() {
    let next = PodInfo { spec: with_spec(2).spec, ..pod("a", "", "c1=1", &[]) };
    let synchronize = |pod| PodEvent::Synchronize {
        current_mode: CurrentMode::Enforce,
        why_not: None,
        label: None,
        pods: Some(vec![pod]),
    };
    let cases = [
        ("a census", 2, synchronize(with_spec(2))),
        ("a census after a resize that the spec lacks", 3, synchronize(with_spec(3))),
        ("the next container", 2, PodEvent::Starting(next)),
        ("a resize", 2, PodEvent::Resizing(with_spec(2))),
    ];
    for (why, cpus, pod_event) in cases {
        let (mut node, first) = (Node::new(two_nodes()), pod("a", "", &format!("c0={cpus}"), &[]));
        let held = node.start(&first).unwrap();
        node.finds(&first, &held);
        node.handle_pod_event(&pod_event).unwrap();
        let container = entry(&node).request.container("c0").unwrap();
        let expected = format!("cpu={cpus},memory=1Gi,example.com/gpu=1,hugepages-2Mi=8Mi");
        assert_eq!(container.resources.limits, expected.parse().unwrap(), "{why}");
        assert_eq!((container.role, node.cpus_of("a", "c0")), (Role::Sidecar, held), "{why}");
    }
}

#[test]
fn with_it_a_crashed_container_keeps_its_claim() {
    let mut node = Node::new(two_nodes());
    let held = node.start(&pod("a", "", "c0=2", &[])).unwrap();
    node.stop("a", "c0");
    node.start(&PodInfo { spec: with_spec(2).spec, ..pod("a", "", "c1=1", &[]) }).unwrap();
    assert_eq!(node.cpus_of("a", "c0"), held);
}

#[test]
fn a_container_that_it_shows_to_be_away_from_its_huge_pages_goes_there_at_its_next_start() {
    let mut node = strict(MemoryPolicy::Static);
    node.start(&pod("a", "", "c0=2", &[])).unwrap();
    assert_eq!(node.nodes_of("a", "c0"), ["0", "0"]);
    node.stop("a", "c0");
    node.start(&with_spec(2)).unwrap();
    assert_eq!(node.nodes_of("a", "c0"), ["1", "1"]);
}
