//! The phrases by which a log gives a cause away.
//!
//! A cue is the stable core of a message: no values, no quotes (which each format escapes in its
//! own way), and as near the start as it can be, since pagers cut lines off. Where the choice is
//! free, its first four bytes are rare in a log, because the search looks at those first.

use crate::Code;

pub(crate) struct Signature {
    pub code: Code,
    /// The line holds one of these,
    pub cues: &'static [&'static str],
    /// and one of these, if there are any.
    pub with: &'static [&'static str],
    pub impact: Impact,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Impact {
    Exits,
    /// The kubelet runs, but no pod can.
    Blocks,
    Harms,
}

/// With these the kubelet exits, whatever the cause.
pub(super) const LAST_WORDS: [&str; 4] =
    ["to start ContainerManager", "run Kubelet", COMMAND_FAILED, "kubelet exited"];
/// Any program may say this, so it counts only as the message of a line, after one of [`MESSAGE`].
pub(super) const COMMAND_FAILED: &str = "\"command failed";
pub(super) const MESSAGE: [&str; 3] = ["] ", "\"msg\":", "\"msg\\\":"];

/// A line with one of these quotes what a container printed, which may sound like anything.
pub(super) const HEARSAY: [&str; 6] =
    ["robe failed", "robe errored", "ifecycle hook", "PostStart", "PreStop", "ExecSync"];

/// From 1.36 on, the kubelet complains of each newer format that a sound checkpoint is not in.
pub(super) const HARMLESS: &str = "falling back to";

const fn exits(code: Code, cues: &'static [&'static str]) -> Signature {
    Signature { code, cues, with: &[], impact: Impact::Exits }
}

const fn harms(code: Code, cues: &'static [&'static str]) -> Signature {
    Signature { impact: Impact::Harms, ..exits(code, cues) }
}

impl Signature {
    const fn with(self, with: &'static [&'static str]) -> Self {
        Self { with, ..self }
    }
}

const MEMORY: &[&str] = &["memory_manager_state", "memory manager", "[memorymanager]"];
const CPU: &[&str] =
    &["cpu_manager_state", "cpu manager", "CPU manager", "cpu_manager.go", "cpumanager"];
const POLICY_CHANGED: &[&str] = &["differs from state", "!= policy from state"];
const CORRUPT: &[&str] = &["checkpoint is corrupt"];
const NOT_RESTORED: &[&str] = &["restore state from"];
const MISSING: &[&str] = &["some missing "];
/// For the messages that reach the log only as the reason for an exit.
const EXIT: &[&str] = &LAST_WORDS;
const RESERVED_LIMITS: &[&str] = &["Reserved Cgroup Limits"];

