//! A second copy, on the lock, of what cannot be read back from the cgroups.
//!
//! Without it, a lost state file would leave the host narrowed until it reboots: cpuherd's masks
//! would pass for their owners' own.

use std::collections::BTreeMap;

use cpuherd_engine::isolation::{AsFound, Mask};
use cpuherd_engine::{Adopted, Ledger, MaskOverride, PinnedUnit, Workload};
use cpuherd_model::Isolation;

use super::format1;
use super::stored::Stored;
use crate::{Fault, Host};

/// The kernel's limit for an extended attribute.
const LARGEST: usize = 64 << 10;

#[derive(Default, PartialEq)]
pub struct Backup {
    pub masks: Vec<MaskOverride>,
    pub found: Vec<AsFound>,
    pub units: Vec<PinnedUnit>,
    /// The isolation that each workload asked for.
    pub levels: BTreeMap<String, Isolation>,
    /// By workload.
    pub adopted: BTreeMap<String, Adopted>,
}

impl Backup {
    pub(crate) fn read(host: &impl Host) -> Self {
        host.read_backup().and_then(|content| Self::decode(&content)).unwrap_or_default()
    }

    pub fn decode(content: &[u8]) -> Option<Self> {
        serde_json::from_slice(content).map(format1::Backup::load).ok()
    }

    fn encode(&self) -> Option<Vec<u8>> {
        serde_json::to_vec(&format1::Backup::save(self)).ok().filter(|_| *self != Self::default())
    }

    /// Writes the backup of `ledger`, unless the lock has it already.
    pub(crate) fn update(host: &mut impl Host, ledger: &Ledger) -> Result<(), Fault> {
        let level = |one: &Workload| Some((one.name().to_owned(), one.request.hints.isolation?));
        let adopted = |one: &Workload| Some((one.name().to_owned(), one.owner.adopted.clone()?));
        let mut backup = Self {
            masks: ledger.overrides.masks.clone(),
            found: ledger.overrides.found.clone(),
            units: ledger.allocations.units.clone(),
            levels: ledger.allocations.commands.iter().filter_map(level).collect(),
            adopted: ledger.allocations.commands.iter().filter_map(adopted).collect(),
        };
        let mut content = backup.encode();
        if content.as_ref().is_some_and(|content| content.len() > LARGEST) {
            // These are the ones that come in thousands.
            backup.masks.retain(|entry| {
                !matches!(entry.target, Mask::Irq(_) | Mask::Thread(_) | Mask::KernelThread(_))
            });
            content = backup.encode().filter(|content| content.len() <= LARGEST);
        }
        if content == host.read_backup() { Ok(()) } else { host.write_backup(content.as_deref()) }
    }

    /// Completes a ledger that did not come from a state file.
    pub(crate) fn restore(host: &impl Host, ledger: &mut Ledger) {
        if ledger.overrides.masks.is_empty() && ledger.allocations.units.is_empty() {
            Self {
                masks: ledger.overrides.masks,
                found: ledger.overrides.found,
                units: ledger.allocations.units,
                ..
            } = Self::read(host);
        }
    }
}

#[cfg(test)]
mod tests {
    use cpuherd_fixtures::releases::Release;

    use super::*;

    #[test]
    fn each_releases_backup_is_read_whole() {
        for release in Release::all() {
            let backup = Backup::decode(release.text("note.json").as_bytes()).unwrap();
            let again = serde_json::from_slice(&backup.encode().unwrap()).unwrap();
            release.assert_values_kept("note.json", &again);
        }
    }
}
