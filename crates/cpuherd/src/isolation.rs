//! The `--isolate` flag, and the words for what it achieved.

use clap::Args;
use cpuherd_engine::isolation::Reach;
use cpuherd_model::{CpuSet, Isolation, Machine};
use cpuherd_node::Isolated;

#[derive(Clone, Copy, Debug, Args)]
pub struct IsolateFlag {
    /// Who is kept off its CPUs: other `workloads`, the whole `host`, or with `full` also interrupts
    /// and sibling threads [default: the settings' `isolation`; else host under systemd with no
    /// kubelet, and workloads elsewhere]
    #[arg(long, value_name = "LEVEL")]
    pub isolate: Option<Isolation>,
}

/// Who can still run on the exclusive CPUs `own`, and on their siblings.
pub fn company(own: &CpuSet, isolated: &Isolated, machine: &Machine) -> String {
    let on_them = match (isolated.level, isolated.reach) {
        (Isolation::Workloads, _) => {
            "no other workload runs there, but host processes and interrupts can"
        }
        (Isolation::Host, Reach::Machine) => "no other process runs there, but interrupts can",
        (Isolation::Full, Reach::Machine) => "no other process or movable interrupt runs there",
        (_, Reach::Container) => "nothing else in this container runs there, but its host can",
        (_, Reach::Subtree) => "nothing else in the cgroup root runs there, but the host can",
    };
    let siblings = &machine.with_siblings(own) - own;
    let (idle, busy) = (&siblings & &isolated.idle_cpus, &siblings - &isolated.idle_cpus);
    if !busy.is_empty() {
        format!("{on_them}, and others can use sibling {busy:#}")
    } else if !idle.is_empty() {
        format!("{on_them}, nor on sibling {idle:#}")
    } else {
        on_them.to_owned()
    }
}
