use cpuherd_model::{Resource, TopologyScope};

use super::super::{NodeMemory, memory_table};
use super::*;

fn static_memory(policy: TopologyPolicy) -> Settings {
    with_static_memory(settings("0", &[], policy))
}

#[test]
fn huge_pages_and_the_reservation_come_off_a_nodes_memory() {
    let table = memory_table(&machine(2, 2, 2, 2), &static_memory(TopologyPolicy::None));
    let row = |total: u64, reserved: u64, allocatable: u64| NodeMemory {
        total: Bytes(total << 30),
        system_reserved: Bytes(reserved << 30),
        allocatable: Bytes(allocatable << 30),
    };
    assert_eq!(table[&NodeId(0)][&Resource::Memory], row(9, 1, 7));
    assert_eq!(table[&NodeId(1)][&Resource::Memory], row(9, 0, 8));
    assert_eq!(table[&NodeId(1)][&Resource::HugePages(Bytes(2 << 20))], row(1, 0, 1));
}

#[test]
fn a_fraction_of_a_byte_is_refused() {
    let steps = [("cpu=1,memory=1.1Gi", "UnexpectedAdmissionError*not a whole number of bytes")];
    let kubelet = replay(&machine(1, 1, 2, 2), &static_memory(TopologyPolicy::None), &steps);
    assert_eq!(kubelet.shared_cpus().len(), 4, "its CPU is given back");
}

#[test]
fn a_set_of_nodes_is_a_group_until_its_last_container_ends() {
    let steps = [("cpu=500m,memory=9Gi", "@0-1"), ("cpu=500m", "@0-1")];
    let mut kubelet = replay(&machine(2, 2, 2, 2), &static_memory(TopologyPolicy::None), &steps);
    kubelet.release(&pod("p0", "cpu=1").key());
    assert_eq!(admit(&mut kubelet, "p2", "cpu=500m"), "@0-1");
    for name in ["p1", "p2"] {
        kubelet.release(&pod(name, "cpu=1").key());
    }
    assert_eq!(admit(&mut kubelet, "p3", "cpu=500m"), "@0");
    assert!(admit(&mut kubelet, "p4", "cpu=500m,memory=9Gi").contains("no set of NUMA nodes"));
}

#[test]
fn restricted_wants_cpus_and_memory_on_the_very_same_nodes() {
    let steps = [
        ("cpu=6", "TopologyAffinityError*the CPUs fit on node 0-1 and the memory on node 0"),
        ("cpu=6,memory=9Gi", "2-7@0-1"),
    ];
    replay(&machine(2, 2, 2, 2), &static_memory(TopologyPolicy::Restricted), &steps);
}

#[test]
fn best_effort_can_put_a_single_node_inside_a_group() {
    let steps = [
        ("cpu=500m,hugepages-2Mi=2Gi", "@0-1"),
        ("cpu=4", "8-11@2"),
        // Memory alone would do with node 2, so the compromise is one node wide.
        ("cpu=1", "1@0 ! *on NUMA node 0 alone, inside the group 0-1"),
    ];
    replay(&machine(3, 3, 2, 2), &static_memory(TopologyPolicy::BestEffort), &steps);
}

#[test]
fn an_init_containers_memory_is_reused_and_freed_once() {
    let (machine, settings) = (machine(1, 1, 4, 2), static_memory(TopologyPolicy::SingleNumaNode));
    let steps = [
        ("init cpu=500m,memory=6Gi; cpu=500m,memory=2Gi; cpu=500m,memory=4Gi", "@0 @0 @0"),
        ("cpu=500m,memory=1025Mi", "UnexpectedAdmissionError*"),
        ("cpu=500m,memory=1Gi", "@0"),
    ];
    let mut kubelet = replay(&machine, &settings, &steps);
    kubelet.release(&pod("p0", "cpu=1").key());
    assert!(admit(&mut kubelet, "p3", "cpu=500m,memory=6145Mi").starts_with("Unexpected"));
    assert_eq!(admit(&mut kubelet, "p4", "cpu=500m,memory=6Gi"), "@0");
}

#[test]
fn the_pod_scope_overlooks_huge_pages_that_no_app_container_asks_for() {
    let settings = static_memory(TopologyPolicy::SingleNumaNode);
    let steps = [
        ("cpu=500m,hugepages-2Mi=1Gi", "@0"),
        ("sidecar cpu=500m,hugepages-2Mi=2Mi; cpu=500m", "UnexpectedAdmissionError*includes 0"),
        ("cpu=500m,hugepages-2Mi=2Mi", "@1"),
    ];
    replay(
        &machine(2, 2, 2, 2),
        &Settings { topology_scope: TopologyScope::Pod, ..settings },
        &steps,
    );
}

#[test]
fn an_init_containers_memory_comes_back_once_the_pod_runs() {
    let steps =
        [("init cpu=500m,memory=7Gi; cpu=500m,memory=1Gi", "@0 @0"), ("cpu=500m,memory=6Gi", "@0")];
    replay(&machine(2, 2, 2, 2), &static_memory(TopologyPolicy::None), &steps);
}
