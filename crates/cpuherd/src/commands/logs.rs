//! `cpuherd logs`: what a detached workload has written.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, IsTerminal, Read, Seek, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::Args;

use super::wait::Awaited;
use crate::options::{Common, Status};
use crate::output;

const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);
/// In bytes. A longer line is printed in several.
const LONGEST_PIECE: u64 = 1 << 20;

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
        match print_rest(&mut log) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(Status::YES),
            copied => copied.with_context(|| format!("cannot print {}", path.display()))?,
        }
        if is_last {
            return Ok(Status::YES);
        }
        interval = FOLLOW_INTERVAL;
    }
}

fn print_rest(log: &mut File) -> io::Result<()> {
    // `> /dev/stdout` in a script truncates it, and so may logrotate.
    if log.metadata()?.len() < log.stream_position()? {
        log.rewind()?;
    }
    let mut out = io::stdout().lock();
    if out.is_terminal() {
        copy_as_text(log, &mut out)?;
    } else {
        io::copy(log, &mut out)?;
    }
    out.flush()
}

/// Escapes every control character but tabs and newlines.
fn copy_as_text(from: impl Read, to: &mut impl Write) -> io::Result<()> {
    let (mut from, mut line) = (BufReader::new(from), Vec::new());
    while from.by_ref().take(LONGEST_PIECE).read_until(b'\n', &mut line)? > 0 {
        let cells: Vec<_> =
            String::from_utf8_lossy(&line).split('\t').map(output::printable).collect();
        to.write_all(cells.join("\t").as_bytes())?;
        line.clear();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_terminal_gets_only_text() {
        let mut shown = Vec::new();
        copy_as_text(&b"a\tb\x1b[2J\n\xffc"[..], &mut shown).unwrap();
        assert_eq!(String::from_utf8(shown).unwrap(), "a\tb\\u{1b}[2J\n\u{fffd}c");
    }
}
