//! Remote cpuset partitions, as Linux 6.12 has them, with its leak.

use cpuherd_engine::cgroup::{Knob, PartitionState, Value};
use cpuherd_model::CpuSet;

use crate::hierarchy::{Errno, lineage, parent, refuse_if};
use crate::kernel::Kernel;

impl Kernel {
    fn listed(&self, path: &str, knob: Knob) -> CpuSet {
        let value = self.tracking().cgroups.get(path).and_then(|one| one.values.get(&knob));
        value.and_then(Value::cpus).cloned().unwrap_or_default()
    }

    pub fn partition(&self, path: &str) -> PartitionState {
        match self.tracking().cgroups.get(path).and_then(|one| one.values.get(&Knob::Partition)) {
            Some(&Value::Partition(state)) => state,
            _ => PartitionState::Member,
        }
    }

    fn invalidate(&mut self, path: &str) {
        self.leaking.remove(path);
        let values = &mut self.hierarchies[0].cgroups.get_mut(path).unwrap().values;
        values.insert(Knob::Partition, Value::Partition(PartitionState::Invalid));
    }

    /// What it and every cgroup above it list as exclusive.
    pub fn exclusive_cpus(&self, path: &str) -> CpuSet {
        let lists = lineage(path).filter(|one| !one.is_empty());
        lists.map(|one| self.listed(one, Knob::Exclusive)).reduce(|a, b| &a & &b).unwrap()
    }

    fn partitions(&self) -> impl Iterator<Item = &String> {
        let cgroups = self.tracking().cgroups.iter();
        let named = cgroups.filter(|(_, one)| one.values.contains_key(&Knob::Partition));
        named.map(|(path, _)| path).filter(|path| self.partition(path).is_valid())
    }

    /// The CPUs that the root lacks for its partitions of these types, or for a leak.
    pub fn withheld(&self, is_meant: impl Fn(PartitionState) -> bool) -> CpuSet {
        let standing = self.partitions().filter(|path| is_meant(self.partition(path)));
        let leaking =
            self.leaking.iter().filter(|it| self.partition(it) == PartitionState::Invalid);
        let leaking = leaking.filter(|_| is_meant(PartitionState::Isolated));
        let lists: Vec<_> = standing.chain(leaking).map(|path| self.exclusive_cpus(path)).collect();
        lists.iter().collect()
    }

    fn siblings<'a>(&'a self, path: &'a str) -> impl Iterator<Item = &'a String> {
        self.tracking().children(parent(path).unwrap()).filter(move |other| *other != path)
    }

    /// Whether some sibling lists no CPU but these.
    pub fn would_strand_a_sibling(&self, path: &str, exclusive: &CpuSet) -> bool {
        self.siblings(path).any(|other| {
            let cpus = self.listed(other, Knob::Cpus);
            self.listed(other, Knob::Exclusive).is_empty()
                && !cpus.is_empty()
                && cpus.is_subset(exclusive)
        })
    }

    fn claimed_by(&self, path: &str) -> CpuSet {
        let exclusive = self.listed(path, Knob::Exclusive);
        if exclusive.is_empty() { self.listed(path, Knob::Cpus) } else { exclusive }
    }

    pub fn check_exclusive_list(&self, path: &str, cpus: &CpuSet) -> Result<(), Errno> {
        let is_partition = self.partition(path).is_valid();
        let conflicts = |other: &String| {
            let theirs = if is_partition {
                self.claimed_by(other)
            } else {
                self.listed(other, Knob::Exclusive)
            };
            !theirs.is_disjoint(cpus)
        };
        refuse_if(
            self.siblings(path).any(conflicts) || self.would_strand_a_sibling(path, cpus),
            Errno::Invalid,
        )
    }

    /// What follows from a write that has just been made.
    pub fn update_partitions(&mut self, path: &str, knob: Knob) {
        if knob == Knob::Partition {
            self.leaking.remove(path);
            let own = self.listed(path, Knob::Exclusive);
            let is_shared = self.siblings(path).any(|it| !self.claimed_by(it).is_disjoint(&own));
            if self.partition(path).is_valid() && is_shared {
                self.invalidate(path);
            }
        } else if knob == Knob::Cpus && self.partitions().next().is_some() {
            let claimed = self.claimed_by(path);
            let is_hit = |other: &&String| {
                self.partition(other).is_valid()
                    && !self.exclusive_cpus(other).is_disjoint(&claimed)
            };
            for other in self.siblings(path).filter(is_hit).cloned().collect::<Vec<_>>() {
                self.invalidate(&other);
                self.leaking.insert(other);
                self.warnings += 1;
            }
        }
        self.end_partitions_without_cpus();
    }

    /// Neither a partition nor the root may be left with no CPU that is online.
    pub fn end_partitions_without_cpus(&mut self) {
        if self.partitions().next().is_none() && self.leaking.is_empty() {
            return;
        }
        let online = self.machine.usable_cpus();
        let starves_root = online.is_subset(&self.withheld(|_| true));
        let ends = |path: &&String| starves_root || self.exclusive_cpus(path).is_disjoint(&online);
        for path in self.partitions().chain(&self.leaking).filter(ends).cloned().collect::<Vec<_>>()
        {
            if self.partition(&path).is_valid() {
                self.invalidate(&path);
            }
            self.leaking.remove(&path);
        }
    }
}
