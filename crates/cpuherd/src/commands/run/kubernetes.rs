//! Keeps a command from taking CPUs that the Kubernetes scheduler would promise to pods.

use anyhow::bail;
use cpuherd_engine::exclusive_cpus;
use cpuherd_host::Linux;

use super::job::Job;
use crate::live::Live;
use crate::output;

/// Every CPU that can be exclusive is in the node's allocatable, and a command is not in its sums.
pub fn check(job: &Job, live: &Live, linux: &Linux, is_forced: bool) -> anyhow::Result<()> {
    let asks_for_whole_cpus =
        job.pod.containers.iter().any(|one| one.resources.requests.cpu().whole().is_some());
    if !asks_for_whole_cpus || !linux.has_pods() {
        return Ok(());
    }
    let ledger = live.view()?.1.ledger;
    let is_entitled = |container| exclusive_cpus(&job.pod, container, &ledger.settings) > 0;
    if !job.pod.containers.iter().any(is_entitled) {
        return Ok(());
    }
    if !is_forced {
        bail!(
            "this is a Kubernetes node, and its scheduler would go on counting these CPUs as free\n\
             Run it as a Guaranteed pod, or add --force to take them all the same."
        );
    }
    if !ledger.kubernetes.is_some_and(|record| record.is_enforcing()) {
        output::notice(
            "pods may run on its CPUs too, since `cpuherd daemon --nri` is not pinning them",
        );
    }
    Ok(())
}
