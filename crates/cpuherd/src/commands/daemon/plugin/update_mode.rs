//! Tells the ledger the mode that the settings, the kubelet and the node's label come to.

use std::time::SystemTime;

use cpuherd_engine::kubernetes::{CurrentMode, PodEvent, PodInfo};
use cpuherd_model::Mode;
use cpuherd_node::{Host, Request, Severity};

use super::desired_mode::{DesiredMode, MODE_LABEL};
use super::devices::Devices;
use super::settings::Progress;
use super::{Plugin, Reconciler, SWEEP, publish};

impl Plugin {
    pub(super) fn follow_label(&mut self, value: Option<&String>, reconciler: &Reconciler) {
        let named = Mode::NAMES.iter().find(|(name, _)| value.is_some_and(|value| value == name));
        (self.label, self.is_behind) = (named.map(|&(_, mode)| mode), true);
        if let Some(value) = value.filter(|_| named.is_none()) {
            let message =
                format!("the label {MODE_LABEL}={value} is ignored; use observe, enforce or unpin");
            reconciler.log.say(Severity::Warning, "label-ignored", &message);
            self.tell_cluster(Some(publish::on_node(true, "Trouble", message, "")));
        }
    }

    /// Updates the ledger when the desired mode has changed, or it is behind the pod cache.
    pub(super) fn update_mode(&mut self, reconciler: &mut Reconciler) {
        let current_mode = Self::record(reconciler).current_mode;
        let desired_mode =
            DesiredMode::new(self.own.settings.kubernetes.mode, self.label, &self.kubelet);
        let (is_new, next) =
            (self.desired_mode != Some(desired_mode), desired_mode.current_mode(current_mode));
        // Letting go does not have to wait until the runtime has said what runs.
        let lets_go = current_mode == CurrentMode::Enforce && next != current_mode;
        let is_due = is_new || (self.is_behind && reconciler.now() >= self.next_attempt);
        let is_held_up = next == CurrentMode::Enforce && self.progress != Progress::InForce;
        if !is_due || is_held_up || !(self.connection.is_ok() || lets_go) {
            return;
        }
        if is_new {
            reconciler.log.forget(|_| true);
            reconciler.log.say(Severity::Notice, "mode", desired_mode);
            let reason = if desired_mode == DesiredMode::StaticKubelet {
                "Observing"
            } else {
                desired_mode.reason()
            };
            // A restart that changes nothing is no new occasion.
            let is_a_change = self.desired_mode.is_some() || next != current_mode;
            let occasion =
                if is_a_change { format!("{:?}", SystemTime::now()) } else { String::new() };
            self.tell_cluster(Some(publish::on_node(
                false,
                reason,
                desired_mode.to_string(),
                &occasion,
            )));
            self.is_undoing = false;
            self.untracked.invalidate();
        }
        (self.desired_mode, self.is_behind) = (Some(desired_mode), false);
        self.is_undoing |= next == CurrentMode::Unpin;
        if let Ok(machine) = reconciler.node.host().machine() {
            self.all_mems = machine.memory_nodes();
            let sizes = machine.numa.iter().flat_map(|node| node.hugepages.keys());
            self.page_sizes = sizes.copied().collect();
        }
        let pod_event = PodEvent::Synchronize {
            current_mode: next,
            why_not: (desired_mode != DesiredMode::Enforce).then(|| desired_mode.to_string()),
            label: self.label,
            pods: self.connection.is_ok().then(|| self.pod_infos(reconciler)),
        };
        if reconciler.handle(Request::Pods(Box::new(pod_event))).result.is_err() {
            (self.is_behind, self.next_attempt) = (true, reconciler.now() + SWEEP);
            // This logs the cause, unless that was logged before.
            reconciler.handle(Request::Reconcile);
        }
    }

    fn pod_infos(&self, reconciler: &mut Reconciler) -> Vec<PodInfo> {
        let devices = Devices::new(&self.root, self.kubelet.pod_resources());
        let mut pods = Vec::new();
        for pod in self.pod_cache.pods() {
            let latest = pod.latest(|id| Self::record(reconciler).pod_running(id).is_some());
            let Some((sandbox, containers)) = latest else { continue };
            let Some(mut pod) = self.describe(sandbox, &containers, reconciler) else { continue };
            let record = Self::record(reconciler);
            if !record.is_enforcing()
                || containers.iter().any(|one| record.pod_running(&one.id).is_none())
            {
                devices.find(&mut pod, &containers, reconciler);
            }
            pods.push(pod);
        }
        pods
    }
}
