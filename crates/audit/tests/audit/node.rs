//! Eight CPUs on two nodes, with siblings adjacent. `db` holds 4-6, and starts out quiet.

use std::time::{Duration, Instant};

use cpuherd_audit::sample::{
    Counters, Interrupt, IrqSource, Process, ProcessCgroups, Route, Sample, SubjectUsage, Thread,
    ThreadKind, Times,
};
use cpuherd_audit::{AuditReport, Manager, Members, Noise, Subject, audit};
use cpuherd_model::{Bytes, CoreId, Cpu, CpuId, CpuSet, Machine, NodeId, NumaNode, Pid};

pub const DB: &str = "/cpuherd/db";
const UPTIME: Duration = Duration::from_secs(100);

pub struct Node {
    pub machine: Machine,
    pub subjects: Vec<Subject>,
    pub before: Sample,
    pub after: Sample,
}

pub fn cpus(list: &str) -> CpuSet {
    list.parse().unwrap()
}

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

impl Node {
    pub fn quiet() -> Self {
        let cpu = |id| Cpu {
            id: CpuId(id),
            core: Some(CoreId(id / 2)),
            socket: None,
            numa: Some(NodeId(id / 4)),
            l3: None,
            online: true,
            core_type: None,
            isolated: false,
        };
        let numa = |id| NumaNode {
            id: NodeId(id),
            memory_bytes: Some(Bytes(1 << 32)),
            distances: None,
            hugepages: [].into(),
        };
        let (all, numa) = ((0..8).map(cpu).collect(), (0..2).map(numa).collect());
        let start = Instant::now();
        let [before, after] = [ms(0), ms(1000)].map(|idle| {
            let times =
                (0..8).map(|cpu| (CpuId(cpu), Times { idle, ..Times::default() })).collect();
            Sample {
                uptime: UPTIME + idle,
                tickless_cpus: cpus("4-7"),
                workqueue_cpus: Some(cpus("0-3")),
                holdings: [("db".to_owned(), SubjectUsage::default())].into(),
                ..Sample::new(Counters { at: start + idle, times, interrupts: [].into() })
            }
        });
        let db = Subject::new(
            "db".to_owned(),
            cpus("4-6"),
            Members::Cgroup(DB.to_owned()),
            Manager::Run,
        );
        let machine = Machine { cpus: all, numa, ..Machine::default() };
        let mut node = Self { machine, subjects: vec![db], before, after };
        node.process("postgres", DB, "4-6", 4, 0);
        node
    }

    /// Adds a process of one thread that ran for `ran` ms on `cpu`. Gives that thread in each sample.
    pub fn process(
        &mut self,
        name: &str,
        cgroup: &str,
        allowed: &str,
        cpu: u32,
        ran: u64,
    ) -> [&mut Thread; 2] {
        self.spend(cpu, ran, |times| &mut times.threads);
        let id = Pid(100 + u32::try_from(self.after.processes.len()).unwrap());
        [(&mut self.before, 0), (&mut self.after, ran)].map(|(sample, ran)| {
            let thread = Thread {
                timeslices: 0,
                id,
                process: id,
                kind: ThreadKind::User,
                started: ms(5),
                allowed: cpus(allowed),
                last_cpu: CpuId(cpu),
                is_runnable: true,
                at: sample.counters.at,
                ran: ms(60_000 + ran),
                waited: ms(0),
            };
            let [unit, cpuset, cpu, memory] = [cgroup; 4].map(str::to_owned);
            let cgroups = ProcessCgroups { unit, cpuset, cpu, memory };
            sample.processes.push(Process {
                name: name.to_owned(),
                cgroups,
                threads: vec![thread],
            });
            &mut sample.processes.last_mut().unwrap().threads[0]
        })
    }

    pub fn kernel_thread(
        &mut self,
        name: &str,
        kind: ThreadKind,
        allowed: &str,
        cpu: u32,
        ran: u64,
    ) {
        for thread in self.process(name, "", allowed, cpu, ran) {
            thread.kind = kind;
        }
    }

    /// Turns some of a CPU's idle time into another kind.
    pub fn spend(&mut self, cpu: u32, millis: u64, kind: fn(&mut Times) -> &mut Duration) {
        let times = self.after.counters.times.get_mut(&CpuId(cpu)).unwrap();
        times.idle -= ms(millis);
        *kind(times) += ms(millis);
    }

    /// Its counter wraps on the way.
    pub fn interrupt(&mut self, key: &str, source: IrqSource, cpu: u32, fired: u32) {
        for (sample, fired) in [(&mut self.before, 0), (&mut self.after, fired)] {
            let counts = [(CpuId(cpu), u32::MAX.wrapping_add(fired))].into();
            let interrupt = Interrupt { name: "eth0".to_owned(), source, counts };
            sample.counters.interrupts.insert(key.to_owned(), interrupt);
        }
    }

    pub fn irq(&mut self, key: &str, cpu: u32, fired: u32, is_movable: bool) {
        self.interrupt(key, IrqSource::Device, cpu, fired);
        self.after
            .routes
            .insert(key.to_owned(), Route { cpus: cpus(&cpu.to_string()), is_movable });
    }

    pub fn holdings(&mut self) -> [&mut SubjectUsage; 2] {
        [&mut self.before, &mut self.after].map(|sample| sample.holdings.get_mut("db").unwrap())
    }

    pub fn report(&self) -> AuditReport {
        audit(&self.machine, &self.subjects, &CpuSet::new(), &self.before, &self.after)
    }

    /// Each finding in its order, as `severity code cpus harm`.
    pub fn found(&self) -> Vec<String> {
        let line = |Noise { finding, cpus, harm, .. }: &Noise| {
            format!("{} {} {cpus} {harm}", finding.severity, finding.code)
        };
        self.report().findings.iter().map(line).collect()
    }

    #[track_caller]
    pub fn noise(&self, code: &str) -> Noise {
        let mut all = self.report().findings.into_iter();
        all.find(|noise| noise.finding.code.name() == code).unwrap_or_else(|| panic!("no {code}"))
    }

    pub fn verdicts(&self) -> Vec<String> {
        let holders = self.report().holders;
        holders.iter().flat_map(|holder| &holder.cpus).map(|cpu| cpu.verdict.to_string()).collect()
    }
}
