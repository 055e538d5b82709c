//! Takes credentials out of what goes into a snapshot. Lines keep their numbers.
//!
//! Where it is known what a diagnosis needs of a file, only that is kept. What is left then loses
//! every value whose name or shape is that of a secret.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

const HIDDEN: &str = "REDACTED";
const HEADERS: &str = "staticPodURLHeader";
/// How the names of secrets end, in lower case.
const SECRET_NAMES: [&str; 13] = [
    "token",
    "secret",
    "password",
    "passwd",
    "-key",
    "_key",
    "apikey",
    "key-data",
    "credentials",
    "-auth",
    "-header",
    "authorization",
    "bearer",
];

/// The files that the kubelet's settings were read from, as a snapshot may hold them.
pub fn clean_settings(files: BTreeMap<PathBuf, Vec<u8>>) -> BTreeMap<PathBuf, Vec<u8>> {
    let texts: Vec<_> =
        files.values().map(|bytes| String::from_utf8_lossy(bytes).into_owned()).collect();
    let commands: String = texts
        .iter()
        .flat_map(|text| entries(text))
        .filter(|entry| entry.trim_start().starts_with("ExecStart="))
        .collect();
    let is_needed = |name: &str| {
        name.contains("KUBELET")
            || commands.contains(&format!("${name}"))
            || commands.contains(&format!("${{{name}}}"))
    };
    let clean = |((path, bytes), text): ((PathBuf, Vec<u8>), &String)| {
        let document =
            cpuherd_input::document("", &bytes).map(|document| document.value).unwrap_or_default();
        let cleaned = match document["kind"].as_str() {
            // Other documents in the file, such as kubeadm's, can hold tokens.
            Some("KubeletConfiguration")
                if text.contains(HEADERS)
                    || text.matches("kind:").count() > 1
                    || bytes.contains(&0) =>
            {
                without_headers(document)
            }
            Some("KubeletConfiguration") => without_logins(&keep_entries(text, |_| true)),
            Some("Config") => return None,
            _ if ["clusters:", "users:", "\"users\""].iter().any(|key| text.contains(key)) => {
                return None;
            }
            _ if is_rancher_file(&path) => clean_text(&kubelet_options(text)),
            _ if is_unit(&path) => {
                clean_text(&keep_entries(text, |entry| is_needed_by_unit(entry, is_needed)))
            }
            _ => clean_text(&keep_entries(text, |entry| variable(entry).is_none_or(is_needed))),
        };
        Some((path, cleaned.into_bytes()))
    };
    files.into_iter().zip(&texts).filter_map(clean).collect()
}

/// A log or a command line, without the secrets that are known to turn up there.
pub fn clean_text(text: &str) -> String {
    let mut in_key = false;
    let lines = text.split_inclusive('\n').map(|line| {
        let hides = in_key || line.contains("-----BEGIN");
        in_key = hides && !line.contains("-----END") && line.len() < 100;
        // The kubelet prints the whole of a container that fails to start, environment included.
        let kept = if hides { Some(0) } else { line.find("EnvVar{") };
        kept.map_or(line.to_owned(), |end| format!("{}{HIDDEN}\n", &line[..end]))
    });
    without_logins(&without_named_values(&lines.collect::<String>()))
}

fn without_named_values(text: &str) -> String {
    let is_in_name = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
    let (mut clean, mut rest) = (String::with_capacity(text.len()), text);
    while let Some(start) = rest.find(is_in_name) {
        let end =
            rest[start..].find(|c| !is_in_name(c)).map_or(rest.len(), |length| start + length);
        let name = rest[start..end].to_ascii_lowercase();
        clean.push_str(&rest[..end]);
        rest = &rest[end..];
        if name == "-t" || SECRET_NAMES.iter().any(|ending| name.ends_with(ending)) {
            let value =
                rest.trim_start_matches([' ', '\t', '\n', '\0', '\\', '"', '\'', '=', ':', '[']);
            let gap = &rest[..rest.len() - value.len()];
            // In prose, "token" is followed by no sign, and a header's value has several words.
            let is_assigned = name.starts_with('-') || name == "bearer" || gap.contains(['=', ':']);
            let is_header = name.ends_with("header") || name == "authorization";
            let ends =
                |c: char| matches!(c, '\n' | '\0' | '"' | '\'' | '\\') || (c == ' ' && !is_header);
            let length = value.find(ends).unwrap_or(value.len());
            let length = value[..length].find(" --").unwrap_or(length);
            if is_assigned
                && !matches!(&value[..length], "" | "true" | "false")
                && !value.starts_with("--")
            {
                clean.extend([gap, HIDDEN]);
                rest = &value[length..];
            }
        }
    }
    clean + rest
}

