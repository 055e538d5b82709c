//! `cpuherd doctor`: will this kubelet start, and what is wrong with this node?

pub mod evidence;
mod logs;
mod proposed;
pub mod text;

use std::path::PathBuf;

use clap::Args;
use cpuherd_doctor::{Log, Node, Report, SettingChange};
use cpuherd_host::Given;
use cpuherd_kubelet::Version;
use serde::Serialize;
use serde_json::json;

use crate::cli::{Common, Status};
use crate::output;

/// No error was found, but what would show one could not be read.
const CANNOT_TELL: Status = Status(3);

/// Say whether the kubelet will start, and what is wrong with this node
///
/// It changes nothing. It exits 1 if it finds an error, and 3 if it lacks the evidence to tell.
#[derive(Debug, Args)]
#[command(after_help = "Examples:
  sudo cpuherd doctor
  cpuherd doctor --root /host                       # from a debug pod
  cpuherd doctor --root worker-3.tar.gz             # from `cpuherd snapshot`
  kubectl describe node worker-3 | cpuherd doctor --log -
  sudo cpuherd doctor --proposed new.yaml --kubelet-version 1.35")]
pub struct Arguments {
    /// Read this log, or `-` for standard input, in place of the kubelet's own. Give several
    /// oldest first
    #[arg(long, value_name = "FILE")]
    log: Vec<PathBuf>,

    /// Judge for this kubelet, such as 1.35 [default: the one installed]
    #[arg(long, value_name = "VERSION")]
    kubelet_version: Option<Version>,

    /// Say what these settings would do, in place of the kubelet's file or as a .conf drop-in
    #[arg(long, value_name = "FILE")]
    proposed: Option<PathBuf>,

    /// Only print the phrases that logs are searched for, as `grep -F -f` takes them
    #[arg(long, conflicts_with_all = ["log", "kubelet_version", "proposed"])]
    signatures: bool,
}

#[derive(Serialize)]
struct Answer {
    #[serde(flatten)]
    report: Report,
    #[serde(skip_serializing_if = "Option::is_none")]
    changes: Option<Vec<SettingChange>>,
}

pub fn execute(arguments: &Arguments, common: &Common) -> anyhow::Result<Status> {
    if arguments.signatures {
        let cues = Log::cues();
        output::answer(common.output, &json!({"signatures": cues}), || cues.join("\n"))?;
        return Ok(Status::YES);
    }
    let root = evidence::root(common)?;
    let root = root.as_ref();
    let (configuration, log) =
        (evidence::configuration(common, root)?, logs::read(&arguments.log)?);
    // Where there is no kubelet, a log is another machine's, and this one's state is beside the point.
    let is_elsewhere = log.is_some() && configuration.is_none() && common.root.is_none();
    let root = root.filter(|_| !is_elsewhere);
    let proposed = arguments
        .proposed
        .as_ref()
        .map(|path| proposed::settings(path, root, configuration.as_ref()))
        .transpose()?;
    // With a proposal, the version that is given is proposed too.
    let version = arguments.kubelet_version.filter(|_| proposed.is_none());
    let node = evidence::node(
        common,
        root,
        Given { configuration, proposed: proposed.as_ref(), version, log, ..Given::default() },
    )?;

    let answer = if proposed.is_some() {
        let next = Node {
            configuration: proposed,
            version: arguments.kubelet_version.or(node.version),
            ..node.clone()
        };
        let (report, changes) = cpuherd_doctor::propose(&node, &next);
        Answer { report, changes: Some(changes) }
    } else {
        Answer { report: cpuherd_doctor::diagnose(&node), changes: None }
    };
    output::answer(common.output, &answer, || match &answer.changes {
        Some(changes) => text::proposal(&answer.report, changes),
        None => text::diagnosis(&answer.report, &node),
    })?;
    Ok(match answer.report.kubelet_starts {
        _ if answer.report.has_errors() => Status::NO,
        Some(_) if node.unread.is_empty() => Status::YES,
        _ => CANNOT_TELL,
    })
}
