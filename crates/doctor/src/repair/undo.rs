//! What putting back earlier checkpoints would do to the node as it is now.

use cpuherd_kubelet::checkpoint::{CPU_FILE, MEMORY_FILE};

use super::{Change, Move, Repair, add_rejections};
use crate::Node;
use crate::case::Case;
use crate::causes::{checkpoints, restart};

/// Pods may have come and gone since those files were written.
pub fn undo(node: &Node, changes: Vec<Change>) -> Repair {
    let mut restored = node.clone();
    for change in &changes {
        let Change::Checkpoint { path, after, .. } = change else { continue };
        for file in [CPU_FILE, MEMORY_FILE].into_iter().filter(|file| path.ends_with(file)) {
            restored = restored.with_file(file, after.as_deref().map(str::as_bytes));
        }
    }
    let (now, earlier) = (Case::new(node), Case::new(&restored));
    let mut repair = Repair { changes, ..Repair::default() };
    if checkpoints::are_refused(&earlier) {
        repair.restores_refused_file = true;
        let warning = "With its current settings the kubelet refuses what this puts back. \
                    Change them back too, or repair again.";
        repair.notes.push(warning.to_owned());
        return repair;
    }
    if let Some(state) = now.cpu_state() {
        let earlier_pins = earlier.cpu_state().map(|state| &state.pins);
        let lost = state.pins.iter().filter(|&(owner, cpus)| {
            now.may_be_running(owner) && earlier_pins.and_then(|pins| pins.get(owner)) != Some(cpus)
        });
        repair.moves.extend(lost.map(|(owner, cpus)| {
            Move::new(now.name_of(owner), format_args!("the earlier checkpoint lacks its {cpus:#}"))
        }));
    }
    add_rejections(&mut repair.moves, &restart::rejections(&earlier));
    repair
}
