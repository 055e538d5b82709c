//! `lab/test --benchmark`: how much longer a pinned start waits for cpuherd among 100 shared
//! containers than among 5.

use std::process::ExitCode;

use super::rig::cri::{Class, Sandbox};
use super::rig::{Container, Kind, Node, all_cpus, daemon, pool};
use crate::harness::{Driver, Hierarchy, Setup, booted_hierarchy};

const STARTS: usize = 9;
const LIMIT: f64 = 2.0;

pub fn run() -> ExitCode {
    if booted_hierarchy() != Some(Hierarchy::V2) {
        eprintln!("this benchmark needs the guest: run lab/test --benchmark");
        return ExitCode::from(2);
    }
    let node =
        Node::new(Setup { hierarchy: Hierarchy::V2, driver: Driver::Systemd }, Kind::Runtime);
    let (mut pods, mut shared, mut classes) =
        (Vec::new(), Vec::new(), Class::SHARED.iter().cycle());

    let [few, many] = [(5, 1), (100, 5)].map(|(total, in_a_pod)| {
        while shared.len() < total {
            let (name, class) = classes.next().unwrap();
            let pod = Sandbox::new(&node, &format!("{name}-{}", pods.len()), *class);
            shared.extend((0..in_a_pod).map(|number| pod.run(&format!("c{number}"))));
            pods.push(pod);
        }
        let mut delays: Vec<_> = (0..STARTS).map(|_| delay(&node, &shared)).collect();
        delays.sort_by(f64::total_cmp);
        let median = delays[STARTS / 2];
        println!(
            "{total:3} shared containers in {:2} pods: {median:.3} s, of {delays:.3?}",
            pods.len()
        );
        median
    });
    // The guest is about to be thrown away, which is much quicker than ending them.
    std::mem::forget(pods);

    let ratio = many / few;
    println!("ratio of the medians: {ratio:.2} (limit {LIMIT})");
    if ratio <= LIMIT { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// The seconds that the runtime waits for cpuherd, from a new pod to its running container.
fn delay(node: &Node, shared: &[Container]) -> f64 {
    let waited = || daemon::metric("cpuherd_nri_seconds_sum");
    for container in shared {
        container.assert_on(&all_cpus());
    }
    let before = waited();
    let pod = Sandbox::new(node, "pinned", Class::Guaranteed(2000));
    let owner = pod.run("main");
    let delay = waited() - before;

    let rest = pool(&[&owner.assert_started_pinned(2)]);
    assert!(shared.iter().all(|container| container.cpus() == rest), "the pool did not shrink");
    assert!(delay > 0.0, "the daemon measured nothing");
    delay
}
