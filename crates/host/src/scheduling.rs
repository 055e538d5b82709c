//! Scheduling policies, as `sched_setattr` takes them.

use std::io;
use std::time::Duration;

use nix::libc;

const SCHED_DEADLINE: libc::c_int = 6;
const SCHED_FLAG_RESET_ON_FORK: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheduling {
    /// With a priority from 1 to [`Self::HIGHEST_PRIORITY`].
    Fifo(u32),
    RoundRobin(u32),
    Deadline {
        runtime: Duration,
        deadline: Duration,
        period: Duration,
    },
    Batch,
    Idle,
}

impl Scheduling {
    pub const HIGHEST_PRIORITY: u32 = 99;

    pub fn is_real_time(self) -> bool {
        !matches!(self, Self::Batch | Self::Idle)
    }

    /// It does not allocate, so it may be called between fork and exec.
    #[expect(unsafe_code)]
    pub fn apply_to_caller(self) -> io::Result<()> {
        let (policy, sched_priority) = match self {
            Self::Fifo(priority) => (libc::SCHED_FIFO, priority),
            Self::RoundRobin(priority) => (libc::SCHED_RR, priority),
            Self::Deadline { .. } => (SCHED_DEADLINE, 0),
            Self::Batch => (libc::SCHED_BATCH, 0),
            Self::Idle => (libc::SCHED_IDLE, 0),
        };
        let (sched_flags, times) = match self {
            // A deadline task may not fork or start a thread otherwise.
            Self::Deadline { runtime, deadline, period } => {
                (SCHED_FLAG_RESET_ON_FORK, [runtime, deadline, period])
            }
            _ => Default::default(),
        };
        let [sched_runtime, sched_deadline, sched_period] =
            times.map(|time| time.as_nanos().try_into().unwrap_or(u64::MAX));
        let attributes = libc::sched_attr {
            // The kernel takes this for the first version's size.
            size: 0,
            sched_policy: policy.cast_unsigned(),
            sched_flags,
            sched_nice: rustix::process::getpriority_process(None)?,
            sched_priority,
            sched_runtime,
            sched_deadline,
            sched_period,
        };
        // SAFETY: the kernel reads the structure's first version, which this is.
        let result = unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}
