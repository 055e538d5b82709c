//! Reads the cgroups that concern a ledger into a snapshot. It writes nothing.

use std::collections::BTreeSet;

use cpuherd_engine::Ledger;
use cpuherd_engine::cgroup::{
    CgroupPath, CgroupVersion, Controllers, Knob, Layout, Observed, Snapshot, Value, Values,
    huge_page_sizes, outside_cgroups,
};
use cpuherd_model::Machine;

use crate::{Fault, Host, Presence};

pub(crate) fn observe(
    host: &impl Host,
    ledger: &Ledger,
    machine: &Machine,
    unaffected: &BTreeSet<CgroupPath>,
) -> Result<Snapshot, Fault> {
    let platform = host.platform();
    let knobs = Knob::FIXED.into_iter().chain(huge_page_sizes(machine).map(Knob::HugePages));
    let mut reader = CgroupReader {
        host,
        version: platform.version,
        knobs: knobs.filter(|&knob| platform.supports(knob)).collect(),
        snapshot: Snapshot::default(),
    };
    let is_in_use = reader.level(&platform.layout.top(), unaffected)?;
    for cgroup in outside_cgroups(ledger, &platform.layout) {
        reader.foreign(&cgroup)?;
    }
    reader.kubelets_tree(ledger)?;
    if platform.version == CgroupVersion::V2 {
        reader.root(is_in_use, !ledger.overrides.controllers().is_empty())?;
    }
    Ok(reader.snapshot)
}

pub(crate) struct CgroupReader<'a, H> {
    pub host: &'a H,
    pub version: CgroupVersion,
    knobs: Vec<Knob>,
    pub snapshot: Snapshot,
}

impl<'a, H: Host> CgroupReader<'a, H> {
    /// One that adds cgroups of the kubelet's to `snapshot`.
    pub fn resume(host: &'a H, snapshot: Snapshot) -> Self {
        Self { host, version: host.platform().version, knobs: Vec::new(), snapshot }
    }

    fn values(&self, cgroup: &CgroupPath, knobs: &[Knob]) -> Result<Values, Fault> {
        let mut values = Values::new();
        for &knob in knobs.iter().filter(|&&knob| self.host.platform().supports(knob)) {
            values.extend(self.host.read(cgroup, knob)?.map(|value| (knob, value)));
        }
        Ok(values)
    }

    fn subtree_control(&self, cgroup: &CgroupPath) -> Result<Controllers, Fault> {
        if self.version == CgroupVersion::V2 {
            self.host.subtree_control(cgroup)
        } else {
            Ok(Controllers::new())
        }
    }

    pub fn start(&self, cgroup: &CgroupPath, knobs: &[Knob]) -> Result<Option<Observed>, Fault> {
        let is_partial = match self.host.presence(cgroup) {
            Presence::Absent => return Ok(None),
            presence => presence == Presence::Partial,
        };
        Ok(Some(Observed {
            is_partial,
            values: self.values(cgroup, knobs)?,
            ..Observed::default()
        }))
    }

    pub fn keep(&mut self, cgroup: &CgroupPath, observed: Observed) {
        self.snapshot.0.insert(cgroup.clone(), observed);
    }

    /// The top or a QoS level. Returns whether it exists.
    fn level(
        &mut self,
        cgroup: &CgroupPath,
        unaffected: &BTreeSet<CgroupPath>,
    ) -> Result<bool, Fault> {
        let Some(mut observed) = self.start(cgroup, &self.knobs)? else { return Ok(false) };
        observed.values.extend(self.values(cgroup, &[Knob::Exclusive])?);
        observed.subtree_control = self.subtree_control(cgroup)?;
        let layout = &self.host.platform().layout;
        for name in self.host.children(cgroup)? {
            let child = cgroup.join(&name);
            if unaffected.contains(&child) {
                let unread =
                    Observed { is_populated: true, is_unread: true, ..Observed::default() };
                self.keep(&child, unread);
            } else if layout.workload_in(&name).is_some() {
                self.pod(&child)?;
            } else {
                self.level(&child, unaffected)?;
            }
            observed.is_populated |= self.snapshot.is_populated(&child);
        }
        observed.is_populated = observed.is_populated || self.host.is_populated(cgroup)?;
        self.keep(cgroup, observed);
        Ok(true)
    }

