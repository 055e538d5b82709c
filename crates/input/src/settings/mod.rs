//! Settings: a kubelet's file as it is, or cpuherd's own, which has the same keys.

mod check;
mod go;
mod inherit;
mod keys;
mod kubernetes;
mod policies;
mod reservations;

use cpuherd_model::{Isolation, Machine, Settings};

pub use go::{parse_duration, parse_switch};
pub use inherit::inherit;
pub use policies::cpu_option_names;

use crate::document::{lines, with_document};
use crate::field::{Field, Notes};
use crate::syntax::{SyntaxNode, SyntaxValue};
use crate::{InputError, Problem};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LoadedSettings {
    pub settings: Settings,
    /// Whether the file is a KubeletConfiguration, and not cpuherd's own.
    pub is_kubelets: bool,
    /// To be shown once: unknown keys, and resource settings that cpuherd does not enforce.
    pub notices: Vec<String>,
}

/// All that can be said about some settings without a machine.
#[derive(Clone, Debug, PartialEq)]
pub struct SettingsReport {
    /// A value that could not be read has its default here.
    pub settings: Settings,
    /// Values that cannot be read.
    pub invalid: Vec<Problem>,
    /// What is passed over, as the kubelet passes over it: mostly unknown keys.
    pub warnings: Vec<Problem>,
    /// The keys of resource settings that cpuherd accepts and does not enforce.
    pub unenforced: Vec<String>,
    /// The file is for a Kubernetes node, where the kubelet's reservations replace its own.
    is_beside_kubelet: bool,
    owner: Option<Dialect>,
}

/// Whose file it is, which decides the defaults and whether an unknown key is an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Dialect {
    Kubelet,
    Cpuherd,
}

/// Reads a file. It fails on bad values, and on contradictions that hold on every machine.
pub fn settings(name: &str, bytes: &[u8]) -> Result<LoadedSettings, InputError> {
    load(name, bytes, None)
}

/// Like [`settings`], but it also fails on what `machine` rules out.
pub fn settings_on(
    name: &str,
    bytes: &[u8],
    machine: &Machine,
) -> Result<LoadedSettings, InputError> {
    load(name, bytes, Some(machine))
}

/// Reads a KubeletConfiguration that is already merged, as far as it can be read.
pub fn merged_settings(configuration: &serde_json::Value) -> SettingsReport {
    report(&SyntaxNode::from_json(configuration), Some(Dialect::Kubelet))
}

impl SettingsReport {
    /// The invalid values, then the contradictions that do not merely follow from one of them.
    pub fn problems(&self, machine: Option<&Machine>) -> Vec<Problem> {
        let mut unread: Vec<_> = self.invalid.iter().map(|problem| top_key(&problem.key)).collect();
        unread.extend(self.is_beside_kubelet.then_some("reservedMemory"));
        let mut problems = self.invalid.clone();
        problems.extend(check::contradictions(&self.settings, machine, &unread));
        problems
    }
}

fn load(name: &str, bytes: &[u8], machine: Option<&Machine>) -> Result<LoadedSettings, InputError> {
    let (report, lines) = with_document(name, bytes, |document, is_dump| {
        let mut report = report(document, is_dump.then_some(Dialect::Kubelet));
        report.settings.kubernetes.explicit = inherit::explicit(Notes::default().read(document));
        (report, lines(document))
    })?;
    let mut problems = report.problems(machine);
    if !problems.is_empty() {
        // A misspelt key is often why.
        problems.extend(report.warnings);
        for problem in &mut problems {
            let line = lines.get(&problem.key).or_else(|| lines.get(top_key(&problem.key)));
            problem.line = problem.line.or(line.copied());
        }
        return Err(InputError::new(name, problems));
    }
    let mut notices: Vec<_> = report.warnings.iter().map(|warning| warning.in_file(name)).collect();
    if bytes.trim_ascii().is_empty() {
        notices.push(format!("{name}: it is empty, so cpuherd's own defaults hold"));
    }
    if !report.unenforced.is_empty() {
        notices
            .push(format!("{name}: accepted but not enforced: {}", report.unenforced.join(", ")));
    }
    let is_kubelets = report.owner == Some(Dialect::Kubelet);
    Ok(LoadedSettings { settings: report.settings, is_kubelets, notices })
}

fn top_key(key: &str) -> &str {
    key.split(['.', '[']).next().unwrap_or(key)
}

fn report(document: &SyntaxNode, known_owner: Option<Dialect>) -> SettingsReport {
    let notes = Notes::default();
    let top = notes.read(document);
    let mut settings = Settings::kubelet_defaults();
    let mut unenforced = Vec::new();
    let owner = known_owner.or_else(|| owner(top));
    if let Some(owner) = owner {
        if owner == Dialect::Cpuherd {
            settings = Settings::default();
            set(&mut settings.isolation, top, "isolation", |field| {
                field.one_of(&Isolation::NAMES).map(Some)
            });
            kubernetes::read(top, &mut settings.kubernetes);
        }
        keys::check(top, owner);
        policies::read(top, owner, &mut settings);
        reservations::read(top, owner, &mut settings);
        unenforced = keys::unenforced(top, policies::has_memory_qos(top, owner, &settings));
    }
    let is_beside_kubelet = top.peek("kubernetes").is_some();
    let (invalid, warnings) = notes.finish();
    SettingsReport { settings, invalid, warnings, unenforced, is_beside_kubelet, owner }
}

fn owner(top: Field) -> Option<Dialect> {
    let kinds =
        [("KubeletConfiguration", Dialect::Kubelet), ("CpuherdConfiguration", Dialect::Cpuherd)];
    match top.get("kind") {
        Some(kind) if kind.text() == Some("Config") => {
            let remedy = "name the file that the kubelet's --config flag names";
            kind.reject("this is a kubeconfig, which holds credentials and no settings", remedy);
            None
        }
        Some(kind) => kind.one_of(&kinds),
        None => match top.text_at("apiVersion") {
            Some(version) if version.starts_with("kubelet.config.") => Some(Dialect::Kubelet),
            _ => Some(Dialect::Cpuherd),
        },
    }
}

/// Replaces a default with the value at `key`, unless that is absent, empty or invalid.
fn set<'a, T>(
    setting: &mut T,
    top: Field<'a>,
    key: &str,
    read: impl FnOnce(Field<'a>) -> Option<T>,
) {
    let is_empty =
        |field: &Field| matches!(field.value(), SyntaxValue::Text(text) if text.is_empty());
    if let Some(value) = top.get(key).filter(|field| !is_empty(field)).and_then(read) {
        *setting = value;
    }
}
