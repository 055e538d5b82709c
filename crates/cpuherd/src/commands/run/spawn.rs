//! Starts a container's process, confined before its first instruction.

use std::ffi::{CString, OsString};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use cpuherd_host::Scheduling;
use cpuherd_model::{Entrypoint, Pid};
use nix::sys::signal::SigSet;
use rustix::thread::CapabilitySet;

use super::confinement::{self, Confinement, ProcessAttributes};
use super::exit::{CANNOT_EXECUTE, FAILED, NOT_FOUND};
use super::process::ProcessFlags;
use super::user::{self, Identity};
use crate::options::Status;
use crate::output;

const EXCLUSIVE_CPUS: &str = "CPUHERD_EXCLUSIVE_CPUS";

#[derive(Debug)]
pub struct Spawner {
    attributes: ProcessAttributes,
    env: Vec<(OsString, OsString)>,
    /// The signals that the caller had blocked, which the command is to inherit.
    callers_mask: SigSet,
    streams: Option<[File; 2]>,
}

impl Spawner {
    pub fn new(flags: &ProcessFlags) -> anyhow::Result<Self> {
        let attributes = ProcessAttributes {
            identity: user::choose(flags.user.as_deref())?,
            scheduling: flags.sched,
            may_lock_memory: flags.memlock,
        };
        let (env, callers_mask) = (flags.setenv.clone(), SigSet::thread_get_mask()?);
        Ok(Self { attributes, env, callers_mask, streams: None })
    }

    /// `None` if processes run as the caller.
    pub fn identity(&self) -> Option<&Identity> {
        self.attributes.identity.as_ref()
    }

    pub fn uid(&self) -> Option<u32> {
        self.identity().map(|identity| identity.uid.as_raw())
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
        confinement: Confinement,
    ) -> Result<Pid, Status> {
        let child = self.command(title, process, confinement).and_then(|mut it| it.spawn());
        child.map(|child| Pid(child.id())).map_err(|error| self.explain(title, process, &error))
    }

    /// The same in this process's place, so it returns only on failure.
    pub fn exec(&self, title: &str, process: &Entrypoint, confinement: Confinement) -> Status {
        let command = self.command(title, process, confinement);
        self.explain(title, process, &command.map_or_else(|error| error, |mut it| it.exec()))
    }

    /// What to try when the command, which sudo's caller ran as, has failed at once.
    pub fn hint_for_early_failure(&self) -> Option<String> {
        let user = self.identity().filter(|identity| identity.is_from_sudo)?;
        let ProcessAttributes { scheduling, may_lock_memory, .. } = self.attributes;
        let flags = [
            (!scheduling.is_some_and(Scheduling::is_real_time)).then_some("--sched fifo:50"),
            (!may_lock_memory).then_some("--memlock"),
            Some("--user root"),
        ];
        let flags = flags.into_iter().flatten().collect::<Vec<_>>().join(" or ");
        Some(format!(
            "it ran as {user}, and without the variables that sudo removes\n\
             If it lacked a privilege, add {flags}; for a variable, -E NAME=\"$NAME\"."
        ))
    }

    fn explain(&self, title: &str, process: &Entrypoint, error: &io::Error) -> Status {
        if let Some(fault) = confinement::explain(error, self.attributes.scheduling) {
            output::notice(format_args!("{title} {fault}"));
            return FAILED;
        }
        let program = process.command.first().cloned().unwrap_or_default();
        let is_searched = !program.as_encoded_bytes().contains(&b'/');
        let has_own_path = self.env.iter().any(|(name, _)| name == "PATH");
        let hint = match (error.kind(), self.identity().filter(|it| it.is_from_sudo)) {
            (ErrorKind::NotFound, _) if is_searched && user::is_under_sudo() && !has_own_path => {
                "\nsudo has a PATH of its own. Give the program's path, or add -E PATH=\"$PATH\"."
                    .to_owned()
            }
            (ErrorKind::PermissionDenied, Some(user)) => {
                format!("\nIt is run as {user}, who called sudo. For root, add --user root.")
            }
            _ => String::new(),
        };
        output::notice(format_args!("cannot run {}: {error}{hint}", program.display()));
        if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE }
    }

    #[expect(unsafe_code)]
    fn command(
        &self,
        title: &str,
        process: &Entrypoint,
        mut confinement: Confinement,
    ) -> io::Result<Command> {
        if let Some(score) = confinement.oom_score_adj.take_if(|score| !may_set_oom_score(*score)) {
            output::notice(format_args!(
                "{title} keeps its caller's OOM score: {score} needs CAP_SYS_RESOURCE"
            ));
        }
        let mut command = Command::new(process.command.first().cloned().unwrap_or_default());
        command.args(process.command.iter().skip(1)).args(&process.args);
        if let Some(account) = self.identity().and_then(|identity| identity.account.as_ref()) {
            command
                .env("HOME", &account.home)
                .env("USER", &account.name)
                .env("LOGNAME", &account.name);
        }
        if confinement.exclusive_cpus.is_empty() {
            // The caller may be a workload that has some.
            command.env_remove(EXCLUSIVE_CPUS);
        } else {
            command.env(EXCLUSIVE_CPUS, confinement.exclusive_cpus.to_string());
        }
        command.envs(process.env.iter().cloned()).envs(self.env.iter().cloned());
        if let Some([out, error]) = &self.streams {
            command.stdin(Stdio::null()).stdout(out.try_clone()?).stderr(error.try_clone()?);
        }
        let folder = process.working_dir.as_ref().map(|it| it.as_os_str().as_encoded_bytes());
        let steps =
            confinement.steps(self.attributes.clone(), folder.map(CString::new).transpose()?);
        let mask = self.callers_mask;
        let prepare = move || steps().and_then(|()| Ok(mask.thread_set_mask()?));
        // SAFETY: between fork and exec this only makes system calls, on what was prepared above.
        unsafe { command.pre_exec(prepare) };
        Ok(command)
    }
}

fn may_set_oom_score(score: i16) -> bool {
    score >= 0
        || rustix::thread::capabilities(None)
            .is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_RESOURCE))
}
