//! Enters the containers that the runtime never announced, and has it correct specs.
//!
//! Both go through a resync: a second connection, on which the runtime lists what it has.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cpuherd_cluster::nri::{Change, Container, RuntimeState, State};
use cpuherd_engine::kubernetes::PodCgroup;
use cpuherd_node::Host;

use super::pod_cache::Pod;
use super::{Plugin, Reconciler, SWEEP, specs};

/// A container that an unfenced runtime was creating during `Synchronize` is listed by then.
pub const RESYNC_DELAY: Duration = Duration::from_secs(2);
/// The runtime starts no container while it makes changes, and runs a program for each.
const MOST_CHANGES: usize = 8;

#[derive(Debug, Default)]
pub struct Resync {
    /// When a resync is wanted, on the reconciler's clock.
    pub due: Option<Duration>,
    /// The changes that the resync under way carries.
    under_way: Option<Vec<(String, Change)>>,
    /// Containers whose specs are left as they are until then.
    spared: BTreeMap<String, Duration>,
}

impl Resync {
    /// Gives the kubelet time to read a resized container's new limit back from the runtime.
    pub fn spare(&mut self, id: &str, reconciler: &Reconciler) {
        self.spared.retain(|_, until| *until > reconciler.now());
        self.spared.insert(id.to_owned(), reconciler.now() + SWEEP);
    }
}

impl Plugin {
    /// This runs after every call, so it passes over the containers that merely share the pool.
    fn corrections<'a>(
        &'a self,
        reconciler: &'a Reconciler,
    ) -> impl Iterator<Item = (String, Change)> {
        let (specs, is_enforcing) = (self.specs(reconciler), Self::is_enforcing(reconciler));
        let mut ids = BTreeSet::new();
        if is_enforcing || self.is_undoing {
            ids.extend(specs.tenants().chain(self.pod_cache.confined()));
        }
        let is_spared = move |id: &str| {
            is_enforcing
                && self.resync.spared.get(id).is_some_and(|&until| until > reconciler.now())
        };
        ids.into_iter().filter(move |id| !is_spared(id)).filter_map(move |id| {
            let container = self.pod_cache.container(id).filter(|one| one.has_begun())?;
            let change =
                if is_enforcing { specs.correction(container) } else { specs.undoing(container) };
            (change != Change::default()).then(|| (id.to_owned(), change))
        })
    }

    pub(super) fn has_specs_to_correct(&self, reconciler: &Reconciler) -> bool {
        self.corrections(reconciler).next().is_some()
    }

    /// Starts a resync if one is due, or if there are specs to correct.
    pub(super) fn resync(&mut self, reconciler: &Reconciler) {
        if self.resync.under_way.is_some()
            || self.resync.due.is_some_and(|due| due > reconciler.now())
        {
            return;
        }
        let changes: Vec<_> = self.corrections(reconciler).take(MOST_CHANGES).collect();
        if self.resync.due.take().is_some() || !changes.is_empty() {
            self.inbox.post.start_resync(self.socket.clone(), changes.clone());
            self.resync.under_way = Some(changes);
        }
    }

    pub(super) fn next_resync(&self) -> Option<Duration> {
        self.resync.due.filter(|_| self.resync.under_way.is_none() && self.connection.is_ok())
    }

    /// Events may have overtaken the resync, so the kernel has the last word on what runs.
    pub(super) fn resynced(
        &mut self,
        runtime_state: Option<RuntimeState>,
        reconciler: &Reconciler,
    ) {
        let changes = self.resync.under_way.take().unwrap_or_default();
        let Some(runtime_state) = runtime_state else {
            self.resync.due = Some(reconciler.now() + SWEEP);
            return;
        };
        let (linux, pod_cache) = (reconciler.node.host(), &mut self.pod_cache);
        let sandboxes: BTreeMap<_, _> =
            runtime_state.pods.iter().map(|one| (&one.id, one)).collect();
        let runs = |container: &Container| {
            let sandbox = sandboxes.get(&container.sandbox_id);
            let pod = sandbox.and_then(|sandbox| PodCgroup::new(&sandbox.cgroup_parent));
            let cgroup = pod.and_then(|pod| linux.container_cgroup(&pod.path, &container.id));
            cgroup.is_some_and(|cgroup| linux.is_populated(&cgroup) == Ok(true))
        };
        let listed: BTreeSet<_> =
            runtime_state.containers.iter().map(|container| &container.id).collect();
        let is_gone = |one: &&Container| {
            let has_its_pod = sandboxes.contains_key(&one.sandbox_id);
            one.state == State::Running && has_its_pod && !listed.contains(&one.id) && !runs(one)
        };
        let gone = pod_cache.pods().flat_map(Pod::containers).filter(is_gone);
        for id in gone.map(|container| container.id.clone()).collect::<Vec<_>>() {
            pod_cache.remove_container(&id);
            self.is_behind = true;
        }
        for container in &runtime_state.containers {
            // Its start may have gone untold, during `Synchronize`.
            if container.has_begun() && pod_cache.note_start(&container.id) {
                continue;
            }
            if pod_cache.container(&container.id).is_none()
                && runs(container)
                && let Some(&sandbox) = sandboxes.get(&container.sandbox_id)
            {
                pod_cache.note_sandbox(sandbox.clone());
                pod_cache.note_container(&sandbox.uid, container.clone());
                self.is_behind = true;
            }
        }
        // Each is tried once. The cgroup is right whatever the runtime made of it.
        for (id, change) in changes {
            pod_cache.revise(&id, |container| specs::apply(container, &change));
        }
    }
}
