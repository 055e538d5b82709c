//! Reads other people's pins, for the requests that hand out CPUs.

use cpuherd_engine::cgroup::CgroupPath;
use cpuherd_engine::kubernetes::KUBELETS_TOPS;
use cpuherd_engine::{HostAffinities, Ledger};
use cpuherd_model::{ForeignPins, Machine};

use crate::Host;
use crate::reconciliation::{Observation, Reconciliation};

/// The pins to show beside the ledger's and the kubelet's.
pub fn foreign_pins(host: &impl Host, ledger: &Ledger, machine: &Machine) -> ForeignPins {
    let ignored = [own_cgroups(host, ledger), kubelets_cgroups(ledger)].concat();
    host.host_affinities(&ignored).pins(ledger, machine, &ignored)
}

fn own_cgroups(host: &impl Host, ledger: &Ledger) -> Vec<CgroupPath> {
    let units = ledger.allocations.in_host_cgroups().map(|(cgroup, _)| cgroup.clone());
    units.chain([host.platform().layout.top()]).collect()
}

fn kubelets_cgroups(ledger: &Ledger) -> Vec<CgroupPath> {
    let tops = KUBELETS_TOPS.into_iter().chain(ledger.kubepods().map(CgroupPath::as_str));
    tops.filter_map(|top| top.trim_start_matches('/').to_owned().try_into().ok()).collect()
}

impl<H: Host> Reconciliation<'_, H> {
    /// Enters in `machine` the pins of all but the ledger's owners and `applicant`. This reads every
    /// unit file and every thread, so only a reconciliation that may hand out CPUs does it.
    pub fn read_foreign_pins(
        &self,
        machine: &mut Machine,
        applicant: Option<&CgroupPath>,
    ) -> HostAffinities {
        let mut ignored = own_cgroups(self.host, &self.ledger);
        ignored.extend(applicant.cloned());
        if self.ledger.enforces_pods() {
            ignored.extend(kubelets_cgroups(&self.ledger));
        }
        let affinities = self.host.host_affinities(&ignored);
        machine.foreign_pins = affinities.pins(&self.ledger, machine, &ignored);
        affinities
    }

    /// Has the placement of `observed` go around other people's pins.
    pub fn respect_foreign_pins(&self, observed: &mut Observation, is_forced: bool) {
        self.read_foreign_pins(&mut observed.machine, None);
        observed
            .placement
            .respect(ForeignPins { is_forced, ..observed.machine.foreign_pins.clone() });
    }
}
