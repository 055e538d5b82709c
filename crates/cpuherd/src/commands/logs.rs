//! `cpuherd logs`: what a detached workload has written.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::Args;

use super::wait::Awaited;
use crate::options::{Common, Status};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);

/// Print what a detached workload has written, also after it has ended
#[derive(Debug, Args)]
#[command(after_help = "Example:
  cpuherd logs -f build")]
pub struct Arguments {
    /// The workload, as `cpuherd status` names it
    name: String,

    /// Go on printing until it ends
    #[arg(short, long)]
    follow: bool,
}

pub fn execute(Arguments { name, follow }: &Arguments, common: &Common) -> anyhow::Result<Status> {
    let workload = Awaited::find(name, common)?;
    if !workload.is_detached() {
        bail!("{name} was not detached, so its output goes to whoever started it");
    }
    let path = workload.linux.state_dir().log_file(name);
    let mut log = match File::open(&path) {
        // An empty log is removed when the workload ends.
        Err(error) if error.kind() == ErrorKind::NotFound => {
            ensure!(!workload.is_running(), "{name} has no log, since its output was redirected");
            return Ok(Status::YES);
        }
        log => log.with_context(|| format!("cannot read {}", path.display()))?,
    };
    let (ended, has_ended) = mpsc::channel();
    if *follow {
        std::thread::Builder::new().spawn(move || drop(ended.send(workload.wait())))?;
    } else {
        drop(ended);
    }
    let mut interval = Duration::ZERO;
    loop {
        let is_last = !matches!(has_ended.recv_timeout(interval), Err(RecvTimeoutError::Timeout));
        match io::copy(&mut log, &mut io::stdout().lock())
            .and_then(|_| io::Write::flush(&mut io::stdout()))
        {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(Status::YES),
            copied => copied.with_context(|| format!("cannot print {}", path.display()))?,
        }
        if is_last {
            return Ok(Status::YES);
        }
        interval = FOLLOW_INTERVAL;
    }
}
