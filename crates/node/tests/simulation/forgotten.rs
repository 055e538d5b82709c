//! What a lost state file had on record. Only that is excused from being put back.

use std::collections::BTreeSet;

use cpuherd_engine::cgroup::{Controllers, Knob};
use cpuherd_node::recorded_ledger;

use crate::hierarchy::Hierarchy;
use crate::host::Model;

const INIT_LEAF: &str = "cpuherd-residents";

#[derive(Debug, Default)]
pub struct Forgotten {
    values: BTreeSet<(String, Knob)>,
    /// Those that were enabled in the cgroup root.
    controllers: Controllers,
}

impl Forgotten {
    /// Called before the state file is lost.
    pub fn add(&mut self, model: &Model) {
        let Some((_, ledger)) = recorded_ledger(|file| model.disk.get(file).cloned()) else {
            return;
        };
        let cgroups = ledger.overrides.of_cgroups();
        self.values
            .extend(cgroups.map(|(cgroup, knob, _)| (cgroup.as_str()[1..].to_owned(), knob)));
        self.controllers.extend(ledger.overrides.controllers());
    }

    pub fn erase(&self, mut hierarchy: Hierarchy) -> Hierarchy {
        for (path, cgroup) in &mut hierarchy.cgroups {
            cgroup.values.retain(|&knob, _| !self.values.contains(&(path.clone(), knob)));
        }
        // A nested root cannot have its processes back while it enables a controller.
        if !self.controllers.is_empty() {
            hierarchy.cgroups.remove(INIT_LEAF);
            hierarchy
                .members
                .values_mut()
                .filter(|home| *home == INIT_LEAF)
                .for_each(String::clear);
        }
        // A value that stays keeps its controller in use.
        let root = &mut hierarchy.cgroups.get_mut("").unwrap().subtree_control;
        root.retain(|one| !self.controllers.contains(one));
        root.retain(|&one| self.values.iter().all(|(_, knob)| knob.controller() != one));
        hierarchy
    }
}
