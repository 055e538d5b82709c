//! `--detach`: the work goes on in a session of its own, and the caller returns once it has begun.

use std::fs::{DirBuilder, File};
use std::io::{self, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::ForkResult;
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use super::exit::FAILED;
use super::sandbox::WorkloadSandbox;
use super::spawn::Spawner;
use crate::options::{Common, Format, Status};
use crate::output;

pub enum Side {
    /// The work has begun, or has failed with this status.
    Caller(Status),
    Background(Detached),
}

#[derive(Debug)]
pub struct Detached {
    caller: PipeWriter,
    /// What takes the place of standard output and error.
    streams: Option<[File; 2]>,
}

/// The caller has no other thread yet.
#[expect(unsafe_code)]
pub fn fork() -> anyhow::Result<Side> {
    let (mut outcome, caller) = io::pipe()?;
    // SAFETY: with one thread, the child may do whatever the parent could.
    match unsafe { nix::unistd::fork() }.context("cannot start a process")? {
        ForkResult::Child => {
            rustix::process::setsid()?;
            Ok(Side::Background(Detached { caller, streams: None }))
        }
        ForkResult::Parent { child } => {
            drop(caller);
            Ok(Side::Caller(match outcome.read_exact(&mut [0]).map_err(|_| waitpid(child, None)) {
                Ok(()) => Status::YES,
                Err(Ok(WaitStatus::Exited(_, code))) => code.try_into().map_or(FAILED, Status),
                Err(_) => FAILED,
            }))
        }
    }
}

/// A copy of a stream that goes to a file. A terminal or a pipe would keep its reader waiting.
fn if_redirected(stream: BorrowedFd<'_>) -> Option<File> {
    let file = File::from(stream.try_clone_to_owned().ok()?);
    let kind = rustix::fs::FileType::from_raw_mode(rustix::fs::fstat(&file).ok()?.st_mode);
    let is_sink = kind.is_char_device() && !rustix::termios::isatty(&file);
    (kind.is_file() || is_sink).then_some(file)
}

/// It belongs to the workload's user, who may open it again as `/dev/stdout`.
fn create_log(path: &Path, spawner: &Spawner) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o755).create(path.parent().unwrap_or(path))?;
    // A new file, since an earlier workload's user may still have the old one open.
    let _ = std::fs::remove_file(path);
    let log = File::options().create_new(true).append(true).mode(0o600).open(path)?;
    std::os::unix::fs::fchown(&log, spawner.uid(), None)?;
    Ok(log)
}

/// An empty log tells nothing, and would be all that is left behind.
pub fn remove_if_empty(log: &Path) {
    if log.metadata().is_ok_and(|log| log.len() == 0) {
        let _ = std::fs::remove_file(log);
    }
}

impl Detached {
    /// Chooses the workload's streams. Returns the log file, if one is needed.
    pub fn redirect(
        &mut self,
        sandbox: &WorkloadSandbox,
        common: &Common,
        spawner: &mut Spawner,
    ) -> anyhow::Result<Option<PathBuf>> {
        let out = if_redirected(io::stdout().as_fd()).filter(|_| common.output == Format::Text);
        let kept = [out, if_redirected(io::stderr().as_fd())];
        let path = sandbox.log().filter(|_| kept.iter().any(Option::is_none));
        let log = match &path {
            Some(path) => {
                output::notice(format_args!("its output goes to {}", path.display()));
                create_log(path, spawner)
                    .with_context(|| format!("cannot create {}", path.display()))?
            }
            None => File::options().write(true).open("/dev/null")?,
        };
        let [out, error] = kept.map(|kept| kept.map_or_else(|| log.try_clone(), Ok));
        let streams = [out?, error?];
        spawner.redirect([streams[0].try_clone()?, streams[1].try_clone()?]);
        self.streams = Some(streams);
        Ok(path)
    }

    /// Answers the caller, and lets go of its streams.
    pub fn let_go(mut self, sandbox: &WorkloadSandbox, common: &Common) -> anyhow::Result<()> {
        if common.output == Format::Json {
            output::answer(common.output, &sandbox.report(), String::new)?;
        }
        dup2_stdin(File::open("/dev/null")?)?;
        if let Some([out, error]) = &self.streams {
            dup2_stdout(out)?;
            dup2_stderr(error)?;
        }
        // A caller that has gone needs no answer.
        let _ = self.caller.write_all(&[0]);
        Ok(())
    }
}
