//! The promises, on generated machines, while pods, CPUs and settings come and go.

use cpuherd_engine::{Grants, Native, Placement, RequestSize, exclusive_cpus};
use cpuherd_fixtures::{self as fixtures, Rng, any_of, guaranteed, one_in};
use cpuherd_model::{CpuPolicy, CpuSet, MemoryPolicy, Pod, Quantity, Resource, ResourceList, Role};

use crate::referee::{Referee, booked, capacity};
use crate::{Node, seeds};

fn generated(rng: &mut Rng) -> Node {
    let most_cpus = any_of(rng, &[1, 2, 4, 8, 16, 32, 64, 256]);
    let machine = fixtures::machine(rng, most_cpus);
    let settings = fixtures::settings(rng, &machine);
    Node::new(machine, settings)
}

fn union(grants: &Grants) -> CpuSet {
    grants.values().map(|grant| &grant.cpus).collect()
}

fn check_promises(node: &Node, native: &Native, seed: u64) {
    let Node { machine, settings, reserved, running } = node;
    let mut free = &machine.usable_cpus() - reserved;
    for (pod, grants) in running {
        let mut left = free.clone();
        for container in &pod.containers {
            let Some(grant) = grants.get(&container.name) else { continue };
            assert!(grant.cpus.is_subset(&left), "seed {seed}: one owner: {node:?}");
            if container.role.stays() {
                left -= &grant.cpus;
            }
            let entitled = exclusive_cpus(pod, container, settings);
            assert!(
                [0, entitled].contains(&grant.cpus.len()),
                "seed {seed}: all or none: {node:?}"
            );
            assert!(grant.mems.is_subset(&machine.memory_nodes()), "seed {seed}: {node:?}");
            assert!(grant.mems.is_empty() || settings.memory_policy == MemoryPolicy::Static);
            assert!(grant.booked.keys().all(|&id| grant.mems.contains(id)), "seed {seed}");
            let booked: Quantity =
                grant.booked.values().map(|on| on.amount(&Resource::Memory)).sum();
            let asked = container.resources.requests.amount(&Resource::Memory);
            assert!(grant.mems.is_empty() || booked == asked, "seed {seed}: {node:?}");
        }
        free -= &union(grants);
    }
    let (pool, unowned) = (native.shared_cpus(), &free | reserved);
    let isolated = machine.cpus_where(|cpu| cpu.isolated);
    assert!(!pool.is_empty() && pool.is_subset(&unowned), "seed {seed}: the pool: {node:?}");
    assert!(pool.is_disjoint(&isolated) || unowned.is_subset(&isolated), "seed {seed}: {node:?}");
    assert!((&free - &isolated).is_subset(&pool), "seed {seed}: a CPU went missing: {node:?}");
}

/// No pin moves unless it has become illegal, or the shared pool would have had nothing.
fn check_pins_are_kept(before: &[(Pod, Grants)], node: &Node, seed: u64) {
    let allowed = &node.machine.usable_cpus() - &node.settings.reserved_cpus;
    let held: Vec<_> = before.iter().map(|(_, grants)| &union(grants) & &allowed).collect();
    let pool_was_empty = node.machine.usable_cpus().is_subset(&held.iter().collect());
    if node.settings.cpu_policy == CpuPolicy::None || pool_was_empty {
        return;
    }
    for ((_, old), (_, new)) in before.iter().zip(&node.running) {
        assert!(old.keys().eq(new.keys()), "seed {seed}");
        for (old, new) in old.values().zip(new.values()) {
            let is_degraded = !new.is_exclusive() && !old.cpus.is_subset(&allowed);
            let kept = &old.cpus & &allowed;
            assert!(is_degraded || kept.is_subset(&new.cpus), "seed {seed}: {old:?} to {new:?}");
        }
    }
}

fn resize(rng: &mut Rng, node: &mut Node, native: &Native, at: usize, seed: u64) {
    let (old, had) = &node.running[at];
    let unchanged = native.resize((old, had), old).unwrap_or_else(|no| panic!("seed {seed}: {no}"));
    assert_eq!(&unchanged.grants, had, "seed {seed}: {node:?}");

    let new = fixtures::resized(rng, old, &node.machine);
    let Ok(admission) = native.resize((old, had), &new) else { return };
    assert!(had.keys().eq(admission.grants.keys()), "seed {seed}");
    for (old, new) in had.values().zip(admission.grants.values()) {
        assert!(old.cpus.is_subset(&new.cpus) || new.cpus.is_subset(&old.cpus), "seed {seed}");
    }
    node.running[at] = (new, admission.grants);
}

