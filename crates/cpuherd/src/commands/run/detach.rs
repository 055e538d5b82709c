//! `--detach`: the work goes on in a session of its own, and the caller returns once it has begun.

use std::fs::{File, Metadata};
use std::io::{self, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use cpuherd_host::{ExitFile, StateDir};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::ForkResult;
use rustix::process::{Signal, set_parent_process_death_signal};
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
    caller: Option<PipeWriter>,
    /// What takes the place of standard output and error.
    streams: Option<[File; 2]>,
    log: Option<PathBuf>,
    exit: Option<ExitFile>,
}

/// The caller has no other thread yet.
#[expect(unsafe_code)]
pub fn fork() -> anyhow::Result<Side> {
    let (mut outcome, caller) = io::pipe()?;
    // SAFETY: with one thread, the child may do whatever the parent could.
    match unsafe { nix::unistd::fork() }.context("cannot start a process")? {
        ForkResult::Child => {
            rustix::process::setsid()?;
            // A caller that is cancelled while this waits for room must not leave it waiting.
            set_parent_process_death_signal(Some(Signal::TERM))?;
            let (streams, log, exit) = Default::default();
            Ok(Side::Background(Detached { caller: Some(caller), streams, log, exit }))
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

pub fn is_same(file: &File, path: &Path) -> bool {
    let id = |found: io::Result<Metadata>| found.map(|it| (it.dev(), it.ino())).ok();
    id(file.metadata()) == id(path.metadata())
}

/// It belongs to the workload's user, who may open it again as `/dev/stdout`.
fn create_log(path: &Path, spawner: &Spawner) -> io::Result<File> {
    // A new file, since an earlier workload's user may still have the old one open.
    let _ = std::fs::remove_file(path);
    let log = File::options().create_new(true).append(true).mode(0o600).open(path)?;
    std::os::unix::fs::fchown(&log, spawner.uid(), None)?;
    Ok(log)
}

impl Detached {
    /// Chooses the workload's streams, and the files that outlast it.
    pub fn redirect(
        &mut self,
        sandbox: &WorkloadSandbox,
        common: &Common,
        spawner: &mut Spawner,
    ) -> anyhow::Result<()> {
        set_parent_process_death_signal(None)?;
        let (state, name) = (sandbox.state_dir(), sandbox.workload.name());
        let out = if_redirected(io::stdout().as_fd()).filter(|_| common.output == Format::Text);
        let kept = [out, if_redirected(io::stderr().as_fd())];
        let path = state.map(|state| state.log_file(name));
        // An earlier workload's log must not pass for this one's, unless output was sent there.
        let is_kept = |path: &PathBuf| kept.iter().flatten().any(|file| is_same(file, path));
        if let Some(earlier) = path.as_ref().filter(|path| !is_kept(path)) {
            let _ = std::fs::remove_file(earlier);
        }
        let path = path.filter(|_| kept.iter().any(Option::is_none));
        let log = match &path {
            Some(path) => {
                output::notice(format_args!("its output goes to {}", path.display()));
                state.map(StateDir::create_logs).transpose()?;
                create_log(path, spawner)
                    .with_context(|| format!("cannot create {}", path.display()))?
            }
            None => File::options().write(true).open("/dev/null")?,
        };
        let [out, error] = kept.map(|kept| kept.map_or_else(|| log.try_clone(), Ok));
        let streams = [out?, error?];
        spawner.redirect([streams[0].try_clone()?, streams[1].try_clone()?]);
        (self.streams, self.log) = (Some(streams), path);
        if let Some((state, ticket)) = state.zip(sandbox.workload.owner.ticket) {
            let unknown = |fault| {
                output::notice(format_args!("{fault}\n`cpuherd wait` will not know how it ended."));
            };
            self.exit = ExitFile::create(state, name, ticket).map_err(unknown).ok();
        }
        Ok(())
    }

    pub fn record(&self, status: Status) {
        if let Some(Err(error)) = self.exit.as_ref().map(|exit| exit.record(status.0)) {
            output::notice(format_args!("cannot record its exit status, {}: {error}", status.0));
        }
        // An empty log tells nothing.
        if let Some(log) =
            self.log.as_ref().filter(|log| log.metadata().is_ok_and(|it| it.len() == 0))
        {
            let _ = std::fs::remove_file(log);
        }
    }

    /// Answers the caller, and lets go of its streams.
    pub fn let_go(&mut self, sandbox: &WorkloadSandbox, common: &Common) -> anyhow::Result<()> {
        if common.output == Format::Json {
            output::answer(common.output, &sandbox.report(), String::new)?;
        }
        dup2_stdin(File::open("/dev/null")?)?;
        if let Some([out, error]) = &self.streams {
            dup2_stdout(out)?;
            dup2_stderr(error)?;
        }
        // A caller that has gone needs no answer.
        let _ = self.caller.take().map(|mut caller| caller.write_all(&[0]));
        Ok(())
    }
}
