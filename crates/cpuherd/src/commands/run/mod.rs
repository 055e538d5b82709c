//! `cpuherd run`: starts a command or a pod on what it was granted, and looks after it.

mod accounts;
mod admission;
mod arguments;
mod best_effort;
mod clients;
mod confinement;
mod detach;
mod dry_run;
mod escapes;
mod exit;
mod grant;
mod job;
mod kubernetes;
mod memory_guard;
pub mod orphan;
mod pause;
mod process;
mod queue;
mod report;
mod sampler;
mod sandbox;
mod spawn;
mod supervise;
mod user;
mod watch;

use std::time::Duration;

use anyhow::ensure;
use cpuherd_host::{ExitFile, signals};

pub use self::arguments::Arguments;
pub use self::confinement::Confinement;
use self::detach::Detached;
pub use self::exit::FAILED;
use self::job::Job;
pub use self::job::ticket;
pub use self::pause::Pause;
pub use self::process::ProcessFlags;
use self::report::{Measurement, ReportFile};
pub use self::sandbox::LEFTOVER_GRACE;
use self::sandbox::WorkloadSandbox;
pub use self::spawn::Spawner;
use self::supervise::{Ending, Supervised, supervise};
pub use self::watch::announce_resize;
use crate::live::{connect, require_this_host};
use crate::options::{Common, Status};
use crate::{load, output};

/// A command that fails within this may have lacked something that it needs to start.
const AT_ONCE: Duration = Duration::from_secs(2);
/// The statuses with which programs and shells usually answer a refusal or a missing file.
const FOR_WANT_OF_SOMETHING: [u8; 5] = [1, 2, 126, 127, 255];

pub fn execute(arguments: &Arguments, common: &Common) -> anyhow::Result<Status> {
    // A caller that ignores SIGCHLD would have this process's children reaped unseen.
    signals::restore_default(nix::libc::SIGCHLD);
    // Their failures go in the report too, or an earlier one would pass for this run's.
    let (job, spawner) = (Job::new(arguments, common), Spawner::new(&arguments.process));
    let name = job.as_ref().ok().map(|job| job.pod.name.clone()).or(arguments.name.clone());
    let owner = spawner
        .as_ref()
        .ok()
        .and_then(Spawner::identity)
        .map(|user| (user.uid.as_raw(), user.gid.as_raw()));
    let report = arguments.report.as_deref().map(|path| ReportFile::create(path, owner));
    let report = report.transpose()?;
    job.and_then(|job| start(&job, spawner?, report.as_ref(), arguments, common))
        .inspect_err(|error| report.iter().for_each(|it| it.write_failure(name.as_deref(), error)))
}

fn start(
    job: &Job,
    spawner: Spawner,
    report: Option<&ReportFile>,
    arguments: &Arguments,
    common: &Common,
) -> anyhow::Result<Status> {
    let (live, offer) = connect(common)?;
    clients::refuse(job, &live, offer.as_ref(), arguments)?;
    if arguments.dry_run {
        return dry_run::execute(job, &live, offer, common);
    }
    require_this_host(common)?;
    ensure!(load::root(common)?.is_host(), "`run` takes no --root; run it on the host itself");
    // This and the pause process fork, which is safe only while there is no other thread.
    let mut detached = match arguments.detach.then(detach::fork).transpose()? {
        Some(detach::Side::Caller(status)) => return Ok(status),
        Some(detach::Side::Background(detached)) => Some(detached),
        None => None,
    };
    let sandbox = admission::move_in(job, live, offer.as_ref(), arguments)?;
    let ending = look_after(job, &sandbox, spawner, detached.as_mut(), report, (arguments, common));
    sandbox.leave();
    // Whoever waits for the workload goes on once its CPUs are back.
    drop(detached);
    Ok(ending?.conclude())
}

fn look_after(
    job: &Job,
    sandbox: &WorkloadSandbox,
    mut spawner: Spawner,
    mut detached: Option<&mut Detached>,
    report: Option<&ReportFile>,
    (arguments, common): (&Arguments, &Common),
) -> anyhow::Result<Ending> {
    if !arguments.quiet {
        output::notice(grant::in_one_line(sandbox, &spawner));
    }
    if let Some(detached) = &mut detached {
        detached.redirect(sandbox, common, &mut spawner)?;
    } else if let Some(state) = sandbox.state_dir() {
        ExitFile::remove(state, sandbox.workload.name());
    }
    let mut measurement = report.map(|_| Measurement::start(sandbox));
    let initialized = || measurement.iter_mut().for_each(|it| it.start_audit(sandbox));
    let run = supervise(job, sandbox, &spawner, initialized, || {
        detached.as_mut().map_or(Ok(()), |detached| detached.let_go(sandbox, common))
    });
    // Its thread has to end whatever came of the job.
    let known = run.as_ref().copied().unwrap_or_default();
    let measured = measurement.map(|measurement| measurement.finish(sandbox, known));
    let run = run?;
    report.zip(measured).iter().for_each(|(report, measured)| report.write(measured));
    hint(run, sandbox, &spawner, arguments);
    if let Some(detached) = detached {
        detached.record(run.ending.status());
    }
    Ok(run.ending)
}

/// Names what cpuherd withheld from a command that has failed.
fn hint(run: Supervised, sandbox: &WorkloadSandbox, spawner: &Spawner, arguments: &Arguments) {
    if run.ending.status() == Status::YES || run.wall.is_zero() {
        return;
    }
    let failed_at_once =
        FOR_WANT_OF_SOMETHING.contains(&run.ending.status().0) && run.wall < AT_ONCE;
    let of_sudo =
        || spawner.hint_for_early_failure().filter(|_| failed_at_once && !arguments.quiet);
    sandbox.hint_for_huge_pages().or_else(of_sudo).into_iter().for_each(output::notice);
}
