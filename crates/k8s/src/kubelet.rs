//! What the plugin needs to know of the node's kubelet: its reservations, its alignment settings,
//! and whether it pins.

use cpuherd_model::{CpuOptions, MemoryPolicy, Quantity, Resource, Settings};

/// Where [`KubeletState::cpu_options`] are kept.
pub const CPU_OPTIONS_FILE: &str = "/var/lib/cpuherd/kubelet-cpu-options.json";

#[derive(Clone, Debug, Default)]
pub struct KubeletState {
    /// `None` if they were not found.
    pub settings: Option<Settings>,
    pub is_static: bool,
    /// Whether a backup of `repair`'s shows that it once had the static policy.
    pub was_static: bool,
    /// Whether its memory policy is Static.
    pub binds_memory: bool,
    /// Those that it last ran the static policy with, if that was ever seen.
    pub cpu_options: Option<CpuOptions>,
    /// Why those could not be read or saved.
    pub cpu_options_fault: Option<String>,
}

impl KubeletState {
    /// Whether it leaves every CPU to the scheduler.
    pub fn reserves_no_cpu(&self) -> bool {
        self.settings.as_ref().is_some_and(|theirs| !reserves_cpu(theirs))
    }

    /// cpuherd's `own` settings, with the kubelet's reservations in place of theirs, and its
    /// alignment settings where they are silent.
    pub fn complete(&self, own: &Settings) -> Settings {
        let alignment = Settings {
            cpu_options: self.cpu_options.unwrap_or_default(),
            ..self.settings.as_ref().unwrap_or(own).clone()
        };
        let mut settings = cpuherd_input::inherit(own, &alignment);
        let Some(theirs) = &self.settings else { return settings };
        settings.reserved_cpus = theirs.reserved_cpus.clone();
        settings.kube_reserved = theirs.kube_reserved.clone();
        settings.system_reserved = theirs.system_reserved.clone();
        settings.eviction_memory = theirs.eviction_memory;
        if !reserves_cpu(theirs) {
            settings.reserved_cpus = own.reserved_cpus.clone();
            settings.system_reserved.set(Resource::Cpu, Quantity::whole(1));
        }
        if self.binds_memory {
            // Just the containers that it binds are bound, starting from its choice of nodes.
            settings.memory_policy = MemoryPolicy::None;
        }
        if !theirs.reserved_memory.is_empty() {
            settings.reserved_memory = theirs.reserved_memory.clone();
        }
        settings
    }
}

fn reserves_cpu(settings: &Settings) -> bool {
    let amounts = [&settings.kube_reserved, &settings.system_reserved];
    !settings.reserved_cpus.is_empty() || amounts.iter().any(|amounts| amounts.cpu().0 > 0)
}
