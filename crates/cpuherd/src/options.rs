//! The flags that all commands share, and exit statuses.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Common options")]
pub struct Common {
    /// Print text for people, or one JSON document
    #[arg(short, long, global = true, value_name = "FORMAT", default_value = "text")]
    pub output: Format,

    /// The settings [default: /etc/cpuherd/config.yaml; for doctor, repair and config, the kubelet's]
    #[arg(long, global = true, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// The folder of the state file and the daemon's socket [default: /run/cpuherd]
    #[arg(long, global = true, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,

    /// The cgroup below which cpuherd makes its own [default: detected]
    #[arg(long, global = true, value_name = "PATH")]
    pub cgroup_root: Option<String>,

    /// Use DIR, or an archive from `cpuherd snapshot`, in place of /
    #[arg(long, global = true, value_name = "DIR")]
    pub root: Option<PathBuf>,

    /// Use this machine, saved by `cpuherd topology -o json`, in place of this host
    #[arg(long, global = true, value_name = "FILE")]
    pub topology: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// An exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u8);

impl Status {
    pub const YES: Self = Self(0);
    /// A refused pod, an error finding or a difference.
    pub const NO: Self = Self(1);
    pub const BAD_INPUT: Self = Self(2);
}
