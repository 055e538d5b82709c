//! Finds the containers that the runtime never announced, and has it correct their specs.
//!
//! Both go through a census: a second connection, on which the runtime lists what it has.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cpuherd_cluster::nri::{Census, Change, Container, Sandbox, State};
use cpuherd_engine::kubernetes::{PodCgroup, Sighting, is_level};
use cpuherd_node::{Host, Presence};

use super::{Keeper, Plugin, SWEEP, roster, specs};

/// A container that was being created during `Synchronize` is listed by then.
pub const SECOND_LOOK: Duration = Duration::from_secs(2);
/// The runtime starts no container while it makes changes, and runs a program for each.
const MOST_CHANGES: usize = 8;

#[derive(Debug, Default)]
pub struct Recount {
    /// When a census is wanted, on the keeper's clock.
    pub due: Option<Duration>,
    /// The changes that the census under way carries.
    under_way: Option<Vec<(String, Change)>>,
    /// Cgroups that a census has not explained, and that another would not either.
    strangers: BTreeSet<String>,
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
    pub(super) fn corrections<'a>(
        &'a self,
        keeper: &'a Keeper,
    ) -> impl Iterator<Item = (String, Change)> {
        let (specs, is_enforcing) = (self.specs(keeper), Self::is_enforcing(keeper));
        let is_the_kubelets = |container: &&Container| {
            let sandbox = self.roster.sandboxes.get(&container.sandbox_id);
            sandbox.and_then(|sandbox| PodCgroup::new(&sandbox.cgroup_parent)).is_some()
        };
        let containers =
            self.roster.containers.values().filter(move |_| is_enforcing || self.is_undoing);
        containers
            .filter(|container| roster::has_begun(container))
            .filter(move |one| {
                !is_enforcing
                    || self.recount.spared.get(&one.id).is_none_or(|&until| until <= keeper.now())
            })
            .map(move |one| {
                (one, if is_enforcing { specs.correction(one) } else { specs.undoing(one) })
            })
            .filter(move |(container, change)| {
                *change != Change::default() && is_the_kubelets(container)
            })
            .map(|(container, change)| (container.id.clone(), change))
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

    /// A runtime that has restarted does not say when the pods from before that end.
    pub(super) fn forget_ended_pods(&mut self, keeper: &mut Keeper) {
        let linux = keeper.node.host();
        let has_ended = |sandbox: &&Sandbox| {
            let pod = PodCgroup::new(&sandbox.cgroup_parent);
            pod.is_none_or(|pod| linux.presence(&pod.path) == Presence::Absent)
        };
        let ended: Vec<_> = self.roster.sandboxes.values().filter(has_ended).cloned().collect();
        for sandbox in ended {
            self.roster.remove_sandbox(&sandbox.id);
            keeper.log.forget(|notice| notice.uid == sandbox.uid);
        }
    }

    /// Asks for a census if a pod that could be pinned has a cgroup that is not on the roster.
    pub(super) fn look_for_strangers(&mut self, keeper: &Keeper) {
        let (linux, record) = (keeper.node.host(), Self::record(keeper));
        let Some(top) = record.top.as_ref().filter(|_| record.is_enforcing()) else { return };
        let children = |cgroup| linux.children(cgroup).unwrap_or_default();
        let guaranteed =
            children(top).into_iter().filter(|name| !is_level(name)).map(|name| top.join(&name));
        let known = self.roster.sandboxes.values().filter_map(|one| roster::sighting(one, &[]));
        let annotated = known.filter(Sighting::is_annotated).map(|pod| pod.cgroup.path);
        let pods: BTreeSet<_> = guaranteed.chain(annotated).collect();
        let strangers: BTreeSet<_> =
            pods.iter().flat_map(children).filter(|name| !self.roster.explains(name)).collect();
        if !strangers.is_subset(&self.recount.strangers) {
            self.recount.due = Some(keeper.now());
        }
        self.recount.strangers = strangers;
    }

    /// Events may have overtaken the census, so the kernel has the last word on what runs.
    pub(super) fn counted(&mut self, census: Option<Census>, keeper: &Keeper) {
        let changes = self.recount.under_way.take().unwrap_or_default();
        let Some(census) = census else {
            self.recount.due = Some(keeper.now() + SWEEP);
            return;
        };
        let (linux, roster) = (keeper.node.host(), &mut self.roster);
        let runs = |container: &Container| {
            let sandbox = census.pods.iter().find(|sandbox| sandbox.id == container.sandbox_id);
            let pod = sandbox.and_then(|sandbox| PodCgroup::new(&sandbox.cgroup_parent));
            let cgroup = pod.and_then(|pod| linux.container_cgroup(&pod.path, &container.id));
            cgroup.is_some_and(|cgroup| linux.is_populated(&cgroup) == Ok(true))
        };
        let listed: BTreeSet<_> = census.containers.iter().map(|container| &container.id).collect();
        let is_gone = |one: &Container| {
            let has_its_pod = census.pods.iter().any(|sandbox| sandbox.id == one.sandbox_id);
            one.state == State::Running && has_its_pod && !listed.contains(&one.id) && !runs(one)
        };
        self.is_behind |= roster.containers.extract_if(.., |_, one| is_gone(one)).count() > 0;
        for container in &census.containers {
            if !roster.containers.contains_key(&container.id) && runs(container) {
                let sandbox = census.pods.iter().find(|sandbox| sandbox.id == container.sandbox_id);
                let Some(sandbox) = sandbox else { continue };
                roster.note_sandbox(sandbox.clone());
                roster.note_container(container.clone());
                self.is_behind = true;
            }
        }
        // Each is tried once. The cgroup is right whatever the runtime made of it.
        for (id, change) in changes {
            roster.containers.entry(id).and_modify(|container| specs::apply(container, &change));
        }
    }
}
