//! Placing around the CPUs that others have chosen.

use cpuherd_engine::{Admission, Native, Refusal, Rule};
use cpuherd_model::{CpuId, CpuSet, ForeignPin, Isolation, NodeId, PinSource, Pod, Settings};

use crate::{Node, command, cpus, seeds, two_nodes};

fn pin(owner: &str, cpus: CpuSet) -> ForeignPin {
    let host_wide = owner.starts_with("host");
    ForeignPin { cpus, owner: owner.to_owned(), source: PinSource::Cpuset, host_wide }
}

/// CPUs 0-15, of which 0 is reserved, with pins such as `a=2-3 host=0-7`.
fn node(pins: &str) -> Node {
    let mut machine = two_nodes();
    let pins = pins.split_whitespace().map(|pin| pin.split_once('=').unwrap());
    machine.foreign_pins.pins = pins.map(|(owner, list)| pin(owner, cpus(list))).collect();
    Node::new(machine, Settings { reserved_cpus: cpus("0"), ..Settings::default() })
}

fn isolated(count: usize, level: Isolation) -> Pod {
    let mut pod = command("job", &format!("cpu={count}"));
    pod.hints.isolation = Some(level);
    pod
}

fn plan(node: &mut Node, pod: &Pod) -> Result<(String, Vec<String>), Refusal> {
    let Admission { grants, warnings } = node.settle().plan(pod)?;
    Ok((grants["c0"].cpus.to_string(), warnings))
}

#[test]
fn cpus_are_taken_in_the_order_of_the_harm_that_it_does() {
    let cases = [
        ("nobody's", "a=2-3 b=4", 2, "6-7", None),
        ("those that the host's slices leave", "host=0-11", 2, "12-13", None),
        ("the host's, before a service's", "host=0-7 a=8-15", 2, "2-3", None),
        ("from the widest pin", "a=1-3 b=4-15", 2, "4-5", Some("b")),
        ("never the last", "a=1-7 b=8-15", 8, "2-3,10-15", Some("a")),
        ("all but the reserved CPU", "a=0-7 b=8 c=9-15", 7, "1-7", Some("a")),
    ];
    for (why, pins, count, expected, named) in cases {
        let (given, warnings) = plan(&mut node(pins), &isolated(count, Isolation::Host)).unwrap();
        assert_eq!(given, expected, "{why}");
        let start = named.map(|owner| format!("this takes CPUs from {owner} (cpuset"));
        assert_eq!(warnings.len(), start.iter().len(), "{why}: {warnings:?}");
        assert!(start.is_none_or(|start| warnings[0].starts_with(&start)), "{why}: {warnings:?}");
    }
}

#[test]
fn nohz_full_comes_first_but_not_before_a_devices_node() {
    let mut node = node("a=1-7");
    node.machine.foreign_pins.set_aside = cpus("6-7,12-15");
    let mut pod = isolated(2, Isolation::Host);
    assert_eq!(plan(&mut node, &pod).unwrap().0, "12-13");
    pod.hints.near = [NodeId(0)].into_iter().collect();
    assert_eq!(plan(&mut node, &pod).unwrap().0, "2-3");
}

#[test]
fn the_last_cpu_is_taken_only_by_name_or_by_force_and_its_owner_is_named() {
    let (mut node, mut pod) = (node("a=1-7 b=8-15"), isolated(14, Isolation::Host));
    let refusal = plan(&mut node, &pod).unwrap_err();
    assert!(refusal.message.contains("no CPU to b (cpuset 8-15)"), "{refusal}");
    let explanation = refusal.explanation.unwrap();
    assert_eq!(
        (explanation.rule, explanation.largest.unwrap().exclusive_cpus),
        (Rule::ForeignPins, 13)
    );

    node.machine.foreign_pins.is_forced = true;
    assert!(plan(&mut node, &pod).unwrap().1[0].starts_with("this leaves no CPU to b"));
    node.machine.foreign_pins.is_forced = false;
    pod.hints.cpus = cpus("2-15");
    assert!(plan(&mut node, &pod).unwrap().1[0].starts_with("this leaves no CPU to b"));

    let beside = plan(&mut node, &isolated(14, Isolation::Workloads)).unwrap().1;
    assert_eq!(beside, ["this shares CPUs with a (cpuset 1-7) and b (cpuset 8-15)"]);
}

#[test]
fn a_cpu_that_goes_offline_is_not_replaced_by_anothers_last() {
    let mut node = node("a=3");
    node.occupy("2 4-15");
    node.running[0].0.hints.isolation = Some(Isolation::Host);
    node.set_online("2", false);
    assert_eq!(node.pins()[0], "1");
    node.set_online("1", false);
    assert_eq!(node.pins()[0], "");
}

#[test]
fn nobody_is_left_without_a_cpu_and_the_largest_that_fits_does() {
    let (mut admitted, mut refused) = (0, 0);
    for seed in seeds(400) {
        let mut rng = cpuherd_fixtures::Rng::with_seed(seed);
        let mut node = node("");
        let random = |number| {
            let first = rng.u32(0..16);
            pin(&format!("p{number}"), (first..16).take(rng.usize(1..5)).map(CpuId).collect())
        };
        let pins: Vec<_> = (0..8).map(random).collect();
        node.machine.foreign_pins.pins.clone_from(&pins);
        for _ in 0..3 {
            let level = [Isolation::Host, Isolation::Full][rng.usize(..2)];
            match node.start(&isolated(rng.usize(1..7), level)) {
                Ok(_) => admitted += 1,
                Err(refusal) => {
                    let explanation = refusal.explanation.unwrap();
                    refused += usize::from(explanation.rule == Rule::ForeignPins);
                    let Some(largest) = explanation.largest else { continue };
                    node.start(&isolated(largest.exclusive_cpus, level)).unwrap();
                }
            }
            let native: Native = node.settle();
            let of_host = cpuherd_engine::Placement::shared_cpus(&native);
            assert!(pins.iter().all(|pin| !pin.cpus.is_disjoint(&of_host)), "seed {seed}");
        }
    }
    assert!(admitted > 400 && refused > 100, "{admitted} admitted, {refused} refused");
}
