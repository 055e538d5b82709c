//! What putting back earlier checkpoints would do to the node as it is now.

use cpuherd_kubelet::checkpoint::{CPU_FILE, MEMORY_FILE};

use super::{AffectedContainer, Repair, RepairChange, add_rejections};
use crate::NodeEvidence;
use crate::case::Case;
use crate::causes::{self, checkpoints, restart};

/// Pods may have come and gone since those files were written.
pub fn undo(node: &NodeEvidence, changes: Vec<RepairChange>) -> Repair {
    let mut restored = node.clone();
    for change in &changes {
        let RepairChange::Checkpoint { path, after, .. } = change else { continue };
        for file in [CPU_FILE, MEMORY_FILE].into_iter().filter(|file| path.ends_with(file)) {
            restored = restored.with_file(file, after.as_deref().map(str::as_bytes));
        }
    }
    let (now, earlier) = (Case::new(node), Case::new(&restored));
    let mut repair = Repair { changes, ..Repair::default() };
    if checkpoints::are_refused(&earlier) {
        let warning = "With its current settings the kubelet refuses what this puts back. \
                    Change them back too, or repair again.";
        repair.notes.push(warning.to_owned());
    }
    let fatal = causes::at_next_start(&earlier).into_iter().find(|finding| finding.fatal);
    repair.undo_stops_kubelet = fatal.is_some();
    if let Some(fatal) = fatal.filter(|_| repair.notes.is_empty()) {
        repair.notes.push(format!("The kubelet will not start after this: {}.", fatal.summary));
    }
    // No kubelet ever starts on a damaged file, so that one takes no pin from anyone.
    let is_damaged = earlier.cpu_file.as_ref().is_some_and(|file| file.damage.is_some());
    if let Some(state) = now.cpu_state().filter(|_| !is_damaged) {
        let earlier_pins = earlier.cpu_file.as_ref().map(|file| &file.state.pins);
        let lost = state.pins.iter().filter(|&(owner, cpus)| {
            now.may_be_running(owner) && earlier_pins.and_then(|pins| pins.get(owner)) != Some(cpus)
        });
        repair.moves.extend(lost.map(|(owner, cpus)| {
            AffectedContainer::new(
                now.name_of(owner),
                format_args!("the earlier checkpoint lacks its {cpus:#}"),
            )
        }));
    }
    add_rejections(&mut repair.moves, &restart::rejections(&earlier));
    repair
}
