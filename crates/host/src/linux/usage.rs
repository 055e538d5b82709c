//! What a workload's cgroups have counted, for its report, for hints and for placement.

use std::collections::BTreeMap;

use cpuherd_engine::cgroup::{CgroupPath, CgroupVersion, Controller, Knob};
use cpuherd_model::{Bytes, NodeId};
use cpuherd_node::Host;

use super::Linux;
use crate::noise::add_node_counts;

impl Linux {
    /// The most memory that was charged at once, page cache included. v2 has it from Linux 5.19.
    pub fn peak_memory(&self, cgroup: &CgroupPath) -> Option<Bytes> {
        let memory = self.cgroups.of(Controller::Memory)?;
        let file = match memory.version {
            CgroupVersion::V1 => "memory.max_usage_in_bytes",
            CgroupVersion::V2 => "memory.peak",
        };
        self.root.read_text(memory.folder(cgroup).join(file)).ok()?.parse().ok().map(Bytes)
    }

    /// The page cache that `memory.min` may keep on each node. That of shared workloads counts too:
    /// systemd mounts with `memory_recursiveprot`, which lends them what pinned ones do not use.
    pub(super) fn protected_cache(&self) -> BTreeMap<NodeId, Bytes> {
        let top = self.platform.layout.top();
        let (mut cache, most) = (self.cache_under_protection(&top), self.protection(&top));
        for bytes in cache.values_mut() {
            *bytes = most.min(*bytes);
        }
        cache
    }

    /// A cgroup's page cache if it has a `memory.min`, so that no reclaim of others will free it.
    pub(super) fn cache_under_protection(&self, cgroup: &CgroupPath) -> BTreeMap<NodeId, Bytes> {
        if self.protection(cgroup) == Bytes(0) {
            return BTreeMap::new();
        }
        self.numa_stat(cgroup, &["active_file ", "inactive_file "], Bytes(1))
    }

    /// A unit's own memory, without the page cache, on each NUMA node.
    pub fn memory_by_node(&self, unit: &CgroupPath) -> Vec<(NodeId, Bytes)> {
        let (key, size) = match self.platform.version {
            CgroupVersion::V1 => ("hierarchical_anon=", self.platform.page_size),
            CgroupVersion::V2 => ("anon ", Bytes(1)),
        };
        self.numa_stat(unit, &[key], size).into_iter().collect()
    }

    /// The sum of the lines of `memory.numa_stat` that start with one of `keys`.
    fn numa_stat(
        &self,
        cgroup: &CgroupPath,
        keys: &[&str],
        unit: Bytes,
    ) -> BTreeMap<NodeId, Bytes> {
        let memory = self.cgroups.of(Controller::Memory);
        let file = memory.map(|memory| memory.folder(cgroup).join("memory.numa_stat"));
        let counts = file.and_then(|file| self.root.read_text(file).ok()).unwrap_or_default();
        let mut sums = BTreeMap::new();
        for line in counts.lines().filter(|line| keys.iter().any(|key| line.starts_with(key))) {
            add_node_counts(&mut sums, line, unit.0);
        }
        sums
    }

    fn protection(&self, cgroup: &CgroupPath) -> Bytes {
        let least = || self.read(cgroup, Knob::MemoryMin).ok()??.number();
        Bytes((self.platform.version == CgroupVersion::V2).then(least).flatten().unwrap_or(0))
    }

    /// Whether a limit has refused huge pages of this size to anything in a pod.
    pub fn was_refused_huge_pages(&self, pod: &CgroupPath, size: Bytes) -> bool {
        let Some(hugetlb) = self.cgroups.of(Controller::Hugetlb) else { return false };
        let limit = hugetlb.file(pod, Knob::HugePages(size));
        let counters: &[_] = match hugetlb.version {
            CgroupVersion::V1 => &["failcnt", "rsvd.failcnt"],
            CgroupVersion::V2 => &["events"],
        };
        let mut counts =
            counters.iter().flat_map(|it| self.root.read_text(limit.with_extension(it)));
        counts.any(|count| count.split_whitespace().last() != Some("0"))
    }
}
