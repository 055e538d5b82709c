//! Carries out a list of steps. One that fails holds up only those that depend on it.

use cpuherd_engine::cgroup::{Action, Knob, Layout, Step, Value};
use cpuherd_model::Bytes;

use crate::{Fault, Host};

/// Why a step has not been taken.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum NotTaken {
    Failed(Fault),
    /// It is backing off, or waits for another step.
    Waiting,
}

/// Returns, for each step, what kept it from being taken. `is_due` says which to try.
pub(crate) fn apply(
    host: &mut impl Host,
    steps: &[Step],
    is_due: impl Fn(&Step) -> bool,
) -> Vec<Option<NotTaken>> {
    let mut not_taken = Vec::<&Step>::new();
    let mut obstacles = Vec::with_capacity(steps.len());
    for (at, step) in steps.iter().enumerate() {
        let obstacle = if !is_due(step) || not_taken.iter().any(|earlier| depends_on(step, earlier))
        {
            Some(NotTaken::Waiting)
        } else {
            let units = starting_together(&steps[at..]).filter(|units| units.iter().all(&is_due));
            let units = units.filter(|_| at == 0 || starting_together(&steps[at - 1..]).is_none());
            let is_ready = match units {
                Some(units) => host.start_together(units),
                None => would_kill(host, step),
            };
            is_ready.and_then(|()| host.apply(step)).err().map(NotTaken::Failed)
        };
        not_taken.extend(obstacle.is_some().then_some(step));
        obstacles.push(obstacle);
    }
    obstacles
}

/// The first steps, if they start nested slices and then a scope in the innermost.
fn starting_together(steps: &[Step]) -> Option<&[Step]> {
    let starts_a_slice =
        |step: &&Step| step.by_systemd && matches!(step.action, Action::Create { first: None, .. });
    let count = steps.iter().take_while(starts_a_slice).count();
    let (slices, scope) = (&steps[..count], steps.get(count)?);
    let are_nested = matches!(scope.action, Action::Create { first: Some(_), .. })
        && slices.iter().all(|slice| scope.cgroup.is_within(&slice.cgroup));
    (count > 0 && are_nested).then(|| &steps[..=count])
}

/// Whether the kernel would refuse `step`, or a promise would break, without `earlier`.
fn depends_on(step: &Step, earlier: &Step) -> bool {
    let is_below = step.cgroup.is_within(&earlier.cgroup);
    let is_above = earlier.cgroup.is_within(&step.cgroup);
    let are_siblings =
        step.cgroup != earlier.cgroup && step.cgroup.parent() == earlier.cgroup.parent();
    match (&earlier.action, &step.action) {
        (Action::Set { knob, .. }, action) if knob.is_of_partitions() => match action {
            Action::Set { knob: Knob::Cpus, .. } => {
                let name = earlier.cgroup.name();
                let is_partition = name == Layout::IDLE || Layout::container_in(name).is_some();
                is_partition && (are_siblings || is_below)
            }
            Action::Set { knob, .. } => knob.is_of_partitions(),
            Action::Remove => is_above,
            // Masks may be what holds until the partition does, or what the partition is in the way of.
            Action::Isolate(change) => !change.confines_a_process(),
            _ => false,
        },
        (Action::Set { knob: Knob::Cpus, .. }, _) if step.builds_a_partition() => {
            are_siblings || step.cgroup == earlier.cgroup
        }
        (Action::Create { .. }, _)
        | (Action::EnableControllers(_), Action::Set { .. } | Action::EnableControllers(_))
        | (Action::Set { knob: Knob::Cpus | Knob::Mems, .. }, Action::Attach(_)) => is_below,
        (Action::Remove, Action::Remove | Action::Set { knob: Knob::Cpus | Knob::Mems, .. }) => {
            is_above
        }
        (Action::Attach(_), Action::EnableControllers(_)) => {
            earlier.cgroup.parent().as_ref() == Some(&step.cgroup)
        }
        (Action::Attach(_), Action::Remove)
        | (Action::DisableControllers(_), Action::Attach(_)) => true,
        (Action::Set { knob: first, .. }, Action::Set { knob, to, .. }) => match (first, knob) {
            (Knob::Cpus, Knob::Cpus) => {
                // Nobody takes a CPU that its holder has not left. A new cpuset runs nothing.
                let (stuck, takes) = (earlier.vacates(), step.takes());
                let is_new = step.vacates().is_empty() && Some(&takes) == to.cpus();
                (!is_new && !takes.is_disjoint(&stuck))
                    || (is_above && !step.vacates().is_disjoint(&stuck))
                    || (is_below && !takes.is_disjoint(&earlier.takes()))
            }
            (Knob::Mems, Knob::Mems) | (Knob::Quota, Knob::Quota) => is_above || is_below,
            (Knob::Memory, Knob::Swap) | (Knob::Swap, Knob::Memory) => is_above && is_below,
            _ => false,
        },
        _ => false,
    }
}

/// A memory limit below what is in use kills on v2, and is refused on v1. It waits instead.
fn would_kill(host: &impl Host, step: &Step) -> Result<(), Fault> {
    match &step.action {
        Action::Set { knob: Knob::Memory, from, to: to @ Value::Number(limit) }
            if to.is_below(from) =>
        {
            let in_use = host.memory_in_use(&step.cgroup)?;
            if in_use.0 <= *limit {
                return Ok(());
            }
            let file = host.locate(&step.cgroup, Some(Knob::Memory));
            Err(Fault::new(format_args!(
                "cannot lower {file} to {} while {in_use} is in use",
                Bytes(*limit)
            ))
            .with_remedy("The limit takes effect once enough memory is freed."))
        }
        _ => Ok(()),
    }
}

/// A step in words.
pub(crate) fn describe(host: &impl Host, step: &Step) -> String {
    let folder = || host.locate(&step.cgroup, None);
    let names = |controllers: &cpuherd_engine::cgroup::Controllers| {
        controllers.iter().map(|controller| controller.name()).collect::<Vec<_>>().join(", ")
    };
    match &step.action {
        Action::Create { values, .. } => {
            let version = host.platform().version;
            let values =
                values.iter().map(|(knob, value)| format!("{}={value}", knob.file(version)));
            let values = values.collect::<Vec<_>>().join(", ");
            format!("create {}{}{values}", folder(), if values.is_empty() { "" } else { " with " })
        }
        Action::Isolate(change) => crate::isolation::describe(host, &step.cgroup, change),
        Action::Remove => format!("remove {}", folder()),
        Action::EnableControllers(controllers) => {
            format!("enable {} in {}", names(controllers), folder())
        }
        Action::DisableControllers(controllers) => {
            format!("disable {} in {}", names(controllers), folder())
        }
        Action::Attach(pids) if pids.len() == 1 => format!("move a process to {}", folder()),
        Action::Attach(pids) => format!("move {} processes to {}", pids.len(), folder()),
        Action::Set { knob, to, .. } => {
            format!("set {} to {to}", host.locate(&step.cgroup, Some(*knob)))
        }
    }
}
