//! `run --report`: what a job was granted, how it ended, what it used, and what disturbed it.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use cpuherd_audit::{AuditReport, Verdict};
use cpuherd_model::Bytes;
use nix::libc::O_NOFOLLOW;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::{TimeVal, TimeValLike};
use nix::unistd::Uid;
use serde::Serialize;
use serde_json::json;

use super::detach::is_same;
use super::exit::FAILED;
use super::job::Refused;
use super::sampler::Sampler;
use super::sandbox::WorkloadSandbox;
use super::supervise::{Ending, Supervised};
use crate::output;
use crate::report::WorkloadReport;

/// It is opened before anything starts, and stays empty only if `run` is killed.
#[derive(Debug)]
pub struct ReportFile {
    path: PathBuf,
    file: File,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct RunReport {
    admitted: bool,
    #[serde(flatten)]
    workload: WorkloadReport,
    exit_status: u8,
    /// The one that ended it.
    signal: Option<i32>,
    wall_seconds: f64,
    cpu_seconds: f64,
    user_seconds: f64,
    system_seconds: f64,
    peak_memory_bytes: Bytes,
    involuntary_switches: u64,
    #[serde(flatten)]
    audit: AuditReport,
}

/// What the processes that this one has reaped used, with those that they reaped.
#[derive(Clone, Copy, Default)]
struct ChildUsage {
    user: Duration,
    system: Duration,
    largest: Bytes,
    voluntary_switches: u64,
    involuntary_switches: u64,
}

/// A measurement that is under way.
pub struct Measurement {
    workload: WorkloadReport,
    before: ChildUsage,
    sampler: Option<Sampler>,
}

impl ChildUsage {
    fn now() -> Self {
        let time = |time: TimeVal| Duration::from_micros(time.num_microseconds().unsigned_abs());
        let read = getrusage(UsageWho::RUSAGE_CHILDREN).map(|usage| Self {
            user: time(usage.user_time()),
            system: time(usage.system_time()),
            largest: Bytes(usage.max_rss().unsigned_abs() << 10),
            voluntary_switches: usage.voluntary_context_switches().unsigned_abs(),
            involuntary_switches: usage.involuntary_context_switches().unsigned_abs(),
        });
        read.unwrap_or_default()
    }
}

fn unaudited(error: impl std::fmt::Display) {
    output::notice(format_args!("the report has no verdict: {error:#}"));
}

impl Measurement {
    pub fn start(sandbox: &WorkloadSandbox) -> Self {
        Self { workload: sandbox.report(), before: ChildUsage::now(), sampler: None }
    }

    /// Init containers must have ended, since they may use the CPUs that are audited.
    pub fn start_audit(&mut self, sandbox: &WorkloadSandbox) {
        let (subjects, held) = sandbox.audited();
        let sampler = Sampler::start(sandbox.machine.clone(), subjects, held);
        self.sampler = sampler.map_err(unaudited).ok();
    }

    /// The workload's cgroups must still be there.
    pub fn finish(self, sandbox: &WorkloadSandbox, run: Supervised) -> impl Serialize + use<> {
        let (before, after) = (self.before, ChildUsage::now());
        let wakeups = after.voluntary_switches - before.voluntary_switches;
        let audit = self.sampler.and_then(|it| it.finish(wakeups).map_err(unaudited).ok());
        let audit = audit.filter(|_| !sandbox.has_moved());
        if sandbox.has_moved() {
            unaudited("its CPUs changed while it ran");
        }
        let unknown = || AuditReport {
            verdict: Verdict::Unknown,
            seconds: 0.0,
            holders: Vec::new(),
            findings: Vec::new(),
        };
        let (user, system) =
            (after.user.saturating_sub(before.user), after.system.saturating_sub(before.system));
        RunReport {
            admitted: true,
            workload: self.workload,
            exit_status: run.ending.status().0,
            signal: if let Ending::Signalled(number) = run.ending { Some(number) } else { None },
            wall_seconds: run.wall.as_secs_f64(),
            cpu_seconds: (user + system).as_secs_f64(),
            user_seconds: user.as_secs_f64(),
            system_seconds: system.as_secs_f64(),
            peak_memory_bytes: sandbox.peak_memory().unwrap_or(after.largest),
            involuntary_switches: after.involuntary_switches - before.involuntary_switches,
            audit: audit.unwrap_or_else(unknown),
        }
    }
}

/// Opens a path that exists, such as an earlier report or `/dev/stdout`.
fn reopen(path: &Path) -> io::Result<File> {
    for stream in [io::stdout().as_fd(), io::stderr().as_fd()] {
        // Opened anew, it would lose what it has, and the command's output would be overwritten.
        let stream = File::from(stream.try_clone_to_owned()?);
        if is_same(&stream, path) {
            return Ok(stream);
        }
    }
    // Whoever can write to the folder must not choose which file root overwrites.
    let entry = path.symlink_metadata()?;
    let is_own_link = entry.is_symlink() && entry.uid() == Uid::effective().as_raw();
    if entry.is_symlink() && !is_own_link {
        return Err(io::Error::other("it is another user's link\nName the file itself."));
    }
    let flags = if is_own_link { 0 } else { O_NOFOLLOW };
    File::options().write(true).create(true).truncate(true).custom_flags(flags).open(path)
}

impl ReportFile {
    /// A new file belongs to `owner`, the user that the command runs as.
    pub fn create(path: &Path, owner: Option<(u32, u32)>) -> anyhow::Result<Self> {
        let opened = match File::create_new(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => reopen(path),
            // Not every filesystem has owners.
            created => created.inspect(|file| {
                let (user, group) = owner.unzip();
                let _ = std::os::unix::fs::fchown(file, user, group);
            }),
        };
        let file = opened.with_context(|| format!("cannot write the report {}", path.display()))?;
        Ok(Self { path: path.to_owned(), file })
    }

    /// A failure is told, and does not hide how the command ended.
    pub fn write(&self, report: &impl Serialize) {
        let text = serde_json::to_string_pretty(report).map_err(io::Error::from);
        if let Err(error) = text.and_then(|text| (&self.file).write_all((text + "\n").as_bytes())) {
            output::notice(format_args!(
                "cannot write the report {}: {error}",
                self.path.display()
            ));
        }
    }

    /// For a job that never started.
    pub fn write_failure(&self, name: Option<&str>, error: &anyhow::Error) {
        let mut report = match error.downcast_ref::<Refused>() {
            Some(refused) => refused.to_json(),
            None => {
                json!({"admitted": false, "name": name, "message": format!("{error:#}")})
            }
        };
        report["exitStatus"] = FAILED.0.into();
        self.write(&report);
    }
}
