//! Findings for a person who has just been woken: the verdict, then the root cause.

use cpuherd_doctor::node::ProcessRole;
use cpuherd_doctor::{Effect, Finding, Node, Report, SettingChange, Severity};
use serde_json::Value;

use crate::output;

pub fn diagnosis(report: &Report, node: &Node) -> String {
    let is_running = node.processes_in(ProcessRole::Kubelet).next().is_some();
    let is_troubled = report.findings.iter().any(|finding| finding.severity < Severity::Info);
    let verdict = match report.kubelet_starts {
        Some(false) if is_running => "A kubelet is running now, but its next start will fail.",
        Some(false) => "The kubelet will not start.",
        Some(true) if is_troubled => {
            "Nothing found keeps the kubelet from starting, but something else is wrong."
        }
        Some(true) => "No check that could run found anything wrong.",
        None if report.has_errors() => {
            "Something is wrong, though the kubelet's settings were not found."
        }
        None => "There is too little evidence to tell whether the kubelet starts.",
    };
    format!("{verdict}\n{}", findings(&report.findings))
}

pub fn proposal(report: &Report, changes: &[SettingChange]) -> String {
    let worst = changes.iter().map(|change| change.effect).max();
    let verdict = match (report.kubelet_starts, worst) {
        (Some(true), Some(Effect::Moves)) => {
            "The kubelet would start, and running containers would be moved."
        }
        (Some(true), _) => "The kubelet would start, as far as the checks that could run can tell.",
        (_, Some(Effect::Repair | Effect::Moves)) => {
            "The kubelet would not start without a repair."
        }
        _ => "The kubelet would not start.",
    };
    let row = |change: &SettingChange| {
        let effect = match change.effect {
            Effect::Safe => "safe",
            Effect::Repair => "needs a repair",
            Effect::Moves => "moves pods",
            Effect::Refused => "refused",
        };
        [change.key.clone(), shown(&change.from), shown(&change.to), effect.to_owned()]
    };
    let table = match changes {
        [] => "No setting changes.".to_owned(),
        _ => output::table(["SETTING", "FROM", "TO", "EFFECT"], changes.iter().map(row)),
    };
    let moves = changes.iter().flat_map(|change| {
        change.moves.iter().map(|moved| format!("\n  {} moves {moved}", change.key))
    });
    format!("{verdict}\n\n{table}{}\n{}", moves.collect::<String>(), findings(&report.findings))
}

fn shown(value: &Value) -> String {
    match value {
        Value::Null => "-".to_owned(),
        Value::String(text) if !text.contains('\n') => text.clone(),
        other => other.to_string(),
    }
}

pub fn findings(findings: &[Finding]) -> String {
    let lines = findings.iter().flat_map(
        |Finding { severity, code, summary, evidence, remedy, .. }| {
            let evidence = evidence.iter().map(|line| format!("  - {line}\n"));
            std::iter::once(format!("\n{severity} [{code}] {summary}\n"))
                .chain(evidence)
                .chain([format!("  Remedy: {remedy}\n")])
        },
    );
    lines.collect()
}
