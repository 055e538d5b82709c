//! The flags of `cpuherd status`.

use std::num::NonZeroUsize;
use std::time::Duration;

use clap::Args;

use crate::duration;

/// Show who holds each CPU, and why each container is or is not pinned
#[derive(Debug, Args)]
#[command(after_help = "Examples:
  cpuherd status
  cpuherd status --watch
  cpuherd status -o json | jq -r .sharedCPUs")]
pub struct Arguments {
    /// Keep a live map of owners, load, interrupts and throttling on the screen
    #[arg(short, long)]
    pub watch: bool,

    /// How often --watch looks
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = duration::parse, requires = "watch")]
    pub interval: Duration,

    /// Print this many maps, one below the other, and exit
    #[arg(long, value_name = "N", requires = "watch")]
    pub count: Option<NonZeroUsize>,
}
