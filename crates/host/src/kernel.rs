//! What depends on the release of the running kernel.

use cpuherd_engine::cgroup::PartitionSupport;

use crate::Root;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Kernel([u32; 3]);

impl Kernel {
    pub fn running() -> Self {
        Self::parse(&rustix::system::uname().release().to_string_lossy())
    }

    /// That of a node, which may be a snapshot.
    pub fn of(root: &Root) -> Self {
        Self::parse(&root.read_text("/proc/sys/kernel/osrelease").unwrap_or_default())
    }

    /// What a distribution adds after the upstream version says nothing that can be relied on.
    fn parse(release: &str) -> Self {
        let version = release.split(|c: char| !c.is_ascii_digit() && c != '.').next();
        let mut numbers =
            version.unwrap_or_default().split('.').map(|one| one.parse().unwrap_or(0));
        Self([(); 3].map(|()| numbers.next().unwrap_or(0)))
    }

    /// Whether a v2 cpuset may list a CPU that was not there at boot.
    pub fn lists_absent_cpus(self) -> bool {
        self.0 >= [5, 18, 0]
    }

    /// Whether a change of its cpuset erases a thread's affinity.
    pub fn forgets_affinities(self) -> bool {
        self.0 < [6, 2, 0]
    }

    pub fn empties_populated_cpusets(self) -> bool {
        self.0 >= [7, 0, 0]
    }

    /// Partitions below ordinary cgroups date from 6.7. Their faults in ending one and in hotplug
    /// are mended from 6.12.44 and 6.17.
    pub fn partitions(self) -> PartitionSupport {
        if self.0 >= [7, 0, 0] {
            PartitionSupport::LeavesKernelThreads
        } else if self.0 >= [6, 17, 0] || ([6, 12, 44]..[6, 13, 0]).contains(&self.0) {
            PartitionSupport::MovesKernelThreads
        } else {
            PartitionSupport::None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partitions_are_used_only_where_the_upstream_version_has_the_fixes() {
        use PartitionSupport::{LeavesKernelThreads, MovesKernelThreads, None};
        let cases = [
            ("4.18.0-553.el8_10.x86_64", None),
            ("6.8.0-79-generic", None),
            ("6.12.0-55.9.1.el10_0.x86_64", None),
            ("6.12-99", None),
            ("6.12.43+deb13-amd64", None),
            ("6.12.44", MovesKernelThreads),
            ("6.14.11-300.fc42.x86_64", None),
            ("6.17.0-5-generic", MovesKernelThreads),
            ("7.0.0-rc1", LeavesKernelThreads),
            ("", None),
        ];
        for (release, support) in cases {
            assert_eq!(Kernel::parse(release).partitions(), support, "{release}");
        }
    }
}
