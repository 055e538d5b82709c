//! What `--cpus` and `--memory` mean, for a new command and for a running workload.

use cpuherd_model::{Bytes, Container, MilliCpu, Pod, Quantity, Requirements, Resource};
use serde::{Deserialize, Serialize};

use crate::{StartedFrom, Workload};

/// `None` leaves a resource as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    pub cpus: Option<MilliCpu>,
    pub memory: Option<Bytes>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SizeError {
    #[error("name one of its containers with --container: {0}")]
    WhichContainer(String),
    #[error("its pod-level {0} limit is {1}, and no container can go above that")]
    AbovePodLimit(Resource, Quantity),
}

impl Size {
    /// The name of a command's only container.
    pub const CONTAINER: &str = "main";

    /// A pod of one container. Whole CPUs are exclusive. A fraction is a limit that books
    /// nothing, so it never keeps a CPU from being pinned. Memory is booked in full.
    pub fn command(self, name: &str) -> Pod {
        let container = Container { name: Self::CONTAINER.to_owned(), ..Container::default() };
        let mut pod = Pod { name: name.to_owned(), containers: vec![container], ..Pod::default() };
        self.size_command(&mut pod);
        pod
    }

    /// The pod of `workload`, with one container at this size.
    pub fn resize(self, workload: &Workload, container: Option<&str>) -> Result<Pod, SizeError> {
        let running = || workload.running().map(|(one, _)| one).filter(|one| one.role.stays());
        let mut matching = running().filter(|one| container.is_none_or(|name| name == one.name));
        let (Some(chosen), None) = (matching.next(), matching.next()) else {
            let names: Vec<_> = running().map(|one| one.name.as_str()).collect();
            return Err(SizeError::WhichContainer(names.join(", ")));
        };
        let mut pod = workload.request.clone();
        if workload.owner.origin == StartedFrom::Command {
            self.size_command(&mut pod);
            return Ok(pod);
        }
        for (resource, limit) in self.limits() {
            if let Some(most) = pod.resources.limit(&resource).filter(|&most| most < limit) {
                return Err(SizeError::AbovePodLimit(resource, most));
            }
            for container in pod.containers.iter_mut().filter(|one| one.name == chosen.name) {
                move_limit(&mut container.resources, &resource, limit);
            }
        }
        Ok(pod)
    }

    fn limits(self) -> impl Iterator<Item = (Resource, Quantity)> {
        let cpu = self.cpus.map(|cpus| (Resource::Cpu, cpus.into()));
        cpu.into_iter().chain(self.memory.map(|memory| (Resource::Memory, memory.into())))
    }

    fn size_command(self, pod: &mut Pod) {
        if let Some(cpus) = self.cpus {
            pod.hints.exclusive = cpus.whole().is_some();
            pod.hints.prefers_whole_cores = pod.hints.exclusive;
        }
        for container in &mut pod.containers {
            for (resource, limit) in self.limits() {
                let is_booked = resource != Resource::Cpu || pod.hints.exclusive;
                let request = if is_booked { limit } else { Quantity::ZERO };
                container.resources.requests.set(resource.clone(), request);
                container.resources.limits.set(resource, limit);
            }
        }
    }
}

/// A request that equalled its limit follows it, which keeps a Guaranteed pod Guaranteed.
fn move_limit(resources: &mut Requirements, resource: &Resource, limit: Quantity) {
    let request = resources.requests.amount(resource);
    let follows = resources.limit(resource) == Some(request);
    resources.requests.set(resource.clone(), if follows { limit } else { request.min(limit) });
    resources.limits.set(resource.clone(), limit);
}

#[cfg(test)]
mod tests {
    use cpuherd_model::{QosClass, Settings};

    use super::*;
    use crate::Grant;

    fn size(millis: u64, memory: Option<u64>) -> Size {
        Size { cpus: Some(MilliCpu(millis)), memory: memory.map(Bytes) }
    }

    fn running(pod: Pod, origin: StartedFrom) -> Workload {
        let grants =
            pod.containers.iter().map(|one| (one.name.clone(), Grant::default())).collect();
        Workload::new(pod, origin, grants, &Settings::default())
    }

    #[test]
    fn whole_cpus_are_exclusive_and_a_fraction_books_nothing() {
        let cases = [
            (size(2000, Some(1 << 20)), true, 2000, QosClass::Guaranteed),
            (size(2000, None), true, 2000, QosClass::Burstable),
            (size(1500, Some(1 << 20)), false, 0, QosClass::Burstable),
            (Size::default(), false, 0, QosClass::BestEffort),
        ];
        for (size, exclusive, booked, class) in cases {
            let pod = size.command("a");
            let got = (pod.hints.exclusive, pod.requests().cpu().0, pod.qos_class());
            assert_eq!(got, (exclusive, booked, class), "{size:?}");
        }
    }

    #[test]
    fn a_resized_command_is_what_run_would_have_made() {
        let workload = running(size(500, Some(1 << 20)).command("a"), StartedFrom::Command);
        let resized = size(2000, None).resize(&workload, None);
        assert_eq!(resized, Ok(size(2000, Some(1 << 20)).command("a")));
    }

    #[test]
    fn a_manifests_request_follows_only_a_limit_that_it_equalled() {
        let container = |name: &str, requests: &str| Container {
            name: name.to_owned(),
            resources: Requirements {
                requests: requests.parse().unwrap(),
                limits: "cpu=2".parse().unwrap(),
            },
            ..Container::default()
        };
        let containers = vec![container("equal", "cpu=2"), container("lower", "cpu=1")];
        let workload = running(Pod { containers, ..Pod::default() }, StartedFrom::Manifest);
        let booked =
            |name| size(4000, None).resize(&workload, name).map(|pod| pod.requests().cpu().0);
        assert_eq!(booked(Some("equal")), Ok(5000));
        assert_eq!(booked(Some("lower")), Ok(3000));
        assert_eq!(booked(None), Err(SizeError::WhichContainer("equal, lower".into())));
    }
}
