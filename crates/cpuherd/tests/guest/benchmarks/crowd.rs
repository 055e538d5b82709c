//! How much longer a pinned start waits for cpuherd among 100 shared containers than among 5.

use super::{Row, SETUP, median};
use crate::kubernetes::rig::cri::{Class, Sandbox};
use crate::kubernetes::rig::{Container, Kind, Node, all_cpus, daemon, pool};

const STARTS: usize = 9;

pub fn run() -> Vec<Row> {
    let node = Node::new(SETUP, Kind::Runtime);
    let (mut pods, mut shared, mut classes) =
        (Vec::new(), Vec::new(), Class::SHARED.iter().cycle());

    let [few, many] = [(5, 1), (100, 5)].map(|(total, in_a_pod)| {
        while shared.len() < total {
            let (name, class) = classes.next().unwrap();
            let pod = Sandbox::new(&node, &format!("{name}-{}", pods.len()), *class);
            shared.extend((0..in_a_pod).map(|number| pod.run(&format!("c{number}"))));
            pods.push(pod);
        }
        let delays: Vec<_> = (0..STARTS).map(|_| delay(&node, &shared) * 1e3).collect();
        println!("{total:3} shared containers in {:2} pods: {delays:.0?} ms", pods.len());
        median(delays)
    });
    std::mem::forget(pods);
    let (work, peer) = ("pinned pod's start among 100", "among 5");
    vec![Row { work, peer, unit: "ms", ours: many, theirs: few, limit: Some(2.0) }]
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
