//! The sweep's part: compares the roster with the cgroups, for what the runtime did not tell.

use std::collections::{BTreeMap, BTreeSet};

use cpuherd_cluster::nri::Sandbox;
use cpuherd_engine::cgroup::{CgroupPath, Version};
use cpuherd_engine::kubernetes::is_level;
use cpuherd_host::Linux;
use cpuherd_node::{Host, Presence};

use super::roster::Pod;
use super::sighting::sighting;
use super::{Keeper, Plugin};

/// Cgroups in pods that the roster does not explain.
#[derive(Debug, Default)]
pub struct Strangers {
    /// Whether one counts only when a second sweep finds it. Most belong to a container that is just
    /// coming or going, and a census can hold up a fenced runtime.
    is_patient: bool,
    /// What the last sweep found.
    found: BTreeSet<String>,
    /// Those that a census was asked about. Another would not explain them either.
    asked: BTreeSet<String>,
    /// The kernel's tally of the kubelet's cgroups at the last sweep, unless there was news since.
    tally: Option<Vec<u8>>,
}

impl Strangers {
    pub fn new(is_patient: bool) -> Self {
        Self { is_patient, ..Self::default() }
    }

    /// One cgroup may have come and another gone, which leaves the tally as it was.
    pub fn stir(&mut self) {
        self.tally = None;
    }

    /// Whether the cgroups have to be looked at.
    fn has_changed(&mut self, tally: Option<Vec<u8>>) -> bool {
        let before = std::mem::replace(&mut self.tally, tally);
        before.is_none() || before != self.tally
    }

    /// Says whether what a sweep has `found` calls for a census.
    fn note(&mut self, found: BTreeSet<String>) -> bool {
        let lasting = if self.is_patient { &found & &self.found } else { found.clone() };
        if lasting != found {
            self.stir();
        }
        let is_news = !lasting.is_subset(&self.asked);
        (self.found, self.asked) = (found, lasting);
        is_news
    }
}

/// It counts every cgroup below `top`. Only v2 has it.
fn tally(linux: &Linux, top: &CgroupPath) -> Option<Vec<u8>> {
    let folder = linux.folders(top).next().filter(|_| linux.platform().version == Version::V2)?;
    std::fs::read(folder.join("cgroup.stat")).ok()
}

fn is_annotated(pod: &Pod) -> bool {
    let mut sightings = pod.sandboxes().iter().filter_map(|sandbox| sighting(sandbox, &[]));
    sightings.any(|pod| pod.is_annotated())
}

impl Plugin {
    /// While no cgroup comes or goes this reads one file, however many pods there are.
    pub(super) fn compare_with_kernel(&mut self, keeper: &mut Keeper) {
        let top = Self::record(keeper).top.as_ref();
        if self.strangers.has_changed(top.and_then(|top| tally(keeper.node.host(), top))) {
            self.forget_ended_pods(keeper);
            if self.strangers.note(self.unexplained(keeper)) {
                self.recount.due = Some(keeper.now());
            }
        }
    }

    /// A runtime that has restarted does not say when the pods from before that end.
    fn forget_ended_pods(&mut self, keeper: &mut Keeper) {
        let has_ended =
            |pod: &&Pod| keeper.node.host().presence(&pod.cgroup.path) == Presence::Absent;
        let ended: Vec<Sandbox> =
            self.roster.pods().filter(has_ended).flat_map(Pod::sandboxes).cloned().collect();
        for sandbox in ended {
            self.roster.remove_sandbox(&sandbox);
            keeper.log.forget(|notice| notice.uid == sandbox.uid);
        }
    }

    /// The cgroups that are not on the roster, in pods that could be pinned.
    fn unexplained(&self, keeper: &Keeper) -> BTreeSet<String> {
        let (linux, record) = (keeper.node.host(), Self::record(keeper));
        let Some(top) = record.top.as_ref().filter(|_| record.is_enforcing()) else {
            return BTreeSet::new();
        };
        let children = |cgroup: &CgroupPath| linux.children(cgroup).unwrap_or_default();
        let known: BTreeMap<_, _> = self.roster.pods().map(|pod| (&pod.cgroup.path, pod)).collect();
        let guaranteed =
            children(top).into_iter().filter(|name| !is_level(name)).map(|name| top.join(&name));
        let annotated = self.roster.pods().filter(|pod| is_annotated(pod));
        let pods: BTreeSet<_> =
            guaranteed.chain(annotated.map(|pod| pod.cgroup.path.clone())).collect();
        let unexplained = |cgroup: &CgroupPath| {
            let mut names = children(cgroup);
            names.retain(|name| !known.get(cgroup).is_some_and(|pod| pod.explains(name)));
            names
        };
        pods.iter().flat_map(unexplained).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stranger_calls_for_one_census_and_beside_a_fenced_runtime_only_if_it_lasts() {
        let sweeps = [&["passing"][..], &["lasting"], &["lasting"], &["lasting"], &[]];
        let cases = [
            (false, [true, true, false, false, false]),
            (true, [false, false, true, false, false]),
        ];
        for (is_patient, expected) in cases {
            let mut strangers = Strangers::new(is_patient);
            let note =
                |names: &[&str]| strangers.note(names.iter().map(|&one| one.into()).collect());
            assert_eq!(sweeps.map(note), expected, "{is_patient}");
        }
    }

    #[test]
    fn the_cgroups_are_looked_at_only_while_something_may_have_changed() {
        let mut strangers = Strangers::new(true);
        let tally = |count| Some(vec![count]);
        let looks = [tally(1), tally(1), tally(2), None, None, tally(2)];
        assert_eq!(
            looks.map(|one| strangers.has_changed(one)),
            [true, false, true, true, true, true]
        );
        for (why, is_due) in [("a new stranger is looked at again", true), ("but once", false)] {
            strangers.note(["a".to_owned()].into());
            assert_eq!(strangers.has_changed(tally(2)), is_due, "{why}");
        }
    }
}
