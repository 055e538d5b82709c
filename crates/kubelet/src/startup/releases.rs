//! What came and went with each release, of the things that nodes are known to carry along.
//!
//! Flags and gates are as the kubelets of 1.23 to 1.25 and 1.29 to 1.34 answer. For other releases,
//! and for the options, they follow Kubernetes' docs and release notes.

use crate::Version;

/// A policy option's releases: its first, the first as beta, and the first as stable.
pub struct Life(&'static str, u16, Option<u16>, Option<u16>);

pub const CPU_OPTIONS: &[Life] = &[
    Life("full-pcpus-only", 22, Some(22), Some(33)),
    Life("distribute-cpus-across-numa", 23, Some(33), None),
    Life("align-by-socket", 25, None, None),
    Life("distribute-cpus-across-cores", 31, None, None),
    Life("strict-cpu-reservation", 32, Some(33), Some(35)),
    Life("prefer-align-cpus-by-uncorecache", 32, Some(34), Some(36)),
];

pub const TOPOLOGY_OPTIONS: &[Life] = &[
    Life("prefer-closest-numa-nodes", 26, Some(28), Some(32)),
    Life("max-allowable-numa-nodes", 31, Some(31), Some(35)),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    NotUntil(Version),
    Alpha,
    Beta,
    Stable,
}

pub fn stage(options: &[Life], name: &str, version: Version) -> Option<Stage> {
    let &Life(_, first, beta, stable) = options.iter().find(|life| life.0 == name)?;
    let reached = |release: Option<u16>| release.is_some_and(|release| version.0 >= release);
    Some(match () {
        () if reached(stable) => Stage::Stable,
        () if reached(beta) => Stage::Beta,
        () if reached(Some(first)) => Stage::Alpha,
        () => Stage::NotUntil(Version(first)),
    })
}

type Table = &'static [(u16, &'static [&'static str])];

#[rustfmt::skip]
const REMOVED_FLAGS: Table = &[
    (12, &["cadvisor-port"]),
    (15, &["allow-privileged"]),
    (24, &[
        "cni-bin-dir", "cni-cache-dir", "cni-conf-dir", "docker", "docker-endpoint", "docker-only",
        "docker-root", "dynamic-config-dir", "experimental-check-node-capabilities-before-mount",
        "experimental-dockershim-root-directory", "experimental-logging-sanitization",
        "image-pull-progress-deadline", "network-plugin", "network-plugin-mtu", "non-masquerade-cidr",
    ]),
    (25, &["experimental-kernel-memcg-notification"]),
    (26, &[
        "add-dir-header", "alsologtostderr", "log-backtrace-at", "log-dir", "log-file",
        "log-file-max-size", "logtostderr", "one-output", "skip-headers", "skip-log-headers",
        "stderrthreshold",
    ]),
    (27, &["container-runtime", "master-service-namespace"]),
    (30, &["azure-container-registry-config"]),
    (31, &["iptables-drop-bit", "iptables-masquerade-bit", "keep-terminated-pod-volumes"]),
    (34, &["cloud-config", "register-schedulable"]),
    (35, &["pod-infra-container-image"]),
    // cAdvisor's.
    (37, &[
        "application-metrics-count-limit", "boot-id-file", "container-hints", "containerd",
        "containerd-namespace", "enable-load-reader", "event-storage-age-limit",
        "event-storage-event-limit", "global-housekeeping-interval", "log-cadvisor-usage",
        "machine-id-file", "storage-driver-buffer-duration", "storage-driver-db",
        "storage-driver-host", "storage-driver-password", "storage-driver-secure",
        "storage-driver-table", "storage-driver-user",
    ]),
];

#[rustfmt::skip]
const REMOVED_GATES: Table = &[
    (23, &["SupportNodePidsLimit", "SupportPodPidsLimit"]),
    (24, &["HugePageStorageMediumSize", "RuntimeClass"]),
    (25, &["IPv6DualStack", "VolumeSubpath"]),
    (26, &["DynamicKubeletConfig", "PodOverhead"]),
    (27, &[
        "CSIMigration", "CSIMigrationAWS", "CSIMigrationAzureDisk", "EphemeralContainers",
        "LocalStorageCapacityIsolation",
    ]),
    (28, &["DevicePlugins", "DisableAcceleratorUsageMetrics", "KubeletCredentialProviders", "PodSecurity"]),
    (29, &["DownwardAPIHugePages", "SeccompDefault", "TopologyManager"]),
    (30, &[
        "CSIMigrationAzureFile", "ExpandedDNSConfig", "KubeletPodResources",
        "KubeletPodResourcesGetAllocatable",
    ]),
    (31, &["InTreePluginAWSUnregister"]),
    (32, &["CloudDualStackNodeIPs", "DRAControlPlaneController", "NewVolumeManagerReconstruction", "PodHostIPs"]),
    (33, &["AppArmor", "CPUManager", "DisableCloudProviders", "DisableKubeletCloudCredentialProviders"]),
    (34, &["DevicePluginCDIDevices"]),
    (35, &["SizeMemoryBackedVolumes"]),
    (36, &["MemoryManager"]),
    (37, &["SidecarContainers"]),
];

/// From these releases on, a gate cannot be set to false.
const LOCKED_GATES: Table = &[
    (26, &["CPUManager"]),
    (31, &["AppArmor", "DisableCloudProviders", "DisableKubeletCloudCredentialProviders"]),
    (32, &["MemoryManager", "SizeMemoryBackedVolumes"]),
    (33, &["CPUManagerPolicyOptions", "SidecarContainers"]),
    (34, &["KubeletCgroupDriverFromCRI", "NodeSwap"]),
];

fn release_of(table: Table, name: &str) -> Option<Version> {
    table.iter().find(|(_, names)| names.contains(&name)).map(|&(release, _)| Version(release))
}

/// The first release that refuses a flag, which is given without its dashes.
pub fn flag_removed_in(flag: &str) -> Option<Version> {
    release_of(REMOVED_FLAGS, &flag.replace('_', "-"))
}

pub fn gate_removed_in(gate: &str) -> Option<Version> {
    release_of(REMOVED_GATES, gate)
}

pub fn gate_locked_in(gate: &str) -> Option<Version> {
    release_of(LOCKED_GATES, gate)
}
