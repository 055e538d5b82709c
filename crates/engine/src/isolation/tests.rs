//! What the simulation's model lacks: threads, irqbalance, copies of narrowed masks, and siblings.

use cpuherd_model::{CoreId, Cpu, CpuId, Isolation, MilliCpu, SocketId};

use super::*;
use crate::{Placement, Size, StartedFrom, Workload};

const THREAD: ThreadId = ThreadId { id: Pid(7), started: 1 };

fn cpus(list: &str) -> CpuSet {
    list.parse().unwrap()
}

fn path(text: &str) -> CgroupPath {
    text.to_owned().try_into().unwrap()
}

/// A node, at first on v1, with two threads to a core, on which every step works.
struct Bench {
    machine: Machine,
    ledger: Ledger,
    survey: Survey,
    version: CgroupVersion,
}

impl Bench {
    fn new(count: u32) -> Self {
        let cpu = |id| Cpu {
            id: CpuId(id),
            core: Some(CoreId(id / 2)),
            socket: Some(SocketId(0)),
            numa: None,
            l3: None,
            online: true,
            core_type: None,
            isolated: false,
        };
        let machine = Machine { cpus: (0..count).map(cpu).collect(), ..Machine::default() };
        Self {
            machine,
            ledger: Ledger::default(),
            survey: Survey::default(),
            version: CgroupVersion::V1,
        }
    }

    /// Admits a workload, and returns its CPUs and the shared pool.
    fn admit(&mut self, count: usize, named: &str, level: Isolation) -> [String; 2] {
        let size = Size { cpus: Some(MilliCpu::from_cpus(count)), memory: None };
        let mut pod = size.command(&self.ledger.free_name("a"));
        (pod.hints.cpus, pod.hints.isolation) = (cpus(named), Some(level));
        let grants = self.ledger.settle(&self.machine).0.plan(&pod).unwrap().grants;
        let workload = Workload::new(pod, StartedFrom::Command, grants, &self.ledger.settings);
        let own = workload.exclusive_cpus();
        self.ledger.allocations.commands.push(workload);
        [own, self.ledger.settle(&self.machine).0.shared_cpus()].map(|cpus| cpus.to_string())
    }

    fn set(&mut self, mask: &Mask, list: &str) {
        self.survey.masks.insert(mask.clone(), cpus(list));
    }

    /// Takes the steps of one pass, and returns the values that they gave to `watched`.
    fn pass(&mut self, watched: &Mask) -> Vec<String> {
        let placement = self.ledger.settle(&self.machine).0;
        self.ledger.note_idle_cpus(&placement, &self.machine);
        let steps = plan(&mut self.ledger, &self.survey, &self.machine, self.version);
        let mut given = Vec::new();
        for step in steps.around(Vec::new()) {
            self.ledger.overrides.note_attempt(&step, false);
            let Action::Isolate(MaskChange::Set { mask, to, .. }) = step.action else { continue };
            let to = match mask {
                Mask::Thread(thread) => &to & &self.survey.bounds[&thread],
                _ => to,
            };
            given.extend((mask == *watched).then(|| to.to_string()));
            if !matches!(mask, Mask::Balancer(_)) {
                self.survey.masks.insert(mask, to);
            }
        }
        given
    }

    fn shortfalls(&self) -> Vec<String> {
        let owner = self.ledger.allocations.commands.last().unwrap();
        shortfalls(
            (&owner.request, &owner.exclusive_cpus()),
            &self.ledger,
            &self.survey,
            &self.machine,
        )
    }
}

#[test]
fn full_isolation_takes_a_core_of_its_own_and_nobody_gets_the_sibling() {
    let mut bench = Bench::new(8);
    assert_eq!(bench.admit(1, "", Isolation::Full), ["2", "0-1,4-7"]);
    assert_eq!(bench.admit(5, "", Isolation::Host), ["1,4-7", "0"]);
}

#[test]
fn the_host_keeps_a_cpu_of_the_only_core_and_that_is_said() {
    let mut bench = Bench::new(2);
    assert_eq!(bench.admit(1, "", Isolation::Full), ["1", "0"]);
    assert!(bench.shortfalls()[0].starts_with("there is only one core"));
}

