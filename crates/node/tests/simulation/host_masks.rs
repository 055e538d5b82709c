//! The rest of the model machine, behind [`HostMasks`]: what isolation reads, and its steps.

use std::collections::{BTreeMap, BTreeSet};

use cpuherd_engine::HostAffinities;
use cpuherd_engine::cgroup::{
    CgroupPath, CgroupVersion, Knob, PartitionState, PartitionSupport, Value,
};
use cpuherd_engine::isolation::{AsFound, Mask, MaskChange, Reach, ThreadId};
use cpuherd_model::{CpuSet, Pid};
use cpuherd_node::{Affinity, Fault, Host, HostMasks, Leftovers};

use crate::host::{Model, ModelHost};

/// An interrupt that the kernel manages itself.
pub const FIXED_IRQ: Mask = Mask::Irq(0);
pub const KERNEL_THREAD: ThreadId = ThreadId { id: Pid(9005), started: 1 };

#[derive(Debug, Default)]
pub struct Outside {
    pub has_kubelet: bool,
    pub kernel_masks: BTreeMap<Mask, CpuSet>,
    pub note: Option<Vec<u8>>,
    /// A running unit has been given back, so it lists every CPU and keeps the controller on.
    pub has_lifted: bool,
    pub has_refused_a_partition: bool,
}

impl Model {
    pub fn every_cpu(&self) -> CpuSet {
        self.kernel.machine.cpus_where(|_| true)
    }

    /// What a cpuset is to list, to stop limiting.
    fn lifted(&self, path: &str, cpus: &CpuSet) -> Value {
        let cannot_be_empty = cpus.is_empty() && self.kernel.tracking().is_populated(path);
        Value::Cpus(if cannot_be_empty { self.every_cpu() } else { cpus.clone() })
    }

    pub fn isolate(&mut self, path: &str, change: &MaskChange, what: &str) -> Result<(), Fault> {
        let (mask, to) = match change {
            MaskChange::Move(tasks) => return self.gather(path, tasks, what),
            MaskChange::RemoveDropIn | MaskChange::ClearTraces(_) => {
                return self.call(what, false, |_| Ok(()));
            }
            MaskChange::SetInherited { .. } => panic!("the model's processes have no affinities"),
            MaskChange::Set { mask, to, .. } => (mask, to),
        };
        let value = self.lifted(path, to);
        match mask {
            Mask::Unit(_) => self.call(what, false, |m| {
                m.outside.has_lifted |= to.is_empty();
                m.systemd.set(&mut m.kernel, path, &[(Knob::Cpus, value)])
            }),
            Mask::AuxCpuset(_) if to.is_empty() => {
                let tasks: Vec<_> = self.kernel.hierarchies[0].processes_at(path).collect();
                self.gather("", &tasks, what)?;
                self.call(what, false, |m| m.kernel.hierarchies[0].rmdir(path))
            }
            Mask::AuxCpuset(_) => {
                self.call(what, false, |m| m.kernel.hierarchies[0].mkdir(path))?;
                if self.kernel.version == CgroupVersion::V1 {
                    let nodes = self.kernel.read("", Knob::Mems).unwrap();
                    self.call(what, false, |m| m.kernel.write(path, Knob::Mems, &nodes))?;
                }
                self.call(what, false, |m| m.kernel.write(path, Knob::Cpus, &value))
            }
            Mask::Cpuset(_) => self.call(what, false, |m| m.kernel.write(path, Knob::Cpus, &value)),
            _ if *mask == FIXED_IRQ => Err(Fault::write(what, to, &rustix::io::Errno::IO.into())),
            _ => self.call(what, false, |m| {
                m.outside.kernel_masks.insert(mask.clone(), to.clone());
                Ok(())
            }),
        }
    }

    fn gather(&mut self, path: &str, tasks: &[Pid], what: &str) -> Result<(), Fault> {
        tasks.iter().try_for_each(|&pid| self.call(what, false, |m| m.kernel.attach(0, path, pid)))
    }
}

