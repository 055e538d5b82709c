//! Samples a workload's CPUs for as long as it runs, from CPUs that it does not use.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use cpuherd_audit::{AuditReport, Lifetime, Subject};
use cpuherd_host::noise::{self, Observer};
use cpuherd_host::{FileError, Root, signals};
use cpuherd_model::{CpuSet, Machine};

/// Counters cover all the time. Samples only add names and memory, so they grow rarer.
const INTERVALS: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(5)];
/// It sleeps at least this many times as long as a sample takes.
const REST: u32 = 4;

pub struct Sampler {
    /// Takes the number of the command's wake-ups, once it has ended.
    finish: Sender<u64>,
    thread: JoinHandle<Result<AuditReport, FileError>>,
}

impl Sampler {
    /// Returns once the first sample is taken. `held` are the CPUs of all owners.
    pub fn start(machine: Machine, subjects: Vec<Subject>, held: CpuSet) -> anyhow::Result<Self> {
        let own = subjects.iter().filter(|subject| !subject.is_shared).map(|subject| &subject.cpus);
        let own: CpuSet = own.collect();
        noise::step_aside(&[&(&machine.with_siblings(&own) | &held), &held, &own]);
        let take = |machine: &Machine, subjects: &[Subject]| {
            noise::sample(&Root::host(), machine, subjects, Observer::Command)
        };
        let mut life = Lifetime::new(take(&machine, &subjects)?);
        let (finish, finished) = mpsc::channel();
        let watch = move || {
            let (start, mut interval) = (Instant::now(), INTERVALS[0]);
            let wakeups = loop {
                let ended = finished.recv_timeout(interval);
                let sampling = Instant::now();
                life.add(take(&machine, &subjects)?);
                if ended != Err(RecvTimeoutError::Timeout) {
                    break ended.unwrap_or_default();
                }
                let usual = (start.elapsed() / 2).clamp(INTERVALS[0], INTERVALS[1]);
                interval = usual.max(sampling.elapsed() * REST);
            };
            let (first, last) = life.ends(wakeups);
            Ok(cpuherd_audit::audit(&machine, &subjects, &held, &first, &last))
        };
        // Signals are for the supervisor, and the thread inherits this.
        signals::hold();
        let thread = thread::Builder::new().spawn(watch).context("cannot start a thread")?;
        Ok(Self { finish, thread })
    }

    pub fn finish(self, wakeups: u64) -> anyhow::Result<AuditReport> {
        // It has ended already only if it failed.
        let _ = self.finish.send(wakeups);
        Ok(self.thread.join().map_err(|_| anyhow!("its thread failed"))??)
    }
}
