use super::*;

#[test]
fn too_many_nodes_stall_only_the_pods_that_are_searched_for() {
    let steps = [("cpu=2", "AdmissionStalled*2^64 sets of 64 NUMA nodes"), ("cpu=500m", "")];
    replay(&machine(2, 64, 8, 2), &settings("0", &[], TopologyPolicy::BestEffort), &steps);
    replay(&machine(2, 64, 8, 2), &settings("0", &[], TopologyPolicy::None), &[("cpu=2", "2-3")]);
}

#[test]
fn nodes_without_cpus_count_only_for_memory() {
    let mut machine = machine(34, 34, 2, 2);
    machine.cpus.truncate(8);
    let settings = settings("0", &[], TopologyPolicy::SingleNumaNode);
    replay(&machine, &settings, &[("cpu=4", "4-7")]);
    replay(&machine, &with_static_memory(settings), &[("cpu=4", "AdmissionStalled*")]);
}

#[test]
fn each_kind_of_memory_multiplies_the_merging() {
    let settings = with_static_memory(settings("0", &[], TopologyPolicy::Restricted));
    let cases = [
        ("cpu=2", "2-3@0"),
        ("cpu=2,hugepages-2Mi=2Mi", "2-3@0 ! *may take seconds to minutes"),
        ("cpu=2,hugepages-2Mi=2Mi,hugepages-1Gi=0", "AdmissionStalled*of 4 resources"),
    ];
    for step in cases {
        replay(&machine(2, 8, 2, 2), &settings, &[step]);
    }
}

#[test]
fn distributing_over_many_nodes_stalls() {
    let settings = settings("0", &["distribute-cpus-across-numa"], TopologyPolicy::None);
    let steps = [("cpu=4", "4-7"), ("cpu=121", "AdmissionStalled*distribute 121 CPUs")];
    replay(&machine(2, 64, 2, 2), &settings, &steps);
}

#[test]
fn distributing_whole_cores_can_loop_for_ever() {
    // Each node has seven free threads: four of them are its share, and three make one more core.
    let options = ["distribute-cpus-across-numa", "full-pcpus-only"];
    let settings = settings("0,8,16,24", &options, TopologyPolicy::None);
    replay(&machine(2, 4, 4, 2), &settings, &[("cpu=22", "AdmissionStalled*loops for ever")]);
}
