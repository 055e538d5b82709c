//! What the log adds to the node's state: proof, causes that leave no other trace, and history.

use super::admission;
use crate::case::Case;
use crate::log::{Impact, LogMatch, meaning};
use crate::node::ProcessRole;
use crate::{Code, Finding, Severity};

pub(super) fn add(case: &Case, findings: &mut Vec<Finding>) {
    let Some(log) = &case.node.log else { return };
    let mut causes: Vec<_> = log.causes().collect();
    causes.sort_by_key(|&(_, _, is_current)| !is_current);
    let mut quoted = Vec::new();
    let mut exit_is_explained = false;
    for (signature, seen, is_current) in causes {
        let impact = match signature.impact {
            Impact::Exits if was_survived(case, seen) => Impact::Harms,
            impact => impact,
        };
        let (code, exits) = (signature.code, impact == Impact::Exits);
        let is_vague = match code {
            Code::CheckpointRefused => quoted
                .iter()
                .chain(findings.iter().map(|one| &one.code))
                .any(|&code| is_about_checkpoint(code)),
            Code::SettingInvalid => findings
                .iter()
                .any(|one| one.fatal && one.code != code && is_about_setting(one.code)),
            // The same words end every complaint about the memory tables.
            Code::MemoryTotalsChanged => {
                let sharper = [Code::MemoryReservationChanged, Code::MemoryCheckpointInconsistent];
                quoted
                    .iter()
                    .chain(findings.iter().map(|one| &one.code))
                    .any(|code| sharper.contains(code))
            }
            _ => false,
        };
        exit_is_explained |= exits && is_current;
        if is_vague || quoted.contains(&code) {
            continue;
        }
        quoted.push(code);
        match findings.iter_mut().find(|finding| finding.code == code) {
            Some(_) if !is_current => {}
            Some(finding) => {
                let severity =
                    if impact == Impact::Harms { Severity::Warning } else { Severity::Error };
                (finding.severity, finding.fatal) =
                    (finding.severity.min(severity), finding.fatal || exits);
                *finding = finding.clone().seen(quote(seen));
            }
            None => {
                let finding = from_log(case, code, impact, is_current, findings).seen(quote(seen));
                findings.push(if is_rejection(code) {
                    finding.seen_in(admission::room(case))
                } else {
                    finding
                });
            }
        }
    }
    if let Some(exit) =
        log.last_exit().filter(|exit| !exit_is_explained && !was_survived(case, exit))
    {
        match findings.iter_mut().filter(|finding| finding.fatal).min_by_key(|finding| finding.code)
        {
            Some(first) => {
                *first =
                    first.clone().seen(format_args!("the kubelet's last words: {}", exit.quote()));
            }
            None => findings.push(unknown(exit)),
        }
    }
}

/// A line from the kubelet that is running now was not its last, whatever it sounds like.
fn was_survived(case: &Case, seen: &LogMatch) -> bool {
    let line = seen.quote();
    case.node
        .processes_in(ProcessRole::Kubelet)
        .any(|kubelet| line.contains(&format!("[{}]: ", kubelet.pid)))
}

fn quote(seen: &LogMatch) -> String {
    match seen.count {
        1 => format!("log: {}", seen.quote()),
        count => format!("log, {count} times: {}", seen.quote()),
    }
}

fn unknown(exit: &LogMatch) -> Finding {
    Finding::fatal(Code::UnknownFatal, "the kubelet last exited for a reason that cpuherd does not know")
        .seen(format_args!("log: {}", exit.quote()))
        .remedy("Act on that line and the ones before it. If it is out of date, start the kubelet and run `cpuherd doctor` again.")
}

fn is_about_checkpoint(code: Code) -> bool {
    (Code::StateFileDamaged..Code::CheckpointRefused).contains(&code)
}

fn is_about_setting(code: Code) -> bool {
    let kinds = [Code::EnforcementInvalid, Code::FeatureGateRemoved];
    kinds.contains(&code)
        || (Code::ReservedCpusInvalid..=Code::EvictionInvalid).contains(&code)
        || (Code::TopologyPolicyInvalid..=Code::ReservedMemoryMismatch).contains(&code)
}

fn is_rejection(code: Code) -> bool {
    (Code::TopologyAffinityRejected..=Code::AdmissionRejected).contains(&code)
}

fn from_log(
    case: &Case,
    code: Code,
    impact: Impact,
    is_current: bool,
    found: &[Finding],
) -> Finding {
    let (summary, remedy) = meaning(code);
    if !is_current {
        return Finding::info(code, format_args!("earlier, {summary}"))
            .remedy(format_args!("None, unless it comes back. {remedy}"));
    }
    match impact {
        Impact::Harms => Finding::warning(code, summary).remedy(remedy),
        Impact::Blocks => Finding::new(code, Severity::Error, summary).remedy(remedy),
        Impact::Exits if is_cleared(case, code) => {
            let is_up =
                case.node.runs(ProcessRole::Kubelet) || found.iter().any(|finding| finding.fatal);
            let severity = if is_up { Severity::Info } else { Severity::Warning };
            Finding::new(
                code,
                severity,
                format_args!(
                    "when the kubelet last exited, {summary}; the node's files no longer show that"
                ),
            )
            .remedy("Start the kubelet, and run `cpuherd doctor` again.")
        }
        Impact::Exits => Finding::fatal(code, summary).remedy(remedy),
    }
}

/// Whether the node's state was checked in full for a cause, which was then not found.
fn is_cleared(case: &Case, code: Code) -> bool {
    let cpu = case.cpu_file.is_some() && case.machine_for_cpus().is_some();
    let memory = case.memory_file.is_some() && case.machine_for_memory().is_some();
    match code {
        _ if (Code::CpuCheckpointUnreadable..=Code::CpusChanged).contains(&code) => cpu,
        _ if (Code::MemoryCheckpointUnreadable..=Code::MemoryCheckpointInconsistent)
            .contains(&code) =>
        {
            memory
        }
        Code::CpuReservationMissing | Code::ReservedCpusWithCgroup => case.configuration.is_some(),
        Code::ReservedCpusInvalid | Code::TooManyNumaNodes | Code::ReservedMemoryMismatch => {
            case.machine_for_cpus().is_some()
        }
        _ => false,
    }
}
