//! `cpuherd reload`: puts changed settings in force, with or without a daemon.

use clap::Args;
use cpuherd_node::Request;

use crate::live::{Live, checked_settings, require_this_host};
use crate::options::{Common, Status};
use crate::{output, report};
use cpuherd_daemon::Loaded;
use cpuherd_input::DEFAULT_SETTINGS;

/// Put changed settings in force, keeping every pin that is still legal
#[derive(Debug, Args)]
#[command(after_help = "Without --config, the file that is in force is read again.

Examples:
  cpuherd reload --config new.yaml --dry-run    # who would move?
  sudo cpuherd reload")]
pub struct Arguments {
    /// Show who would move, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn execute(arguments: &Arguments, common: &Common) -> anyhow::Result<Status> {
    require_this_host(common)?;
    let config = match &common.config {
        Some(named) => Some(named.clone()),
        // With the default file deleted, the defaults hold again.
        None => Live::as_it_stands(common)?
            .view()?
            .1
            .ledger
            .settings_file
            .filter(|file| file != DEFAULT_SETTINGS),
    };
    let Loaded { configuration, notices } = checked_settings(&Common { config, ..common.clone() })?;
    notices.iter().for_each(output::notice);
    let mut live = Live::new(common, configuration.clone())?;
    let linux = live.open()?;
    if live.is_overruled(&linux) {
        output::notice(
            "a new cgroupDriver or cgroupRoot takes effect once no workload and no daemon is running",
        );
    }
    let subject = match &configuration.file {
        Some(file) => format!("The settings of {}", file.display()),
        None => "The default settings".to_owned(),
    };
    let request = Request::Configure(Box::new(configuration));
    if arguments.dry_run {
        return report::change(common, live.change(request, true), false, "Nothing was changed.");
    }
    live.require_write_access(common)?;
    let closing = if linux.is_in_use() {
        format!("{subject} are in force.")
    } else {
        format!("{subject} are sound. No workload is running, so they are read again by the next.")
    };
    report::change(common, live.change(request, false), true, &closing)
}
