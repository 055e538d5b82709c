use cpuherd_engine::Refusal;
use cpuherd_model::{CpuSet, TopologyScope};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;

use super::*;

/// A node with some CPUs offline or none, under settings that the kubelet starts with.
fn node() -> impl Strategy<Value = (Machine, Settings)> {
    let shape = (1..3_u32, 1..3_u32, 2..5_u32, select(&[1, 2, 4][..]));
    let offline = prop::collection::vec(1..24_usize, 0..3);
    let options = (
        subsequence(vec!["full-pcpus-only", "strict-cpu-reservation"], 0..=2),
        select(
            &[
                "",
                "distribute-cpus-across-numa",
                "prefer-align-cpus-by-uncorecache",
                "align-by-socket",
            ][..],
        ),
    );
    let policy = select(
        &[
            TopologyPolicy::None,
            TopologyPolicy::BestEffort,
            TopologyPolicy::Restricted,
            TopologyPolicy::SingleNumaNode,
        ][..],
    );
    (shape, offline, options, policy, any::<[bool; 2]>()).prop_map(
        |(
            (sockets, nodes, cores, threads),
            offline,
            (mut options, other),
            policy,
            [by_pod, memory],
        )| {
            let mut machine = machine(sockets, sockets * nodes, cores, threads);
            for cpu in machine.cpus.iter_mut().enumerate().filter(|(at, _)| offline.contains(at)) {
                cpu.1.online = false;
            }
            if other != "align-by-socket" || policy != TopologyPolicy::SingleNumaNode {
                options.push(other);
            }
            let mut settings = settings("0", &options, policy);
            if by_pod {
                settings.topology_scope = TopologyScope::Pod;
            }
            (machine, if memory { with_static_memory(settings) } else { settings })
        },
    )
}

fn pods() -> impl Strategy<Value = Vec<Pod>> {
    let container =
        || (1..9_u32, 1..7_u32).prop_map(|(cpus, gi)| format!("cpu={cpus},memory={gi}Gi"));
    let one = (select(&["", "init ", "sidecar "][..]), prop::option::of(container()), container());
    let text = one.prop_map(|(role, first, app)| match first {
        Some(first) => format!("{role}{first}; {app}"),
        None => app,
    });
    prop::collection::vec(text, 1..10).prop_map(|texts| {
        texts.iter().enumerate().map(|(at, text)| pod(&format!("p{at}"), text)).collect()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, ..Default::default() })]

    #[test]
    fn a_cpu_is_misplaced_only_with_a_warning((machine, settings) in node(), pods in pods()) {
        let mut kubelet = Kubelet::new(&machine, &settings);
        for pod in pods {
            let mut free = &kubelet.shared_cpus() - &kubelet.reserved_cpus();
            let Ok(Admission { grants, warnings }) = kubelet.admit(&pod) else { continue };
            for container in &pod.containers {
                let cpus = &grants[&container.name].cpus;
                let sound = cpus.is_subset(&free) && Some(cpus.len()) == container.resources.requests.cpu().whole();
                let warned = warnings.iter().any(|text| text.contains("of one size") && text.contains(&container.name));
                prop_assert_ne!(sound, warned, "{:?} {:?}", grants, warnings);
                if container.role.stays() {
                    free -= cpus;
                } else {
                    free |= &(cpus - &kubelet.reserved_cpus());
                }
            }
        }
    }

    #[test]
    fn every_cpu_returns_to_the_pool((machine, settings) in node(), pods in pods()) {
        let mut kubelet = Kubelet::new(&machine, &settings);
        let unreserved = |kubelet: &Kubelet| -> CpuSet { &kubelet.shared_cpus() - &kubelet.reserved_cpus() };
        let at_first = unreserved(&kubelet);
        for pod in &pods {
            drop(kubelet.admit(pod));
        }
        for pod in &pods {
            kubelet.release(&pod.key());
        }
        prop_assert_eq!(unreserved(&kubelet), at_first);
    }

    #[test]
    fn the_largest_that_fits_does_fit((machine, settings) in node(), pods in pods()) {
        let mut kubelet = Kubelet::new(&machine, &settings);
        for refused in pods {
            let Err(Refusal { explanation: Some(explanation), .. }) = kubelet.admit(&refused) else { continue };
            let Some(largest) = explanation.largest else { continue };
            let asked = format!("cpu={},memory={}", largest.exclusive_cpus, largest.memory.memory().0);
            let answer = admit(&mut kubelet, &refused.name, &asked);
            prop_assert!(!answer.contains("Error") && !answer.starts_with("OutOf"), "{}: {}", asked, answer);
        }
    }

    #[test]
    fn no_more_cpus_fit_than_the_largest((machine, settings) in node(), pods in pods()) {
        let settings = Settings { memory_policy: MemoryPolicy::None, ..settings };
        let mut kubelet = Kubelet::new(&machine, &settings);
        for pod in &pods {
            drop(kubelet.admit(pod));
        }
        let explanation = kubelet.admit(&pod("huge", "cpu=1,memory=1Ei")).unwrap_err().explanation.unwrap();
        let most = explanation.largest.map_or(0, |largest| largest.exclusive_cpus);
        for cpus in most + 1..=machine.cpus.len() {
            prop_assert!(kubelet.admit(&pod("more", &format!("cpu={cpus}"))).is_err(), "{} > {}", cpus, most);
        }
    }
}
