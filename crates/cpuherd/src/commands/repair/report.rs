//! What `repair` prints.

use std::path::PathBuf;

use cpuherd_doctor::{AffectedContainer, Finding, RepairChange};
use serde::Serialize;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RepairReport {
    pub applied: bool,
    pub changes: Vec<RepairChange>,
    pub moves: Vec<AffectedContainer>,
    pub notes: Vec<String>,
    /// What will still keep the kubelet from starting.
    pub remaining: Vec<Finding>,
    pub backups: Vec<PathBuf>,
    /// Why nothing was changed in spite of `--yes`.
    pub refusal: Option<String>,
    /// After `--restart`.
    pub kubelet_healthy: Option<bool>,
    #[serde(skip)]
    pub is_withheld: bool,
}
