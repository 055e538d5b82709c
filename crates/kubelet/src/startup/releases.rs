//! What came and went with each release, of the things that nodes are known to carry along.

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

#[rustfmt::skip]
const REMOVED_FLAGS: &[(u16, &[&str])] = &[
    (15, &["allow-privileged"]),
    (24, &[
        "cni-bin-dir", "cni-cache-dir", "cni-conf-dir", "docker-endpoint", "dynamic-config-dir",
        "experimental-dockershim-root-directory", "image-pull-progress-deadline", "network-plugin",
        "network-plugin-mtu", "non-masquerade-cidr",
    ]),
    (26, &[
        "add-dir-header", "alsologtostderr", "log-backtrace-at", "log-dir", "log-file",
        "log-file-max-size", "logtostderr", "one-output", "skip-headers", "skip-log-headers",
        "stderrthreshold",
    ]),
    (27, &["container-runtime", "master-service-namespace"]),
    (30, &["azure-container-registry-config"]),
    (31, &["keep-terminated-pod-volumes"]),
    (35, &["pod-infra-container-image"]),
];

const REMOVED_GATES: &[(u16, &[&str])] = &[
    (26, &["DynamicKubeletConfig", "PodOverhead"]),
    (27, &["CSIMigration", "EphemeralContainers", "LocalStorageCapacityIsolation"]),
    (28, &["DevicePlugins", "KubeletCredentialProviders", "PodSecurity"]),
    (29, &["DownwardAPIHugePages", "SeccompDefault", "TopologyManager"]),
    (30, &["KubeletPodResources", "KubeletPodResourcesGetAllocatable"]),
    (33, &["CPUManager"]),
];

fn removal(table: &[(u16, &[&str])], name: &str) -> Option<Version> {
    table.iter().find(|(_, names)| names.contains(&name)).map(|&(release, _)| Version(release))
}

/// The first release that refuses a flag, which is given without its dashes.
pub fn flag_removed_in(flag: &str) -> Option<Version> {
    removal(REMOVED_FLAGS, &flag.replace('_', "-"))
}

pub fn gate_removed_in(gate: &str) -> Option<Version> {
    removal(REMOVED_GATES, gate)
}
