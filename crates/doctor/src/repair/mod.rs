//! Plans the least change after which the kubelet accepts its checkpoints.
//!
//! What runs is the truth, and a file is a record of it. A file that the kubelet accepts is left
//! as it is, and so is one whose meaning is not known.

mod cpu;
pub(crate) mod memory;

use std::fmt;
use std::path::PathBuf;

use cpuherd_kubelet::checkpoint::{CPU_FILE, MEMORY_FILE};
use cpuherd_model::{CpuSet, Driver};
use serde::{Deserialize, Serialize};

use crate::case::Case;
use crate::causes::restart::{self, Rejection};
use crate::causes::{self, checkpoints, writers};
use crate::finding::one_line;
use crate::{Code, Finding, Node};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Repair {
    pub changes: Vec<Change>,
    /// What the changes and the kubelet's next start take from running containers.
    pub moves: Vec<Move>,
    pub notes: Vec<String>,
    /// What will still keep the kubelet from starting: mostly settings, which are not touched.
    pub remaining: Vec<Finding>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
pub enum Change {
    /// `None` is a file that is not there.
    Checkpoint { path: PathBuf, reason: String, before: Option<String>, after: Option<String> },
    /// `unit` is the scope through which systemd owns the cpuset.
    Cpuset { path: PathBuf, container: String, unit: Option<String>, before: CpuSet, after: CpuSet },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Move {
    pub container: String,
    pub why: String,
}

/// What becomes of the cpusets that the static policy leaves behind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cpusets {
    Clear,
    /// Only while the checkpoint proves that the kubelet set them.
    ClearAtSwitch,
    Keep,
}

/// A checkpoint's new content.
#[derive(Default)]
pub(crate) struct Rewrite<State> {
    state: State,
    pub moves: Vec<Move>,
    notes: Vec<String>,
}

impl<State> Rewrite<State> {
    fn map<New>(self, convert: impl FnOnce(State) -> New) -> Rewrite<New> {
        Rewrite { state: convert(self.state), moves: self.moves, notes: self.notes }
    }
}

impl Move {
    pub(crate) fn new(container: impl fmt::Display, why: impl fmt::Display) -> Self {
        Self { container: one_line(container), why: why.to_string() }
    }
}

impl fmt::Display for Move {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.container, self.why)
    }
}

/// `None` if the settings or the machine that the file must suit are not known.
pub(crate) fn rewrite(case: &Case, file: &str) -> Option<Rewrite<String>> {
    if file == CPU_FILE {
        Some(cpu::rewrite(case)?.map(|state| state.write(case.version)))
    } else {
        Some(memory::rewrite(case)?.map(|state| state.write(case.version)))
    }
}

/// The pods that the kubelet rejects once every faulty checkpoint is repaired.
pub(crate) fn rejections(case: &Case) -> Vec<Rejection> {
    let cpus = checkpoints::cpu(case).and_then(|_| Some(cpu::rewrite(case)?.state));
    let memory = checkpoints::memory(case).and_then(|_| Some(memory::rewrite(case)?.state));
    restart::rejections_with(case, cpus, memory)
}

/// Losing its pod is the worse news for a container, and replaces any other.
pub(crate) fn add_rejections(moves: &mut Vec<Move>, rejections: &[Rejection]) {
    let rejected: Vec<_> = rejections.iter().map(Rejection::to_move).collect();
    moves.retain(|moved| rejected.iter().all(|one| one.container != moved.container));
    moves.extend(rejected);
}

pub fn repair(node: &Node, cpusets: Cpusets) -> Repair {
    let case = Case::new(node);
    let cpu_fault = checkpoints::cpu(&case);
    // Only along with a checkpoint, or what an observer never adopted could not be cleared later.
    let keeps = cpusets == Cpusets::Keep || (cpu_fault.is_some() && node.cpuherd_takes_over());
    let (mut repair, mut mended) = (Repair::default(), Vec::new());
    for (file, fault) in [(CPU_FILE, cpu_fault), (MEMORY_FILE, checkpoints::memory(&case))] {
        let Some(fault) = fault else { continue };
        let path = case.state_path(file);
        let Some(mut rewrite) =
            rewrite(&case, file).filter(|_| fault.code != Code::CheckpointForeign)
        else {
            repair.notes.push(format!("{} is left alone: {}", path.display(), fault.summary));
            continue;
        };
        let before = node.state.as_ref().and_then(|state| state.files.get(file));
        if before.is_some_and(|before| before == rewrite.state.as_bytes()) {
            continue;
        }
        if keeps && file == CPU_FILE && !case.is_static() {
            rewrite.moves.clear();
        }
        if let Some(origin) = case.deletion_of(file) {
            rewrite
                .notes
                .push(format!("{origin} will delete {file} again before the kubelet starts."));
        }
        let before = before.map(|bytes| String::from_utf8_lossy(bytes).into_owned());
        mended.push(fault.code);
        repair.changes.push(Change::Checkpoint {
            path,
            reason: fault.summary,
            before,
            after: Some(rewrite.state),
        });
        repair.moves.append(&mut rewrite.moves);
        repair.notes.extend(rewrite.notes.into_iter().map(one_line));
    }
    let is_foreign =
        case.cpu_file.as_ref().is_some_and(|file| checkpoints::is_foreign(&file.state.policy));
    if !keeps && !is_foreign && (cpusets == Cpusets::Clear || case.was_static()) {
        clear_cpusets(&case, &mut repair);
    }
    add_rejections(&mut repair.moves, &rejections(&case));
    repair.remaining = causes::at_next_start(&case);
    repair.remaining.retain(|finding| finding.fatal && !mended.contains(&finding.code));
    repair.remaining.sort_by_key(|finding| finding.code);
    repair
}

fn clear_cpusets(case: &Case, repair: &mut Repair) {
    let is_unified = case.node.cgroups.as_ref().is_some_and(|cgroups| cgroups.unified);
    for one in writers::stale_containers(case) {
        let (Some(before), Some(after)) = (one.cpus().cloned(), writers::ceiling(case, one)) else {
            continue;
        };
        let container = one_line(one);
        if one.pin.is_some() && !repair.moves.iter().any(|moved| moved.container == container) {
            repair.moves.push(cpu::unpinned(one, &before));
        }
        let scope = one
            .path
            .rsplit('/')
            .next()
            .filter(|_| is_unified && one.driver == Driver::Systemd && !one.stray);
        let path = one.cgroup.cpuset_folder.join("cpuset.cpus");
        repair.changes.push(Change::Cpuset {
            path,
            container,
            unit: scope.map(str::to_owned),
            before,
            after,
        });
    }
}
