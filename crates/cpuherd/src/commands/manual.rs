//! `cpuherd manual`: the manual pages, from the one definition of the commands.

use std::path::PathBuf;

use anyhow::Context;
use clap::Args;

use crate::options::Status;

/// Write a manual page for each command
#[derive(Debug, Args)]
#[command(after_help = "Example:
  cpuherd manual ~/.local/share/man/man1")]
pub struct Arguments {
    /// Where they go; it is created if need be
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

pub fn execute(
    Arguments { folder }: &Arguments,
    commands: clap::Command,
) -> anyhow::Result<Status> {
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(commands, folder))
        .with_context(|| format!("cannot write to {}", folder.display()))?;
    Ok(Status::YES)
}
