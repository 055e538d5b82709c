//! `cpuherd snapshot`: a node in one small archive, for a ticket or for `--root`.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use clap::Args;
use cpuherd_host::NodeSnapshot;
use serde_json::json;

use crate::options::{Common, Status};
use crate::{load, output};

/// Save this node in one small archive that --root accepts
///
/// It holds the topology, the kubelet's settings and checkpoints, the pods' cgroups and names,
/// cpuherd's own ledger, and the log lines that cpuherd understands. Text that cpuherd does not
/// recognise is left out.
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
    // A device or a pipe has no size, and is written to and not replaced.
    let has_content = file != "-" && file.metadata().is_ok_and(|about| about.len() > 0);
    if has_content && !NodeSnapshot::is_one(file) {
        bail!("{} exists and is not a snapshot; name another file", file.display());
    }
    let snapshot = NodeSnapshot::take(&load::root(common)?, common.state_dir.as_deref());
    for gap in &snapshot.gaps {
        output::notice(format_args!("left out: {}", output::line(gap)));
    }
    if snapshot.has_unknown_exit {
        output::notice(
            "it holds the message of an exit that cpuherd does not know\n\
             `cpuherd doctor` shows it; read it before you pass the snapshot on.",
        );
    }
    let mut archive = Vec::new();
    snapshot.write(&mut archive).context("cannot make the archive")?;
    if file == "-" {
        let mut out = io::stdout().lock();
        out.write_all(&archive)
            .and_then(|()| out.flush())
            .context("cannot write to standard output")?;
        return Ok(Status::YES);
    }
    replace(file, &archive).with_context(|| format!("cannot write {}", file.display()))?;
    let bytes = archive.len();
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

/// Leaves `file` as it was, or with all of `content` and readable by its owner alone.
fn replace(file: &Path, content: &[u8]) -> io::Result<()> {
    if file.metadata().is_ok_and(|about| !about.is_file()) {
        return File::options().write(true).open(file)?.write_all(content);
    }
    let file = fs::canonicalize(file).or_else(|_| std::path::absolute(file))?;
    // It is made with mode 0600.
    let mut draft =
        tempfile::Builder::new().prefix(".cpuherd-").tempfile_in(file.parent().unwrap_or(&file))?;
    draft.as_file_mut().write_all(content)?;
    draft.as_file().sync_all()?;
    draft.persist(file).map(drop).map_err(|failure| failure.error)
}
