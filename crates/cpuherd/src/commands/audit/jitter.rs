//! `audit --jitter`: the gaps that a spinning thread sees, whatever causes them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{anyhow, bail, ensure};
use cpuherd_audit::jitter::Jitter;
use cpuherd_host::{Root, noise};
use cpuherd_model::{CpuSet, Machine};
use serde::Serialize;

use super::arguments::Arguments;
use super::histogram::histogram;
use super::subjects::Holders;
use crate::options::{Common, Status};
use crate::output;

/// Spinning on every free CPU of a large machine would starve its shared pool.
const MOST_BY_DEFAULT: usize = 4;
/// How often a long run looks whether a workload has been given its CPUs.
const VIGIL: Duration = Duration::from_secs(2);

#[derive(Serialize)]
struct JitterReport {
    jitter: Vec<Jitter>,
}

pub fn execute(
    arguments: &Arguments,
    common: &Common,
    root: &Root,
    machine: &Machine,
    holders: &Holders,
) -> anyhow::Result<Status> {
    ensure!(root.is_live(), "--jitter spins on the host that it runs on, so it takes no --root");
    let cpus = match &arguments.cpus {
        Some(cpus) => cpus.clone(),
        None => free_cpus(machine, holders, noise::own_cpus().as_ref())?,
    };
    if !arguments.even_if_held {
        require_free(&cpus, machine, holders)?;
    }
    let still_free = || {
        if arguments.even_if_held {
            return Ok(());
        }
        require_free(&cpus, machine, &Holders::find(common, root, machine)?)
    };
    let cores = machine.with_siblings(&cpus);
    let held = holders.cpus();
    noise::step_aside(&[&(&cores | &held), &(&cpus | &held)]);
    let report = JitterReport { jitter: measure(&cpus, arguments.duration, still_free)? };
    output::answer(common.output, &report, || {
        report.jitter.iter().map(histogram).collect::<Vec<_>>().join("\n\n")
    })?;
    Ok(Status::YES)
}

/// One thread each of the last few cores that nobody holds, and never more than half of those.
fn free_cpus(machine: &Machine, holders: &Holders, own: Option<&CpuSet>) -> anyhow::Result<CpuSet> {
    let taken = &machine.with_siblings(&holders.cpus()) | &holders.reserved_cpus;
    let is_free = |&cpu: &_| !taken.contains(cpu) && own.is_none_or(|own| own.contains(cpu));
    let free: Vec<_> =
        machine.cores().iter().filter_map(|core| core.iter().find(is_free)).collect();
    ensure!(!free.is_empty(), "every core is held or reserved; name the CPUs with --cpus");
    let count = (free.len() / 2).clamp(1, MOST_BY_DEFAULT);
    Ok(free.into_iter().rev().take(count).collect())
}

/// A sibling counts too: spinning there slows the holder.
fn require_free(cpus: &CpuSet, machine: &Machine, holders: &Holders) -> anyhow::Result<()> {
    const OVERRIDE: &str = "Add --even-if-held, with --cpus, to spin there all the same.";
    let cores = machine.with_siblings(cpus);
    if let Some(holder) = holders.all.iter().find(|one| !one.cpus.is_disjoint(&cores)) {
        let held = &holder.cpus & &cores;
        let name = output::line(&holder.name);
        bail!("{name} holds {held:#}, and spinning on {cpus:#} would slow it\n{OVERRIDE}");
    }
    if let Some(doubt) = holders.doubts.first() {
        bail!("cannot tell which CPUs are held, for lack of {doubt}\nRun it as root. {OVERRIDE}");
    }
    Ok(())
}

/// Spins on all of `cpus` at once, for as long as `may_go_on` does not fail.
fn measure(
    cpus: &CpuSet,
    length: Duration,
    may_go_on: impl Fn() -> anyhow::Result<()>,
) -> anyhow::Result<Vec<Jitter>> {
    let (stop, end, watcher) =
        (&AtomicBool::new(false), Instant::now() + length, &thread::current());
    let spin = move |cpu| {
        noise::spin(cpu, length, stop).inspect_err(|_| {
            stop.store(true, Ordering::Relaxed);
            watcher.unpark();
        })
    };
    thread::scope(|scope| {
        let spinners: Vec<_> = cpus.iter().map(|cpu| scope.spawn(move || spin(cpu))).collect();
        while Instant::now() + VIGIL < end && !stop.load(Ordering::Relaxed) {
            thread::park_timeout(VIGIL);
            may_go_on().inspect_err(|_| stop.store(true, Ordering::Relaxed))?;
        }
        let finish = |spinner: thread::ScopedJoinHandle<'_, Result<_, noise::SpinError>>| {
            let result = spinner.join().map_err(|_| anyhow!("a spinning thread failed"))?;
            result.map_err(|error| anyhow!("{error}\nChoose other CPUs with --cpus."))
        };
        spinners.into_iter().map(finish).collect()
    })
}

#[cfg(test)]
mod tests {
    use cpuherd_audit::jitter::Histogram;
    use cpuherd_audit::{Manager, Members, Subject};
    use cpuherd_fixtures::releases::Release;
    use cpuherd_model::{CoreId, Cpu, CpuId};

    use super::*;

    fn cpus(list: &str) -> CpuSet {
        list.parse().unwrap()
    }

    /// Siblings are adjacent.
    fn machine(count: u32) -> Machine {
        let cpu = |id| Cpu {
            id: CpuId(id),
            core: Some(CoreId(id / 2)),
            socket: None,
            numa: None,
            l3: None,
            online: true,
            core_type: None,
            isolated: false,
        };
        Machine { cpus: (0..count).map(cpu).collect(), ..Machine::default() }
    }

    fn holding(list: &str) -> Holders {
        let (members, manager) = (Members::Confined, Manager::Run);
        let db = Subject::new("db".to_owned(), cpus(list), members, manager);
        Holders { all: vec![db], reserved_cpus: cpus("0"), ..Holders::default() }
    }

    #[test]
    fn the_answer_keeps_each_releases_shape() {
        let jitter = Histogram::new(Duration::ZERO).finish(CpuId(6), Duration::from_secs(2));
        let now = serde_json::json!(JitterReport { jitter: vec![jitter] });
        for release in Release::all() {
            release.assert_shape_kept("live-jitter.json", &now);
        }
    }

    #[test]
    fn it_spins_on_a_few_cores_that_nobody_holds() {
        let chosen = |count, held, own: Option<&str>| {
            free_cpus(&machine(count), &holding(held), own.map(cpus).as_ref()).ok()
        };
        assert_eq!(chosen(64, "61", None), Some(cpus("54,56,58,62")));
        assert_eq!(chosen(8, "7", None), Some(cpus("4")));
        assert_eq!(chosen(8, "7", Some("0-3")), Some(cpus("2")));
        assert_eq!(chosen(4, "1-2", None), None);
    }

    #[test]
    fn a_held_cpu_its_sibling_and_a_doubt_are_all_refused() {
        let is_let = |list, holders| require_free(&cpus(list), &machine(8), holders).is_ok();
        let db = holding("2");
        assert_eq!(["2", "3", "4"].map(|list| is_let(list, &db)), [false, false, true]);
        let doubtful = Holders { doubts: vec!["the kubelet's pins".to_owned()], ..holding("2") };
        assert!(!is_let("4", &doubtful));
    }
}
