//! What a pod's containers execute as host processes, and what of the manifest they do not get.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use cpuherd_model::{Entrypoint, Launch};

use crate::field::Field;

/// What Linux takes by default for a process's arguments and environment together.
const LARGEST_EXPANSION: usize = 2 << 20;

/// Keys of a container that only a container runtime could honour.
const IGNORED: [(&str, &str); 8] = [
    ("image", "images are ignored: commands run on this host"),
    ("envFrom", "envFrom is ignored: there is no cluster to read from"),
    ("volumeMounts", "volumes are not mounted: commands see this host's files"),
    ("securityContext", "securityContext is ignored"),
    ("lifecycle", "lifecycle hooks are not run"),
    ("startupProbe", "probes are not run"),
    ("livenessProbe", "probes are not run"),
    ("readinessProbe", "probes are not run"),
];

pub fn read(spec: Field) -> Launch {
    if let Some(policy) = spec.get("restartPolicy").filter(|policy| policy.text() != Some("Never"))
    {
        policy.warn("containers run once, and are not restarted", "write Never to say so");
    }
    if let Some(context) = spec.get("securityContext").filter(|it| it.entries().next().is_some()) {
        context.warn("securityContext is ignored", "");
    }
    let containers = spec.items_at("initContainers").chain(spec.items_at("containers"));
    let named =
        |container: Field| Some((container.text_at("name")?.to_owned(), process(container)));
    let seconds = spec.get("terminationGracePeriodSeconds").and_then(Field::integer::<u32>);
    Launch {
        processes: containers.filter_map(named).collect(),
        grace: seconds.map_or(Launch::DEFAULT_GRACE, |seconds| Duration::from_secs(seconds.into())),
    }
}

fn process(container: Field) -> Entrypoint {
    for (key, notice) in IGNORED {
        if let Some(field) = container.get(key) {
            field.warn(notice, "");
        }
    }
    let mut environment = Variables { variables: BTreeMap::new(), room: LARGEST_EXPANSION };
    for variable in container.items_at("env") {
        variable.allow_only(&["name", "value", "valueFrom"]);
        let Some(name) = variable.require("name").and_then(Field::text) else { continue };
        if name.is_empty() || name.contains(['=', '\0']) {
            variable.reject(format!("{name:?} cannot name a variable"), "use a word without `=`");
        } else if let Some(source) = variable.get("valueFrom") {
            source
                .warn(format!("{name} is not set: there is no cluster to read from"), "export it");
        } else {
            let value = variable.get("value").map(|value| environment.expand(value));
            environment.variables.insert(name.to_owned(), value.unwrap_or_default());
        }
    }
    let [command, args] = ["command", "args"].map(|key| {
        container.items_at(key).map(|word| OsString::from(environment.expand(word))).collect()
    });
    Entrypoint {
        command,
        args,
        env: environment.variables.into_iter().collect(),
        working_dir: container.text_at("workingDir").map(Into::into),
    }
}

struct Variables {
    variables: BTreeMap<String, String>,
    /// How many more bytes references may bring in.
    room: usize,
}

impl Variables {
    /// Kubernetes' rule: `$(NAME)` is an earlier variable or stays as it is, and `$$` is `$`.
    fn expand(&mut self, field: Field) -> String {
        let (mut rest, mut expanded) = (field.text().unwrap_or_default(), String::new());
        if rest.contains('\0') {
            field.reject("a process cannot be given a NUL character", "remove it");
        }
        // Known once, so that a long run of `$(` does not search for it again and again.
        let after_last_bracket = rest.rsplit(')').next().map_or(0, str::len);
        while let Some((before, after)) = rest.split_once('$') {
            expanded.push_str(before);
            let inside = after.strip_prefix('(').filter(|inside| inside.len() > after_last_bracket);
            let Some((name, tail)) = inside.and_then(|inside| inside.split_once(')')) else {
                expanded.push('$');
                rest = after.strip_prefix('$').unwrap_or(after);
                continue;
            };
            match self.variables.get(name) {
                Some(value) if value.len() > self.room => {
                    let limit = LARGEST_EXPANSION >> 20;
                    field.reject(format!("variables expand past the limit of {limit} MiB"), "");
                    return String::new();
                }
                Some(value) => {
                    self.room -= value.len();
                    expanded.push_str(value);
                }
                None => expanded.extend(["$(", name, ")"]),
            }
            rest = tail;
        }
        expanded + rest
    }
}