#[test]
fn a_copy_of_a_narrowed_mask_gets_what_the_original_had() {
    let pairs = [
        (Mask::DefaultIrq, [Mask::Irq(1), Mask::Irq(2)]),
        (Mask::Cpuset(path("a")), ["a/b", "a/c"].map(|child| Mask::Cpuset(path(child)))),
    ];
    for (original, [lookalike, copy]) in pairs {
        let mut bench = Bench::new(8);
        bench.set(&original, "0-7");
        bench.set(&lookalike, "0-5");
        bench.admit(2, "6-7", Isolation::Full);
        assert_eq!(bench.pass(&original), ["0-5"]);
        bench.set(&copy, "0-5");
        bench.ledger.allocations.commands.clear();
        assert_eq!(bench.pass(&copy), ["0-7"]);
        assert_eq!(bench.survey.masks[&lookalike], cpus("0-5"));
        bench.pass(&copy);
        assert!(bench.ledger.is_empty());
    }
}

#[test]
fn a_copy_of_a_new_copy_gets_what_the_original_had() {
    let mut bench = Bench::new(8);
    let [original, copy, inner] = ["a", "a/b", "a/b/c"].map(|name| Mask::Cpuset(path(name)));
    bench.set(&original, "1-7");
    bench.admit(2, "6-7", Isolation::Host);
    assert_eq!(bench.pass(&original), ["1-5"]);
    bench.set(&copy, "1-5");
    bench.set(&inner, "1-5");
    bench.ledger.allocations.commands.clear();
    assert_eq!(bench.pass(&inner), ["1-7"]);
}

#[test]
fn a_scope_is_restored_before_systemd_can_take_its_cpuset_away() {
    let Bench { machine, mut ledger, mut survey, .. } = Bench::new(8);
    let masks = [Mask::Cpuset(path("a.slice/b.scope")), Mask::Unit(path("a.slice"))];
    for mask in &masks {
        survey.masks.insert(mask.clone(), cpus("0-3"));
        let entry = MaskOverride::new(mask.clone(), CpuSet::new());
        ledger.overrides.masks.push(MaskOverride { wanted: cpus("0-3"), ..entry });
    }
    let steps = plan(&mut ledger, &survey, &machine, CgroupVersion::V2).around(Vec::new());
    assert_eq!(steps, masks.map(|mask| mask.set(&cpus("0-3"), &CpuSet::new())));
}

#[test]
fn a_partition_is_left_alone_and_no_sibling_is_given_its_cpus() {
    // In a container, CPUs out of bounds are no partition's, and to list only those limits nothing.
    for (reach, of_host, of_rt) in
        [(Reach::Machine, "0-3", "6-7"), (Reach::Container, "0-3,6-7", "0-3,6-7")]
    {
        let mut bench = Bench::new(8);
        (bench.version, bench.survey.reach) = (CgroupVersion::V2, reach);
        bench.machine.bounds.cpus = Some(cpus("0-5"));
        let (host, rt) = (Mask::Unit(path("system.slice")), Mask::Cpuset(path("rt")));
        bench.set(&host, "");
        bench.set(&rt, "6-7");
        bench.admit(2, "4-5", Isolation::Host);
        assert_eq!(bench.pass(&host), [of_host]);
        assert_eq!(bench.survey.masks[&rt], cpus(of_rt));
        bench.ledger.allocations.commands.clear();
        assert_eq!(bench.pass(&host), [""]);
        assert_eq!(bench.survey.masks[&rt], cpus("6-7"));
    }
}

#[test]
fn an_affinity_that_the_kernel_erases_comes_back_and_one_that_its_thread_drops_does_not() {
    for is_dropped in [false, true] {
        let (mut bench, thread) = (Bench::new(8), Mask::Thread(THREAD));
        let erase = |bench: &mut Bench, list| {
            bench.survey.bounds.insert(THREAD, cpus(list));
            bench.set(&thread, list);
        };
        bench.set(&Mask::Cpuset(path("a")), "0-7");
        erase(&mut bench, "0-7");
        bench.set(&thread, "5-6");
        bench.admit(2, "6-7", Isolation::Host);
        bench.pass(&thread);
        erase(&mut bench, "0-5");
        assert_eq!([bench.pass(&thread), bench.pass(&thread)].concat(), ["5"]);
        if is_dropped {
            bench.set(&thread, "0-5");
        }
        bench.ledger.allocations.commands.clear();
        bench.pass(&thread);
        erase(&mut bench, "0-7");
        let given = [bench.pass(&thread), bench.pass(&thread)].concat();
        assert_eq!(given, Vec::from_iter((!is_dropped).then_some("5-6")));
        assert!(bench.ledger.is_empty());
    }
}

