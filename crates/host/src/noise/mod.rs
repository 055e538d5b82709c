//! Reads what `audit` judges. Nothing is written, and no file is needed but `/proc/stat`.

mod counters;
mod holdings;
mod power;
mod spin;
mod subjects;
mod threads;

use std::time::Duration;

use cpuherd_audit::Subject;
use cpuherd_audit::sample::{Sample, Unseen};
use cpuherd_model::{CpuSet, Machine};

pub use self::counters::counters;
pub use self::holdings::quotas;
use self::holdings::{Holdings, SubjectProcesses};
pub(crate) use self::holdings::{add_mappings, add_node_counts};
pub use self::spin::{SpinError, spin};
pub use self::subjects::subjects;
use self::threads::Threads;
pub use crate::affinity::{own_cpus, step_aside};
use crate::topology::sysfs::{CPUS, Sysfs};
use crate::{CgroupMounts, FileError, Root};

const WORKQUEUES: &str = "/sys/devices/virtual/workqueue/cpumask";

/// Who takes a sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Observer {
    /// It leaves itself out, and walks page tables where no cgroup tells where memory is.
    Command,
    /// It counts itself like any other process, and never holds up a workload's page faults.
    Daemon,
}

pub fn sample(
    root: &Root,
    machine: &Machine,
    subjects: &[Subject],
    observer: Observer,
) -> Result<Sample, FileError> {
    let cpus: CpuSet = subjects.iter().map(|subject| &subject.cpus).collect();
    let watched = machine.with_siblings(&cpus);
    let uptime = uptime(root).unwrap_or(Duration::MAX);
    let mut threads = Threads::new(root, observer);
    let processes = threads.on(&watched);

    // The CPUs' time is held against the cgroups', so nothing slow comes between the two.
    let mounts = CgroupMounts::read(root).unwrap_or_default();
    let mut reader = Holdings::new(root, &mounts);
    let owners: Vec<_> =
        subjects.iter().map(|subject| SubjectProcesses::new(subject, &processes)).collect();
    let usage: Vec<_> = owners.iter().map(|owner| reader.usage(owner)).collect();
    let mut sample = Sample::new(counters(root, &watched)?);
    for ((subject, owner), usage) in subjects.iter().zip(&owners).zip(usage) {
        let holding = reader.holding(owner, usage, machine, observer);
        sample.holdings.insert(subject.name.clone(), holding);
    }

    let sysfs = Sysfs(root);
    sample.uptime = uptime;
    sample.routes = counters::routes(root, &sample.counters);
    sample.power = cpus.iter().map(|cpu| (cpu, power::read(root, cpu))).collect();
    sample.workqueue_cpus = sysfs.mask(WORKQUEUES).ok().flatten();
    // Without the argument, some kernels write "(null)" there.
    sample.tickless_cpus =
        sysfs.list(&format!("{CPUS}/nohz_full")).ok().flatten().unwrap_or_default();
    sample.init_cpus = threads.init_cpus();

    let lacks_routes = sample.routes.is_empty() && counters::has_devices(&sample.counters);
    let gaps = [
        (sample.counters.interrupts.is_empty(), true, "interrupts: /proc/interrupts lists none"),
        (lacks_routes, false, "where IRQs are routed: /proc/irq cannot be read"),
        (sample.workqueue_cpus.is_none(), false, "workqueues: their cpumask cannot be read"),
    ];
    let gaps = gaps.into_iter().filter(|&(is_there, ..)| is_there);
    sample.unseen = (threads.unseen().into_iter())
        .chain(gaps.map(|(_, is_essential, what)| Unseen { what: what.to_owned(), is_essential }))
        .chain(reader.unseen())
        .collect();
    sample.processes = processes;
    Ok(sample)
}

fn uptime(root: &Root) -> Option<Duration> {
    let seconds = root.read_text("/proc/uptime").ok()?.split(' ').next()?.parse().ok()?;
    Duration::try_from_secs_f64(seconds).ok()
}

/// From the unit of `/proc/stat` and of a thread's `stat`.
fn from_ticks(ticks: u64) -> Duration {
    Duration::from_millis(ticks.saturating_mul(1000) / rustix::param::clock_ticks_per_second())
}
