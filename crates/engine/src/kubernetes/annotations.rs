//! What a pod asks for by annotation.

use std::collections::BTreeMap;

use cpuherd_model::{
    Container, CoreType, Isolation, KubernetesSettings, Machine, MilliCpu, PlacementHints, Pod,
    TopologyPolicy, counted,
};

use super::PodInfo;

pub const PREFIX: &str = KubernetesSettings::ANNOTATION_PREFIX;
const KEYS: &str = "exclusive, exclusive-cpus, whole-cores, core-type, numa or isolate";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Annotations {
    /// Whether whole-CPU requests are exclusive, whatever the pod's class.
    exclusive: Option<bool>,
    counts: BTreeMap<String, usize>,
    /// Those that hold for the whole pod.
    pub hints: PlacementHints,
    /// Each annotation that has no effect, and why.
    pub ignored: Vec<String>,
}

impl Annotations {
    pub fn read(pod: &PodInfo, settings: &KubernetesSettings, machine: &Machine) -> Self {
        Self::parse(&pod.annotations, &pod.namespace, pod.spec.as_ref(), settings, machine)
    }

    pub fn parse(
        annotations: &BTreeMap<String, String>,
        namespace: &str,
        spec: Option<&Pod>,
        settings: &KubernetesSettings,
        machine: &Machine,
    ) -> Self {
        let mut read = Self::default();
        for (key, value) in annotations {
            let Some(name) = key.strip_prefix(PREFIX) else { continue };
            let taken = if settings.allows_annotations_in(namespace) {
                read.take(name, value.trim(), machine)
            } else {
                Err(format!(
                    "namespace {namespace} may not use it; an operator can add that to cpuherd's \
                     kubernetes.annotationNamespaces"
                ))
            };
            read.ignored.extend(taken.err().map(|why| format!("{key} is ignored: {why}")));
        }
        let is_unknown = |name: &&String| spec.is_some_and(|spec| spec.container(name).is_none());
        let unknown = read.counts.keys().filter(is_unknown);
        read.ignored.extend(unknown.map(|name| {
            format!("{PREFIX}exclusive-cpus names {name:?}, which is no container of this pod")
        }));
        read
    }

    fn take(&mut self, name: &str, value: &str, machine: &Machine) -> Result<(), String> {
        let switch = || one_of(value, &[("true", true), ("false", false)]);
        match name {
            "exclusive" => self.exclusive = Some(switch()?),
            "exclusive-cpus" => self.counts = counts(value)?,
            "whole-cores" => self.hints.whole_cores = Some(switch()?),
            "core-type" => {
                let slowest = machine.cpus.iter().filter_map(|cpu| cpu.core_type).max();
                let types =
                    [("performance", CoreType(0)), ("efficiency", slowest.unwrap_or(CoreType(0)))];
                self.hints.core_type = Some(one_of(value, &types)?);
            }
            "numa" => self.hints.topology_policy = Some(one_of(value, &TopologyPolicy::NAMES)?),
            "isolate" => self.hints.isolation = Some(one_of(value, &Isolation::NAMES)?),
            _ => return Err(format!("it is unknown; use {KEYS}")),
        }
        Ok(())
    }

    /// How many exclusive CPUs the annotations give a container, if they say.
    pub fn count(&self, container: &Container) -> Result<Option<usize>, String> {
        let request = container.resources.requests.cpu();
        match (self.counts.get(&container.name), self.exclusive) {
            (Some(&count), _) if MilliCpu::from_cpus(count) > request => Err(format!(
                "{PREFIX}exclusive-cpus asks for {} for container {}, which requests only {request}; \
                 raise its CPU request",
                counted(count, "exclusive CPU"),
                container.name
            )),
            (Some(&count), _) => Ok(Some(count)),
            (None, Some(true)) => Ok(request.whole()),
            (None, Some(false)) => Ok(Some(0)),
            (None, None) => Ok(None),
        }
    }
}

/// A pod's author chooses the text, and an event is no place for a page of it.
fn quoted(value: &str) -> String {
    format!("{:?}", value.chars().take(60).collect::<String>())
}

fn one_of<T: Copy>(value: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(value));
    found.map(|&(_, choice)| choice).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        format!("{} is not one of {}", quoted(value), names.join(", "))
    })
}

fn counts(value: &str) -> Result<BTreeMap<String, usize>, String> {
    let entry = |entry: &str| {
        let (name, count) = entry.split_once('=')?;
        Some((name.trim().to_owned(), count.trim().parse().ok()?))
    };
    let entries = value.split_terminator(',').map(entry).collect::<Option<_>>();
    entries.ok_or_else(|| format!("{} is not a list like \"app=2,helper=0\"", quoted(value)))
}
