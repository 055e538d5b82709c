//! Works out who on a host has chosen CPUs, from its unit files, cpusets and threads.
//!
//! What cpuherd has narrowed counts with its owner's value, and what is only inherited is no choice.

use std::collections::BTreeMap;

use cpuherd_model::{CpuSet, ForeignPin, ForeignPins, Machine, Pid, PinSource};

use crate::Ledger;
use crate::cgroup::CgroupPath;
use crate::isolation::is_aux_cpuset;

/// Together these hold all of an ordinary systemd host.
const HOST_UNITS: [&str; 3] = ["init.scope", "system.slice", "user.slice"];
/// As `docker ps` shows it.
const SHORT_ID: usize = 12;

/// Where things outside cpuherd's cgroups may run, at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostAffinities {
    /// What the files of each unit say, running or not, by the cgroup that it would have.
    pub units: BTreeMap<CgroupPath, UnitCpus>,
    /// The cpusets that list any CPUs.
    pub cpusets: BTreeMap<CgroupPath, CpuSet>,
    pub partitions: BTreeMap<CgroupPath, CpuSet>,
    /// The `CPUAffinity=` that `service.d` gives. It is in `units` too, as nobody's own choice.
    pub of_every_service: CpuSet,
    /// The affinities that services inherit, each with where it comes from.
    pub inherited: Vec<(String, CpuSet)>,
    /// The threads that have fewer CPUs than their cpuset, other than by inheritance.
    pub threads: Vec<NarrowThread>,
    pub nohz_full: CpuSet,
}

/// An empty set means that the unit does not have the setting.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct UnitCpus {
    pub cpu_affinity: CpuSet,
    pub allowed_cpus: CpuSet,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NarrowThread {
    /// In the hierarchy of systemd's units.
    pub cgroup: CgroupPath,
    pub process: Pid,
    /// The name of that process.
    pub program: String,
    pub cpus: CpuSet,
}

impl HostAffinities {
    /// The pins of all but the cgroups in `ignored`, in order of their CPUs.
    pub fn pins(&self, ledger: &Ledger, machine: &Machine, ignored: &[CgroupPath]) -> ForeignPins {
        let mut finder =
            Finder { host: self, ledger, machine, allowed: BTreeMap::new(), pins: Vec::new() };
        finder.cpusets();
        finder.units();
        finder.threads();
        let is_ignored = |cgroup: &CgroupPath| ignored.iter().any(|top| cgroup.is_within(top));
        let of_cgroups = finder.pins.into_iter().filter(|(cgroup, _)| !is_ignored(cgroup));
        let inherited = self.inherited.iter().map(|(owner, cpus)| ForeignPin {
            cpus: cpus.clone(),
            owner: owner.clone(),
            source: PinSource::Affinity,
            host_wide: true,
        });
        let mut pins: Vec<_> = of_cgroups.map(|(_, pin)| pin).chain(inherited).collect();
        let usable = machine.usable_cpus();
        pins.retain(|pin| !usable.is_subset(&pin.cpus));
        pins.sort();
        pins.dedup();
        ForeignPins { pins, set_aside: self.nohz_full.clone(), ..ForeignPins::default() }
    }
}

struct Finder<'a> {
    host: &'a HostAffinities,
    ledger: &'a Ledger,
    machine: &'a Machine,
    /// What each cgroup with a cpuset would be allowed without cpuherd.
    allowed: BTreeMap<CgroupPath, CpuSet>,
    pins: Vec<(CgroupPath, ForeignPin)>,
}