/// Hides the user and password of each URL.
fn without_logins(text: &str) -> String {
    let mut parts = text.split("://");
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |clean, part| {
        let authority = &part[..part.find(['/', ' ', '\n', '\0', '"', '\'']).unwrap_or(part.len())];
        match authority.rfind('@') {
            Some(at) => clean + "://" + HIDDEN + &part[at..],
            None => clean + "://" + part,
        }
    })
}

fn without_headers(mut document: serde_json::Value) -> String {
    document.as_object_mut().map(|settings| settings.remove(HEADERS));
    without_logins(&format!("{document:#}\n"))
}

/// The lines of a file, joined where one goes on in the next.
fn entries(text: &str) -> Vec<String> {
    let (mut entries, mut goes_on) = (Vec::<String>::new(), false);
    for line in text.split_inclusive('\n') {
        match entries.last_mut().filter(|_| goes_on) {
            Some(entry) => entry.push_str(line),
            None => entries.push(line.to_owned()),
        }
        let in_quotes = |entry: &String| {
            variable(entry).is_some()
                && ['"', '\''].iter().any(|&quote| {
                    entry.contains(&format!("={quote}")) && entry.matches(quote).count() % 2 == 1
                })
        };
        goes_on = line.trim_end().ends_with('\\') || entries.last().is_some_and(in_quotes);
    }
    entries
}

/// Blanks comments, and the entries that are not `wanted`.
fn keep_entries(text: &str, wanted: impl Fn(&str) -> bool) -> String {
    let keep = |entry: String| {
        let is_kept = !entry.trim_start().starts_with(['#', ';']) && wanted(&entry);
        if is_kept { entry } else { entry.matches('\n').collect() }
    };
    entries(text).into_iter().map(keep).collect()
}

/// The name that `NAME=value` sets.
fn variable(entry: &str) -> Option<&str> {
    let (name, _) = entry
        .trim_start()
        .trim_start_matches("export ")
        .trim_start_matches(['"', '\''])
        .split_once('=')?;
    Some(name.trim_end()).filter(|name| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    })
}

fn is_unit(path: &Path) -> bool {
    path.iter().any(|part| part == "systemd")
}

fn is_needed_by_unit(entry: &str, is_needed: impl Fn(&str) -> bool) -> bool {
    match entry.split_once('=').map(|(key, value)| (key.trim(), value)) {
        Some(("Environment", assignments)) => {
            assignments.trim().is_empty()
                || assignments.split_whitespace().filter_map(variable).any(is_needed)
        }
        Some(("ExecStartPre", command)) => {
            command.trim().is_empty()
                || ["_manager_state", "cpuherd repair"].iter().any(|sign| command.contains(sign))
        }
        Some((key, _)) => {
            ["ExecStart", "EnvironmentFile", "Delegate", "Restart", "WantedBy"].contains(&key)
        }
        None => entry.trim_start().starts_with('['),
    }
}

/// The settings of k3s or RKE2, where the cluster's token is kept.
fn is_rancher_file(path: &Path) -> bool {
    path.starts_with("/etc/rancher")
}

