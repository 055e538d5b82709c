//! What `repair` prints.

use std::path::PathBuf;

use cpuherd_doctor::{Change, Finding, Move};
use serde::Serialize;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RepairReport {
    pub applied: bool,
    pub changes: Vec<Change>,
    pub moves: Vec<Move>,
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
