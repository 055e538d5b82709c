//! Starts a container's process, confined before its first instruction.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use cpuherd_host::AffinityMask;
use cpuherd_model::{CpuSet, Entrypoint, Pid};
use nix::libc;
use nix::sys::signal::SigSet;
use nix::unistd::{setgid, setgroups, setuid};
use rustix::fs::{Mode, OFlags};
use rustix::thread::CapabilitySet;

use super::exit::{CANNOT_EXECUTE, FAILED, NOT_FOUND};
use super::user::Identity;
use crate::options::Status;
use crate::output;

/// Only a number gets from the child to the parent, so the step that failed rides above the errno.
const STEP: i32 = 1 << 16;
const STEPS: [&str; 4] =
    ["join its cgroup", "set its CPU affinity", "change its user", "enter its working directory"];

#[derive(Debug)]
pub struct Confinement {
    /// See [`cpuherd_host::Linux::entrances`].
    pub entrances: Vec<File>,
    pub affinity: Option<CpuSet>,
    pub oom_score_adj: Option<i16>,
}

#[derive(Debug)]
pub struct Spawner {
    identity: Option<Identity>,
    /// The signals that the caller had blocked, which the command is to inherit.
    callers_mask: SigSet,
    streams: Option<[File; 2]>,
}

impl Spawner {
    pub fn new(identity: Option<Identity>) -> anyhow::Result<Self> {
        Ok(Self { identity, callers_mask: SigSet::thread_get_mask()?, streams: None })
    }

    pub fn uid(&self) -> Option<u32> {
        self.identity.as_ref().map(|identity| identity.uid.as_raw())
    }

    /// Whether processes have been cut off from the caller's streams.
    pub fn is_detached(&self) -> bool {
        self.streams.is_some()
    }

    /// Gives processes these for output and error, and nothing for input.
    pub fn redirect(&mut self, streams: [File; 2]) {
        self.streams = Some(streams);
    }

    /// On failure it has said why, and gives the status to exit with.
    pub fn spawn(
        &self,
        title: &str,
        process: &Entrypoint,
        mut confinement: Confinement,
    ) -> Result<Pid, Status> {
        if let Some(score) = confinement.oom_score_adj.take_if(|score| !may_set_oom_score(*score)) {
            output::notice(format_args!(
                "{title} keeps its caller's OOM score: {score} needs CAP_SYS_RESOURCE"
            ));
        }
        let program = process.command.first().cloned().unwrap_or_default();
        let child =
            self.command(&program, process, confinement).and_then(|mut command| command.spawn());
        child.map(|child| Pid(child.id())).map_err(|error| {
            let code = error.raw_os_error().unwrap_or(0);
            if let Some(step) =
                usize::try_from(code / STEP - 1).ok().and_then(|step| STEPS.get(step))
            {
                output::notice(format_args!(
                    "{title} could not {step}: {}",
                    io::Error::from_raw_os_error(code % STEP)
                ));
                if code == STEP + libc::EINVAL {
                    output::notice(
                        "A kernel with CONFIG_RT_GROUP_SCHED keeps real-time processes out of new \
                         cgroups. Start cpuherd under the normal scheduling policy.",
                    );
                }
                return FAILED;
            }
            output::notice(format_args!("cannot run {}: {error}", program.display()));
            if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE }
        })
    }

    #[expect(unsafe_code)]
    fn command(
        &self,
        program: &std::ffi::OsStr,
        process: &Entrypoint,
        confinement: Confinement,
    ) -> io::Result<Command> {
        let mut command = Command::new(program);
        command.args(process.command.iter().skip(1)).args(&process.args);
        if let Some(account) = self.identity.as_ref().and_then(|identity| identity.account.as_ref())
        {
            command
                .env("HOME", &account.home)
                .env("USER", &account.name)
                .env("LOGNAME", &account.name);
        }
        command.envs(process.env.iter().cloned());
        if let Some([out, error]) = &self.streams {
            command.stdin(Stdio::null()).stdout(out.try_clone()?).stderr(error.try_clone()?);
        }
        let folder = process
            .working_dir
            .as_ref()
            .map(|folder| std::ffi::CString::new(folder.as_os_str().as_encoded_bytes()));
        let folder = folder.transpose()?;
        let (identity, mask) = (self.identity.clone(), self.callers_mask);
        let affinity = confinement.affinity.as_ref().map(AffinityMask::new);
        let score = confinement.oom_score_adj.map(|score| score.to_string());
        let confine = move || {
            let step = |number: i32, result: io::Result<()>| {
                result.map_err(|error| {
                    io::Error::from_raw_os_error(number * STEP + error.raw_os_error().unwrap_or(0))
                })
            };
            step(
                1,
                confinement.entrances.iter().try_for_each(|mut entrance| entrance.write_all(b"0")),
            )?;
            step(2, affinity.as_ref().map_or(Ok(()), AffinityMask::apply_to_caller))?;
            if let Some(score) = &score {
                // A user namespace has the capability and is still refused a lower score.
                let file = rustix::fs::open(
                    c"/proc/self/oom_score_adj",
                    OFlags::WRONLY | OFlags::CLOEXEC,
                    Mode::empty(),
                );
                let _ = file.and_then(|file| rustix::io::write(file, score.as_bytes()));
            }
            step(3, identity.as_ref().map_or(Ok(()), assume))?;
            step(4, folder.as_ref().map_or(Ok(()), |folder| Ok(rustix::process::chdir(folder)?)))?;
            Ok(mask.thread_set_mask()?)
        };
        // SAFETY: between fork and exec this only makes system calls, on what was prepared above.
        unsafe { command.pre_exec(confine) };
        Ok(command)
    }
}

fn assume(identity: &Identity) -> io::Result<()> {
    setgroups(&identity.groups)?;
    setgid(identity.gid)?;
    Ok(setuid(identity.uid)?)
}

fn may_set_oom_score(score: i16) -> bool {
    score >= 0
        || rustix::thread::capabilities(None)
            .is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_RESOURCE))
}