    fn pod(&mut self, cgroup: &CgroupPath) -> Result<(), Fault> {
        let Some(mut observed) = self.start(cgroup, &self.knobs)? else { return Ok(()) };
        observed.subtree_control = self.subtree_control(cgroup)?;
        observed.values.extend(self.values(cgroup, &[Knob::Exclusive])?);
        // The pause process outlives the start of each container, so it has to be looked for first.
        let mut names = self.host.children(cgroup)?;
        names.sort_by_key(|name| name != Layout::PAUSE);
        for name in names {
            let child = cgroup.join(&name);
            self.leaf(&child, observed.exclusive_cpus().is_some())?;
            observed.is_populated |= self.snapshot.is_populated(&child);
        }
        observed.is_populated = observed.is_populated || self.host.is_populated(cgroup)?;
        if self.version == CgroupVersion::V2 {
            observed.misplaced_tasks = self.host.misplaced_tasks(cgroup)?;
        }
        self.keep(cgroup, observed);
        Ok(())
    }

    fn leaf(&mut self, cgroup: &CgroupPath, is_below_a_list: bool) -> Result<(), Fault> {
        let knobs = if [Layout::PAUSE, Layout::IDLE].contains(&cgroup.name()) {
            &[Knob::Cpus, Knob::Mems]
        } else {
            &self.knobs[..]
        };
        let Some(mut observed) = self.start(cgroup, knobs)? else { return Ok(()) };
        observed.is_populated = self.host.is_populated(cgroup)?;
        let lists_cpus = observed.values.get(&Knob::Cpus).and_then(Value::cpus);
        let may_be_partition = is_below_a_list || lists_cpus.is_some_and(|cpus| !cpus.is_empty());
        if may_be_partition && cgroup.name() != Layout::PAUSE {
            observed.values.extend(self.values(cgroup, &[Knob::Exclusive, Knob::Partition])?);
        }
        if self.version == CgroupVersion::V1 {
            observed.misplaced_tasks = self.host.misplaced_tasks(cgroup)?;
            self.nested(cgroup)?;
        }
        self.keep(cgroup, observed);
        Ok(())
    }

    /// A container's own cpusets. It chooses how deep they go, so this does not recurse.
    pub fn nested(&mut self, leaf: &CgroupPath) -> Result<(), Fault> {
        let mut parents = vec![leaf.clone()];
        while let Some(parent) = parents.pop() {
            for name in self.host.children(&parent)? {
                let child = parent.join(&name);
                let values = self.values(&child, &[Knob::Cpus, Knob::Mems])?;
                if !values.is_empty() {
                    self.keep(&child, Observed { values, ..Observed::default() });
                    parents.push(child);
                }
            }
        }
        Ok(())
    }

    fn foreign(&mut self, cgroup: &CgroupPath) -> Result<(), Fault> {
        if let Some(mut observed) = self.start(cgroup, &self.knobs)? {
            observed.subtree_control = self.subtree_control(cgroup)?;
            self.keep(cgroup, observed);
        }
        Ok(())
    }

    fn root(&mut self, is_in_use: bool, has_enabled_controllers: bool) -> Result<(), Fault> {
        let root = CgroupPath::ROOT;
        let mut observed =
            Observed { subtree_control: self.subtree_control(&root)?, ..Observed::default() };
        if !is_in_use && has_enabled_controllers {
            for name in self.host.children(&root)? {
                self.foreign(&root.join(&name))?;
            }
        }
        if !self.host.platform().root_is_real {
            observed.misplaced_tasks = self.host.misplaced_tasks(&root)?;
            let init_leaf = root.join(Layout::INIT_LEAF);
            if !is_in_use && self.host.presence(&init_leaf) != Presence::Absent {
                let misplaced_tasks = self.host.misplaced_tasks(&init_leaf)?;
                self.snapshot.0.entry(init_leaf).or_default().misplaced_tasks = misplaced_tasks;
            }
        }
        self.keep(&root, observed);
        Ok(())
    }
}