#[test]
fn no_thread_is_left_on_the_cpus_of_isolcpus_that_did_not_ask_for_them() {
    let mut bench = Bench::new(8);
    bench.machine.cpus[6..].iter_mut().for_each(|cpu| cpu.isolated = true);
    let [init, bound, contained, free, newborn] =
        [1, 2, 3, 4, 5].map(|id| ThreadId { id: Pid(id), started: 1 });
    // What a kernel before 6.2 does when cpusets change.
    let erase = |bench: &mut Bench, threads: &[ThreadId], list| {
        for &thread in threads {
            bench.survey.bounds.insert(thread, cpus(list));
            bench.set(&Mask::Thread(thread), list);
        }
    };
    let all = [init, bound, contained, free, newborn];
    let settled = |bench: &mut Bench| {
        (0..2).for_each(|_| drop(bench.pass(&Mask::Workqueues)));
        all.map(|thread| bench.survey.masks[&Mask::Thread(thread)].to_string())
    };
    bench.set(&Mask::Cpuset(path("a")), "0-7");
    erase(&mut bench, &[init, bound, free], "0-7");
    erase(&mut bench, &[contained], "2-3");
    bench.set(&Mask::Thread(init), "0-5");
    bench.set(&Mask::Thread(bound), "3");
    bench.admit(2, "2-3", Isolation::Host);
    bench.pass(&Mask::Workqueues);
    erase(&mut bench, &all, "0-1,4-7");
    let host = "0-1,4-5";
    assert_eq!(settled(&mut bench), [host, host, host, "0-1,4-7", host]);

    bench.ledger.allocations.commands.clear();
    bench.pass(&Mask::Workqueues);
    erase(&mut bench, &all, "0-7");
    erase(&mut bench, &[contained], "2-3");
    assert_eq!(settled(&mut bench), ["0-5", "3", "2-3", "0-7", "0-5"]);
    assert!(bench.ledger.is_empty());
}

#[test]
fn irqbalance_keeps_its_own_ban_and_is_told_each_change_once() {
    let (mut bench, balancer) = (Bench::new(8), Mask::Balancer(Pid(5)));
    bench.set(&balancer, "1-7");
    bench.admit(2, "6-7", Isolation::Full);
    assert_eq!([bench.pass(&balancer), bench.pass(&balancer)].concat(), ["1-5"]);
    bench.ledger.allocations.commands.clear();
    assert_eq!([bench.pass(&balancer), bench.pass(&balancer)].concat(), [""]);
    assert!(bench.ledger.is_empty());
}

#[test]
fn an_irq_that_refuses_is_asked_once_and_named() {
    let (mut bench, irq) = (Bench::new(8), Mask::Irq(25));
    bench.admit(2, "6-7", Isolation::Full);
    for expected in [&["0-5"][..], &[]] {
        bench.set(&irq, "7");
        assert_eq!(bench.pass(&irq), expected);
    }
    assert!(bench.shortfalls()[0].starts_with("the kernel refuses to move IRQ 25\n"));
}

#[test]
fn an_irq_is_not_taken_for_a_copy_of_a_default_that_is_slow_to_come_back() {
    let (mut bench, irq) = (Bench::new(8), Mask::Irq(25));
    bench.set(&Mask::DefaultIrq, "0-7");
    bench.set(&irq, "0-5");
    bench.admit(2, "6-7", Isolation::Full);
    bench.pass(&irq);
    bench.ledger.allocations.commands.clear();
    for _ in 0..2 {
        bench.set(&Mask::DefaultIrq, "0-5");
        assert_eq!(bench.pass(&irq), [""; 0]);
    }
    assert_eq!(bench.pass(&irq), [""; 0]);
    assert!(bench.ledger.is_empty());
}

