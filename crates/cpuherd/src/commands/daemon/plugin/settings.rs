//! Keeps in force what cpuherd's own settings and the kubelet's come to.

use cpuherd_host::KeptCpuOptions;
use cpuherd_input::cpu_option_names;
use cpuherd_model::CpuOptions;
use cpuherd_node::{Configuration, Failure, Reply, Request, Severity};

use super::kubelet::Kubelet;
use super::{Plugin, Reconciler, publish};

/// Whether the ledger has what the kubelet's settings call for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Pending,
    /// It was tried, and the failure has been reported.
    Failing,
    InForce,
}

impl Plugin {
    /// Puts `own` settings in force, with the kubelet's reservations and alignment settings.
    pub fn configure(&mut self, own: Configuration, reconciler: &mut Reconciler) -> Reply {
        let whole = Configuration {
            settings: self.kubelet.complete(&own.settings),
            file: own.file.clone(),
        };
        let reply = reconciler.handle(Request::Configure(Box::new(whole)));
        if reply.result.is_ok() {
            if self.progress == Progress::Failing {
                reconciler.log.say(
                    Severity::Notice,
                    "recovered",
                    "the kubelet's settings are in force",
                );
            }
            (self.own, self.progress) = (own, Progress::InForce);
        }
        reply
    }

    /// Reads the kubelet again if it has changed, and tries again whatever failed before.
    pub fn follow_kubelet(&mut self, reconciler: &mut Reconciler) {
        if !self.kubelet.has_changed() {
            self.kubelet.carried.save(&self.root);
            // A failure has been reported, and the next sweep tries again.
            return drop(self.apply_kubelet_settings(reconciler));
        }
        let mut kubelet = Kubelet::read(&self.root, Some(&self.kubelet));
        kubelet.carried.save(&self.root);
        let before = std::mem::replace(&mut self.kubelet, kubelet);
        if self.kubelet.is_static {
            self.update_mode(reconciler);
        }
        let own = &self.own.settings;
        let is_new = before.complete(own) != self.kubelet.complete(own);
        if is_new && self.progress == Progress::InForce {
            self.progress = Progress::Pending;
        }
        if self.apply_kubelet_settings(reconciler).is_ok()
            && before.settings != self.kubelet.settings
        {
            self.announce_reservations(reconciler);
        }
        self.announce_options(Some(&before), reconciler);
        self.update_mode(reconciler);
    }

    /// Until this succeeds nothing may be pinned, or it could get a CPU that is now reserved.
    pub(super) fn apply_kubelet_settings(
        &mut self,
        reconciler: &mut Reconciler,
    ) -> Result<(), Failure> {
        if self.progress == Progress::InForce {
            return Ok(());
        }
        let result = self.configure(self.own.clone(), reconciler).result.map(drop);
        if let Err(failure) = &result
            && self.progress == Progress::Pending
        {
            self.progress = Progress::Failing;
            let message = format!(
                "the kubelet's settings cannot be put in force, and nothing new is pinned until \
                 they are: {failure}"
            );
            self.warn("kubelet-settings-pending", "Trouble", &message, reconciler);
        }
        result
    }

    pub(super) fn announce_reservations(&self, reconciler: &Reconciler) {
        let reserved = &reconciler.ledger().reserved_cpus;
        if self.kubelet.settings.is_none() {
            let message = format!(
                "the kubelet's settings were not found, so cpuherd's own reservations hold \
                 ({reserved:#}); `cpuherd config` shows where it looked"
            );
            self.warn("kubelet-not-found", "Trouble", &message, reconciler);
        } else if self.kubelet.reserves_no_cpu() {
            let message = format!(
                "the kubelet reserves no CPU, so cpuherd reserves {reserved:#}. The node's \
                 allocatable counts {} more than can be pinned, so a pod that asks for the last of \
                 them cannot be placed; set the kubelet's reservedSystemCPUs to {reserved}",
                reserved.len()
            );
            self.warn("reservation-gap", "ReservationGap", &message, reconciler);
        }
    }

    /// Says what has become of the kubelet's CPU policy options since `before`, or since the start.
    pub(super) fn announce_options(&self, before: Option<&Kubelet>, reconciler: &Reconciler) {
        const KEY: &str = "cpuManagerPolicyOptions";
        let (carried, own) = (&self.kubelet.carried, &self.own.settings);
        if let Some(why) = &carried.trouble
            && before.is_none_or(|before| before.carried.trouble != carried.trouble)
        {
            let message = format!(
                "the kubelet's {KEY} may be lost at a restart: {why}; correct that, or set them \
                 in cpuherd's settings"
            );
            self.warn("options-not-kept", "Trouble", &message, reconciler);
        }
        if self.kubelet.is_static || before.is_some_and(|before| !before.is_static) {
            return;
        }
        let mut inherited = cpu_option_names(self.kubelet.complete(own).cpu_options);
        inherited.retain(|name| !own.kubernetes.explicit.contains(*name));
        if !inherited.is_empty() {
            let message = format!(
                "going on with {} from the kubelet's static policy, as kept in {}; set {KEY} in \
                 cpuherd's settings to change that, or to have it on new nodes too",
                inherited.join(", "),
                KeptCpuOptions::FILE
            );
            reconciler.log.say(Severity::Notice, "options-carried", &message);
            self.tell_cluster(Some(publish::on_node(false, "OptionsCarried", message, "")));
        } else if carried.options().is_none()
            && (before.is_some()
                || (self.kubelet.was_static() && own.cpu_options == CpuOptions::default()))
        {
            let message = format!(
                "the kubelet has left the static policy, and its {KEY} were gone before cpuherd \
                 saw them; if it had any, set them in cpuherd's settings"
            );
            self.warn("options-unknown", "Trouble", &message, reconciler);
        }
    }

    fn warn(&self, code: &str, reason: &'static str, message: &str, reconciler: &Reconciler) {
        reconciler.log.say(Severity::Warning, code, message);
        self.tell_cluster(Some(publish::on_node(true, reason, message.replace('\n', " "), "")));
    }
}
