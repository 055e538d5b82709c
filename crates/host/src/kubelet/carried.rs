//! Carries the kubelet's CPU policy options across its switch from `static` to `none`.
//!
//! The options leave the kubelet's files while it still runs with them, so the files alone do not
//! tell what is in force. Those that are kept change only when a static kubelet starts with others.

use cpuherd_kubelet::configuration::Configuration;
use cpuherd_model::{CpuOptions, CpuPolicy, Settings};

use super::cpu_options::KeptCpuOptions;
use crate::{FileError, Root};

#[derive(Clone, Debug, Default)]
pub struct Carried {
    kept: Option<KeptCpuOptions>,
    is_unsaved: bool,
    /// Why the file could not be read or written.
    pub trouble: Option<String>,
}

impl Carried {
    /// `None` if no kubelet with the static policy was ever seen.
    pub fn options(&self) -> Option<CpuOptions> {
        self.kept.map(|kept| kept.options)
    }

    /// Takes in the kubelet's `settings` as they are on disk. `started` is when it started, unless
    /// they have been edited since.
    pub fn follow(
        &mut self,
        root: &Root,
        settings: Option<&Settings>,
        started: Option<(i64, i64)>,
    ) {
        if !self.is_unsaved {
            let read = KeptCpuOptions::read(root);
            self.trouble = read.as_ref().err().map(FileError::to_string);
            let on_disk = read.ok().flatten();
            self.is_unsaved = on_disk.is_none() && self.kept.is_some() && self.trouble.is_some();
            self.kept = on_disk.or(self.kept.filter(|_| self.is_unsaved));
        }
        let Some(settings) = settings else { return };
        let is_new_start = settings.cpu_policy == CpuPolicy::Static
            && started.is_some()
            && started != self.kept.and_then(|kept| kept.kubelet_started);
        let are_the_first = self.kept.is_none() && settings.cpu_options != CpuOptions::default();
        if is_new_start || are_the_first {
            let (options, kubelet_started) =
                (settings.cpu_options, started.filter(|_| is_new_start));
            (self.kept, self.is_unsaved) =
                (Some(KeptCpuOptions { options, kubelet_started }), true);
        }
    }

    /// For a plugin that first starts after the switch, when only the kubelet's log has the options.
    pub fn recover(
        &mut self,
        root: &Root,
        configuration: Option<&Configuration>,
        started: Option<(i64, i64)>,
    ) {
        if self.kept.is_none() && self.trouble.is_none() {
            self.kept = KeptCpuOptions::from_log(root, configuration, started);
            self.is_unsaved = self.kept.is_some();
        }
    }

    /// Writes the options, unless the file has them.
    pub fn save(&mut self, root: &Root) {
        if let Some(kept) = self.kept.filter(|_| self.is_unsaved) {
            self.trouble = kept.write(root).err().map(|error| error.to_string());
            self.is_unsaved = self.trouble.is_some();
        }
    }
}