/// A line counts for the first that it matches, so the particular comes before the general.
#[rustfmt::skip]
pub(super) const SIGNATURES: &[Signature] = &[
    exits(Code::MemoryPolicyChanged, POLICY_CHANGED).with(MEMORY),
    exits(Code::MemoryPolicyChanged, POLICY_CHANGED).with(&["\"None", "\"Static"]),
    exits(Code::CpuPolicyChanged, POLICY_CHANGED),
    exits(Code::CpuStrictReservationChanged, &["strictly reserved cpus"]),
    exits(Code::CpuReservationChanged, &["all reserved cpus"]),
    exits(Code::CpusChanged, &["set of available CPUs", "with CPUs in state"]),
    exits(Code::CpuCheckpointInconsistent, &["overlaps with default", "cpuset cannot be empty"]),
    exits(Code::MemoryReservationChanged, &["NUMA node and resource"]).with(&["SystemReserved1"]),
    exits(Code::MemoryCheckpointInconsistent, &["NUMA node and resource"]).with(&["free1", "reserved1"]),
    exits(Code::MemoryTotalsChanged, &["NUMA node and resource", "xpected machine state"]),
    exits(Code::MemoryCheckpointInconsistent, EXIT).with(&["machine state can not", "the memory assignment"]),
    exits(Code::MemoryCheckpointChecksum, CORRUPT).with(MEMORY),
    exits(Code::CpuCheckpointChecksum, CORRUPT).with(CPU),
    harms(Code::StateFileDamaged, CORRUPT).with(&["kubelet_internal_checkpoint", "Continue after"]),
    exits(Code::StateFileDamaged, CORRUPT).with(&["_state", "dockershim"]),
    exits(Code::CheckpointRefused, CORRUPT),
    exits(Code::CpuCheckpointFormat, NOT_RESTORED).with(&["error migrating"]),
    exits(Code::MemoryCheckpointUnreadable, NOT_RESTORED).with(&["memory_manager_state"]),
    exits(Code::CpuCheckpointUnreadable, NOT_RESTORED).with(&["cpu_manager_state"]),
    exits(Code::StateFileDamaged, NOT_RESTORED).with(&["_state"]),
    exits(Code::CheckpointRefused, &["restore state from", "please dr"]),
    exits(Code::CheckpointRefused, EXIT).with(&["start cpu manager error", "start memory manager error"]),

    exits(Code::RootCgroupLimit, RESERVED_LIMITS).with(&["on \"/\"", "on \\\"/\\\"", "on \"\"", "on \\\"\\\"", "on \\\\\\\"/\\"]),
    exits(Code::ReservedCgroupMissing, RESERVED_LIMITS),
    harms(Code::RootCgroupLimit, &["limit_in_bytes: invalid arg"]),
    exits(Code::CpuReservationMissing, &["determine reserved CPU"]),
    exits(Code::ReservedCpusWithCgroup, &["use reservedSystemCPUs"]),
    exits(Code::ReservedMemoryMismatch, &["by Node Allocatable feat"]),
    exits(Code::TooManyNumaNodes, &["machines with more than"]),
    exits(Code::CgroupV1Refused, &["not run on a host using"]),

    exits(Code::NestedRootBusy, &["with domain controllers"]),
    exits(Code::ControllerNotDelegated, &["cgroup (v2)"]).with(&["failed to find"]),
    exits(Code::CgroupRootInvalid, &["cgroup-root \"", "cgroup-root \\", "cgroup-root ["]).with(&["doesn't exist"]),
    exits(Code::CgroupRootInvalid, MISSING).with(&["invalid configuration"]),
    exits(Code::CgroupRootInvalid, &["read controllers for"]).with(&["invalid configuration"]),
    exits(Code::CgroupReadOnly, EXIT).with(&["cgroup/kubepods: read-only", "slice: read-only", "subtree_control: read-only"]),
    exits(Code::ControllerUnavailable, &["required subsystem", "subsystem not mounted"]),
    exits(Code::SliceLeftOver, &[".slice already exists", ".slice was already loaded"]),
    exits(Code::RealtimeBlocksCpu, &["subtree_control: invalid"]),
    exits(Code::ControllerMissing, &["some missing ", "QOS containers:"]).with(&["controllers", "paths", "doesn't exist"]),
    exits(Code::ControllerMissing, &["weight: no such file"]),

    exits(Code::DriverMismatch, &["docker cgroup driver"]).with(&["different from"]),
    Signature { impact: Impact::Blocks, ..exits(Code::DriverMismatch, &["cgroupsPath to be of", "be a valid slice"]) },

    exits(Code::FlagRemoved, &["unknown flag: "]),
    exits(Code::FeatureGateRemoved, &["unrecognized feature gate"]),
    exits(Code::FeatureGateRemoved, EXIT).with(&["feature is locked to"]),
    exits(Code::SwapOn, &["with swap on"]),
    exits(Code::SettingInvalid, EXIT).with(&["cannot unmarshal"]),
    exits(Code::SettingsUnreadable, EXIT).with(&["load kubelet config file", "load Kubelet config file", "merge kubelet configs"]),
    exits(Code::RuntimeUnreachable, EXIT).with(&["validate service connection", "validate CRI v1"]),
    exits(Code::ReservedCpusInvalid, EXIT).with(&["subset of online-cpus", "parse reservedSystemCPUs"]),
    exits(Code::EnforcementInvalid, EXIT).with(&["enforceNodeAllocatable", "EnforceNodeAllocatable"]),
    exits(Code::ReservationInvalid, EXIT).with(&["-reserved value failed", "invalid Node Allocatable", "unable to reserve the"]),
    exits(Code::ReservedMemoryMismatch, EXIT).with(&["the total amount", "reserved memory"]),
    exits(Code::EvictionInvalid, EXIT).with(&["eviction threshold", "eviction signal", "eviction percentage"]),
    exits(Code::CpuOptionInvalid, EXIT).with(&["new static policy error", "new none policy error"]),
    exits(Code::TopologyPolicyInvalid, EXIT).with(&["topologyManager", "Topology Manager Policy", "-numa-nodes"]),
    exits(Code::SettingInvalid, EXIT).with(&["unknown policy", "invalid configuration"]),

    harms(Code::SmtAlignmentRejected, &["SMT Alignment Error", "SMTAlignmentError"]),
    harms(Code::TopologyAffinityRejected, &["AffinityError", "Affinity Error", "Topology locality"]).with(&["Topology"]),
    harms(Code::AdmissionRejected, &["enough cpus available", "UnexpectedAdmissionError"]),
    harms(Code::CpusetParentNarrow, &["cpuset.cpus: permission"]),
    harms(Code::CpusetResetBySystemd, &["'cpuset.cpus' attribute"]),
    harms(Code::DevicesRewriteRefused, &["*:* rwm"]).with(&["failed to write", "nvalid argument"]),
    harms(Code::GpuAccessLost, &["NVML: Unknown Error"]),
    harms(Code::NriPluginDropped, &["closing plugin ", "required plugin"]).with(&["failed to handle", "not present"]),
    harms(Code::ResizeInfeasible, &["infeasible for Guaranteed"]),
    harms(Code::NodeNotReporting, &["stopped posting node"]),
];
