//! The kubelet's pods and containers, as the runtime has told of them.
//!
//! Each of the runtime's calls touches one pod, however many there are.

use std::collections::{BTreeMap, BTreeSet};

use cpuherd_cluster::nri::{Container, RuntimeState, Sandbox, State};
use cpuherd_engine::kubernetes::{PodCgroup, is_container, is_relevant_annotation};

use super::devices::keep_telling_ones;

#[derive(Debug, Default)]
pub struct PodCache {
    /// By UID.
    pods: BTreeMap<String, Pod>,
    /// The UID of each container's pod, by the container's id.
    owners: BTreeMap<String, String>,
    /// The ids of the containers whose specs name CPUs.
    confined: BTreeSet<String>,
}

#[derive(Debug)]
pub struct Pod {
    pub cgroup: PodCgroup,
    /// Several if one had to be made again.
    sandboxes: Vec<Sandbox>,
    /// Less those that have stopped.
    containers: Vec<Container>,
}

impl PodCache {
    pub fn new(runtime_state: RuntimeState) -> Self {
        let uids: BTreeMap<_, _> = runtime_state
            .pods
            .iter()
            .map(|sandbox| (sandbox.id.clone(), sandbox.uid.clone()))
            .collect();
        let mut pod_cache = Self::default();
        runtime_state.pods.into_iter().for_each(|sandbox| pod_cache.note_sandbox(sandbox));
        for container in runtime_state.containers {
            if let Some(uid) = uids.get(&container.sandbox_id) {
                pod_cache.note_container(uid, container);
            }
        }
        pod_cache
    }

    /// One that is not the kubelet's is left out, and so are its containers.
    pub fn note_sandbox(&mut self, mut sandbox: Sandbox) {
        let Some(cgroup) = PodCgroup::new(&sandbox.cgroup_parent) else { return };
        sandbox.annotations.retain(|key, _| is_relevant_annotation(key));
        let new = || Pod { cgroup, sandboxes: Vec::new(), containers: Vec::new() };
        let sandboxes = &mut self.pods.entry(sandbox.uid.clone()).or_insert_with(new).sandboxes;
        sandboxes.retain(|known| known.id != sandbox.id);
        sandboxes.reserve_exact(1);
        sandboxes.push(sandbox);
    }

    pub fn note_container(&mut self, uid: &str, mut container: Container) {
        self.remove_container(&container.id);
        let Some(pod) = self.pods.get_mut(uid).filter(|_| container.state != State::Stopped) else {
            return;
        };
        keep_telling_ones(&mut container.devices);
        self.owners.insert(container.id.clone(), uid.to_owned());
        self.confined.extend((!container.resources.cpus.is_empty()).then(|| container.id.clone()));
        pod.containers.reserve_exact(1);
        pod.containers.push(container);
    }

    /// Changes a container, and says whether it is here. An event for one can come after its stop, and
    /// must not bring it back.
    pub fn revise(&mut self, id: &str, change: impl FnOnce(&mut Container)) -> bool {
        let Some((uid, mut container)) = self.remove_container(id) else { return false };
        change(&mut container);
        self.note_container(&uid, container);
        true
    }

    /// CRI-O still calls it created when it tells of its start.
    pub fn note_start(&mut self, id: &str) -> bool {
        self.revise(id, |container| container.state = State::Running)
    }

    /// Gives it back, with the UID of its pod.
    pub fn remove_container(&mut self, id: &str) -> Option<(String, Container)> {
        let uid = self.owners.remove(id)?;
        self.confined.remove(id);
        let containers = &mut self.pods.get_mut(&uid)?.containers;
        let at = containers.iter().position(|container| container.id == id)?;
        Some((uid, containers.remove(at)))
    }

    /// Returns whether its pod still has containers, in another sandbox.
    pub fn remove_sandbox(&mut self, sandbox: &Sandbox) -> bool {
        let Some(pod) = self.pods.get_mut(&sandbox.uid) else { return false };
        pod.sandboxes.retain(|known| known.id != sandbox.id);
        for container in pod.containers.extract_if(.., |one| one.sandbox_id == sandbox.id) {
            self.owners.remove(&container.id);
            self.confined.remove(&container.id);
        }
        let has_containers = !pod.containers.is_empty();
        if pod.sandboxes.is_empty() {
            self.pods.remove(&sandbox.uid);
        }
        has_containers
    }

    pub fn has_sandbox(&self, sandbox: &Sandbox) -> bool {
        let pod = self.pods.get(&sandbox.uid);
        pod.is_some_and(|pod| pod.sandboxes.iter().any(|known| known.id == sandbox.id))
    }