impl ModelHost {
    /// A kernel thread lacks the CPUs of partitions, whatever it has asked for.
    pub fn kernel_mask(&self, mask: &Mask) -> Option<CpuSet> {
        let model = self.model.borrow();
        let moves_all = self.platform.partitions == PartitionSupport::MovesKernelThreads;
        let taken = model.kernel.withheld(|state| {
            matches!(mask, Mask::KernelThread(_))
                && (moves_all || state == PartitionState::Isolated)
        });
        Some(model.outside.kernel_masks.get(mask)? - &taken)
    }
}

impl HostMasks for ModelHost {
    fn as_found(&self, mask: &Mask, own: &CpuSet) -> Option<AsFound> {
        let (cgroup, from_files) = (mask.cgroup()?.clone(), Some(own.clone()));
        Some(AsFound { cgroup, from_files, listed_cpus: !own.is_empty() })
    }

    fn leftovers(&self, _: &[CgroupPath]) -> Leftovers {
        Leftovers::default()
    }

    fn init_mask(&self) -> Option<Mask> {
        None
    }

    fn reach(&self) -> Reach {
        if self.platform.root_is_real { Reach::Machine } else { Reach::Container }
    }

    fn has_kubelet(&self) -> bool {
        self.model.borrow().outside.has_kubelet
    }

    fn has_unit(
        &self,
        cpuherd_engine::UnitOwner { cgroup: unit, .. }: &cpuherd_engine::UnitOwner,
    ) -> bool {
        self.model.borrow().systemd.has(unit.as_str())
    }

    fn read_mask(&self, mask: &Mask) -> Result<Option<CpuSet>, Fault> {
        let model = self.model.borrow();
        let Some(path) = mask.cgroup().map(CgroupPath::as_str) else {
            return Ok(self.kernel_mask(mask));
        };
        let is_unlimited =
            |cpus: &CpuSet| model.kernel.version == CgroupVersion::V2 && *cpus == model.every_cpu();
        let listed = model.kernel.read(path, Knob::Cpus).and_then(|value| value.cpus().cloned());
        let listed = listed.map(|cpus| if is_unlimited(&cpus) { CpuSet::new() } else { cpus });
        let exists = !matches!(mask, Mask::Cpuset(_)) && model.kernel.hierarchies[0].has(path);
        Ok(listed.or(exists.then(CpuSet::new)))
    }

    fn kernel_masks(&self) -> Vec<Mask> {
        let masks = &self.model.borrow().outside.kernel_masks;
        masks.keys().filter(|mask| !matches!(mask, Mask::KernelThread(_))).cloned().collect()
    }

    fn kernel_threads(&self, _: &CpuSet) -> Vec<ThreadId> {
        vec![KERNEL_THREAD]
    }

    fn affinities(&self, _: &[CgroupPath], _: &BTreeSet<ThreadId>, _: &CpuSet) -> Vec<Affinity> {
        Vec::new()
    }

    fn host_affinities(&self, _: &[CgroupPath]) -> HostAffinities {
        HostAffinities::default()
    }

    fn tasks_in(&self, cpuset: &CgroupPath) -> Result<BTreeSet<Pid>, Fault> {
        Ok(self.model.borrow().kernel.hierarchies[0].processes_at(cpuset.as_str()).collect())
    }

    fn tasks_of(&self, unit: &CgroupPath) -> Result<BTreeSet<Pid>, Fault> {
        Ok(self.model.borrow().kernel.tracking().processes_within(unit.as_str()).collect())
    }

    fn locate_mask(&self, mask: &Mask) -> String {
        mask.cgroup().map_or(format!("{mask:?}"), |cgroup| self.locate(cgroup, Some(Knob::Cpus)))
    }

    fn read_backup(&self) -> Option<Vec<u8>> {
        self.model.borrow().outside.note.clone()
    }

    fn write_backup(&mut self, note: Option<&[u8]>) -> Result<(), Fault> {
        self.model.borrow_mut().call("the disk's note", false, |model| {
            model.outside.note = note.map(Vec::from);
            Ok(())
        })
    }
}