fn kubelet_options(yaml: &str) -> String {
    let mut is_wanted = false;
    let lines = yaml.split_inclusive('\n').map(|line| {
        if !line.starts_with([' ', '\t', '-', '#', '\n', '\r']) {
            is_wanted = ["kubelet-arg", "data-dir"]
                .iter()
                .any(|key| line.trim_start_matches(['"', '\'']).starts_with(key));
        }
        if is_wanted && !line.trim_start().starts_with('#') { line } else { "\n" }
    });
    lines.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cleaned(files: &[(&str, &str)]) -> String {
        let files = files.iter().map(|&(path, text)| (path.into(), text.into())).collect();
        clean_settings(files).into_values().map(|bytes| String::from_utf8(bytes).unwrap()).collect()
    }

    #[test]
    fn secrets_go_and_settings_stay_on_their_lines() {
        let unit = "/etc/systemd/system/k3s.service";
        let cases = [
            (
                unit,
                "[Service]\nExecStart=/bin/k3s agent \\\n '--token' \\\n 'hunter2' \\\n --kubelet-arg=KEPT\n",
            ),
            (
                unit,
                "ExecStart=/bin/k3s agent -t hunter2 --datastore-endpoint=mysql://a:hunter2@db/x KEPT\n",
            ),
            (
                unit,
                "Environment=OTHER=hunter2\nExecStartPre=/bin/login hunter2\nEnvironment=\"KUBELET_A=KEPT\"\n",
            ),
            (
                "/etc/default/kubelet",
                "# hunter2\nPLAIN=\"a\nhunter2\"\nKUBELET_ARGS=--bootstrap-token=hunter2 KEPT\n",
            ),
            (
                "/etc/default/kubelet",
                "KUBELET_ARGS=--manifest-url-header=X-Any: a hunter2 --v=KEPT\n",
            ),
            (
                "/etc/rancher/k3s/config.yaml",
                "anything: hunter2\nlist:\n- hunter2\nkubelet-arg:\n- KEPT\n",
            ),
            (
                "/k.yaml",
                "kind: KubeletConfiguration\n# hunter2\nconfigMapAndSecretChangeDetectionStrategy: KEPT\n",
            ),
        ];
        for (path, text) in cases {
            let clean = cleaned(&[(path, text)]);
            let line = |text: &str| text.lines().position(|line| line.contains("KEPT"));
            assert!(
                !clean.contains("hunter2") && line(&clean) == line(text),
                "{text}\nbecame\n{clean}"
            );
        }
    }

    #[test]
    fn a_variable_stays_if_the_command_uses_it() {
        let unit = ("/etc/systemd/system/kubelet.service", "ExecStart=/bin/kubelet --cpu=${CPU}\n");
        assert!(
            cleaned(&[unit, ("/etc/sizing.env", "CPU=500m\nOTHER=x\n")])
                .starts_with("CPU=500m\n\n")
        );
    }

    #[test]
    fn kubeconfigs_and_headers_are_left_out() {
        assert_eq!(
            cleaned(&[("/kubelet.conf", "kind: Config\nusers: [{user: {token: hunter2}}]")]),
            ""
        );
        let settings =
            "kind: KubeletConfiguration\nstaticPodURLHeader:\n  X-Any: [hunter2]\nmaxPods: 7\n";
        let clean = cleaned(&[("/k.yaml", settings)]);
        assert!(!clean.contains("hunter2") && clean.contains("\"maxPods\": 7"), "{clean}");
    }

    #[test]
    fn a_log_loses_its_secrets_and_not_its_prose() {
        let secrets = [
            "err=\"Authorization: Bearer hunter2\"",
            "container &Container{Name:a,Env:[]EnvVar{EnvVar{Name:A,Value:hunter2}}} start failed",
            r#"{"msg":"x","token":"hunter2"}"#,
            "-----BEGIN EC PRIVATE KEY-----\nhunter2\n-----END EC PRIVATE KEY-----",
        ];
        for line in secrets {
            assert!(!clean_text(line).contains("hunter2"), "{line}");
        }
        let prose =
            "the token is expired; --authentication-token-webhook=true at unix:///run/a.sock\n";
        assert_eq!(clean_text(prose), prose);
    }
}
