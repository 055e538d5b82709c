//! What to say of a cause that only a log line tells of.

use crate::Code;

/// Its summary and its remedy.
#[rustfmt::skip]
pub fn meaning(code: Code) -> (&'static str, &'static str) {
    const REPAIR: &str = "On the node, `cpuherd repair` shows the fix and `cpuherd repair --yes --restart` makes it, with no drain. Do not delete the file: that can move pinned containers.";
    const SETTINGS: &str = "Correct the setting that the line names. `cpuherd doctor` on the node gives its origin and the right value.";
    const PLAN: &str = "Try the pod with `cpuherd plan --placement kubelet`. The scheduler sees only totals, so a controller will keep making pods that fail.";
    match code {
        Code::CpuCheckpointUnreadable => ("the CPU checkpoint could not be read", REPAIR),
        Code::CpuCheckpointChecksum => ("the CPU checkpoint had a wrong checksum, or another version's format", REPAIR),
        Code::CpuCheckpointFormat => ("the CPU checkpoint could not be converted from an old format", REPAIR),
        Code::CpuPolicyChanged => ("the CPU policy differed from that of the checkpoint", REPAIR),
        Code::CpuReservationChanged => ("the reserved CPUs were not in the checkpoint's shared pool", REPAIR),
        Code::CpuStrictReservationChanged => ("strictly reserved CPUs were in the checkpoint's shared pool", REPAIR),
        Code::CpuCheckpointInconsistent => ("the CPU checkpoint contradicted itself", REPAIR),
        Code::CpusChanged => ("the online CPUs differed from those in the checkpoint", REPAIR),
        Code::MemoryCheckpointUnreadable => ("the memory checkpoint could not be read", REPAIR),
        Code::MemoryCheckpointChecksum => ("the memory checkpoint had a wrong checksum, or another version's format", REPAIR),
        Code::MemoryPolicyChanged => ("the memory policy differed from that of the checkpoint", REPAIR),
        Code::MemoryReservationChanged => ("reservedMemory differed from that of the checkpoint", REPAIR),
        Code::MemoryTotalsChanged => ("the memory of a NUMA node, or its reservation, differed from the checkpoint", REPAIR),
        Code::MemoryCheckpointInconsistent => ("the memory checkpoint contradicted itself", REPAIR),
        Code::CheckpointRefused => ("the kubelet refused a checkpoint, and the line does not say which or why", REPAIR),
        Code::StateFileDamaged => ("a state file other than the CPU and memory checkpoints was damaged", "Stop the kubelet, move aside the file that the line names, and start it. Keep the CPU and memory checkpoints."),

        Code::FlagRemoved => ("the kubelet was given a flag that its version does not have", "Remove the flag, which an upgrade has usually left behind. `cpuherd config` shows where flags come from."),
        Code::FeatureGateRemoved => ("the kubelet was given a feature gate that its version does not have, or does not let be changed", "Remove it from featureGates or --feature-gates."),
        Code::SettingsUnreadable => ("the kubelet could not load its settings file", "Restore the file. On a kubeadm node that never joined, `kubeadm init` or `kubeadm join` writes it."),
        Code::CpuReservationMissing => ("the static CPU policy had no CPU reservation", "Set reservedSystemCPUs, or a cpu above zero in kubeReserved or systemReserved."),
        Code::ReservedCpusWithCgroup => ("reservedSystemCPUs was combined with a reserved cgroup", "Set systemReservedCgroup and kubeReservedCgroup to \"\" (EKS sets both), or reserve an amount of CPU in place of the list."),
        Code::ReservedMemoryMismatch => ("reservedMemory did not match the other reservations", "Make it add up to kubeReserved, systemReserved and the hard eviction threshold (100Mi by default): the second amount in the line."),
        Code::TooManyNumaNodes => ("the machine had more NUMA nodes than the topology policy allows", "Set topologyManagerPolicy: none, or raise the option max-allowable-numa-nodes."),
        Code::ReservedCpusInvalid => ("reservedSystemCPUs was not a list of online CPUs", SETTINGS),
        Code::ReservationInvalid => ("a reservation was invalid", SETTINGS),
        Code::EvictionInvalid => ("an eviction threshold was invalid", SETTINGS),
        Code::EnforcementInvalid => ("enforceNodeAllocatable was invalid", SETTINGS),
        Code::CpuOptionInvalid => ("a CPU policy option was invalid", SETTINGS),
        Code::TopologyPolicyInvalid => ("a topology setting was invalid", SETTINGS),
        Code::SwapOn => ("swap was on", "Run `swapoff -a` and take swap out of /etc/fstab, or set failSwapOn: false."),
        Code::RuntimeUnreachable => ("the container runtime did not answer", "Start the runtime, check containerRuntimeEndpoint, and check that containerd does not list cri in disabled_plugins."),

        Code::CgroupV1Refused => ("the kubelet refused to run on cgroup v1", "Boot with systemd.unified_cgroup_hierarchy=1, or set failCgroupV1: false to buy time."),
        Code::CgroupReadOnly => ("the cgroup file system was read-only", "On the outer host, start this container privileged, with /sys/fs/cgroup writable."),
        Code::NestedRootBusy => ("the node was a container whose root cgroup held processes", "Before the kubelet starts, move every process to a child of /sys/fs/cgroup, then enable the controllers in its cgroup.subtree_control."),
        Code::ControllerNotDelegated => ("a cgroup controller was not delegated to this node", "On the outer host, set Delegate=cpu cpuset io memory pids for the container's unit, or for user@.service if it is rootless."),
        Code::ControllerUnavailable => ("a cgroup controller was not mounted", "Mount the controller that the line names under /sys/fs/cgroup, or enable it on the kernel's command line and reboot."),
        Code::CgroupRootInvalid => ("cgroupRoot named a cgroup that was missing or lacked controllers", "Leave cgroupRoot unset, or make it first. The systemd driver adds .slice to each part: write /machine for /machine.slice. `cpuherd doctor` on the node prints one that works."),
        Code::RealtimeBlocksCpu => ("the kernel refused to enable a controller, as it does while a real-time thread is outside the root cgroup", "Find such threads with `ps -eLo pid,cls,cgroup,comm`, and stop them while the kubelet starts."),
        Code::ControllerMissing => ("a controller did not reach the pods' cgroup, whatever the line says about its folder", "Add Delegate=yes to the kubelet's unit. `cpuherd doctor` on the node names the controller and where it stops. Do not turn cgroupsPerQOS off: that removes the node's protection."),
        Code::SliceLeftOver => ("a slice was left from an earlier install", "With no pod running, run `systemctl stop kubepods.slice`, and start the kubelet."),
        Code::RootCgroupLimit => ("a limit was written to the root cgroup, which takes none", "Name a cgroup other than / in systemReservedCgroup and kubeReservedCgroup, and keep cgroupsPerQOS on or set enforceNodeAllocatable: []."),
        Code::ReservedCgroupMissing => ("a reservation could not be enforced on its cgroup, which the kubelet never makes", "Make that cgroup before the kubelet starts (on v1, under every controller), or take the reservation out of enforceNodeAllocatable."),
        Code::DriverMismatch => ("the kubelet and the runtime used different cgroup drivers", "Use systemd for both on a systemd host (cgroupDriver: systemd, and SystemdCgroup = true in containerd), restart both, and recreate the pods."),

        Code::TopologyAffinityRejected => ("pods were rejected because no NUMA node had room for them", PLAN),
        Code::SmtAlignmentRejected => ("pods were rejected under full-pcpus-only, for an odd number of CPUs or for want of whole cores", PLAN),
        Code::AdmissionRejected => ("pods were rejected although the scheduler saw room", PLAN),
        Code::CpusetParentNarrow => ("a cpuset was refused because a cgroup above it had fewer CPUs", "Stop the program that narrows the pods' cgroups, and give them every CPU again from the top down."),
        Code::CpusetResetBySystemd => ("systemd tried to undo a cpuset that was written behind its back", "Set it through systemd: `systemctl set-property UNIT AllowedCPUs=LIST`."),
        Code::DevicesRewriteRefused => ("a cpuset update failed because the runtime rewrote the device rules of a container with child cgroups", "Use runc 1.1 or later, which leaves unchanged device rules alone, or move to cgroup v2."),
        Code::GpuAccessLost => ("a container lost its GPUs when its device rules were rewritten", "Run `nvidia-ctk system create-dev-char-symlinks --create-all` at boot, or hand out GPUs through CDI. Then recreate the pod."),
        Code::NriPluginDropped => ("the runtime went on without an NRI plugin, so containers may have started unpinned", "Restart the plugin and check the containers made since. If it was slow, raise the runtime's plugin_request_timeout."),
        Code::ResizeInfeasible => ("a container with exclusive CPUs could not be resized in place", "Recreate the pod at its new size."),
        Code::NodeNotReporting => ("the kubelet stopped reporting to the API server", "Run `cpuherd doctor` on the node, or give it the kubelet's log."),
        _ => ("a setting was invalid", SETTINGS),
    }
}
