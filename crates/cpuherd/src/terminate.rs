//! Ends the processes of a cgroup: SIGTERM, a time of grace, then SIGKILL.

use std::time::{Duration, Instant};

use cpuherd_engine::cgroup::CgroupPath;
use cpuherd_host::Linux;
use cpuherd_model::Pid;
use cpuherd_node::{Fault, Host};
use nix::libc::{SIGCONT, SIGKILL, SIGTERM};

use crate::signals;

/// A process that outlives SIGKILL this long is stuck in the kernel.
const KILL_PATIENCE: Duration = Duration::from_secs(30);

/// Waits until none of `cgroups` holds a process, and says whether that came about in time.
pub fn wait_until_empty(
    linux: &Linux,
    cgroups: &[CgroupPath],
    patience: Duration,
) -> Result<bool, Fault> {
    let start = Instant::now();
    for cgroup in cgroups {
        while linux.is_populated(cgroup)? {
            if start.elapsed() >= patience {
                return Ok(false);
            }
            std::thread::sleep(
                (start.elapsed() / 8).clamp(Duration::from_micros(200), Duration::from_millis(50)),
            );
        }
    }
    Ok(true)
}

/// Signals every process but the caller's, which may itself have been started in the workload.
fn signal_all(linux: &Linux, cgroups: &[CgroupPath], numbers: &[i32]) -> Result<(), Fault> {
    for cgroup in cgroups {
        for pid in
            linux.processes(cgroup)?.into_iter().filter(|&pid| pid != Pid(std::process::id()))
        {
            for &number in numbers {
                signals::send(pid, number);
            }
        }
    }
    Ok(())
}

pub fn terminate(linux: &Linux, cgroups: &[CgroupPath], grace: Duration) -> Result<(), Fault> {
    if !grace.is_zero() {
        // A stopped process has to run to act on SIGTERM.
        signal_all(linux, cgroups, &[SIGTERM, SIGCONT])?;
    }
    let (start, mut patience) = (Instant::now(), grace);
    while !wait_until_empty(linux, cgroups, patience)? {
        if start.elapsed() > grace.saturating_add(KILL_PATIENCE) {
            let folders: Vec<_> = cgroups.iter().map(|cgroup| linux.locate(cgroup, None)).collect();
            return Err(Fault::new(format_args!(
                "a process in {} does not end on SIGKILL",
                folders.join(" or ")
            ))
            .with_remedy("It is stuck in the kernel, and keeps what it holds until it ends."));
        }
        let one_by_one: Vec<_> =
            cgroups.iter().filter(|cgroup| !linux.kill_at_once(cgroup)).cloned().collect();
        signal_all(linux, &one_by_one, &[SIGKILL])?;
        patience = Duration::from_millis(100);
    }
    Ok(())
}