    pub fn container(&self, id: &str) -> Option<&Container> {
        self.pods.get(self.owners.get(id)?)?.containers.iter().find(|one| one.id == id)
    }

    /// The ids of the containers whose specs name CPUs.
    pub fn confined(&self) -> impl Iterator<Item = &str> {
        self.confined.iter().map(String::as_str)
    }

    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values()
    }
}

impl Pod {
    pub fn sandboxes(&self) -> &[Sandbox] {
        &self.sandboxes
    }

    pub fn containers(&self) -> &[Container] {
        &self.containers
    }

    /// Its containers, and the sandbox that they are in.
    ///
    /// One that was created and never started lingers beside its successor. Of such namesakes this
    /// gives the one that runs, or else the one that `is_entered`.
    pub fn latest(&self, is_entered: impl Fn(&str) -> bool) -> Option<(&Sandbox, Vec<&Container>)> {
        let mut containers: Vec<_> = self.containers.iter().collect();
        containers.sort_by_cached_key(|one| (one.has_begun(), is_entered(&one.id)));
        let is_in_use = |sandbox: &&Sandbox| {
            containers.last().is_none_or(|latest| latest.sandbox_id == sandbox.id)
        };
        let sandbox = self.sandboxes.iter().rfind(is_in_use)?;
        let by_name: BTreeMap<_, _> = containers.into_iter().map(|one| (&one.name, one)).collect();
        Some((sandbox, by_name.into_values().collect()))
    }

    /// Whether a folder in its cgroup is that of a container, a sandbox or a monitor of either.
    pub fn explains(&self, folder: &str) -> bool {
        let containers = self.containers.iter().map(|container| &container.id);
        let mut ids = containers.chain(self.sandboxes.iter().map(|sandbox| &sandbox.id));
        folder.contains("conmon") || ids.any(|id| is_container(folder, id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sandbox(id: &str, cgroup_parent: &str) -> Sandbox {
        let (id, uid, cgroup_parent) = (id.into(), cgroup_parent.into(), cgroup_parent.into());
        Sandbox { id, uid, cgroup_parent, ..Sandbox::default() }
    }

    /// Each container is given as its id, its sandbox and its state, and has a cpuset.
    fn pod_cache(containers: &[(&str, &str, State)]) -> PodCache {
        let container = |&(id, sandbox, state): &(&str, &str, State)| {
            let mut container = Container { id: id.into(), state, ..Container::default() };
            (container.sandbox_id, container.resources.cpus) =
                (sandbox.into(), "1".parse().unwrap());
            container
        };
        let pods = [("old", "/kubepods/pod1"), ("new", "/kubepods/pod1"), ("other", "/ci/job")];
        PodCache::new(RuntimeState {
            pods: pods.map(|(id, parent)| sandbox(id, parent)).into(),
            containers: containers.iter().map(container).collect(),
            ..RuntimeState::default()
        })
    }

    #[test]
    fn a_container_that_never_started_does_not_stand_for_its_successor() {
        use State::{Created, Running};
        let pod_cache =
            pod_cache(&[("a", "new", Created), ("b", "old", Running), ("c", "new", Created)]);
        let (sandbox, containers) =
            pod_cache.pods().next().unwrap().latest(|id| id == "a").unwrap();
        let ids: Vec<_> = containers.iter().map(|one| one.id.as_str()).collect();
        assert_eq!((sandbox.id.as_str(), ids), ("old", vec!["b"]));
    }

    #[test]
    fn a_start_makes_a_container_run_unless_its_stop_came_first() {
        let mut pod_cache =
            pod_cache(&[("lasts", "new", State::Created), ("brief", "new", State::Created)]);
        pod_cache.remove_container("brief");
        assert_eq!([pod_cache.note_start("lasts"), pod_cache.note_start("brief")], [true, false]);
        assert!(pod_cache.container("lasts").unwrap().has_begun());
        assert_eq!(pod_cache.confined().collect::<Vec<_>>(), ["lasts"]);
    }

    #[test]
    fn a_container_that_is_not_the_kubelets_is_left_out() {
        assert_eq!(pod_cache(&[("a", "other", State::Running)]).container("a"), None);
    }

    #[test]
    fn a_pod_goes_with_its_last_sandbox_and_leaves_nothing() {
        let mut pod_cache =
            pod_cache(&[("a", "old", State::Created), ("b", "new", State::Running)]);
        let remains =
            ["old", "new"].map(|id| pod_cache.remove_sandbox(&sandbox(id, "/kubepods/pod1")));
        assert_eq!(remains, [true, false]);
        assert!(
            pod_cache.pods.is_empty()
                && pod_cache.owners.is_empty()
                && pod_cache.confined.is_empty()
        );
    }
}
