//! The `cpuherd` command: arguments in, text out. The decisions are made in the other crates.

mod cli;
mod commands;
mod duration;
mod isolation;
mod live;
mod load;
mod map;
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
mod nss;
mod options;
mod output;
mod report;
mod screen;
mod size;
mod terminate;
mod unpacked;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    nss::load_no_modules();
    if unpacked::run_as_cleaner() {
        return ExitCode::SUCCESS;
    }
    let cli = cli::Cli::try_parse().unwrap_or_else(|error| output::exit_with_usage(&error));
    let on_failure = cli.command.failure_status();
    let status = cli.command.execute(&cli.common).unwrap_or_else(|error| {
        output::notice(format_args!("{error:#}"));
        on_failure
    });
    unpacked::remove_all();
    ExitCode::from(status.0)
}