impl Finder<'_> {
    fn add(&mut self, cgroup: &CgroupPath, owner: String, source: PinSource, cpus: CpuSet) {
        let host_wide = source != PinSource::Affinity && HOST_UNITS.contains(&cgroup.as_str());
        self.pins.push((cgroup.clone(), ForeignPin { cpus, owner, source, host_wide }));
    }

    fn cpusets(&mut self) {
        let host = self.host;
        let of_units = host.units.iter().map(|(cgroup, unit)| (cgroup, &unit.allowed_cpus));
        let listed: BTreeMap<_, _> =
            of_units.filter(|(_, cpus)| !cpus.is_empty()).chain(&host.cpusets).collect();
        let usable = self.machine.usable_cpus();
        for (&cgroup, &now) in &listed {
            let own = self.ledger.overrides.owners_value(cgroup, now, &usable);
            // A v1 runtime fills a new cpuset with a copy of its parent's.
            let is_copy = cgroup.parent().and_then(|parent| host.cpusets.get(&parent)) == Some(now);
            let is_ours =
                is_aux_cpuset(cgroup.as_str()) && cgroup.parent() == Some(CgroupPath::ROOT);
            if is_ours || (is_copy && own == now) || host.partitions.contains_key(cgroup) {
                continue;
            }
            let Some(cpus) = self.narrowed(cgroup, own) else { continue };
            let by_unit = host.units.get(cgroup).is_some_and(|it| !it.allowed_cpus.is_empty());
            let source = if by_unit { PinSource::AllowedCpus } else { PinSource::Cpuset };
            self.allowed.insert(cgroup.clone(), cpus.clone());
            self.add(cgroup, owner_of(cgroup), source, cpus);
        }
        for (cgroup, cpus) in &host.partitions {
            self.add(cgroup, owner_of(cgroup), PinSource::Partition, cpus.clone());
        }
    }

    /// The part of `asked` that the cpusets at and above `cgroup` allow, if it is less than all.
    fn narrowed(&self, cgroup: &CgroupPath, asked: &CpuSet) -> Option<CpuSet> {
        let mut upwards = std::iter::once(cgroup.clone()).chain(cgroup.ancestors());
        let cpus = match upwards.find_map(|cgroup| self.allowed.get(&cgroup)) {
            Some(room) if room.is_subset(asked) => return None,
            Some(room) => asked & room,
            None => asked.clone(),
        };
        (!cpus.is_empty()).then_some(cpus)
    }

    fn units(&mut self) {
        for (cgroup, unit) in &self.host.units {
            let is_its_own = unit.cpu_affinity != self.host.of_every_service;
            if let Some(cpus) = self.narrowed(cgroup, &unit.cpu_affinity).filter(|_| is_its_own) {
                self.add(cgroup, owner_of(cgroup), PinSource::CpuAffinity, cpus);
            }
        }
    }

    fn threads(&mut self) {
        let withheld = &self.ledger.exclusive_cpus() | &self.ledger.idle_cpus;
        let housekeeping = &self.machine.usable_cpus() - &self.machine.isolated_cpus();
        let of_host = &housekeeping - &withheld;
        let cores = self.machine.cores();
        // By name, since some programs have a process for each CPU and not a thread.
        let mut programs = BTreeMap::<_, BTreeMap<&CpuSet, Pid>>::new();
        for NarrowThread { cgroup, process, program, cpus } in &self.host.threads {
            let unit = self.host.units.get(cgroup).map(|unit| &unit.cpu_affinity - &withheld);
            let is_the_units =
                unit.is_some_and(|unit| &unit & &self.machine.usable_cpus() == *cpus);
            if !is_the_units {
                programs.entry((cgroup, program)).or_default().entry(cpus).or_insert(*process);
            }
        }
        for ((cgroup, program), masks) in programs {
            // A wider mask is a choice, as when pollers have some CPUs and other threads the rest.
            let is_on_one_core = |cpus: &&CpuSet| cores.iter().any(|core| cpus.is_subset(core));
            if of_host.is_subset(&masks.keys().copied().filter(is_on_one_core).collect()) {
                continue;
            }
            for (cpus, process) in masks {
                let owner = format!("{program}, process {process}");
                self.add(cgroup, owner, PinSource::Affinity, cpus.clone());
            }
        }
    }
}

/// A container by its id, a unit by its name, and any other cgroup by its path.
fn owner_of(cgroup: &CgroupPath) -> String {
    let is_id = |word: &&str| word.len() == 64 && word.bytes().all(|c| c.is_ascii_hexdigit());
    if let Some(id) = cgroup.as_str().split(['/', '-', '.']).rfind(is_id) {
        return format!("container {}", &id[..SHORT_ID]);
    }
    match cgroup.name().rsplit_once('.') {
        Some((_, "service" | "slice" | "scope")) => cgroup.unit().to_owned(),
        _ => format!("cgroup /{cgroup}"),
    }
}

#[cfg(test)]
mod tests {
    use cpuherd_model::{Cpu, CpuId, Isolation, MilliCpu};

    use super::*;
    use crate::cgroup::CgroupVersion;
    use crate::isolation::{Mask, Survey, plan};
    use crate::{Grant, Size, StartedFrom, Workload};

    fn cpus(list: &str) -> CpuSet {
        list.parse().unwrap()
    }

    fn path(text: &str) -> CgroupPath {
        text.to_owned().try_into().unwrap()
    }

    fn machine() -> Machine {
        let cpu = |id| Cpu {
            id: CpuId(id),
            core: None,
            socket: None,
            numa: None,
            l3: None,
            online: true,
            core_type: None,
            isolated: false,
        };
        Machine { cpus: (0..8).map(cpu).collect(), ..Machine::default() }
    }

    fn cpusets(entries: &[(&str, &str)]) -> BTreeMap<CgroupPath, CpuSet> {
        entries.iter().map(|&(cgroup, list)| (path(cgroup), cpus(list))).collect()
    }

    fn unit(cgroup: &str, affinity: &str, allowed: &str) -> (CgroupPath, UnitCpus) {
        (path(cgroup), UnitCpus { cpu_affinity: cpus(affinity), allowed_cpus: cpus(allowed) })
    }

