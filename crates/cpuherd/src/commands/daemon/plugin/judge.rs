//! Tells the ledger the mode that the settings, the kubelet and the node's label come to.

use std::time::SystemTime;

use cpuherd_engine::kubernetes::{News, Sighting, Stance};
use cpuherd_model::Mode;
use cpuherd_node::{Host, Request, Severity};

use super::devices::Devices;
use super::settings::Progress;
use super::verdict::{MODE_LABEL, Verdict};
use super::{Keeper, Plugin, SWEEP, publish};

impl Plugin {
    pub(super) fn follow_label(&mut self, value: Option<&String>, keeper: &Keeper) {
        let named = Mode::NAMES.iter().find(|(name, _)| value.is_some_and(|value| value == name));
        (self.label, self.is_behind) = (named.map(|&(_, mode)| mode), true);
        if let Some(value) = value.filter(|_| named.is_none()) {
            let message =
                format!("the label {MODE_LABEL}={value} is ignored; use observe, enforce or unpin");
            keeper.log.say(Severity::Warning, "label-ignored", &message);
            self.tell_cluster(Some(publish::on_node(true, "Trouble", message, "")));
        }
    }

    /// Tells the ledger of a new verdict, or of a roster that it has not seen.
    pub(super) fn judge(&mut self, keeper: &mut Keeper) {
        let stance = Self::record(keeper).stance;
        let verdict = Verdict::new(self.own.settings.kubernetes.mode, self.label, &self.kubelet);
        let (is_new, next) = (self.verdict != Some(verdict), verdict.stance(stance));
        // Letting go does not have to wait until the runtime has said what runs.
        let lets_go = stance == Stance::Enforce && next != stance;
        let is_due = is_new || (self.is_behind && keeper.now() >= self.next_attempt);
        let is_held_up = next == Stance::Enforce && self.progress != Progress::InForce;
        if !is_due || is_held_up || !(self.connection.is_ok() || lets_go) {
            return;
        }
        if is_new {
            keeper.log.forget(|_| true);
            keeper.log.say(Severity::Notice, "mode", verdict);
            let reason =
                if verdict == Verdict::StaticKubelet { "Observing" } else { verdict.reason() };
            // A restart that changes nothing is no new occasion.
            let is_a_change = self.verdict.is_some() || next != stance;
            let occasion =
                if is_a_change { format!("{:?}", SystemTime::now()) } else { String::new() };
            self.tell_cluster(Some(publish::on_node(
                false,
                reason,
                verdict.to_string(),
                &occasion,
            )));
            self.is_undoing = false;
            self.strangers.stir();
        }
        (self.verdict, self.is_behind) = (Some(verdict), false);
        self.is_undoing |= next == Stance::Unpin;
        if let Ok(machine) = keeper.node.host().machine() {
            self.all_mems = machine.memory_nodes();
            let sizes = machine.numa.iter().flat_map(|node| node.hugepages.keys());
            self.page_sizes = sizes.copied().collect();
        }
        let news = News::Census {
            stance: next,
            why_not: (verdict != Verdict::Enforce).then(|| verdict.to_string()),
            label: self.label,
            pods: self.connection.is_ok().then(|| self.sightings(keeper)),
        };
        if keeper.handle(Request::Pods(Box::new(news))).result.is_err() {
            (self.is_behind, self.next_attempt) = (true, keeper.now() + SWEEP);
            // This one says why, if that is news.
            keeper.handle(Request::Reconcile);
        }
    }

    fn sightings(&self, keeper: &mut Keeper) -> Vec<Sighting> {
        let devices = Devices::new(&self.root, self.kubelet.pod_resources());
        let mut pods = Vec::new();
        for pod in self.roster.pods() {
            let latest = pod.latest(|id| Self::record(keeper).pod_running(id).is_some());
            let Some((sandbox, containers)) = latest else { continue };
            let Some(mut pod) = self.describe(sandbox, &containers, keeper) else { continue };
            let record = Self::record(keeper);
            if !record.is_enforcing()
                || containers.iter().any(|one| record.pod_running(&one.id).is_none())
            {
                devices.find(&mut pod, &containers, keeper);
            }
            pods.push(pod);
        }
        pods
    }
}
