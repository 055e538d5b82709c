//! The verdict, the CPUs that are not quiet, and the worst findings. A quiet node gets two lines.

use std::collections::BTreeSet;

use cpuherd_audit::{AuditReport, Basis, Noise, Share, Verdict};
use cpuherd_doctor::{Code, Finding, Severity};
use cpuherd_model::CpuSet;

use crate::{map, output};

/// On a node with many holders, the rest mostly repeat these.
const MOST_IN_FULL: usize = 10;
const NOTABLE_WAIT: Share = Share(0.01);

pub fn report(report: &AuditReport, all: bool) -> String {
    let matters = |noise: &Noise| {
        noise.finding.severity < Severity::Info || noise.finding.code == Code::ChecksSkipped
    };
    let (mut shown, mut rest): (Vec<_>, Vec<_>) =
        report.findings.iter().partition(|noise| all || matters(noise));
    if !all && shown.len() > MOST_IN_FULL {
        rest.extend(shown.drain(MOST_IN_FULL..));
    }
    let sections = [verdict(report), table(report, all)]
        .into_iter()
        .chain(shown.into_iter().map(finding))
        .chain([brief(&rest)]);
    sections.filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n\n")
}

fn verdict(report: &AuditReport) -> String {
    if report.holders.is_empty() {
        return "No workload was found to hold exclusive CPUs. Name any CPUs with --cpus."
            .to_owned();
    }
    let part = |verdict| {
        let cpus = report.holders.iter().flat_map(|holder| &holder.cpus);
        let cpus: CpuSet = cpus.filter(|cpu| cpu.verdict == verdict).map(|cpu| cpu.cpu).collect();
        let was = if cpus.len() == 1 { "was" } else { "were" };
        let how = match verdict {
            Verdict::Unknown => "quiet as far as could be seen".to_owned(),
            Verdict::Exposed => "undisturbed but exposed".to_owned(),
            Verdict::Quiet | Verdict::Noisy => verdict.to_string(),
        };
        (!cpus.is_empty()).then(|| format!("{cpus:#} {was} {how}"))
    };
    let shared = report.holders.iter().filter(|holder| holder.shared).map(|holder| {
        let how = if holder.verdict == Verdict::Noisy { "was held back" } else { "ran unhindered" };
        output::line(format_args!("{} {how} in the shared pool", holder.name))
    });
    let parts: Vec<_> = Verdict::ALL.into_iter().rev().filter_map(part).chain(shared).collect();
    map::wrap(&format!("Over {:.1} s, {}.", report.seconds, parts.join("; ")))
}

fn table(report: &AuditReport, all: bool) -> String {
    let (mut rows, mut waits) = (Vec::new(), Vec::new());
    for holder in report.holders.iter().filter(|holder| all || holder.verdict > Verdict::Unknown) {
        rows.extend(holder.cpus.iter().map(|cpu| {
            [
                cpu.cpu.to_string(),
                cpu.verdict.to_string(),
                cpu.busy.to_string(),
                cpu.foreign.to_string(),
                cpu.kernel.to_string(),
                cpu.stolen.to_string(),
                cpu.sibling_busy.to_string(),
                cpu.irqs_per_second.to_string(),
                holder.name.clone(),
            ]
        }));
        if holder.waited >= NOTABLE_WAIT {
            let (name, used, waited) = (&holder.name, holder.used, holder.waited);
            waits.push(output::line(format_args!(
                "{name}: its threads ran {used} of the time, and waited {waited} for a CPU"
            )));
        }
    }
    if rows.is_empty() {
        return String::new();
    }
    let header =
        ["CPU", "VERDICT", "BUSY", "FOREIGN", "KERNEL", "STOLEN", "SIBLING", "IRQS", "HOLDER"];
    [output::table(header, rows)].into_iter().chain(waits).collect::<Vec<_>>().join("\n")
}

fn finding(noise: &Noise) -> String {
    let Finding { severity, code, summary, evidence, remedy, .. } = &noise.finding;
    let cost = match noise.basis {
        Basis::Measured => format!("{} of a CPU, measured", noise.harm),
        Basis::Estimated => format!("{} of a CPU, estimated", noise.harm),
        Basis::Potential => "none measured".to_owned(),
    };
    let harm = noise.holder.is_some().then(|| format!("  Harm: {cost}. It {}.", noise.fix));
    let lines = [format!("{severity} [{code}] {summary}")]
        .into_iter()
        .chain(evidence.iter().map(|line| format!("  - {line}")))
        .chain(harm)
        .chain([format!("  Remedy: {remedy}")]);
    lines.collect::<Vec<_>>().join("\n")
}

fn brief(noises: &[&Noise]) -> String {
    let codes: BTreeSet<_> = noises.iter().map(|noise| noise.finding.code).collect();
    let names: Vec<_> = codes.into_iter().map(Code::name).collect();
    if names.is_empty() {
        return String::new();
    }
    map::wrap(&format!("--all shows {} more: {}.", noises.len(), names.join(", ")))
}
