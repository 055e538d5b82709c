//! Enters the containers that the runtime never announced, and has it correct specs.
//!
//! Both go through a census: a second connection, on which the runtime lists what it has.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cpuherd_cluster::nri::{Census, Change, Container, State};
use cpuherd_engine::kubernetes::PodCgroup;
use cpuherd_node::Host;

use super::roster::Pod;
use super::{Keeper, Plugin, SWEEP, specs};

/// A container that an unfenced runtime was creating during `Synchronize` is listed by then.
pub const SECOND_LOOK: Duration = Duration::from_secs(2);
/// The runtime starts no container while it makes changes, and runs a program for each.
const MOST_CHANGES: usize = 8;

#[derive(Debug, Default)]
pub struct Recount {
    /// When a census is wanted, on the keeper's clock.
    pub due: Option<Duration>,
    /// The changes that the census under way carries.
    under_way: Option<Vec<(String, Change)>>,
    /// Containers whose specs are left as they are until then.
    spared: BTreeMap<String, Duration>,
}

impl Recount {
    /// Gives the kubelet time to read a resized container's new limit back from the runtime.
    pub fn spare(&mut self, id: &str, keeper: &Keeper) {
        self.spared.retain(|_, until| *until > keeper.now());
        self.spared.insert(id.to_owned(), keeper.now() + SWEEP);
    }
}

impl Plugin {
    /// This runs after every call, so it passes over the containers that merely share the pool.
    fn corrections<'a>(&'a self, keeper: &'a Keeper) -> impl Iterator<Item = (String, Change)> {
        let (specs, is_enforcing) = (self.specs(keeper), Self::is_enforcing(keeper));
        let mut ids = BTreeSet::new();
        if is_enforcing || self.is_undoing {
            ids.extend(specs.tenants().chain(self.roster.confined()));
        }
        let is_spared = move |id: &str| {
            is_enforcing && self.recount.spared.get(id).is_some_and(|&until| until > keeper.now())
        };
        ids.into_iter().filter(move |id| !is_spared(id)).filter_map(move |id| {
            let container = self.roster.container(id).filter(|one| one.has_begun())?;
            let change =
                if is_enforcing { specs.correction(container) } else { specs.undoing(container) };
            (change != Change::default()).then(|| (id.to_owned(), change))
        })
    }

    pub(super) fn has_specs_to_correct(&self, keeper: &Keeper) -> bool {
        self.corrections(keeper).next().is_some()
    }

    /// Starts a census if one is due, or if there are specs to correct.
    pub(super) fn recount(&mut self, keeper: &Keeper) {
        if self.recount.under_way.is_some()
            || self.recount.due.is_some_and(|due| due > keeper.now())
        {
            return;
        }
        let changes: Vec<_> = self.corrections(keeper).take(MOST_CHANGES).collect();
        if self.recount.due.take().is_some() || !changes.is_empty() {
            self.inbox.post.take_census(self.socket.clone(), changes.clone());
            self.recount.under_way = Some(changes);
        }
    }

    pub(super) fn next_recount(&self) -> Option<Duration> {
        self.recount.due.filter(|_| self.recount.under_way.is_none() && self.connection.is_ok())
    }

    /// Events may have overtaken the census, so the kernel has the last word on what runs.
    pub(super) fn counted(&mut self, census: Option<Census>, keeper: &Keeper) {
        let changes = self.recount.under_way.take().unwrap_or_default();
        let Some(census) = census else {
            self.recount.due = Some(keeper.now() + SWEEP);
            return;
        };
        let (linux, roster) = (keeper.node.host(), &mut self.roster);
        let sandboxes: BTreeMap<_, _> = census.pods.iter().map(|one| (&one.id, one)).collect();
        let runs = |container: &Container| {
            let sandbox = sandboxes.get(&container.sandbox_id);
            let pod = sandbox.and_then(|sandbox| PodCgroup::new(&sandbox.cgroup_parent));
            let cgroup = pod.and_then(|pod| linux.container_cgroup(&pod.path, &container.id));
            cgroup.is_some_and(|cgroup| linux.is_populated(&cgroup) == Ok(true))
        };
        let listed: BTreeSet<_> = census.containers.iter().map(|container| &container.id).collect();
        let is_gone = |one: &&Container| {
            let has_its_pod = sandboxes.contains_key(&one.sandbox_id);
            one.state == State::Running && has_its_pod && !listed.contains(&one.id) && !runs(one)
        };
        let gone = roster.pods().flat_map(Pod::containers).filter(is_gone);
        for id in gone.map(|container| container.id.clone()).collect::<Vec<_>>() {
            roster.remove_container(&id);
            self.is_behind = true;
        }
        for container in &census.containers {
            // Its start may have gone untold, during `Synchronize`.
            if container.has_begun() && roster.note_start(&container.id) {
                continue;
            }
            if roster.container(&container.id).is_none()
                && runs(container)
                && let Some(&sandbox) = sandboxes.get(&container.sandbox_id)
            {
                roster.note_sandbox(sandbox.clone());
                roster.note_container(&sandbox.uid, container.clone());
                self.is_behind = true;
            }
        }
        // Each is tried once. The cgroup is right whatever the runtime made of it.
        for (id, change) in changes {
            roster.revise(&id, |container| specs::apply(container, &change));
        }
    }
}
