//! On small machines, every placement is tried: a pod is admitted if and only if one is legal.

use std::collections::{BTreeMap, BTreeSet};

use cpuherd_engine::{Placement, Rule};
use cpuherd_fixtures::{self as fixtures, Rng, one_in};
use cpuherd_model::CpuSet;

use crate::referee::{Mask, Referee};
use crate::{Node, seeds};

/// For every legal way to hand out CPUs, the nodes that each container's are on.
fn cpu_nodes(
    referee: &Referee,
    subsets: &[CpuSet],
    earlier: &mut Vec<CpuSet>,
    found: &mut BTreeSet<Vec<Mask>>,
) {
    let Some(&count) = referee.counts.get(earlier.len()) else {
        found.insert(earlier.iter().map(|cpus| referee.mask_of(cpus)).collect());
        return;
    };
    for cpus in subsets.iter().filter(|cpus| cpus.len() == count) {
        if referee.allows_cpus(earlier, cpus) {
            earlier.push(cpus.clone());
            cpu_nodes(referee, subsets, earlier, found);
            earlier.pop();
        }
    }
}

/// Whether adding nodes for memory to each container's `cpu_nodes` can be legal.
fn memory_can_follow(referee: &Referee, cpu_nodes: &[Mask], earlier: &mut Vec<Mask>) -> bool {
    let Some(&own) = cpu_nodes.get(earlier.len()) else { return true };
    let may_widen = referee.has_pinned_memory(earlier.len());
    referee.masks().rev().filter(|&mask| mask == own || (may_widen && mask & own == own)).any(
        |mask| {
            earlier.push(mask);
            let legal =
                referee.allows_nodes(earlier) && memory_can_follow(referee, cpu_nodes, earlier);
            earlier.pop();
            legal
        },
    )
}

fn has_a_legal_placement(referee: &Referee) -> bool {
    let subsets = referee.free.iter().fold(vec![CpuSet::new()], |without, cpu| {
        let with = without.iter().map(|subset| subset.iter().chain([cpu]).collect());
        with.chain(without.iter().cloned()).collect()
    });
    let mut found = BTreeSet::new();
    cpu_nodes(referee, &subsets, &mut Vec::new(), &mut found);
    found.iter().any(|nodes| memory_can_follow(referee, nodes, &mut Vec::new()))
}

#[test]
fn a_pod_is_refused_only_when_no_legal_placement_exists() {
    let mut verdicts = BTreeMap::<String, usize>::new();
    for seed in seeds(1000) {
        let rng = &mut Rng::with_seed(seed);
        let machine = fixtures::machine(rng, 12);
        if machine.numa.len() > 4 {
            continue;
        }
        let settings = fixtures::settings(rng, &machine);
        let mut node = Node::new(machine, settings);
        for step in 0..16 {
            let native = node.settle();
            let mut pod = fixtures::pod(rng, &format!("p{step}"), &node.machine);
            pod.hints.near &= &node.machine.nodes_of(&node.machine.usable_cpus());
            let referee = Referee::new(&node, native.shared_cpus(), &pod);
            let verdict = match native.plan(&pod) {
                Ok(admission) => {
                    let grants = admission.grants;
                    assert!(referee.allows(&grants), "seed {seed}: {grants:?}\n{pod:?}\n{node:?}");
                    node.running.push((pod, grants));
                    node.finish_init_containers(node.running.len() - 1);
                    "Admitted".to_owned()
                }
                Err(refusal) => {
                    let rule = refusal.explanation.as_ref().unwrap().rule;
                    let needless = rule != Rule::Allocatable && has_a_legal_placement(&referee);
                    assert!(!needless, "seed {seed}: {refusal}\n{pod:?}\n{node:?}");
                    format!("{rule:?}")
                }
            };
            *verdicts.entry(verdict).or_default() += 1;
            if !node.running.is_empty() && one_in(rng, 3) {
                node.running.swap_remove(rng.usize(..node.running.len()));
            }
        }
    }
    println!("{verdicts:?}");
    for rule in
        ["Admitted", "Topology", "WholeCores", "CoreType", "SharedPool", "NamedCpus", "Near"]
    {
        assert!(verdicts.get(rule) >= Some(&10), "too few cases of {rule}: {verdicts:?}");
    }
}

/// The test above would prove nothing if the enumeration never found a placement.
#[test]
fn the_enumeration_finds_a_placement_for_each_admitted_pod() {
    let mut admitted = 0;
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let machine = fixtures::machine(rng, 8);
        let mut pod = fixtures::pod(rng, "pod", &machine);
        pod.hints.near = cpuherd_model::NodeSet::new();
        let mut node = Node::new(machine.clone(), fixtures::settings(rng, &machine));
        let native = node.settle();
        if machine.numa.len() <= 4 && native.plan(&pod).is_ok() {
            assert!(
                has_a_legal_placement(&Referee::new(&node, native.shared_cpus(), &pod)),
                "seed {seed}"
            );
            admitted += 1;
        }
    }
    assert!(admitted > 100, "{admitted}");
}
