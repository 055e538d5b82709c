//! What a reconciliation has to tell: each is said once, when it happens.

use std::fmt;

use cpuherd_engine::Move;
use cpuherd_engine::kubernetes::Notice;
use serde::{Deserialize, Serialize};

use crate::{Fault, Leftovers};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    Admitted {
        workload: String,
        cpus: cpuherd_model::CpuSet,
    },
    Ended {
        workload: String,
    },
    /// It had processes but no entry in the ledger.
    Rebuilt {
        workload: String,
    },
    Moved(Move),
    /// It is entitled to exclusive CPUs, and there are none to give it.
    Degraded(Move),
    MemoryUnprotected {
        workload: String,
    },
    MemoryUnbound {
        workload: String,
        nodes: cpuherd_model::NodeSet,
    },
    Pod(Notice),
    Configured {
        source: String,
    },
    SettingsWithheld {
        source: String,
        would_move: Vec<Move>,
    },
    StateSetAside {
        why: String,
        moved_to: String,
    },
    StateIsNewer {
        format: u64,
        beside: String,
    },
    Repaired {
        file: String,
        found: String,
        restored: String,
    },
    /// Another writer keeps changing a value back.
    Contested {
        file: String,
        found: String,
        wanted: String,
    },
    LeftBehind(Leftovers),
    Failed(Fault),
    Recovered {
        subject: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LogLevel {
    /// Ordinary life: worth a line in a log, and none in a terminal.
    Routine,
    Notice,
    Warning,
    Error,
}

impl Event {
    pub fn severity(&self) -> LogLevel {
        match self {
            Self::Admitted { .. } | Self::Ended { .. } | Self::Configured { .. } => {
                LogLevel::Routine
            }
            Self::Pod(notice) if notice.kind.is_warning() => LogLevel::Warning,
            Self::Pod(_) => LogLevel::Routine,
            Self::Rebuilt { .. }
            | Self::Moved(_)
            | Self::MemoryUnbound { .. }
            | Self::MemoryUnprotected { .. }
            | Self::Repaired { .. }
            | Self::LeftBehind(_)
            | Self::Recovered { .. } => LogLevel::Notice,
            Self::Degraded(_)
            | Self::SettingsWithheld { .. }
            | Self::StateSetAside { .. }
            | Self::StateIsNewer { .. }
            | Self::Contested { .. } => LogLevel::Warning,
            Self::Failed(_) => LogLevel::Error,
        }
    }

    /// A stable word for the kind of event, to filter logs by.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Admitted { .. } => "admitted",
            Self::Ended { .. } => "ended",
            Self::Rebuilt { .. } => "rebuilt",
            Self::Moved(_) => "moved",
            Self::Degraded(_) => "degraded",
            Self::MemoryUnbound { .. } => "memory-unbound",
            Self::MemoryUnprotected { .. } => "memory-unprotected",
            Self::Pod(notice) => notice.kind.code(),
            Self::Configured { .. } => "configured",
            Self::SettingsWithheld { .. } => "settings-withheld",
            Self::StateSetAside { .. } => "state-set-aside",
            Self::StateIsNewer { .. } => "state-is-newer",
            Self::Repaired { .. } => "repaired",
            Self::Contested { .. } => "contested",
            Self::LeftBehind(_) => "left-behind",
            Self::Failed(_) => "failed",
            Self::Recovered { .. } => "recovered",
        }
    }

    pub fn workload(&self) -> Option<&str> {
        match self {
            Self::Admitted { workload, .. }
            | Self::Ended { workload }
            | Self::MemoryUnbound { workload, .. }
            | Self::MemoryUnprotected { workload }
            | Self::Rebuilt { workload } => Some(workload),
            Self::Moved(moved) | Self::Degraded(moved) => Some(moved.owner.name()),
            _ => None,
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Admitted { workload, cpus } if cpus.is_empty() => {
                write!(f, "{workload} joins the shared pool")
            }
            Self::Admitted { workload, cpus } => write!(f, "{workload} gets exclusive {cpus:#}"),
            Self::Ended { workload } => write!(f, "{workload} has ended"),
            Self::Rebuilt { workload } => {
                write!(f, "read {workload} back from its cgroups, pins included")
            }
            Self::Moved(moved) => moved.fmt(f),
            Self::MemoryUnprotected { workload } => {
                write!(f, "memory is scarce, so {workload} may lose its page cache from now on")
            }
            Self::MemoryUnbound { workload, nodes } => write!(
                f,
                "NUMA {nodes:#} can no longer supply all the memory that {workload} may use, so \
                 some of it may be remote from now on"
            ),
            Self::Pod(notice) => notice.fmt(f),
            Self::Degraded(Move { owner, container, from, .. }) => write!(
                f,
                "{owner}/{container} is degraded: it cannot keep {:#} and too few are free\n\
                 It runs in the shared pool, and is pinned again as soon as there is room.",
                from.cpus
            ),
            Self::Configured { source } => write!(f, "the settings of {source} are in force"),
            Self::SettingsWithheld { source, would_move } if would_move.is_empty() => write!(
                f,
                "the settings of {source} are not in force, because the daemon has its own\n\
                 To apply them, give them to `cpuherd reload`."
            ),
            Self::SettingsWithheld { source, would_move } => {
                writeln!(
                    f,
                    "the settings of {source} are not in force, because running workloads would move:"
                )?;
                would_move.iter().try_for_each(|moved| writeln!(f, "  {moved}"))?;
                f.write_str("To apply them, give them to `cpuherd reload`.")
            }
            Self::StateSetAside { why, moved_to } => {
                write!(
                    f,
                    "the state file {why}, so it is now {moved_to}; the live cgroups stand in for it"
                )
            }
            Self::StateIsNewer { format, beside } => write!(
                f,
                "the state file has format {format}, from a newer cpuherd, and is left alone; \
                 this one keeps {beside} beside it"
            ),
            Self::Repaired { file, found, restored } => {
                write!(f, "something set {file} to {found}; it is {restored} again")
            }
            Self::Contested { file, found, wanted } => write!(
                f,
                "another writer keeps setting {file} to {found} in place of {wanted}; backing off\n\
                 Find it with `auditctl -w {file} -p w`, and leave the file to one of the two."
            ),
            Self::LeftBehind(left) => left.fmt(f),
            Self::Failed(fault) => fault.fmt(f),
            Self::Recovered { subject } => write!(f, "{subject} is in order again"),
        }
    }
}
