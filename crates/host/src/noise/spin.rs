//! Spins on a CPU, reading the clock. Whatever takes the CPU away shows as a gap.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use cpuherd_audit::jitter::{Histogram, Jitter};
use cpuherd_model::CpuId;
use rustix::thread::sched_getcpu;

use crate::affinity::{self, CALLER};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SpinError {
    #[error("CPU {0} is outside the cpuset of this process")]
    Refused(CpuId),
    #[error("CPU {0} was taken from this process while it was measured")]
    Moved(CpuId),
}

/// Takes the calling thread to `cpu`, and spins for `length` or until `stop` is set.
pub fn spin(cpu: CpuId, length: Duration, stop: &AtomicBool) -> Result<Jitter, SpinError> {
    affinity::set(CALLER, &[cpu].into_iter().collect()).map_err(|_| SpinError::Refused(cpu))?;
    let reading = (0..1000).map(|_| Instant::now().elapsed()).min().unwrap_or_default();
    let mut histogram = Histogram::new(reading);
    let start = Instant::now();
    let (end, mut last) = (start + length, start);
    while last < end && !stop.load(Ordering::Relaxed) {
        let now = Instant::now();
        histogram.record(now - last);
        last = now;
    }
    if sched_getcpu() != cpu.0 as usize {
        return Err(SpinError::Moved(cpu));
    }
    Ok(histogram.finish(cpu, last - start))
}
