//! One node's settings.

use cpuherd_host::Root;
use cpuherd_kubelet::configuration::{Configuration, Distribution, leaves, restart_hash};
use serde::Serialize;

use super::arguments::Arguments;
use super::running::{self, Process};
use crate::options::{Common, Status};
use crate::output;

#[derive(Serialize)]
struct ConfigReport<'a> {
    #[serde(flatten)]
    configuration: &'a Configuration,
    /// Null if some of the settings could not be read.
    hash: Option<String>,
    running: Option<Process>,
}

pub fn show(
    configuration: &Configuration,
    root: Option<&Root>,
    arguments: &Arguments,
    common: &Common,
) -> anyhow::Result<Status> {
    let is_complete = configuration.faults.is_empty();
    let running = root
        .filter(|_| is_complete)
        .and_then(|root| running::compare(root, configuration, |key| arguments.wants(key)));
    let hash = is_complete.then(|| restart_hash(&configuration.effective));
    let answer = ConfigReport { configuration, hash, running };
    output::answer(common.output, &answer, || text(&answer, arguments))?;
    configuration.faults.iter().map(output::line).for_each(output::notice);
    Ok(match answer.running {
        _ if !is_complete => Status::BAD_INPUT,
        Some(process) if !process.differences.is_empty() => Status::NO,
        _ => Status::YES,
    })
}

fn text(answer: &ConfigReport, arguments: &Arguments) -> String {
    let configuration = answer.configuration;
    let mut facts = Vec::new();
    if configuration.distribution != Distribution::Unknown {
        facts.push(configuration.distribution.to_string());
    }
    facts.extend(configuration.unit.clone());
    facts.push(format!("state in {}", output::line(configuration.root_dir.display())));
    facts.extend(answer.hash.iter().map(|hash| format!("hash {hash}")));
    let mut sections = vec![output::line(format_args!("Kubelet: {}", facts.join(", ")))];

    let (wanted, others): (Vec<_>, Vec<_>) =
        leaves(&configuration.effective).into_iter().partition(|(key, _)| arguments.wants(key));
    let row = |(key, value): (String, _)| {
        let origin = configuration.origin(&key).map(ToString::to_string).unwrap_or_default();
        [key, output::setting(value), origin]
    };
    sections.push(output::table(["SETTING", "VALUE", "FROM"], wanted.into_iter().map(row)));
    if !others.is_empty() {
        sections.push(format!("--all shows {} more, not about resources.", others.len()));
    }

    let overridden = configuration.overridden.iter().filter(|lost| arguments.wants(&lost.key));
    let rows: Vec<_> = overridden
        .map(|lost| {
            [
                lost.key.clone(),
                output::setting(&lost.value),
                lost.origin.to_string(),
                lost.by.to_string(),
            ]
        })
        .collect();
    if !rows.is_empty() {
        sections.push(output::table(["OVERRIDDEN", "VALUE", "FROM", "BY"], rows));
    }
    sections.extend(answer.running.iter().map(running::text));
    sections.join("\n\n")
}
