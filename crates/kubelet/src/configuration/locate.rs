//! Finds the command line that the kubelet would be started with.

use std::path::{Path, PathBuf};

use super::reader::ConfigurationReader;
use super::words::{self, Word};
use super::{Distribution, Origin, embedded, process, unit};

const USUAL_UNIT: &str = "kubelet.service";

/// Where to look when nothing says how the kubelet is started.
const USUAL_FILES: [&str; 11] = [
    "/var/lib/kubelet/config.yaml",
    "/etc/kubernetes/kubelet/config.json",
    "/etc/kubernetes/kubelet/kubelet-config.json",
    "/home/kubernetes/kubelet-config.yaml",
    "/etc/default/kubeletconfig.json",
    "/etc/kubernetes/kubelet.yaml",
    "/etc/kubernetes/kubelet-config.yaml",
    "/etc/kubernetes/kubelet.conf",
    "/etc/kubernetes/kubelet/config",
    "/var/lib/kubelet/config/kubelet",
    "/configz.json",
];
const USUAL_ENVIRONMENT_FILES: [&str; 5] = [
    "/var/lib/kubelet/kubeadm-flags.env",
    "/etc/eks/kubelet/environment",
    "/etc/default/kubelet",
    "/etc/sysconfig/kubelet",
    "/var/lib/kubelet/extra_args",
];

/// How a kubelet is started.
#[derive(Clone, Debug, Default)]
pub struct KubeletLaunch {
    pub program: Option<PathBuf>,
    pub arguments: Vec<Word>,
    pub unit: Option<String>,
    /// Known where it embeds the kubelet. Otherwise the files tell.
    pub distribution: Option<Distribution>,
    /// Entries of `--config-dir` that are overwritten at each start, each with its source.
    pub copies: Vec<(PathBuf, PathBuf)>,
}

impl KubeletLaunch {
    /// From a command that runs the kubelet, perhaps through wrappers.
    pub fn of_command(words: &[Word]) -> Option<Self> {
        let is_kubelet =
            |word: &Word| Path::new(&word.text).file_name().is_some_and(|n| n == "kubelet");
        // In `--root-dir /var/lib/kubelet` it is a value.
        let is_value = |at: usize| {
            let before = at.checked_sub(1).map_or("", |before| &words[before].text);
            before.starts_with('-') && before != "--" && !before.contains('=')
        };
        let is_program = |&at: &usize| {
            is_kubelet(&words[at]) && !is_value(at) && !words[at].text.contains(['=', ':'])
        };
        let at = (0..words.len()).find(is_program)?;
        Some(Self {
            program: Some(PathBuf::from(&words[at].text)).filter(|path| path.is_absolute()),
            arguments: words[at + 1..].to_vec(),
            ..Self::default()
        })
    }

    pub fn of_file(path: &Path) -> Self {
        let text = format!("--config={}", path.display());
        Self { arguments: vec![Word { text, origin: Origin::at(path, None) }], ..Self::default() }
    }
}

pub fn launch(reader: &mut ConfigurationReader) -> Option<KubeletLaunch> {
    // A node may keep the files of an earlier installation, so what is enabled comes first.
    let mut services = services(reader);
    services.extend(embedded::services(reader));
    services.sort_by_cached_key(|(launch, reader)| {
        !launch.unit.as_ref().is_some_and(|unit| unit::is_enabled(reader, unit))
    });
    let mut services = services.into_iter();
    if let Some((launch, its_reader)) = services.next() {
        *reader = its_reader;
        for unit in services.filter_map(|(other, _)| other.unit) {
            reader.notes.push(format!("{unit} would start a kubelet too, and is not shown"));
        }
        return Some(launch);
    }
    if let Some((_, launch)) = process::find(reader.files) {
        return Some(launch);
    }
    guess(reader)
}

/// Each service that runs the kubelet itself, with what reading it turned up.
fn services<'a>(reader: &ConfigurationReader<'a>) -> Vec<(KubeletLaunch, ConfigurationReader<'a>)> {
    let mut units = Vec::from_iter(unit::named_like(reader, "kubelet"));
    units.sort_by_key(|unit| unit != USUAL_UNIT);
    let service = |unit: String| {
        let mut reader = reader.clone();
        let launch = KubeletLaunch::of_command(&unit::command(&mut reader, &unit))?;
        Some((KubeletLaunch { unit: Some(unit), ..launch }, reader))
    };
    units.into_iter().filter_map(service).collect()
}

/// For a node without systemd, a unit that hides the kubelet in a script, or a partial copy.
fn guess(reader: &mut ConfigurationReader) -> Option<KubeletLaunch> {
    let is_configuration = |path: &&Path| match reader.files.read(path) {
        // Under its other use, this name is a kubeconfig. Any other file is taken, even if damaged.
        Ok(bytes) if path.ends_with("kubelet.conf") => cpuherd_input::document("", &bytes)
            .is_ok_and(|document| document.value["kind"] == "KubeletConfiguration"),
        Ok(_) => true,
        Err(error) => {
            error.kind() == std::io::ErrorKind::PermissionDenied && !path.ends_with("kubelet.conf")
        }
    };
    let file = USUAL_FILES.iter().map(Path::new).find(is_configuration);
    let mut launch = file.map(KubeletLaunch::of_file).unwrap_or_default();
    for path in USUAL_ENVIRONMENT_FILES {
        let variables = unit::environment_file(reader, Path::new(path), None);
        for (name, value) in &variables {
            if name.contains("KUBELET") && value.text.starts_with("--") {
                let reference = Word { text: format!("${name}"), ..Word::default() };
                launch.arguments.extend(words::expand(&reference, &variables));
            }
        }
    }
    if launch.arguments.is_empty() {
        return None;
    }
    launch.unit = unit::named_like(reader, USUAL_UNIT).take(USUAL_UNIT);
    reader.notes.push(
        "neither a unit nor a process shows the kubelet's command line, so its usual files were \
         read; flags given elsewhere would override them"
            .into(),
    );
    Some(launch)
}
