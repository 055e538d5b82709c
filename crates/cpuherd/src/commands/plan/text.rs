//! Plans as text for people.

use std::collections::HashSet;
use std::iter::once;

use cpuherd_model::{CpuSet, Role};

use super::arguments::PlacementKind;
use super::replay::{Placed, PlanReport, PlanStep, StepAction};
use crate::output;

const INDENT: &str = "  ";

/// The node, a paragraph for each step, and the outcome.
pub fn plan(plan: &PlanReport) -> String {
    let mut steps = Vec::new();
    for step in &plan.steps {
        let mut lines = Vec::new();
        if let StepAction::Admit { containers, .. } = &step.action {
            let labels: Vec<_> = containers.iter().map(label).collect();
            let width = labels.iter().map(String::len).max().unwrap_or(0);
            for (label, container) in labels.iter().zip(containers) {
                let why = if container.exclusive {
                    String::new()
                } else {
                    format!(": {}", container.why)
                };
                lines.push(format!("{label:width$}  {}{why}", place(container)));
            }
        }
        lines.extend(remarks(step));
        // A watch stream is mostly changes of status.
        if !matches!(step.action, StepAction::None) || !lines.is_empty() {
            steps.push(indented(format!("{}: {}", name(step), verdict(step)), lines));
        }
    }
    paragraphs([heading(plan), steps.join("\n"), outcome(plan), notes(&[plan])])
}

/// A row for each container, then what each placement has to say.
pub fn comparison(native: &PlanReport, kubelet: &PlanReport) -> String {
    let (mut rows, mut details) = (Vec::new(), Vec::new());
    for (ours, theirs) in native.steps.iter().zip(&kubelet.steps) {
        let placed = [ours, theirs].map(|step| match &step.action {
            StepAction::Admit { containers, .. } => &containers[..],
            _ => &[],
        });
        let containers = if placed[0].is_empty() { placed[1] } else { placed[0] };
        let idle = [ours, theirs].iter().all(|step| matches!(step.action, StepAction::None));
        for at in 0..containers.len().max(usize::from(!idle)) {
            let cell = |step, placed: &[Placed]| match placed.get(at) {
                Some(container) => place(container),
                None if at == 0 => verdict(step),
                None => String::new(),
            };
            let pod = if at == 0 { name(ours) } else { String::new() };
            let container = containers.get(at).map(label).unwrap_or_default();
            rows.push([pod, container, cell(ours, placed[0]), cell(theirs, placed[1])]);
        }
        let unpinned = containers.iter().filter(|container| !container.exclusive);
        details
            .extend(unpinned.map(|c| format!("{}, container {}: {}", name(ours), c.name, c.why)));
        for (step, plan) in [(ours, native), (theirs, kubelet)] {
            let remarks = remarks(step);
            if !remarks.is_empty() {
                details.push(indented(format!("{} under {}:", name(step), kind(plan)), remarks));
            }
        }
    }
    let table = if rows.is_empty() {
        String::new()
    } else {
        output::table(["POD", "CONTAINER", "NATIVE", "KUBELET"], rows)
    };
    let headings = [native, kubelet].map(heading).join("\n");
    let outcomes = [native, kubelet].map(|plan| format!("{}: {}", kind(plan), outcome(plan)));
    paragraphs([
        headings,
        table,
        details.join("\n"),
        outcomes.join("\n"),
        notes(&[native, kubelet]),
    ])
}

fn paragraphs<const N: usize>(parts: [String; N]) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}

fn indented(first: String, rest: Vec<String>) -> String {
    once(first).chain(rest).collect::<Vec<_>>().join(&format!("\n{INDENT}"))
}

fn kind(plan: &PlanReport) -> &'static str {
    match plan.placement {
        PlacementKind::Native => "native",
        PlacementKind::Kubelet => "kubelet",
    }
}

fn heading(plan: &PlanReport) -> String {
    format!(
        "{} placement: {} of {} CPUs and {} of {} allocatable; reserved CPUs: {}",
        kind(plan),
        plan.allocatable.cpu(),
        plan.capacity.cpu(),
        plan.allocatable.memory(),
        plan.capacity.memory(),
        listed(&plan.reserved_cpus)
    )
}

fn outcome(plan: &PlanReport) -> String {
    let admitted = plan.steps.iter().filter(|step| matches!(step.action, StepAction::Admit { .. }));
    let (admitted, refused) = (admitted.count(), plan.refused());
    format!("{admitted} admitted, {refused} refused; shared CPUs: {}", listed(&plan.shared_cpus))
}

fn notes(plans: &[&PlanReport]) -> String {
    let mut seen = HashSet::new();
    let notes = plans.iter().flat_map(|plan| &plan.notes).filter(|note| seen.insert(*note));
    notes.map(|note| format!("note: {}", output::line(note))).collect::<Vec<_>>().join("\n")
}

fn listed(cpus: &CpuSet) -> String {
    if cpus.is_empty() { "none".to_owned() } else { cpus.to_string() }
}

fn name(step: &PlanStep) -> String {
    match step.namespace {
        "default" => step.pod.to_owned(),
        namespace => format!("{namespace}/{}", step.pod),
    }
}

fn verdict(step: &PlanStep) -> String {
    match &step.action {
        StepAction::Admit { qos_class, .. } => format!("admitted ({qos_class})"),
        StepAction::Refuse { reason, .. } => format!("refused ({reason})"),
        StepAction::Free => "freed".to_owned(),
        StepAction::None => "unchanged".to_owned(),
    }
}

fn label(container: &Placed) -> String {
    match container.role {
        Role::Init => format!("{} (init)", container.name),
        Role::Sidecar => format!("{} (sidecar)", container.name),
        Role::App => container.name.to_owned(),
    }
}

fn place(container: &Placed) -> String {
    let cpus = match &container.cpus {
        Some(cpus) if container.exclusive => format!("exclusive {cpus}"),
        _ => "shared".to_owned(),
    };
    if container.mems.is_empty() {
        cpus
    } else {
        format!("{cpus}, memory on node {}", container.mems)
    }
}

/// A refusal's cause and explanation, then warnings and notes.
fn remarks(step: &PlanStep) -> Vec<String> {
    let mut lines = Vec::new();
    if let StepAction::Refuse { message, explanation, .. } = &step.action {
        lines.push(message.clone());
        if let Some(explanation) = explanation {
            lines.extend(explanation.to_string().lines().map(str::to_owned));
        }
    }
    lines.extend(step.warnings.iter().map(|warning| format!("warning: {}", output::line(warning))));
    lines.extend(step.notes.iter().map(|note| format!("note: {}", output::line(note))));
    lines
}