    fn threads(cgroup: &str, program: &str, lists: &str) -> Vec<NarrowThread> {
        let thread = |(list, process)| NarrowThread {
            cgroup: path(cgroup),
            process: Pid(process),
            program: program.to_owned(),
            cpus: cpus(list),
        };
        lists.split(' ').zip(10..).map(thread).collect()
    }

    fn found(host: &HostAffinities, ledger: &Ledger) -> Vec<String> {
        let pins = host.pins(ledger, &machine(), &[path("ignored.slice")]).pins;
        let mut names: Vec<_> = pins.iter().map(ForeignPin::to_string).collect();
        names.sort();
        names
    }

    #[test]
    fn a_unit_has_the_part_of_its_choice_that_its_slices_allow() {
        let units = [
            unit("system.slice", "", "0-3"),
            unit("system.slice/feed.service", "2-5", ""),
            unit("system.slice/any.service", "0-7", ""),
            unit("other.slice/db.service", "", "6"),
            unit("ignored.slice/a.service", "7", ""),
        ];
        let host = HostAffinities { units: units.into(), ..HostAffinities::default() };
        let expected = [
            "db.service (AllowedCPUs 6)",
            "feed.service (CPUAffinity 2-3)",
            "system.slice (AllowedCPUs 0-3)",
        ];
        assert_eq!(found(&host, &Ledger::default()), expected);
    }

    #[test]
    fn a_container_is_named_once_however_its_runtime_nests_it() {
        let scope = format!("machine.slice/libpod-{}.scope", "ab".repeat(32));
        let (inner, v1) = (format!("{scope}/container"), format!("docker/{}", "cd".repeat(32)));
        let listed = [(&*scope, "4-5"), (&inner, "4-5"), ("docker", "0-7"), (&v1, "6")];
        let host = HostAffinities { cpusets: cpusets(&listed), ..HostAffinities::default() };
        let expected = ["container abababababab (cpuset 4-5)", "container cdcdcdcdcdcd (cpuset 6)"];
        assert_eq!(found(&host, &Ledger::default()), expected);
    }

    #[test]
    fn a_program_on_every_cpu_has_chosen_none_and_a_units_threads_count_once() {
        let threads = [
            threads("system.slice/web.service", "nginx", "0 1 2 3 4 5 6 7"),
            threads("system.slice/web.service", "poll\nx", "3 3 5"),
            threads("system.slice/feed.service", "feed", "2-3 2-3"),
        ];
        let units = [unit("system.slice/feed.service", "2-3", "")].into();
        let host = HostAffinities { threads: threads.concat(), units, ..HostAffinities::default() };
        let expected = [
            "feed.service (CPUAffinity 2-3)",
            r"poll\nx, process 10 (affinity 3)",
            r"poll\nx, process 12 (affinity 5)",
        ];
        assert_eq!(found(&host, &Ledger::default()), expected);
    }

    #[test]
    fn pollers_beside_threads_on_all_other_cpus_are_pins() {
        let threads = threads("system.slice/dpdk.service", "fwd", "2 3 0-1,4-7");
        let host = HostAffinities { threads, ..HostAffinities::default() };
        assert_eq!(found(&host, &Ledger::default()).len(), 3);
    }

    #[test]
    fn the_affinity_of_every_service_is_no_services_own() {
        let units = [unit("system.slice/a.service", "0-1", "")].into();
        let host = HostAffinities { units, of_every_service: cpus("0-1"), ..Default::default() };
        assert_eq!(found(&host, &Ledger::default()), [""; 0]);
    }

    #[test]
    fn what_cpuherd_has_narrowed_counts_as_its_owner_set_it() {
        let mut pod = Size { cpus: Some(MilliCpu(2000)), memory: None }.command("db");
        pod.hints.isolation = Some(Isolation::Host);
        let grant = Grant { cpus: cpus("2-3"), ..Grant::default() };
        let mut ledger = Ledger::default();
        let grants = [(Size::CONTAINER.to_owned(), grant)].into();
        ledger.allocations.commands.push(Workload::new(
            pod,
            StartedFrom::Command,
            grants,
            &ledger.settings,
        ));
        let before = cpusets(&[("system.slice", ""), ("rt.slice", "1-4")]);
        let masks = before.into_iter().map(|(unit, cpus)| (Mask::Unit(unit), cpus)).collect();
        plan(&mut ledger, &Survey { masks, ..Survey::default() }, &machine(), CgroupVersion::V2);

        let host = HostAffinities {
            cpusets: cpusets(&[
                ("system.slice", "0-1,4-7"),
                ("rt.slice", "1,4"),
                ("cpuherd-host", "0-1,4-7"),
            ]),
            threads: threads("system.slice/web.service", "nginx", "0 1 4 5 6 7"),
            ..HostAffinities::default()
        };
        assert_eq!(found(&host, &ledger), ["rt.slice (cpuset 1-4)"]);
    }
}
