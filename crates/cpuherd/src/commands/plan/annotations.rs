//! Gives pods the wishes of their `cpuherd.io/` annotations, as the plugin does.

use std::collections::HashMap;

use cpuherd_engine::kubernetes::Annotations;
use cpuherd_engine::{Reason, Refusal};
use cpuherd_input::ManifestEvent;
use cpuherd_model::{Machine, Pod, Settings};

/// A pod that has such annotations.
pub struct Annotated {
    /// With its wishes.
    pub pod: Pod,
    /// Each annotation that has no effect, and why.
    pub ignored: Vec<String>,
    /// It asks for more than its requests allow.
    pub refusal: Option<Refusal>,
}

/// By the position of each event.
pub fn read(
    events: &[ManifestEvent],
    settings: &Settings,
    machine: &Machine,
) -> HashMap<usize, Annotated> {
    let annotated = events.iter().enumerate().filter(|(_, event)| !event.annotations.is_empty());
    annotated.map(|(at, event)| (at, of(event, settings, machine))).collect()
}

fn of(
    ManifestEvent { pod, annotations, .. }: &ManifestEvent,
    settings: &Settings,
    machine: &Machine,
) -> Annotated {
    let read =
        Annotations::parse(annotations, &pod.namespace, Some(pod), &settings.kubernetes, machine);
    let (mut hints, mut refusal) = (read.hints.clone(), None);
    for container in &pod.containers {
        match read.count(container) {
            Ok(count) => hints.counts.extend(count.map(|count| (container.name.clone(), count))),
            Err(why) => refusal = Some(Refusal::new(Reason::Unexpected, why)),
        }
    }
    Annotated { pod: Pod { hints, ..pod.clone() }, ignored: read.ignored, refusal }
}
