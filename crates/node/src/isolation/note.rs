//! A second copy of what cannot be read back from the cgroups.
//!
//! Without it, a lost state file would leave the host narrowed until it reboots: cpuherd's masks
//! would pass for their owners' own.

use std::collections::BTreeMap;

use cpuherd_engine::isolation::{Mask, Narrowed};
use cpuherd_engine::{Ledger, PinnedUnit, Workload};
use cpuherd_model::Isolation;
use serde::{Deserialize, Serialize};

use super::default_isolation;
use crate::{Fault, Host};

/// The kernel's limit for an extended attribute.
const LARGEST: usize = 64 << 10;

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Note {
    masks: Vec<Narrowed>,
    units: Vec<PinnedUnit>,
    /// The level that each workload asked for.
    #[serde(rename = "wishes")]
    hints: BTreeMap<String, Isolation>,
}

fn read(host: &impl Host) -> Note {
    host.read_note().and_then(|note| serde_json::from_slice(&note).ok()).unwrap_or_default()
}

/// Brings the note up to date.
pub(crate) fn keep_note(host: &mut impl Host, ledger: &Ledger) -> Result<(), Fault> {
    let wish = |one: &Workload| Some((one.name().to_owned(), one.pod.hints.isolation?));
    let mut note = Note {
        masks: ledger.isolation.masks.clone(),
        units: ledger.units.clone(),
        hints: ledger.workloads.iter().filter_map(wish).collect(),
    };
    let encode = |note: &Note| serde_json::to_vec(note).ok().filter(|_| *note != Note::default());
    let mut content = encode(&note);
    if content.as_ref().is_some_and(|content| content.len() > LARGEST) {
        // These are the ones that come in thousands.
        note.masks.retain(|entry| {
            !matches!(entry.mask, Mask::Irq(_) | Mask::Thread(_) | Mask::KernelThread(_))
        });
        content = encode(&note).filter(|content| content.len() <= LARGEST);
    }
    if content == host.read_note() { Ok(()) } else { host.write_note(content.as_deref()) }
}

/// Completes a ledger that did not come from a state file.
pub(crate) fn recall(host: &impl Host, ledger: &mut Ledger) {
    if ledger.isolation.masks.is_empty() && ledger.units.is_empty() {
        Note { masks: ledger.isolation.masks, units: ledger.units, hints: _ } = read(host);
    }
}

/// Gives workloads that were read back from their cgroups the levels that they had.
pub(crate) fn recall_hints(host: &impl Host, ledger: &Ledger, rebuilt: &mut [Workload]) {
    if !rebuilt.is_empty() {
        let (hints, by_default) = (read(host).hints, default_isolation(host, ledger));
        for workload in rebuilt {
            workload.pod.hints.isolation = hints.get(workload.name()).copied();
            workload.pod.hints.default_isolation = by_default;
        }
    }
}

#[cfg(test)]
mod tests {
    use cpuherd_fixtures::releases::Release;

    use super::*;

    #[test]
    fn each_releases_note_is_read_whole() {
        for release in Release::all() {
            let note = Note::deserialize(release.json("note.json")).unwrap();
            release.assert_values_kept("note.json", &serde_json::json!(note));
        }
    }
}
