//! The threads that may run on some CPUs. Any of them can end between two reads.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use cpuherd_audit::sample::{Process, ProcessCgroups, Thread, ThreadKind, Unseen};
use cpuherd_model::{CpuId, CpuSet, Pid};
use procfs_core::process::StatFlags;

use super::{Observer, from_ticks};
use crate::{FileError, Root, affinity, memberships};

pub(super) struct Threads<'a> {
    root: &'a Root,
    /// Whether the ids in this `/proc` are those that this process's system calls take.
    has_our_ids: bool,
    left_out: Option<Pid>,
    refusals: usize,
}

impl<'a> Threads<'a> {
    pub fn new(root: &'a Root, observer: Observer) -> Self {
        let own = root.read_link("/proc/self").ok().and_then(|id| id.to_str()?.parse().ok());
        Self {
            root,
            has_our_ids: root.has_our_processes(),
            left_out: own.map(Pid).filter(|_| observer == Observer::Command),
            refusals: 0,
        }
    }

    pub fn on(&mut self, cpus: &CpuSet) -> Vec<Process> {
        self.ids("/proc").into_iter().filter_map(|pid| self.process(pid, cpus)).collect()
    }

    pub fn init_cpus(&mut self) -> Option<CpuSet> {
        self.allowed(Pid(1), Pid(1))
    }

    pub fn unseen(&self) -> Option<Unseen> {
        let what = if !self.root.exists("/proc/1/stat") {
            "other users' processes: /proc does not show PID 1, as under hidepid".to_owned()
        } else if !self.root.read_text("/proc/2/stat").is_ok_and(|stat| stat.contains("(kthreadd)"))
        {
            "the host's processes and kernel threads: this is a PID namespace".to_owned()
        } else if self.refusals > 0 {
            format!("some processes: {} of their files may not be read", self.refusals)
        } else {
            return None;
        };
        Some(Unseen { what, is_essential: true })
    }

    fn process(&mut self, pid: Pid, cpus: &CpuSet) -> Option<Process> {
        if Some(pid) == self.left_out {
            return None;
        }
        let ids = self.ids(&format!("/proc/{pid}/task"));
        let threads: Vec<_> = ids.into_iter().filter_map(|id| self.thread(pid, id, cpus)).collect();
        let cgroups = match threads.first()?.kind {
            ThreadKind::User => placement(self.root, pid)?,
            _ => ProcessCgroups::default(),
        };
        let name = self.seen(self.root.read_text(format!("/proc/{pid}/comm")))?;
        Some(Process { name, cgroups, threads })
    }

    fn thread(&mut self, process: Pid, id: Pid, cpus: &CpuSet) -> Option<Thread> {
        let allowed = self.allowed(process, id).filter(|allowed| !allowed.is_disjoint(cpus))?;
        let folder = format!("/proc/{process}/task/{id}");
        let stat = self.seen(self.root.read_text(format!("{folder}/stat")))?;
        // The name is the thread's own choice, and may hold spaces and brackets.
        let (name, fields) = stat.split_once('(')?.1.rsplit_once(") ")?;
        let fields: Vec<_> = fields.split(' ').collect();
        // By their numbers in proc_pid_stat(5).
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let state = fields.first().copied().filter(|state| !matches!(*state, "Z" | "X"))?;

        let (ran, waited, timeslices) = match self.root.read_text(format!("{folder}/schedstat")) {
            Ok(text) => {
                let mut numbers = text.split(' ').map(str::parse);
                let mut next = || numbers.next()?.ok();
                (Duration::from_nanos(next()?), Duration::from_nanos(next()?), next().unwrap_or(0))
            }
            Err(_) => (from_ticks(field(14)?.saturating_add(field(15)?)), Duration::ZERO, 0),
        };
        Some(Thread {
            id,
            process,
            kind: kind(name, field(9)?, &allowed),
            started: from_ticks(field(22)?),
            last_cpu: CpuId(field(39)?.try_into().ok()?),
            is_runnable: state == "R",
            at: Instant::now(),
            allowed,
            ran,
            waited,
            timeslices,
        })
    }

    fn allowed(&mut self, process: Pid, id: Pid) -> Option<CpuSet> {
        if let Some(cpus) = self.has_our_ids.then(|| affinity::of(id)).flatten() {
            return Some(cpus);
        }
        let status = self.seen(self.root.read_text(format!("/proc/{process}/task/{id}/status")))?;
        status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?.parse().ok()
    }

    fn ids(&mut self, folder: &str) -> Vec<Pid> {
        let names = self.seen(self.root.list(folder)).unwrap_or_default();
        names.iter().filter_map(|name| name.parse().ok()).map(Pid).collect()
    }

    /// A refusal is counted. Any other failure means that the thread has ended.
    fn seen<T>(&mut self, result: Result<T, FileError>) -> Option<T> {
        let is_refusal = |error: &FileError| error.cause.kind() == ErrorKind::PermissionDenied;
        result.inspect_err(|error| self.refusals += usize::from(is_refusal(error))).ok()
    }
}

fn kind(name: &str, flags: u64, allowed: &CpuSet) -> ThreadKind {
    let has = |flag: StatFlags| flags & u64::from(flag.bits()) != 0;
    let irq = || name.strip_prefix("irq/")?.split('-').next()?.parse().ok();
    if !has(StatFlags::PF_KTHREAD) {
        ThreadKind::User
    } else if let Some(irq) = irq() {
        ThreadKind::Handler(irq)
    } else if has(StatFlags::PF_WQ_WORKER) && (name.starts_with("kworker/u") || allowed.len() > 1) {
        ThreadKind::Unbound
    } else if has(StatFlags::PF_NO_SETAFFINITY) {
        ThreadKind::PerCpu
    } else {
        ThreadKind::Kernel
    }
}

fn placement(root: &Root, pid: Pid) -> Option<ProcessCgroups> {
    let all = memberships(root, &pid.to_string()).ok()?;
    let of = |hierarchy| {
        let line = [hierarchy, "unified"]
            .into_iter()
            .find_map(|name| all.iter().find(|one| one.is_of(name)));
        line.map_or_else(|| "/".to_owned(), |line| line.path.clone())
    };
    let [unit, cpuset, cpu, memory] = ["name=systemd", "cpuset", "cpu", "memory"].map(of);
    Some(ProcessCgroups { unit, cpuset, cpu, memory })
}