#[test]
fn the_promises_hold_through_churn_hotplug_and_new_settings() {
    for seed in seeds(300) {
        let rng = &mut Rng::with_seed(seed);
        let mut node = generated(rng);
        let mut native = node.settle();
        for step in 0..40 {
            let someone = rng.choice(0..node.running.len());
            match (rng.u32(..12), someone) {
                (0 | 1, _) => fixtures::hotplug(rng, &mut node.machine),
                (2, _) => node.settings = fixtures::settings(rng, &node.machine),
                (3 | 4, Some(at)) => drop(node.running.remove(at)),
                (5, Some(at)) => node.finish_init_containers(at),
                (6, Some(at)) => resize(rng, &mut node, &native, at, seed),
                _ => drop(node.start(&fixtures::pod(rng, &format!("p{step}"), &node.machine))),
            }
            let before = node.running.clone();
            native = node.settle();
            check_promises(&node, &native, seed);
            check_pins_are_kept(&before, &node, seed);

            let mut again = node.clone();
            again.settle();
            assert_eq!(
                (again.reserved, &again.running),
                (node.reserved.clone(), &node.running),
                "seed {seed}: {node:?}"
            );
        }
    }
}

#[test]
fn admissions_are_legal_and_the_running_totals_agree_with_a_rebuild() {
    for seed in seeds(300) {
        let rng = &mut Rng::with_seed(seed);
        let mut node = generated(rng);
        let mut native = node.settle();
        for step in 0..30 {
            let mut pod = fixtures::pod(rng, &format!("p{step}"), &node.machine);
            pod.hints.near &= &node.machine.nodes_of(&node.machine.usable_cpus());
            let (pool, rebuilt) = (native.shared_cpus(), node.settle().plan(&pod));
            let verdict = native.admit(&pod);
            assert_eq!(verdict, rebuilt, "seed {seed}");
            if let Ok(admission) = verdict {
                let legal = || Referee::new(&node, pool, &pod).allows(&admission.grants);
                assert!(
                    node.machine.numa.len() > 6 || legal(),
                    "seed {seed}: {admission:?}\n{node:?}"
                );
                node.running.push((pod, admission.grants));
                node.finish_init_containers(node.running.len() - 1);
            }
            check_promises(&node, &native, seed);
            for numa in &node.machine.numa {
                let (id, kind) = (Some(numa.id), &Resource::Memory);
                assert!(booked(&node, id, kind) <= capacity(&node, id, kind), "seed {seed}");
            }
            if !node.running.is_empty() && one_in(rng, 3) {
                native.release(&node.running.remove(rng.usize(..node.running.len())).0.key());
            }
        }
    }
}

#[test]
fn the_largest_request_in_a_refusal_is_admitted_and_no_larger_one_is() {
    let mut checked = 0;
    for seed in seeds(300) {
        let rng = &mut Rng::with_seed(seed);
        let Node { machine, settings, .. } = generated(rng);
        let mut native = Native::new(&machine, &settings);
        for step in 0..12 {
            let pod = fixtures::pod(rng, &format!("p{step}"), &machine);
            let Err(refusal) = native.admit(&pod) else { continue };
            let Some(RequestSize { exclusive_cpus: most @ 1.., memory }) =
                refusal.explanation.unwrap().largest
            else {
                continue;
            };
            let fits = |cpus: usize| {
                let mut limits: ResourceList = memory.clone();
                limits.set(Resource::Cpu, Quantity::whole(cpus as u64));
                let instead = guaranteed("instead", [(Role::App, limits)]);
                native.plan(&Pod { hints: pod.hints.clone(), ..instead }).is_ok()
            };
            assert!(fits(most), "seed {seed}: {most} CPUs and {memory:?}");
            for more in most + 1..=machine.cpus.len().min(most + 16) {
                assert!(!fits(more), "seed {seed}: {more} CPUs fit, not just {most}");
            }
            checked += 1;
        }
    }
    assert!(checked > 200, "{checked}");
}
