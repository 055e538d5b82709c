//! `cpuherd completions`: a shell's completion script, from the one definition of the commands.

use clap::Args;
use clap_complete::Shell;

use crate::options::Status;
use crate::output;

/// Print a script that lets a shell complete cpuherd's commands
#[derive(Debug, Args)]
#[command(after_help = "Example:
  source <(cpuherd completions bash)")]
pub struct Arguments {
    /// The shell to write it for
    shell: Shell,
}

pub fn execute(arguments: &Arguments, mut commands: clap::Command) -> anyhow::Result<Status> {
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut commands, "cpuherd", &mut script);
    output::own_text(&script)?;
    Ok(Status::YES)
}
