//! `cpuherd snapshot`: a node in one small archive, for a ticket or for `--root`.

use std::fs::{File, Permissions};
use std::io::{self, BufWriter, IsTerminal};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use clap::Args;
use cpuherd_host::Snapshot;
use serde_json::json;

use crate::cli::{Common, Status};
use crate::{load, output};

/// Logs and the names of pods are not for every user of the node.
const PRIVATE: u32 = 0o600;

/// Save this node in one small archive that --root accepts
///
/// It holds the topology, the kubelet's settings, checkpoints and recent log, the pods' cgroups,
/// and cpuherd's own ledger and cgroups. It holds no keys, tokens, kubeconfigs or environments.
#[derive(Debug, Args)]
#[command(after_help = "Examples:
  sudo cpuherd snapshot worker-3.tar.gz
  cpuherd doctor --root worker-3.tar.gz     # on any machine")]
pub struct Arguments {
    /// Where to write it, or `-` for standard output
    #[arg(value_name = "FILE", default_value = "cpuherd-snapshot.tar.gz")]
    file: PathBuf,
}

pub fn execute(Arguments { file }: &Arguments, common: &Common) -> anyhow::Result<Status> {
    if common.config.is_some() || common.topology.is_some() {
        bail!("a snapshot holds a node's own files, so --config and --topology do not apply");
    }
    if file == "-" && io::stdout().is_terminal() {
        bail!("an archive is not for a terminal; redirect it, or name a file");
    }
    let state = common.state_dir.as_deref();
    let snapshot = Snapshot::take(&load::root(common)?, Path::new(load::DEFAULT_SETTINGS), state);
    snapshot.gaps.iter().for_each(|gap| output::notice(format_args!("left out: {gap}")));
    if file == "-" {
        snapshot
            .write(BufWriter::new(io::stdout().lock()))
            .context("cannot write to standard output")?;
        return Ok(Status::YES);
    }
    if file.exists() && !Snapshot::is_one(file) && file.metadata()?.len() > 0 {
        bail!("{} exists and is not a snapshot; name another file", file.display());
    }
    let write = || {
        let mut options = File::options();
        let archive = options.write(true).create(true).truncate(true).mode(PRIVATE).open(file)?;
        // One that was there already has kept its mode.
        if archive.metadata()?.is_file() {
            archive.set_permissions(Permissions::from_mode(PRIVATE))?;
        }
        snapshot.write(BufWriter::new(&archive))?;
        archive.metadata()
    };
    let bytes = write().with_context(|| format!("cannot write {}", file.display()))?.len();
    let answer =
        json!({"file": file, "bytes": bytes, "files": snapshot.files(), "leftOut": snapshot.gaps});
    output::answer(common.output, &answer, || {
        format!(
            "Wrote {}: {} files, {} KiB.",
            file.display(),
            snapshot.files(),
            bytes.div_ceil(1024)
        )
    })?;
    Ok(Status::YES)
}
