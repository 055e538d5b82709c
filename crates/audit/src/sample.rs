//! The evidence: what the kernel showed at one moment, with nothing concluded yet.
//!
//! Counters run from whenever the kernel started them. Only their differences mean anything.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use cpuherd_model::{Bytes, CpuId, CpuSet, NodeId, Pid};

#[derive(Clone, Debug)]
pub struct Sample {
    pub counters: Counters,
    /// When the reading began, on the clock of [`Thread::started`].
    pub uptime: Duration,
    /// Each with only those of its threads that may run on a subject's CPUs or their siblings.
    pub processes: Vec<Process>,
    /// By the key of [`Counters::interrupts`].
    pub routes: BTreeMap<String, Route>,
    /// By the subject's name.
    pub holdings: BTreeMap<String, SubjectUsage>,
    pub power: BTreeMap<CpuId, Power>,
    /// Where unbound workqueues may run.
    pub workqueue_cpus: Option<CpuSet>,
    /// `nohz_full=`.
    pub tickless_cpus: CpuSet,
    /// Where PID 1 may run, which is what its descendants inherit.
    pub init_cpus: Option<CpuSet>,
    pub unseen: Vec<Unseen>,
}

/// What is cheap to read, however many threads there are.
#[derive(Clone, Debug)]
pub struct Counters {
    pub at: Instant,
    pub times: BTreeMap<CpuId, Times>,
    /// By the first column of `/proc/interrupts`: a number, or a word such as `LOC`.
    pub interrupts: BTreeMap<String, Interrupt>,
}

/// A CPU's line in `/proc/stat`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Times {
    /// Running threads, the kernel's too.
    pub threads: Duration,
    /// In hard and soft interrupts.
    pub interrupts: Duration,
    pub stolen: Duration,
    pub idle: Duration,
}

#[derive(Clone, Debug)]
pub struct Interrupt {
    pub name: String,
    pub source: IrqSource,
    /// CPUs on which it never fired are left out.
    pub counts: BTreeMap<CpuId, u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IrqSource {
    Device,
    /// The CPU's own timer, which drives the tick.
    Timer,
    /// Another CPU.
    Peer,
}

#[derive(Clone, Debug)]
pub struct Route {
    /// Where it is delivered now.
    pub cpus: CpuSet,
    /// Whether the kernel lets anybody else choose.
    pub is_movable: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Process {
    pub name: String,
    pub cgroups: ProcessCgroups,
    pub threads: Vec<Thread>,
}

/// A process's cgroup in each hierarchy that matters here. On v2 they are all the same.
#[derive(Clone, Debug, Default)]
pub struct ProcessCgroups {
    /// The one by which systemd tells whose it is.
    pub unit: String,
    pub cpuset: String,
    pub cpu: String,
    pub memory: String,
}

#[derive(Clone, Debug)]
pub struct Thread {
    pub id: Pid,
    pub process: Pid,
    pub kind: ThreadKind,
    /// Since boot. It tells a thread from a later one with the same id.
    pub started: Duration,
    pub allowed: CpuSet,
    pub last_cpu: CpuId,
    pub is_runnable: bool,
    /// Reading every thread takes a while, so each has its own moment.
    pub at: Instant,
    pub ran: Duration,
    /// On a run queue. Zero where the kernel does not count it.
    pub waited: Duration,
    /// How often it was put on a CPU. Zero where the kernel does not count it.
    pub timeslices: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadKind {
    User,
    /// A kernel thread whose affinity can be set, such as `kswapd0`.
    Kernel,
    /// A kernel thread that serves one CPU, such as `ksoftirqd/3`.
    PerCpu,
    /// A worker of the unbound workqueues.
    Unbound,
    /// It handles this IRQ, and follows it.
    Handler(u32),
}

/// What a subject's cgroups and processes tell of it.
#[derive(Clone, Debug, Default)]
pub struct SubjectUsage {
    /// Its CPU time, that of threads that have ended included.
    pub usage: Option<Duration>,
    /// By cgroup: every quota over any of its threads.
    pub quotas: BTreeMap<String, QuotaUsage>,
    /// Anonymous and shared memory, and huge pages.
    pub memory: BTreeMap<NodeId, Bytes>,
    /// How often its threads were woken, those that have ended included. Zero if that is not known.
    pub wakeups: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct QuotaUsage {
    pub allowance: Duration,
    pub period: Duration,
    pub throttled_periods: u64,
    /// Added up over the CPUs.
    pub throttled: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct Power {
    pub governor: Option<String>,
    /// Those that are enabled.
    pub idle_states: Vec<IdleState>,
}

#[derive(Clone, Debug)]
pub struct IdleState {
    pub name: String,
    pub exit_latency: Duration,
    pub entries: u64,
}

/// Something that could not be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unseen {
    pub what: String,
    /// Without it, no CPU can be called quiet.
    pub is_essential: bool,
}

impl Sample {
    /// One that has nothing but its counters yet.
    pub fn new(counters: Counters) -> Self {
        Self {
            counters,
            uptime: Duration::ZERO,
            processes: Vec::new(),
            routes: BTreeMap::new(),
            holdings: BTreeMap::new(),
            power: BTreeMap::new(),
            workqueue_cpus: None,
            tickless_cpus: CpuSet::new(),
            init_cpus: None,
            unseen: Vec::new(),
        }
    }
}
