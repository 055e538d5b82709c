//! The subject's own threads and memory are not where they should be.

use std::collections::BTreeMap;

use cpuherd_doctor::Code;
use cpuherd_model::{Bytes, CpuSet, NodeSet};

use super::named;
use crate::case::SubjectSample;
use crate::noise::{Grading, Harm, NoiseCause};
use crate::units::{quotient, real};
use crate::{Basis, Fix, Manager, Members, Share};

/// The part of its speed that a workload is taken to lose when all of its memory is remote.
const SLOWDOWN: f64 = 0.2;
/// Every process has a little from before it was placed.
const LEAST_REMOTE: Bytes = Bytes(16 << 20);
const LEAST_REMOTE_PART: f64 = 0.05;

/// The time for which its threads waited while `spare` stood idle.
fn wasted(case: &SubjectSample, spare: &CpuSet) -> Harm {
    let wanted = case.waited().each_of(spare.len());
    let idle = |cpu| Share::ALL - case.window.activity(cpu).busy();
    spare.iter().map(|cpu| (cpu, wanted.at_most(idle(cpu)))).collect()
}

/// A thread that keeps to one CPU may mean to. A CPU that no thread can reach is lost.
pub(super) fn narrow_affinity(case: &SubjectSample) -> Option<NoiseCause> {
    let cpus = &case.subject.cpus;
    let reached = cpus & &case.own.iter().map(|run| &run.thread.allowed).collect();
    let lost = cpus - &reached;
    if reached.is_empty() || lost.is_empty() || case.subject.members == Members::Confined {
        return None;
    }
    let processes: BTreeMap<_, _> = case.own.iter().map(|run| (run.thread.process, run)).collect();
    let lines = processes.iter().map(|(pid, run)| {
        format!("{} (pid {pid}) may run only on {}", run.process.name, named(&run.thread.allowed))
    });
    let init = case.window.after.init_cpus.as_ref().filter(|&init| init & cpus == reached);
    let heritage = init.map(|init| format!("PID 1 has {}, and hands that down", named(init)));
    Some(NoiseCause {
        code: Code::AffinityNarrow,
        fix: Fix::Now,
        basis: Basis::Measured,
        harm: wasted(case, &lost),
        grading: Grading::Exposure,
        summary: format!("none of its threads may run on {}, of {cpus}", named(&lost)),
        evidence: heritage.into_iter().chain(lines).collect(),
        remedy: format!(
            "Unless it chose this itself, run `taskset -apc {cpus} PID`. Then remove CPUAffinity= \
             or taskset from whatever starts it: systemd, its unit or the container runtime."
        ),
    })
}

/// Nothing spreads threads over the CPUs in `isolcpus=`: each stays where it started.
pub(super) fn unbalanced(case: &SubjectSample) -> Option<NoiseCause> {
    let isolated = &case.window.machine.cpus_where(|cpu| cpu.isolated) & &case.subject.cpus;
    let used: CpuSet = case.own.iter().map(|run| run.thread.last_cpu).collect();
    let spare = &isolated - &used;
    let adrift = case.own.iter().filter(|run| !run.thread.allowed.is_disjoint(&spare)).count();
    (adrift > 1).then(|| NoiseCause {
        code: Code::CpusUnbalanced,
        fix: Fix::Now,
        basis: Basis::Measured,
        harm: wasted(case, &spare),
        grading: Grading::ByHarm,
        summary: format!("the scheduler moves none of its threads to {}", named(&spare)),
        evidence: vec![
            format!("isolcpus= turns load balancing off for {}", named(&isolated)),
            format!("its {} threads are all on {}", case.own.len(), named(&used)),
        ],
        remedy: "Give each thread a CPU with taskset or sched_setaffinity, or boot without \
                 isolcpus=domain."
            .to_owned(),
    })
}

/// The nodes of its CPUs. `None` if they have no memory, so that none can be local.
fn home(case: &SubjectSample) -> Option<NodeSet> {
    let machine = case.window.machine;
    Some(&machine.nodes_of(&case.subject.cpus) & &machine.memory_nodes())
        .filter(|nodes| !nodes.is_empty())
}

pub(crate) fn remote_memory(case: &SubjectSample) -> Bytes {
    let Some(((_, now), home)) = case.holdings().zip(home(case)) else { return Bytes(0) };
    now.memory.iter().filter(|&(&node, _)| !home.contains(node)).map(|(_, &bytes)| bytes).sum()
}

pub(super) fn remote(case: &SubjectSample) -> Option<NoiseCause> {
    let (memory, home) = (&case.holdings()?.1.memory, home(case)?);
    let (remote, all) = (remote_memory(case), memory.values().copied().sum::<Bytes>());
    let part = quotient(real(remote.0), real(all.0));
    let lasting = match case.subject.manager {
        Manager::Kubelet => "Set memoryManagerPolicy: Static, with a topologyManagerPolicy.",
        Manager::Run | Manager::Plugin => "Give it a memory limit that fits one node.",
        Manager::Pin => "`cpuherd pin --move-memory` does that for all of it.",
        Manager::Nobody => "Start it under `numactl --membind`.",
    };
    let lines = memory.iter().filter(|(_, bytes)| bytes.0 > 0);
    (remote >= LEAST_REMOTE && part >= LEAST_REMOTE_PART).then(|| NoiseCause {
        code: Code::MemoryRemote,
        fix: Fix::Now,
        basis: Basis::Estimated,
        harm: Harm::even(&case.subject.cpus, Share(part * SLOWDOWN)),
        grading: Grading::ByHarm,
        summary: format!(
            "{remote} of its {all} of memory is not on node {home}, with {}",
            named(&case.subject.cpus)
        ),
        evidence: lines.map(|(node, bytes)| format!("{bytes} on node {node}")).collect(),
        remedy: format!("Move it with `migratepages PID all {home}`. {lasting}"),
    })
}
