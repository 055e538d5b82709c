//! The sweep's part: compares the pod cache with the cgroups, for what the runtime did not tell.

use std::collections::{BTreeMap, BTreeSet};

use cpuherd_cluster::nri::Sandbox;
use cpuherd_engine::cgroup::{CgroupPath, Version};
use cpuherd_engine::kubernetes::is_qos_cgroup;
use cpuherd_host::Linux;
use cpuherd_node::{Host, Presence};

use super::pod_cache::Pod;
use super::pod_info::pod_info;
use super::{Plugin, Reconciler};

/// Cgroups in pods that the pod cache does not explain.
#[derive(Debug, Default)]
pub struct UntrackedCgroups {
    /// Whether one counts only when a second sweep finds it. Most belong to a container that is just
    /// coming or going, and a resync can hold up a fenced runtime.
    needs_two_sweeps: bool,
    /// What the last sweep found.
    found: BTreeSet<String>,
    /// Those that a resync was asked about. Another would not explain them either.
    asked: BTreeSet<String>,
    /// The kernel's tally of the kubelet's cgroups at the last sweep, unless an event came since.
    tally: Option<Vec<u8>>,
}

impl UntrackedCgroups {
    pub fn new(needs_two_sweeps: bool) -> Self {
        Self { needs_two_sweeps, ..Self::default() }
    }

    /// One cgroup may have come and another gone, which leaves the tally as it was.
    pub fn invalidate(&mut self) {
        self.tally = None;
    }

    /// Whether the cgroups have to be looked at.
    fn has_changed(&mut self, tally: Option<Vec<u8>>) -> bool {
        let before = std::mem::replace(&mut self.tally, tally);
        before.is_none() || before != self.tally
    }

    /// Returns whether what a sweep has `found` calls for a resync.
    fn note(&mut self, found: BTreeSet<String>) -> bool {
        let lasting = if self.needs_two_sweeps { &found & &self.found } else { found.clone() };
        if lasting != found {
            self.invalidate();
        }
        let is_new = !lasting.is_subset(&self.asked);
        (self.found, self.asked) = (found, lasting);
        is_new
    }
}

/// It counts every cgroup below `top`. Only v2 has it.
fn tally(linux: &Linux, top: &CgroupPath) -> Option<Vec<u8>> {
    let folder = linux.folders(top).next().filter(|_| linux.platform().version == Version::V2)?;
    std::fs::read(folder.join("cgroup.stat")).ok()
}

fn is_annotated(pod: &Pod) -> bool {
    let mut pod_infos = pod.sandboxes().iter().filter_map(|sandbox| pod_info(sandbox, &[]));
    pod_infos.any(|pod| pod.is_annotated())
}

impl Plugin {
    /// While no cgroup comes or goes this reads one file, however many pods there are.
    pub(super) fn compare_with_kernel(&mut self, reconciler: &mut Reconciler) {
        let top = Self::record(reconciler).top.as_ref();
        if self.untracked.has_changed(top.and_then(|top| tally(reconciler.node.host(), top))) {
            self.forget_ended_pods(reconciler);
            if self.untracked.note(self.unexplained(reconciler)) {
                self.resync.due = Some(reconciler.now());
            }
        }
    }

    /// A runtime that has restarted does not say when the pods from before that end.
    fn forget_ended_pods(&mut self, reconciler: &mut Reconciler) {
        let has_ended =
            |pod: &&Pod| reconciler.node.host().presence(&pod.cgroup.path) == Presence::Absent;
        let ended: Vec<Sandbox> =
            self.pod_cache.pods().filter(has_ended).flat_map(Pod::sandboxes).cloned().collect();
        for sandbox in ended {
            self.pod_cache.remove_sandbox(&sandbox);
            reconciler.log.forget(|notice| notice.uid == sandbox.uid);
        }
    }

    /// The cgroups that are not in the pod cache, in pods that could be pinned.
    fn unexplained(&self, reconciler: &Reconciler) -> BTreeSet<String> {
        let (linux, record) = (reconciler.node.host(), Self::record(reconciler));
        let Some(top) = record.top.as_ref().filter(|_| record.is_enforcing()) else {
            return BTreeSet::new();
        };
        let children = |cgroup: &CgroupPath| linux.children(cgroup).unwrap_or_default();
        let known: BTreeMap<_, _> =
            self.pod_cache.pods().map(|pod| (&pod.cgroup.path, pod)).collect();
        let guaranteed = children(top)
            .into_iter()
            .filter(|name| !is_qos_cgroup(name))
            .map(|name| top.join(&name));
        let annotated = self.pod_cache.pods().filter(|pod| is_annotated(pod));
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
        for (needs_two_sweeps, expected) in cases {
            let mut untracked = UntrackedCgroups::new(needs_two_sweeps);
            let note =
                |names: &[&str]| untracked.note(names.iter().map(|&one| one.into()).collect());
            assert_eq!(sweeps.map(note), expected, "{needs_two_sweeps}");
        }
    }

    #[test]
    fn the_cgroups_are_looked_at_only_while_something_may_have_changed() {
        let mut untracked = UntrackedCgroups::new(true);
        let tally = |count| Some(vec![count]);
        let looks = [tally(1), tally(1), tally(2), None, None, tally(2)];
        assert_eq!(
            looks.map(|one| untracked.has_changed(one)),
            [true, false, true, true, true, true]
        );
        for (why, is_due) in [("a new stranger is looked at again", true), ("but once", false)] {
            untracked.note(["a".to_owned()].into());
            assert_eq!(untracked.has_changed(tally(2)), is_due, "{why}");
        }
    }
}
