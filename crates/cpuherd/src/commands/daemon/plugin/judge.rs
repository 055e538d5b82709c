//! Follows the settings, the kubelet and the node's label, and tells the ledger what they come to.

use std::time::SystemTime;

use cpuherd_engine::kubernetes::{News, Sighting, Stance};
use cpuherd_model::Mode;
use cpuherd_node::{Configuration, Host, Reply, Request, Severity};

use super::devices::Devices;
use super::kubelet::Kubelet;
use super::sighting::sighting;
use super::verdict::{MODE_LABEL, Verdict};
use super::{Keeper, Plugin, SWEEP, publish};

impl Plugin {
    /// Puts `own` settings in force, with the kubelet's reservations.
    pub fn configure(&mut self, own: Configuration, keeper: &mut Keeper) -> Reply {
        let whole = Configuration {
            settings: self.kubelet.complete(&own.settings),
            file: own.file.clone(),
        };
        let reply = keeper.handle(Request::Configure(Box::new(whole)));
        if reply.result.is_ok() {
            self.own = own;
        }
        reply
    }

    pub fn follow_kubelet(&mut self, keeper: &mut Keeper) {
        if !self.kubelet.has_changed() {
            return;
        }
        let kubelet = Kubelet::read(&self.root, Some(&self.kubelet));
        let before = std::mem::replace(&mut self.kubelet, kubelet);
        if self.kubelet.is_static {
            self.judge(keeper);
        }
        if before.settings != self.kubelet.settings {
            self.configure(self.own.clone(), keeper);
            self.announce_kubelet(keeper);
        }
        self.judge(keeper);
    }

    pub(super) fn announce_kubelet(&self, keeper: &Keeper) {
        let reserved = &keeper.ledger().reserved_cpus;
        let (code, reason, message) = if self.kubelet.settings.is_none() {
            let message = format!(
                "the kubelet's settings were not found, so cpuherd's own reservations hold \
                 ({reserved:#}); `cpuherd config` shows where it looked"
            );
            ("kubelet-not-found", "Trouble", message)
        } else if self.kubelet.reserves_no_cpu() {
            let message = format!(
                "the kubelet reserves no CPU, so cpuherd reserves {reserved:#}. The node's \
                 allocatable counts {} more than can be pinned, so a pod that asks for the last of \
                 them cannot be placed; set the kubelet's reservedSystemCPUs to {reserved}",
                reserved.len()
            );
            ("reservation-gap", "ReservationGap", message)
        } else {
            return;
        };
        keeper.log.say(Severity::Warning, code, &message);
        self.tell_cluster(Some(publish::on_node(true, reason, message, "")));
    }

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
        if !is_due || !(self.connection.is_ok() || lets_go) {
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
            let Some(mut pod) = sighting(sandbox, &containers) else { continue };
            pod.spec = self.cluster.as_ref().and_then(|cluster| cluster.pod(&pod.uid));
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
