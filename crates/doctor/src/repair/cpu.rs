//! The CPU checkpoint that keeps every pin which is still legal.

use std::collections::BTreeMap;
use std::fmt::Display;

use cpuherd_engine::kubernetes::Kubernetes;
use cpuherd_kubelet::checkpoint::{CpuState, Owner};
use cpuherd_model::{CpuSet, Machine, QosClass};

use super::{Move, Rewrite};
use crate::case::Case;
use crate::containers::{Container, recorded};
use crate::node::StateFiles;
use crate::plugin::Pin;

type Pins = BTreeMap<Owner, CpuSet>;

pub(super) fn rewrite(case: &Case) -> Option<Rewrite> {
    if case.cpu_file.as_ref().is_some_and(|file| file.has_pod_entries) {
        return None;
    }
    let mut state = CpuState { policy: case.cpu_policy_name()?.to_owned(), ..CpuState::default() };
    let mut rewrite = Rewrite::default();
    if case.is_static() {
        let online = case.machine_for_cpus()?.usable_cpus();
        let strict = case.settings.cpu_options.strict_cpu_reservation;
        let poolable = if strict { &online - &case.reserved } else { online.clone() };
        state.pins = held(case, &mut rewrite);
        drop_illegal(case, &online, &poolable, &mut state.pins, &mut rewrite);
        seat_init_containers(case, &mut state.pins);
        state.shared = &poolable - &state.pinned();
        foresee_admission(case, &state, &mut rewrite);
        mind_cpuherd(case, &mut rewrite);
    } else if case.node.cpuherd_takes_over() {
        rewrite.notes.push("Containers keep their cpusets, for cpuherd to take over.".to_owned());
    } else {
        rewrite.moves.extend(case.pins().iter().map(|(who, cpus)| unpinned(who, cpus)));
    }
    rewrite.text = state.write(case.version);
    Some(rewrite)
}

pub(super) fn unpinned(who: impl Display, cpus: &CpuSet) -> Move {
    Move::new(who, format_args!("it loses {cpus:#} under the policy none"))
}

/// What the file says, corrected by what runs.
fn held(case: &Case, rewrite: &mut Rewrite) -> Pins {
    let file = case.cpu_file.as_ref();
    let is_intact = file.is_some_and(cpuherd_kubelet::checkpoint::Checkpoint::is_intact);
    let by_id = CpuState::is_keyed_by_id(case.version);
    let mut pins = file.map(|file| file.state.pins.clone()).unwrap_or_default();
    if !case.was_static() {
        pins.append(&mut handed_back(case, rewrite));
    }
    for one in case.containers() {
        let entry = pins.extract_if(.., |owner, _| one.is(owner)).last().map(|(_, cpus)| cpus);
        let entry = entry.filter(|cpus| is_intact || one.cpus().is_none_or(|live| live == cpus));
        let Some(cpus) = one.pin.clone().or(entry) else {
            continue;
        };
        match if by_id { Some(Owner::Id(one.id.to_owned())) } else { one.owner() } {
            Some(owner) => drop(pins.insert(owner, cpus)),
            // Its entry is there, though nothing links the two.
            None if pins
                .iter()
                .any(|(owner, held)| owner.pod_uid() == Some(&one.pod_uid) && *held == cpus) => {}
            None => rewrite
                .moves
                .push(Move::new(one, format_args!("it has {cpus:#}, but its name was not found"))),
        }
    }
    // What a pod that is gone once held may have been given to another since.
    pins.retain(|owner, cpus| {
        let mut others =
            case.containers().filter(|one| Some(one.pod_uid.as_str()) != owner.pod_uid());
        case.may_be_running(owner)
            || others.all(|one| one.pin.as_ref().is_none_or(|pin| pin.is_disjoint(cpus)))
    });
    for (owner, cpus) in pins.extract_if(.., |owner, _| owner.pod_uid().is_none() != by_id) {
        if case.may_be_running(&owner) {
            rewrite.moves.push(Move::new(
                owner,
                format_args!("its entry for {cpus:#} cannot be put in this kubelet's format"),
            ));
        }
    }
    if !is_intact && case.containers.is_none() {
        rewrite.notes.push(
            "With no cgroups to read, only the pins that the file still shows are kept.".to_owned(),
        );
    }
    pins.retain(|_, cpus| !cpus.is_empty());
    pins
}

/// The pins of cpuherd's that a kubelet can keep, those of stopped containers included.
fn handed_back(case: &Case, rewrite: &mut Rewrite) -> Pins {
    let mut pins = Pins::new();
    let all = case.node.machine.as_ref().map(Machine::usable_cpus);
    let is_enforcing = case.node.plugin().is_some_and(Kubernetes::is_enforcing);
    let is_still_on = |pin: &Pin| {
        let live =
            case.containers().find(|one| Some(one.id) == pin.running_as).and_then(Container::cpus);
        !is_enforcing
            && live.is_some_and(|cpus| pin.cpus.is_subset(cpus) && Some(cpus) != all.as_ref())
    };
    for pin in case.node.claims_on_cpuherd() {
        let is_in_use =
            pin.is_held && pin.running_as.is_some() && case.may_be_running(&pin.owner());
        match pin.obstacle() {
            None if pin.is_held => drop(pins.insert(pin.owner(), pin.cpus.clone())),
            Some(why) if is_in_use || is_still_on(&pin) => {
                let why = format!("cpuherd gave it {:#}, but {why}", pin.cpus);
                rewrite.moves.push(Move::new(pin.name(), why));
            }
            _ => {}
        }
    }
    pins
}

