//! Why a container is pinned, or is not.

use cpuherd_engine::{Grant, Pinning};
use cpuherd_model::Role::{App, Init};
use cpuherd_model::{Pod, Requirements, Settings};

use crate::{command, cpus, pod};

#[test]
fn a_container_in_the_shared_pool_is_told_what_to_change() {
    let whole = pod(&[(App, "cpu=2,memory=1Gi")]);
    let pod_level = Requirements::exactly("cpu=2,memory=1Gi".parse().unwrap());
    let cases = [
        (whole.clone(), "degraded", "entitled to 2 exclusive CPUs"),
        (command("pod", "cpu=1"), "degraded", "entitled to 1 exclusive CPU and"),
        (pod(&[(App, "memory=1Gi")]), "no-cpu-request", "ask for a whole number"),
        (pod(&[(App, "cpu=1500m,memory=1Gi")]), "fractional-cpu", "ask for 2"),
        (pod(&[(App, "cpu=2")]), "not-guaranteed", "container c0 a memory limit"),
        (
            pod(&[(Init, ""), (App, "cpu=2,memory=1Gi")]),
            "not-guaranteed",
            "container c0 a cpu limit",
        ),
        (Pod { resources: pod_level, ..whole }, "pod-level-resources", "on its containers only"),
    ];
    for (pod, code, remedy) in cases {
        let last = pod.containers.last().unwrap();
        let why = Pinning::of(&pod, last, &Settings::default(), &Grant::default());
        assert_eq!(why.code(), code);
        assert!(why.to_string().contains(remedy), "{why}");
    }
}

#[test]
fn the_policy_comes_before_the_pod_and_a_pin_before_both() {
    let (pod, none) = (pod(&[(App, "cpu=1500m")]), Settings::kubelet_defaults());
    let why = |grant| Pinning::of(&pod, &pod.containers[0], &none, &grant);
    assert_eq!(why(Grant::default()), Pinning::PolicyNone);
    assert_eq!(why(Grant { cpus: cpus("1"), ..Grant::default() }), Pinning::Pinned);
}
