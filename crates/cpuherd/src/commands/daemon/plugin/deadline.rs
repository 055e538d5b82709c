//! The answer to a call that the event loop has not answered in time.
//!
//! The loop can be held up by systemd, the lock or a client. A runtime whose call times out drops
//! the plugin, and starts every container unpinned. So the NRI thread answers by itself, from a
//! copy of the settings, and the loop deals with the call when it gets to it.

use std::sync::{Arc, Mutex, PoisonError};

use cpuherd_cluster::api::Cluster;
use cpuherd_cluster::nri::{Change, Event};
use cpuherd_engine::kubernetes::PodInfo;
use cpuherd_model::KubernetesSettings;

use super::pod_info::pod_info;

#[derive(Clone, Default)]
pub struct Fallback {
    /// `None` unless pods are being pinned.
    settings: Arc<Mutex<Option<KubernetesSettings>>>,
    cluster: Option<Cluster>,
}

impl Fallback {
    pub fn new(cluster: Option<Cluster>) -> Self {
        Self { cluster, ..Self::default() }
    }

    pub fn publish(&self, settings: Option<&KubernetesSettings>) {
        *self.settings.lock().unwrap_or_else(PoisonError::into_inner) = settings.cloned();
    }

    /// Only a creation is refused: the kubelet repeats that, whatever the pod's restart policy.
    pub fn answer(&self, event: &Event) -> Result<Change, String> {
        let Event::Create(sandbox, container) = event else { return Ok(Change::default()) };
        let settings = self.settings.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let spec = self.cluster.as_ref().and_then(|cluster| cluster.pod(&sandbox.uid));
        let pod = pod_info(sandbox, &[container]).map(|pod| PodInfo { spec, ..pod });
        match pod.zip(settings) {
            Some((pod, settings))
                if pod.has_entitled(&settings) && pod.may_be_refused(&settings) =>
            {
                Err(format!(
                    "cpuherd: container {} cannot have its exclusive CPUs yet: the daemon did \
                     not decide in time",
                    container.name
                ))
            }
            _ => Ok(Change::default()),
        }
    }
}

#[cfg(test)]
mod tests {
    use cpuherd_cluster::nri::{Container, Resources, Sandbox};
    use cpuherd_model::{Bytes, Shares, WhenUnplaceable};

    use super::*;

    #[test]
    fn only_the_creation_of_a_container_that_must_be_pinned_is_refused() {
        let event = |kind: fn(Sandbox, Container) -> Event, shares| {
            let (shares, memory) = (Some(Shares(shares)), Some(Bytes(1 << 30)));
            let resources = Resources { shares, memory, ..Resources::default() };
            let sandbox = Sandbox { cgroup_parent: "/kubepods/pod1".into(), ..Sandbox::default() };
            kind(sandbox, Container { resources, ..Container::default() })
        };
        let strict = KubernetesSettings::default();
        let lenient =
            KubernetesSettings { when_unplaceable: WhenUnplaceable::Share, ..strict.clone() };
        let cases = [
            ("whole CPUs", event(Event::Create, 2048), Some(&strict), true),
            ("a fraction", event(Event::Create, 512), Some(&strict), false),
            ("a start", event(Event::Start, 2048), Some(&strict), false),
            ("it may share", event(Event::Create, 2048), Some(&lenient), false),
            ("pods are only observed", event(Event::Create, 2048), None, false),
        ];
        for (why, event, settings, is_refused) in cases {
            let fallback = Fallback::default();
            fallback.publish(settings);
            assert_eq!(fallback.answer(&event).is_err(), is_refused, "{why}");
        }
    }
}
