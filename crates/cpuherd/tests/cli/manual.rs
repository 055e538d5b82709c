//! The manual is true: its links lead somewhere, its tables match the code, and its examples run.

use std::collections::BTreeSet;
use std::process::Command;

use cpuherd_fixtures::manual::{Example, Page, calls, first_column, repository, spans};

use crate::data;
use crate::node::{CPU_FILE, Node};

/// Those that need no live node. The others are only parsed, beside the command line's definition.
const OFFLINE: [&str; 6] = ["config", "doctor", "plan", "repair", "snapshot", "topology"];

/// Stand-ins for all that the examples call. With no `PATH`, nothing else can run.
const PRELUDE: &str = r#"
set -o pipefail; exec 2>&1; PATH=/nowhere; root=host
sudo() { "$@"; }
ssh() { [[ -d $1 ]] && local root=$1; shift; "$@"; }
helm() { echo "$(<pods.yaml)"; }
journalctl() { echo "$(<kubelet.log)"; }
kubectl() { case $* in *configz) echo "$(<kubelet.yaml)";; describe*) journalctl;; *) helm;; esac; }
cpuherd() {
    [[ $* == *--root* || $* == config\ [!-]* ]] || set -- "$@" --root "$root"
    [[ $* == *--topology* || -z $MACHINE ]] || set -- "$@" --topology "$MACHINE"
    "$PROGRAM" "$@"
}
"#;

/// The files of `tests/data/manual`, beside the node `host` and one, `c`, with another policy.
fn workplace(host: &str) -> Node {
    let place = Node::empty();
    for (from, to) in [(&*data("manual/."), ""), (host, "host"), (host, "c")] {
        let copy = Command::new("cp").arg("-R").arg(from).arg(place.path(to)).status();
        assert!(copy.unwrap().success());
    }
    let flags = "c/var/lib/kubelet/kubeadm-flags.env";
    place.put(flags, &place.read(flags).replace("=\"", "=\"--cpu-manager-policy=none "));
    place
}

/// Whether `got` has the lines of `shown`, in which `…` stands for any number.
fn agrees(shown: &[String], got: &[&str]) -> bool {
    match shown.split_first() {
        None => got.is_empty(),
        Some((gap, rest)) if gap == "…" => (0..=got.len()).any(|at| agrees(rest, &got[at..])),
        Some((line, rest)) => got.first() == Some(&line.as_str()) && agrees(rest, &got[1..]),
    }
}

/// Runs a page's examples in order, on a node that has the files of `host`.
fn assert_examples_run(page: &str, host: &str, machine: Option<&str>) {
    let is_offline = |example: &Example| {
        let calls = calls(&example.line);
        !calls.is_empty()
            && calls.iter().all(|call| OFFLINE.contains(&call[1].as_str()))
            && !example.line.contains("--restart")
    };
    let (place, mut examples) = (workplace(host), Page::named(page).examples());
    examples.retain(is_offline);
    assert!(!examples.is_empty(), "{page} has no example");
    for Example { line, output } in examples {
        let line = line.replace(" /host", " host").replace(" / ", " host ");
        let is_absolute = |word: &String| word.starts_with('/') || word.contains("=/");
        assert!(!calls(&line).concat().iter().any(is_absolute), "{line} would use this machine");
        let script = format!("{PRELUDE}{line}");
        let mut shell = Command::new("bash");
        shell.args(["-c", &script]).current_dir(place.path(""));
        shell.env("PROGRAM", env!("CARGO_BIN_EXE_cpuherd"));
        let done = shell.env("MACHINE", machine.map(data).unwrap_or_default()).output().unwrap();
        let got = String::from_utf8(done.stdout).unwrap();
        let is_right = match &output[..] {
            [] => matches!(done.status.code(), Some(0 | 1)),
            shown => agrees(shown, &got.lines().collect::<Vec<_>>()),
        };
        assert!(is_right, "{page}: {line}\n{}\n{got}", done.status);
    }
}

#[test]
fn the_examples_of_planning_run_as_shown() {
    let host = data("configs/kubeadm");
    assert_examples_run("docs/reference/topology.md", &host, Some("manual/hybrid.yaml"));
    for name in ["plan", "input", "settings"] {
        let page = format!("docs/reference/{name}.md");
        assert_examples_run(&page, &host, Some("recorded/2s-24c-split.json"));
    }
}

#[test]
fn the_examples_about_a_kubelet_run_as_shown() {
    assert_examples_run("docs/reference/config.md", &data("configs/kubeadm"), None);
    let node = Node::healthy();
    node.put(CPU_FILE, "");
    for page in ["docs/guides/on-call.md", "docs/reference/doctor.md"] {
        assert_examples_run(page, node.path("").to_str().unwrap(), None);
    }
}

/// As GitHub makes them from headings.
fn anchors(page: &Page) -> Vec<String> {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    page.prose().lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

#[test]
fn every_link_leads_somewhere_and_every_page_is_linked() {
    let mut unlinked: BTreeSet<_> = Page::all().into_iter().map(|page| page.name).collect();
    unlinked.remove("README.md");
    for page in Page::all() {
        let prose = page.prose();
        let links = prose.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let here = repository().join(&page.name);
            let there = if file.is_empty() { here } else { here.with_file_name(file) };
            assert!(there.exists(), "{}: there is no {link}", page.name);
            let is_found =
                || anchors(&Page::named(there.to_str().unwrap())).contains(&anchor.into());
            assert!(anchor.is_empty() || is_found(), "{}: there is no {link}", page.name);
            let target = there.canonicalize().unwrap();
            let is_target = |name: &str| repository().join(name).canonicalize().unwrap() == target;
            unlinked.retain(|name| file.is_empty() || !is_target(name));
        }
    }
    assert_eq!(unlinked, BTreeSet::new());
}

/// A key is acted on if a senseless value is refused. Each word of the code's list is tried.
#[test]
fn the_manual_lists_the_settings_that_are_acted_on_and_those_that_are_not_enforced() {
    let source = include_str!("../../../input/src/settings/keys.rs");
    let keys = source.split('"').filter(|word| word.chars().all(char::is_alphanumeric));
    let (mut acted_on, mut unenforced) = (BTreeSet::new(), BTreeSet::new());
    for key in keys.filter(|key| !["", "apiVersion", "kind"].contains(key)) {
        match cpuherd_input::settings("file", format!("{key}: [[true]]").as_bytes()) {
            Err(error) if error.to_string().contains("unknown key") => {}
            Err(_) => drop(acted_on.insert(key)),
            Ok(loaded) => unenforced.extend(loaded.notices.first().map(|_| key)),
        }
    }
    let page = Page::named("docs/reference/settings.md");
    let rows = first_column(&page.section("Keys that cpuherd acts on"));
    assert_eq!(acted_on, rows.iter().filter_map(|row| row.split('.').next()).collect());
    let section = page.section("Accepted but not enforced");
    let is_whole = |key: &&str| !acted_on.contains(key) && *key != "ephemeral-storage";
    assert_eq!(unenforced, spans(&section).filter(is_whole).collect());
}

#[test]
fn the_architecture_names_only_files_that_exist() {
    let crates = repository().join("crates");
    let page = std::fs::read_to_string(repository().join("ARCHITECTURE.md")).unwrap();
    let paths = page.split('`').filter_map(|span| span.split_once('/'));
    let paths: Vec<_> =
        paths.filter(|(name, _)| !name.is_empty() && crates.join(name).is_dir()).collect();
    assert!(paths.len() > 50, "{paths:?}");
    for (name, path) in paths {
        assert!(crates.join(name).join("src").join(path).exists(), "{name}/{path}");
    }
}