/// What else the ledger shows to be in the way of a static kubelet.
fn mind_cpuherd(case: &Case, rewrite: &mut Rewrite) {
    let Some(ledger) = case.node.ledger.as_ref().filter(|_| !case.was_static()) else { return };
    if case.node.pins_of_cpuherd().any(|pin| !pin.cpus.is_disjoint(&case.reserved)) {
        rewrite.notes.push(format!(
            "The kubelet reserves {:#}, and cpuherd reserved {1}. With reservedSystemCPUs: \"{1}\", \
             the reservation covers no pin.",
            case.reserved, ledger.reserved_cpus
        ));
    }
    for workload in ledger.workloads.iter().filter(|workload| workload.is_pinned()) {
        rewrite.notes.push(format!(
            "{} is no pod, so the kubelet will let pods use its {:#}.",
            workload.name(),
            workload.exclusive_cpus()
        ));
    }
}

fn drop_illegal(
    case: &Case,
    online: &CpuSet,
    poolable: &CpuSet,
    pins: &mut Pins,
    rewrite: &mut Rewrite,
) {
    let mut unpin = |owner: &Owner, cpus: &CpuSet, why: String| {
        if case.may_be_running(owner) {
            let why = format!("it has {cpus:#}, {why}, so the kubelet will give it others");
            rewrite.moves.push(Move::new(case.name_of(owner), why));
        }
    };
    for (owner, cpus) in pins.extract_if(.., |_, cpus| !cpus.is_subset(online)) {
        unpin(&owner, &cpus, format!("of which [{}] is offline", &cpus - online));
    }
    for (owner, cpus) in pins.extract_if(.., |_, cpus| !cpus.is_disjoint(&case.reserved)) {
        unpin(&owner, &cpus, format!("of which [{}] is now reserved", &cpus & &case.reserved));
    }
    while poolable.is_subset(&pins.values().collect()) {
        let least =
            pins.iter().min_by_key(|(owner, cpus)| (case.may_be_running(owner), cpus.len()));
        let Some((owner, cpus)) = least.map(|(owner, cpus)| (owner.clone(), cpus.clone())) else {
            break;
        };
        unpin(&owner, &cpus, "and none would be left to share".to_owned());
        pins.remove(&owner);
    }
}

/// The init containers that are due CPUs and have no entry, with how many.
///
/// The kubelet lists them among what it has actuated, and not among what it has allocated.
/// cpuherd's ledger has them where it had the pod's spec.
fn unseated(case: &Case, pins: &Pins) -> BTreeMap<Owner, usize> {
    let allocated = recorded(case.node, StateFiles::ALLOCATED);
    let is_guaranteed = |owner: &Owner| {
        case.containers().any(|one| {
            one.qos == QosClass::Guaranteed && Some(one.pod_uid.as_str()) == owner.pod_uid()
        })
    };
    let inits = recorded(case.node, StateFiles::ACTUATED).into_iter().filter(|(owner, _)| {
        !allocated.is_empty() && !allocated.contains_key(owner) && is_guaranteed(owner)
    });
    let inits = inits.filter_map(|(owner, of)| Some((owner, of.requests.cpu().whole()?)));
    let inits = inits.chain(case.node.inits_known_to_cpuherd());
    inits.filter(|(owner, _)| !pins.contains_key(owner)).collect()
}

/// On its start the kubelet finds CPUs even for an init container that has long finished, and
/// rejects the pod if there are none. Its pod's own CPUs cost nothing.
fn seat_init_containers(case: &Case, pins: &mut Pins) {
    for (init, count) in unseated(case, pins) {
        let roomy = pins
            .iter()
            .find(|(owner, cpus)| owner.pod_uid() == init.pod_uid() && cpus.len() >= count);
        if let Some(cpus) = roomy.map(|(_, cpus)| cpus.iter().take(count).collect()) {
            pins.insert(init, cpus);
        }
    }
}

/// Says what the kubelet will do about the running pods that have no entry.
fn foresee_admission(case: &Case, state: &CpuState, rewrite: &mut Rewrite) {
    let mut wanted = BTreeMap::<&str, usize>::new();
    for one in case.containers().filter(|one| one.qos == QosClass::Guaranteed && one.name.is_some())
    {
        let Some(count) =
            one.whole_cpus().filter(|_| !state.pins.keys().any(|owner| one.is(owner)))
        else {
            continue;
        };
        *wanted.entry(&one.pod_uid).or_default() += count;
        if !case.was_static() && one.pin.is_none() {
            rewrite.notes.push(format!(
                "The kubelet will pin {one}, which asks for {count} of the free CPUs."
            ));
        }
    }
    let inits = unseated(case, &state.pins);
    for (init, count) in &inits {
        let of_pod = wanted.entry(init.pod_uid().unwrap_or_default()).or_default();
        *of_pod = (*of_pod).max(*count);
    }
    let (needed, free) = (wanted.values().sum::<usize>(), (&state.shared - &case.reserved).len());
    if needed > free {
        let why = format!(
            "running pods need {needed} more exclusive CPUs and {free} are free, so the kubelet may reject it"
        );
        rewrite.moves.extend(wanted.keys().map(|uid| Move::new(case.pod_name(uid), &why)));
    }
}
