//! A repair as a diff, and what became of it.

use std::collections::BTreeSet;

use cpuherd_doctor::RepairChange;
use cpuherd_kubelet::configuration::leaves;
use serde_json::Value;

use super::arguments::Arguments;
use super::report::RepairReport;
use crate::commands::doctor::text::findings;
use crate::output::line;

/// What a diff shows of a file that is not JSON.
const LONGEST_EXCERPT: usize = 120;

pub fn outcome(outcome: &RepairReport, arguments: &Arguments) -> String {
    let mut parts: Vec<_> = outcome.changes.iter().map(diff).collect();
    parts.push(
        outcome
            .moves
            .iter()
            .flat_map(|moved| ["Moves ".to_owned(), line(moved), "\n".to_owned()])
            .collect(),
    );
    parts.push(outcome.notes.iter().map(|note| line(note) + "\n").collect());
    if !outcome.remaining.is_empty() {
        parts.push(format!("No repair mends these:\n{}", findings(&outcome.remaining)));
    }
    parts.push(conclusion(outcome, arguments));
    parts.retain(|part| !part.is_empty());
    parts.join("\n")
}

fn conclusion(outcome: &RepairReport, arguments: &Arguments) -> String {
    let backups: Vec<_> = outcome.backups.iter().map(|path| line(path.display())).collect();
    let kept = if backups.is_empty() {
        String::new()
    } else {
        format!(" What was replaced is in {}.", backups.join(" and "))
    };
    let done = match &outcome.refusal {
        Some(reason) => format!("Nothing was changed. {}", line(reason)),
        None if outcome.changes.is_empty() && outcome.is_withheld => {
            "Nothing was changed.".to_owned()
        }
        None if outcome.changes.is_empty() && !outcome.remaining.is_empty() => {
            "Nothing was changed. Mend what is above, and then run this again.".to_owned()
        }
        None if outcome.changes.is_empty() => "There is nothing to change.".to_owned(),
        None if outcome.applied && arguments.undo => format!("Undone.{kept}"),
        None if outcome.applied => format!("Repaired; `cpuherd repair --undo` goes back.{kept}"),
        None => {
            let consent = if outcome.moves.is_empty() { "" } else { " --allow-moves" };
            format!(
                "Nothing was changed. Add --yes{consent} to do this,\nand --restart if the kubelet is running or crash-looping."
            )
        }
    };
    match outcome.kubelet_healthy {
        Some(true) => format!("{done}\nThe kubelet is running and healthy."),
        Some(false) => format!("{done}\nThe kubelet is not healthy."),
        None => done,
    }
}

fn diff(change: &RepairChange) -> String {
    match change {
        RepairChange::Cpuset { container, before, after, .. } => {
            format!("cpuset of {}\n- {before}\n+ {after}\n", line(container))
        }
        RepairChange::Checkpoint { path, reason, before, after } => {
            let (before, after) = (lines(before.as_deref()), lines(after.as_deref()));
            let mut changed: Vec<_> = before.difference(&after).map(|line| (line, "- ")).collect();
            changed.extend(after.difference(&before).map(|line| (line, "+ ")));
            changed.sort_by_key(|(line, _)| line.split_once(": ").map(|(key, _)| key));
            let changed: String = changed
                .into_iter()
                .flat_map(|(text, sign)| [sign.into(), line(text), "\n".into()])
                .collect();
            format!("{}: {}\n{changed}", line(path.display()), line(reason))
        }
    }
}

/// A checkpoint is one long line, so it is compared value by value.
fn lines(file: Option<&str>) -> BTreeSet<String> {
    let Some(text) = file else { return ["(no file)".to_owned()].into() };
    match serde_json::from_str::<Value>(text) {
        Ok(state) if state.is_object() => {
            let values = leaves(&state).into_iter().filter(|(key, _)| key != "data");
            values.map(|(key, value)| format!("{}: {value}", key.escape_debug())).collect()
        }
        _ => {
            [format!("({} bytes) {:.LONGEST_EXCERPT$}", text.len(), text.replace('\n', " "))].into()
        }
    }
}
