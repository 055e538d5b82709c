//! Findings for a person who has just been woken: the verdict, then the root cause.

use cpuherd_doctor::node::ProcessRole;
use cpuherd_doctor::{ChangeEffect, Diagnosis, Finding, NodeEvidence, SettingChange, Severity};

use crate::output;

const WIDTH: usize = 100;
/// For the rest of a line that is folded.
const INDENT: &str = "    ";

const NOT_KNOWN: &str = "Whether the kubelet starts is not known: there is too little evidence.";

pub fn diagnosis(report: &Diagnosis, node: &NodeEvidence) -> String {
    let is_running = node.processes_in(ProcessRole::Kubelet).next().is_some();
    let is_troubled = report.findings.iter().any(|finding| finding.severity < Severity::Info);
    let verdict = match report.kubelet_starts {
        Some(false) if is_running => "A kubelet is running now, but its next start will fail.",
        Some(false) => "The kubelet will not start.",
        Some(true) if !report.is_conclusive() && !report.has_errors() => NOT_KNOWN,
        Some(true) if is_troubled => {
            "Nothing found keeps the kubelet from starting, but something else is wrong."
        }
        Some(true) if node.state.is_none() => {
            "Nothing wrong was found in the settings. The node's checkpoints were not checked."
        }
        Some(true) => "No check that could run found anything wrong.",
        None if report.has_errors() => {
            "Something is wrong. Whether the kubelet starts now is not known."
        }
        None => NOT_KNOWN,
    };
    format!("{verdict}\n{}", findings(&report.findings))
}

pub fn proposal(report: &Diagnosis, changes: &[SettingChange]) -> String {
    let worst = changes.iter().map(|change| change.effect).max();
    let verdict = match (report.kubelet_starts, worst) {
        (None, _) => "Whether the kubelet would start is not known: there is too little evidence.",
        (Some(true), _) if !report.is_conclusive() => {
            "Whether this change is safe is not known: there is too little evidence."
        }
        (Some(true), Some(ChangeEffect::Placement)) => {
            "The kubelet would start, and would place new pods differently."
        }
        (Some(true), Some(ChangeEffect::Moves)) => {
            "The kubelet would start, and running containers would be moved."
        }
        (Some(true), _) => "The kubelet would start, as far as the checks that could run can tell.",
        (_, Some(ChangeEffect::Repair | ChangeEffect::Moves)) => {
            "The kubelet would not start without a repair."
        }
        _ => "The kubelet would not start.",
    };
    let row = |change: &SettingChange| {
        let effect = match change.effect {
            ChangeEffect::Safe => "safe",
            ChangeEffect::Unchecked => "not checked",
            ChangeEffect::Placement => "changes placement",
            ChangeEffect::Unknown => "not known",
            ChangeEffect::Repair => "needs a repair",
            ChangeEffect::Moves => "moves pods",
            ChangeEffect::Refused => "refused",
        };
        [
            change.key.clone(),
            output::setting(&change.from),
            output::setting(&change.to),
            effect.to_owned(),
        ]
    };
    let table = match changes {
        [] => "No setting changes.".to_owned(),
        _ => output::table(["SETTING", "FROM", "TO", "EFFECT"], changes.iter().map(row)),
    };
    let moves = changes.iter().flat_map(|change| {
        change.moves.iter().map(|moved| format!("\n  {} moves {moved}", output::line(&change.key)))
    });
    format!("{verdict}\n\n{table}{}\n{}", moves.collect::<String>(), findings(&report.findings))
}

pub fn findings(findings: &[Finding]) -> String {
    let mut text = String::new();
    for Finding { severity, code, summary, evidence, remedy, .. } in findings {
        text.push('\n');
        text += &folded(&format!("{severity} [{code}] {summary}"));
        text.extend(evidence.iter().map(|line| folded(&format!("  - {line}"))));
        text += &folded(&format!("  Remedy: {remedy}"));
    }
    text
}

/// Breaks a long line between words, but not inside a `command`, which is there to be copied.
fn folded(line: &str) -> String {
    let mut in_command = false;
    let words = line.split_inclusive(|c| {
        in_command ^= c == '`';
        c == ' ' && !in_command
    });
    let (mut text, mut row) = (String::new(), String::new());
    for word in words {
        // A path that fits no row stays beside its dash.
        if row.len() > INDENT.len() && row.len() + word.trim_end().len() > WIDTH {
            text.extend([row.trim_end(), "\n"]);
            INDENT.clone_into(&mut row);
        }
        row.push_str(word);
    }
    text + row.trim_end() + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_line_is_folded_and_its_commands_stay_whole() {
        let start = "word ".repeat(18);
        assert_eq!(
            folded(&format!("{start}run `cpuherd repair --yes` now")),
            format!("{start}run\n    `cpuherd repair --yes` now\n")
        );
        let path = format!("  - {}", "/folder".repeat(20));
        assert_eq!(folded(&path), path + "\n");
    }
}
