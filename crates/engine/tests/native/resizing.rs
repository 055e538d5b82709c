//! Growing and shrinking what runs.

use cpuherd_engine::{Grant, Reason, Refusal};
use cpuherd_model::Resource;
use serde_json::{Value, json};

use crate::{Node, command, cpus, settings, two_nodes};

/// A command with 1Gi on `pinned`, beside another on CPUs 14-15.
fn running(changes: Value, pinned: &str) -> Node {
    let mut node = Node::new(two_nodes(), settings(changes));
    node.occupy(pinned);
    node.occupy("14-15");
    resize(&mut node, &format!("cpu={},memory=1Gi", cpus(pinned).len())).unwrap();
    node
}

fn resize(node: &mut Node, limits: &str) -> Result<Grant, Refusal> {
    let native = node.settle();
    let (old, grants) = &node.running[0];
    let new = command(&old.name, limits);
    let grants = native.resize((old, grants), &new)?.grants;
    node.running[0] = (new, grants.clone());
    Ok(grants["c0"].clone())
}

#[test]
fn a_workload_grows_and_shrinks_around_its_cpus() {
    let mut node = running(json!({}), "10");
    let steps = [
        ("into its core", "cpu=2", "10-11"),
        ("into its node", "cpu=6", "8-13"),
        ("beyond it", "cpu=8", "2-3,8-13"),
        ("back onto one node", "cpu=4", "8-11"),
        ("into the shared pool", "cpu=500m", ""),
        ("and out again", "cpu=7", "1-7"),
    ];
    for (why, limits, expected) in steps {
        assert_eq!(resize(&mut node, limits).unwrap().cpus, cpus(expected), "{why}");
    }
}

#[test]
fn growth_obeys_the_policies_and_moves_nothing() {
    let mut node = running(json!({"topologyPolicy": "single-numa-node"}), "8-9");
    let refusal = resize(&mut node, "cpu=7").unwrap_err();
    assert_eq!(refusal.reason, Reason::TopologyAffinity, "though node 0 has seven free");
    assert_eq!(refusal.explanation.unwrap().largest.unwrap().exclusive_cpus, 6);
    assert_eq!(resize(&mut node, "cpu=14").unwrap_err().reason, Reason::OutOf(Resource::Cpu));
}

#[test]
fn whole_cores_stay_whole_both_ways() {
    let mut node = running(json!({"cpuOptions": {"full-pcpus-only": true}}), "8-11");
    for limits in ["cpu=3", "cpu=5"] {
        assert_eq!(resize(&mut node, limits).unwrap_err().reason, Reason::SmtAlignment, "{limits}");
    }
    assert_eq!(resize(&mut node, "cpu=2").unwrap().cpus, cpus("8-9"));
}

#[test]
fn memory_grows_on_its_node_and_then_beyond_it_if_the_policy_allows() {
    for (policy, beyond) in [("best-effort", Some("0-1")), ("single-numa-node", None)] {
        let mut node = running(json!({"memoryPolicy": "Static", "topologyPolicy": policy}), "8-9");
        let mut mems = |limits| resize(&mut node, limits).ok().map(|grant| grant.mems.to_string());
        assert_eq!(mems("cpu=2,memory=16Gi").as_deref(), Some("1"));
        assert_eq!(mems("cpu=2,memory=17Gi").as_deref(), beyond, "{policy}");
    }
}

#[test]
fn a_workload_can_shrink_on_a_node_that_is_over_its_allocatable() {
    let mut node = running(json!({}), "8-13");
    node.settings = settings(json!({"systemReserved": {"cpu": "14"}, "maxPods": 0}));
    assert_eq!(resize(&mut node, "cpu=4,memory=2Gi").unwrap().cpus, cpus("8-11"));
}
