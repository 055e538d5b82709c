//! Who holds exclusive CPUs on this node: cpuherd's ledger tells, and so does a kubelet's checkpoint.

use anyhow::bail;
use cpuherd_audit::sample::Unseen;
use cpuherd_audit::{Manager, Members, Subject};
use cpuherd_host::{Given, Root};
use cpuherd_kubelet::{Version, configuration};
use cpuherd_model::{CpuSet, Machine};

use crate::live::Live;
use crate::options::Common;
use crate::output;

pub struct Holders {
    pub all: Vec<Subject>,
    pub reserved_cpus: CpuSet,
    /// Why there may be more.
    pub doubts: Vec<String>,
}

impl Holders {
    pub fn find(common: &Common, root: &Root, machine: &Machine) -> anyhow::Result<Self> {
        let mut holders =
            Self { all: Vec::new(), reserved_cpus: CpuSet::new(), doubts: Vec::new() };
        match Live::as_it_stands(common)?.view() {
            Ok((node, view)) => {
                holders.all = cpuherd_host::noise::subjects(node.host(), &view.ledger);
                holders.reserved_cpus = view.ledger.reserved_cpus;
            }
            Err(fault) => holders.doubts.push(format!("cpuherd's workloads: {}", fault.cause)),
        }
        holders.add_a_kubelets(root, machine);
        Ok(holders)
    }

    fn add_a_kubelets(&mut self, root: &Root, machine: &Machine) {
        let given = Given {
            machine: Some(machine.clone()),
            configuration: configuration::discover(root),
            // Pins read the same to every release, so the kubelet need not be run to ask for its.
            version: Some(Version::REFERENCE),
            skip_log: true,
            ..Given::default()
        };
        let node = cpuherd_host::gather(root, given);
        self.doubts.extend(node.unread.iter().map(|why| format!("the kubelet's pins: {why}")));
        for pin in cpuherd_doctor::pinned(&node) {
            // The cpuset of a container that cpuherd has pinned looks like a kubelet's work.
            let is_known =
                |one: &Subject| one.top_of(&pin.cgroup).is_some() || one.name == pin.name;
            if !self.all.iter().any(is_known) {
                let (members, manager) = (Members::Cgroup(pin.cgroup), Manager::Kubelet);
                self.all.push(Subject::new(pin.name, pin.cpus, members, manager));
            }
        }
    }

    pub fn cpus(&self) -> CpuSet {
        self.all.iter().map(|subject| &subject.cpus).collect()
    }

    pub fn unseen(&self, is_essential: bool) -> impl Iterator<Item = Unseen> {
        self.doubts.iter().map(move |what| Unseen { what: what.clone(), is_essential })
    }

    /// Those that have one of `names` or are part of it. No names means all.
    pub fn named(&self, names: &[String]) -> anyhow::Result<Vec<Subject>> {
        let is = |subject: &Subject, name: &String| {
            // A service goes by its short name too, as it does for `pin`.
            let rest = subject.name.strip_prefix(name);
            rest.is_some_and(|rest| matches!(rest, "" | ".service") || rest.starts_with('/'))
        };
        if let Some(name) = names.iter().find(|name| !self.all.iter().any(|one| is(one, name))) {
            let known: Vec<_> = self.all.iter().map(|one| output::line(&one.name)).collect();
            let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
            bail!("nothing called {name:?} holds exclusive CPUs\nThose that do: {known}.");
        }
        let is_wanted = |one: &&Subject| names.is_empty() || names.iter().any(|name| is(one, name));
        Ok(self.all.iter().filter(is_wanted).cloned().collect())
    }

    /// With `cgroup`, that on `cpus`. Otherwise whoever holds any of them, and then the rest.
    pub fn on(&self, cpus: &CpuSet, cgroup: Option<&str>) -> Vec<Subject> {
        if let Some(cgroup) = cgroup {
            let cgroup = cgroup.strip_prefix("/sys/fs/cgroup").unwrap_or(cgroup).trim_matches('/');
            let name = format!("/{cgroup}");
            let members = Members::Cgroup(name.clone());
            return vec![Subject::new(name, cpus.clone(), members, Manager::Nobody)];
        }
        let rest = Some(cpus - &self.cpus()).filter(|rest| !rest.is_empty()).map(|cpus| {
            Subject::new(format!("{cpus:#}"), cpus, Members::Confined, Manager::Nobody)
        });
        self.all.iter().filter(|one| !one.cpus.is_disjoint(cpus)).cloned().chain(rest).collect()
    }
}
