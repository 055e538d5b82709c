//! What one map shows, and the reading of it. Nothing here writes.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Context;
use cpuherd_audit::sample::{Counters, QuotaUsage};
use cpuherd_audit::{Activity, Rate, Share};
use cpuherd_host::{CgroupMounts, Root, noise};
use cpuherd_model::{CpuId, CpuSet, ForeignPin, Machine};
use cpuherd_node::foreign_pins;

use crate::commands::status::kubelet::KubeletPins;
use crate::commands::status::owners::{Owners, Pools, kubelet_decides};
use crate::commands::status::report::as_granted;
use crate::live::Live;
use crate::load;
use crate::options::Common;

/// Reading other people's pins visits every cgroup and every process, so not each map does it.
const PINS_INTERVAL: Duration = Duration::from_secs(5);

pub struct Scene {
    pub machine: Machine,
    pub pools: Pools,
    /// Those with exclusive CPUs, and the others while they are throttled.
    pub containers: Vec<ContainerRow>,
    pub activity: BTreeMap<CpuId, Activity>,
    /// Why none of cpuherd's workloads can be shown.
    pub trouble: Option<String>,
}

pub struct ContainerRow {
    pub name: String,
    /// Empty in the shared pool.
    pub cpus: CpuSet,
    pub throttled: Share,
}

pub struct Camera<'a> {
    common: &'a Common,
    root: Root,
    live: Live,
    counters: Counters,
    /// By cgroup.
    quotas: BTreeMap<String, QuotaUsage>,
    /// With the time at which it was read.
    kubelet: Option<(Instant, KubeletPins)>,
    foreign_pins: Option<(Instant, Vec<ForeignPin>)>,
}

impl<'a> Camera<'a> {
    pub fn new(common: &'a Common) -> anyhow::Result<Self> {
        let (root, live) = (load::root(common)?, Live::as_it_stands(common)?);
        let counters = counters(&root, &load::machine(common)?)?;
        let mut camera = Self {
            common,
            root,
            live,
            counters,
            quotas: BTreeMap::new(),
            kubelet: None,
            foreign_pins: None,
        };
        camera.next()?;
        Ok(camera)
    }

    /// The node as it is, with what it has done since the last call.
    pub fn next(&mut self) -> anyhow::Result<Scene> {
        let (machine, Owners { pools, workloads, .. }, trouble) = self.owners()?;
        let now = counters(&self.root, &machine)?;
        let length = now.at.saturating_duration_since(self.counters.at);
        let activity = Activity::between(&self.counters, &now);
        let is_used = |cpu: &CpuId| activity.get(cpu).is_some_and(|one| one.threads > Share::NONE);
        let mounts = CgroupMounts::read(&self.root).unwrap_or_default();
        let (mut containers, mut quotas) = (Vec::new(), BTreeMap::new());
        for workload in &workloads {
            for (name, container) in &workload.containers {
                let own = container.exclusive.then(|| container.cpus.clone());
                let cpus = own.unwrap_or_default();
                let used = cpus.iter().filter(is_used).count();
                let cgroups = container.cgroup.iter();
                let over: Vec<_> =
                    cgroups.flat_map(|one| noise::quotas(&self.root, &mounts, one)).collect();
                let held = over.iter().filter_map(|(cgroup, quota)| {
                    Some(quota.throttling(self.quotas.get(cgroup)?, length, used))
                });
                let throttled = held.fold(Share::NONE, Share::at_least);
                quotas.extend(over);
                if container.exclusive || throttled > Share::NONE {
                    containers.push(ContainerRow { name: workload.title(name), cpus, throttled });
                }
            }
        }
        (self.counters, self.quotas) = (now, quotas);
        Ok(Scene { machine, pools, containers, activity, trouble })
    }

    /// Also gives why the ledger could not be read, if it could not.
    fn owners(&mut self) -> anyhow::Result<(Machine, Owners, Option<String>)> {
        let (mut owners, machine, ledger, has_pods) = match self.live.view() {
            Ok((node, view)) => {
                let mut owners = Owners::of_ledger(&view, as_granted(&view, node.host()));
                self.foreign_pins.take_if(|(read_at, _)| read_at.elapsed() >= PINS_INTERVAL);
                let (_, pins) = self.foreign_pins.get_or_insert_with(|| {
                    (Instant::now(), foreign_pins(node.host(), &view.ledger, &view.machine).pins)
                });
                owners.add_foreign(pins.clone());
                (owners, view.machine, Ok(view.ledger), node.host().has_pods())
            }
            Err(fault) => {
                let machine = load::machine(self.common)?;
                (Owners::unknown(&machine), machine, Err(fault.cause.to_string()), false)
            }
        };
        self.kubelet.take_if(|(read_at, _)| read_at.elapsed() >= PINS_INTERVAL);
        if kubelet_decides(&self.root, ledger.as_ref().ok(), has_pods) {
            let read = || (Instant::now(), KubeletPins::read(&self.root, &machine));
            let (_, kubelet) = self.kubelet.get_or_insert_with(read);
            owners.add(kubelet, &machine, ledger.as_ref().ok());
        }
        Ok((machine, owners, ledger.err()))
    }
}

fn counters(root: &Root, machine: &Machine) -> anyhow::Result<Counters> {
    noise::counters(root, &machine.cpus_where(|cpu| cpu.online))
        .context("--watch needs the node's /proc")
}

impl Scene {
    /// The holders of exclusive CPUs, each with its letter. Past the 26th they come round again.
    pub fn holders(&self) -> impl Iterator<Item = (char, &ContainerRow)> {
        ('A'..='Z')
            .cycle()
            .zip(self.containers.iter().filter(|container| !container.cpus.is_empty()))
    }

    /// The mean load of `cpus`, and their device interrupts together, for people.
    pub fn totals(&self, cpus: &CpuSet) -> [String; 2] {
        let all = || cpus.iter().filter_map(|cpu| self.activity.get(&cpu));
        let load = all().map(Activity::busy).sum::<Share>().each_of(cpus.len());
        let irqs: Rate = all().map(|one| one.from_devices).sum();
        [load.to_string(), irqs.to_string()]
    }
}
