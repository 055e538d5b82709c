//! Whether pods are pinned, from the settings, the node's label and the kubelet.

use std::fmt;

use cpuherd_engine::kubernetes::CurrentMode;
use cpuherd_model::Mode;

use crate::KubeletState;

pub const MODE_LABEL: &str = "cpuherd.io/mode";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DesiredMode {
    Enforce,
    Observe,
    Unpin,
    StaticKubelet,
    NoPodCgroups,
}

impl DesiredMode {
    pub fn new(setting: Mode, label: Option<Mode>, kubelet: &KubeletState) -> Self {
        let mode = label.filter(|_| setting != Mode::Unpin).unwrap_or(setting);
        match mode {
            _ if kubelet.is_static => Self::StaticKubelet,
            _ if kubelet.settings.as_ref().is_some_and(|theirs| !theirs.cgroups_per_qos) => {
                Self::NoPodCgroups
            }
            Mode::Enforce => Self::Enforce,
            Mode::Observe => Self::Observe,
            Mode::Unpin => Self::Unpin,
        }
    }

    /// The mode to take next. Whatever was enforced is undone or handed over first.
    pub fn current_mode(self, now: CurrentMode) -> CurrentMode {
        match (self, now) {
            (Self::Enforce, _) => CurrentMode::Enforce,
            (Self::Unpin, _)
            | (Self::Observe | Self::NoPodCgroups, CurrentMode::Enforce | CurrentMode::Unpin) => {
                CurrentMode::Unpin
            }
            (_, CurrentMode::Observe) => CurrentMode::Observe,
            _ => CurrentMode::HandOver,
        }
    }

    pub fn mode(self) -> Mode {
        match self {
            Self::Enforce => Mode::Enforce,
            Self::Unpin => Mode::Unpin,
            _ => Mode::Observe,
        }
    }

    /// The reason of the node's condition.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Enforce => "Enforcing",
            Self::Observe | Self::NoPodCgroups => "Observing",
            Self::Unpin => "Unpinned",
            Self::StaticKubelet => "StaticKubelet",
        }
    }
}

impl fmt::Display for DesiredMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Enforce => f.write_str("cpuherd pins this node's pods"),
            Self::Observe => write!(
                f,
                "cpuherd only observes; to pin pods, set kubernetes.mode or the node's label \
                 {MODE_LABEL} to enforce"
            ),
            Self::Unpin => f.write_str("the mode is unpin, so every container has every CPU, and its quota"),
            Self::StaticKubelet => f.write_str(
                "cpuherd only observes, because the kubelet's cpuManagerPolicy is static; to take its \
                 pins over, set that to none and run `cpuherd repair --yes --restart`",
            ),
            Self::NoPodCgroups => f.write_str(
                "cpuherd only observes, because the kubelet has cgroupsPerQOS off, and so gives pods \
                 no cgroups; turn that on",
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_label_decides_unless_the_fleet_is_being_unpinned() {
        use Mode::{Enforce, Observe, Unpin};
        let cases = [
            ("a fresh install", Observe, None, CurrentMode::Observe, CurrentMode::Observe),
            (
                "a label turns it on",
                Observe,
                Some(Enforce),
                CurrentMode::Observe,
                CurrentMode::Enforce,
            ),
            (
                "a label turns it off",
                Enforce,
                Some(Observe),
                CurrentMode::Enforce,
                CurrentMode::Unpin,
            ),
            ("unpin beats a label", Unpin, Some(Enforce), CurrentMode::Enforce, CurrentMode::Unpin),
        ];
        for (why, setting, label, now, next) in cases {
            assert_eq!(
                DesiredMode::new(setting, label, &KubeletState::default()).current_mode(now),
                next,
                "{why}"
            );
        }
    }

    #[test]
    fn a_static_kubelet_is_never_fought() {
        for now in
            [CurrentMode::Observe, CurrentMode::Enforce, CurrentMode::Unpin, CurrentMode::HandOver]
        {
            let next = DesiredMode::StaticKubelet.current_mode(now);
            assert_eq!(next, if now == CurrentMode::Observe { now } else { CurrentMode::HandOver });
        }
    }
}