#[test]
fn a_kernel_thread_leaves_with_the_host_and_an_irq_does_not() {
    let (mut bench, irq) = (Bench::new(8), Mask::Irq(25));
    let thread = Mask::KernelThread(ThreadId { id: Pid(70), started: 1 });
    bench.set(&thread, "4-7");
    bench.set(&irq, "4-7");
    bench.admit(2, "6-7", Isolation::Host);
    assert_eq!(bench.pass(&thread), ["4-5"]);
    assert_eq!(bench.survey.masks[&irq], cpus("4-7"));
    bench.ledger.allocations.commands.clear();
    assert_eq!(bench.pass(&thread), ["4-7"]);
}

#[test]
fn a_kernel_thread_is_owed_the_cpus_that_partitions_have_taken() {
    let [kthreadd, kswapd] = [2, 70].map(|id| ThreadId { id: Pid(id), started: 1 });
    for is_foreign in [false, true] {
        for (thread, shown, owed) in [(kthreadd, "0-5", "0-7"), (kswapd, "4-5", "4-7")] {
            let (mut bench, mask) = (Bench::new(8), Mask::KernelThread(thread));
            bench.version = CgroupVersion::V2;
            if is_foreign {
                bench.machine.bounds.cpus = Some(cpus("0-5"));
            } else {
                bench.survey.partitioned = cpus("6-7");
            }
            bench.survey.node_cpus.insert(kswapd, cpus("4-7"));
            bench.set(&mask, shown);
            bench.admit(1, "4", Isolation::Host);
            bench.pass(&mask);
            bench.ledger.allocations.commands.clear();
            assert_eq!(bench.pass(&mask), [owed]);
        }
    }
}

#[test]
fn a_kernel_thread_that_is_born_during_isolation_gets_what_kthreadd_had() {
    let thread = |id| Mask::KernelThread(ThreadId { id: Pid(id), started: 1 });
    let [kthreadd, old, newborn, late] = [2, 70, 900, 901].map(thread);
    for (count, taken, left) in [(8, "4-7", "0-3"), (2, "1", "0")] {
        let (mut bench, all) = (Bench::new(count), format!("0-{}", count - 1));
        bench.set(&kthreadd, &all);
        // It has those CPUs by its own choice, as `kswapd0` has its node's.
        bench.set(&old, left);
        bench.admit(cpus(taken).len(), taken, Isolation::Host);
        assert_eq!(bench.pass(&kthreadd), [left]);
        bench.pass(&kthreadd);

        bench.set(&newborn, left);
        bench.ledger.allocations.commands.clear();
        assert_eq!(bench.pass(&newborn), [all.as_str()]);
        // The steps of the release may themselves start one, before `kthreadd` has its turn.
        bench.set(&late, left);
        assert_eq!(bench.pass(&late), [all.as_str()]);
        bench.pass(&late);
        assert_eq!(bench.survey.masks[&old], cpus(left));
        assert!(bench.ledger.is_empty());
    }
}

#[test]
fn an_affinity_is_set_again_if_a_cpuset_change_of_the_same_pass_erases_it() {
    let (mut bench, init) = (Bench::new(8), ThreadId { id: Pid(1), started: 1 });
    let thread = Mask::Thread(init);
    let erase = |bench: &mut Bench, bound| {
        bench.survey.bounds.insert(init, cpus(bound));
        bench.set(&thread, bound);
    };
    bench.set(&Mask::Cpuset(path("host")), "0-7");
    erase(&mut bench, "0-7");
    bench.set(&thread, "0-5");
    bench.admit(2, "2-3", Isolation::Host);
    bench.pass(&thread);
    erase(&mut bench, "0-1,4-7");
    // The owner ends between two passes, so the next both sets the thread and widens its cpuset.
    bench.ledger.allocations.commands.clear();
    assert_eq!(bench.pass(&thread), ["0-1,4-5"]);
    erase(&mut bench, "0-7");
    assert_eq!(bench.pass(&thread), ["0-5"]);
}
