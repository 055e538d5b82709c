//! The overrides of the host's cgroups and masks.

use cpuherd_engine::cgroup::{self, CgroupPath};
use cpuherd_engine::{self as engine, Override, Target, isolation};
use cpuherd_model::{Bytes, CpuSet, Micros, NodeSet, Pid};
use serde::{Deserialize, Serialize};

use crate::store::stored::{Stored, is_default, stored_enum, stored_struct};

stored_enum!(Knob for cgroup::Knob {
    Cpus,
    Mems,
    Weight,
    Quota,
    Swap,
    Memory,
    MemoryMin,
    MemoryLow,
    MemoryHigh,
    OomGroup,
    Pids,
    HugePages(size: Bytes),
    Exclusive,
    Partition,
});

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Value {
    Cpus(CpuSet),
    Mems(NodeSet),
    Number(u64),
    Bandwidth { quota: Micros, period: Micros },
    Partition(cgroup::PartitionState),
    Max,
}

impl Stored for Value {
    type Internal = cgroup::Value;

    fn save(value: &cgroup::Value) -> Self {
        match value.clone() {
            cgroup::Value::Cpus(cpus) => Self::Cpus(cpus),
            cgroup::Value::Mems(mems) => Self::Mems(mems),
            cgroup::Value::Number(number) => Self::Number(number),
            cgroup::Value::Bandwidth { quota, period } => Self::Bandwidth { quota, period },
            cgroup::Value::Partition(state) => Self::Partition(state),
            cgroup::Value::Max => Self::Max,
        }
    }

    fn load(self) -> cgroup::Value {
        match self {
            Self::Cpus(cpus) => cgroup::Value::Cpus(cpus),
            Self::Mems(mems) => cgroup::Value::Mems(mems),
            Self::Number(number) => cgroup::Value::Number(number),
            Self::Bandwidth { quota, period } => cgroup::Value::Bandwidth { quota, period },
            Self::Partition(state) => cgroup::Value::Partition(state),
            Self::Max => cgroup::Value::Max,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct CgroupOverride {
    cgroup: CgroupPath,
    knob: Knob,
    before: Value,
    /// `None` while it is being restored.
    wanted: Option<Value>,
    /// Each value of cpuherd's that the file may hold, `wanted` among them.
    written: Vec<Value>,
}

impl CgroupOverride {
    pub fn save((cgroup, knob, entry): (&CgroupPath, cgroup::Knob, &Override)) -> Self {
        let wanted = Some(&entry.wanted).filter(|&wanted| *wanted != entry.original);
        Self {
            cgroup: cgroup.clone(),
            knob: Knob::save(&knob),
            before: Value::save(&entry.original),
            wanted: wanted.map(Value::save),
            written: entry.earlier.iter().chain(wanted).map(Value::save).collect(),
        }
    }

    pub fn load(self) -> Override {
        let target = Target::Cgroup(self.cgroup, self.knob.load());
        let mut entry = Override::new(target, self.before.load());
        entry.wanted = self.wanted.load().unwrap_or(entry.wanted);
        self.written.load().iter().for_each(|value| entry.may_hold(value));
        entry
    }
}

stored_struct!(MaskOverride for engine::MaskOverride {
    #[serde(rename = "mask")]
    target: Mask,
    #[serde(rename = "own")]
    original: CpuSet,
    #[serde(rename = "given")]
    wanted: CpuSet,
    #[serde(default, skip_serializing_if = "is_default")]
    earlier: Vec<CpuSet>,
    #[serde(rename = "asked", default, skip_serializing_if = "is_default")]
    requested: Option<CpuSet>,
    #[serde(default, skip_serializing_if = "is_default")]
    is_exposed: bool,
});

stored_enum!(Mask for isolation::Mask {
    Unit(cgroup: CgroupPath),
    #[serde(rename = "pen")]
    AuxCpuset(cgroup: CgroupPath),
    Cpuset(cgroup: CgroupPath),
    Balancer(pid: Pid),
    DefaultIrq,
    Irq(number: u32),
    Workqueues,
    KernelThread(thread: Thread),
    Thread(thread: Thread),
    Init(since: u64),
});

stored_struct!(AsFound for isolation::AsFound {
    cgroup: CgroupPath,
    from_files: Option<CpuSet>,
    listed_cpus: bool,
});

stored_struct!(Thread for isolation::ThreadId {
    id: Pid,
    started: u64,
});
