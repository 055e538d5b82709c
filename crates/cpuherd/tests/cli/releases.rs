//! What earlier releases printed, stored and accepted still holds.
//!
//! Flags, metrics and the backup on the lock are checked beside their code.

use std::collections::BTreeSet;
use std::fs;

use cpuherd_doctor::Code;
use cpuherd_engine::Ledger;
use cpuherd_engine::kubernetes::Annotations;
use cpuherd_fixtures::manual::{Page, first_column};
use cpuherd_fixtures::releases::Release;
use cpuherd_model::{Container, KubernetesSettings, PlacementHints};
use cpuherd_node::{recorded_ledger, rewritten_state};
use serde_json::{Value, from_value, json};

use crate::node::Node;
use crate::{cpuherd, cpuherd_in};

/// A copy of the release's inputs, with its node laid out in `node`.
fn workplace(release: &Release) -> Node {
    let place = Node::empty();
    for (path, text) in release.json("node.json").as_object().unwrap() {
        place.put(&format!("node/{path}"), text.as_str().unwrap());
    }
    place.put("node/run/cpuherd/state.json", &release.text("state.json"));
    if release.is_being_recorded() {
        let [archive, node] = [release.path("inputs/snapshot.tar.gz"), place.path("node")];
        let command = ["snapshot", archive.to_str().unwrap(), "--root", node.to_str().unwrap()];
        assert_eq!(cpuherd(&command, "").status, 0);
    }
    for file in release.files("inputs") {
        fs::copy(release.path(&file), place.path(file.trim_start_matches("inputs/"))).unwrap();
    }
    place
}

#[test]
fn each_command_still_takes_its_inputs_and_answers_in_the_same_shape() {
    for release in Release::all() {
        let place = workplace(&release);
        for file in release.files("answers") {
            let then = release.json(&file);
            let command = then["command"].as_str().unwrap();
            let words: Vec<_> = command.split(' ').chain(["-o", "json"]).collect();
            let now = cpuherd_in(&place.path(""), &words, "");
            assert!(!now.stderr.contains("unknown"), "{command}: {}", now.stderr);
            assert_eq!(now.status, then["status"], "{command}: {}", now.stderr);
            let now = json!({"command": command, "status": now.status, "answer": now.json()});
            release.assert_shape_kept(&file, &now);
        }
    }
}

#[test]
fn a_pinned_unit_is_found_again_and_is_audited_on_its_grant() {
    for release in Release::all() {
        let place = workplace(&release);
        place.put("node/sys/fs/cgroup/system.slice/redis.service/cpuset.cpus.effective", "0-7");
        place.put("node/sys/fs/cgroup/system.slice/redis.service/cpuset.mems.effective", "0-1");
        let answer = |command: &str| {
            let words: Vec<_> = command.split(' ').chain(["--root=node", "-ojson"]).collect();
            cpuherd_in(&place.path(""), &words, "").json()
        };
        let unit = &answer("status")["units"][0];
        assert_eq!((&unit["persistent"], &unit["cpus"]), (&json!(true), &json!("0-7")));
        assert_eq!(answer("audit redis --duration 100ms")["holders"][0]["cpus"][0]["cpu"], 6);
    }
}

#[test]
fn each_state_file_is_read_whole() {
    for release in Release::all() {
        let now = rewritten_state(release.text("state.json").as_bytes());
        release.assert_values_kept("state.json", &now);
    }
}

/// A key that was no longer acted on would be passed over in silence, as the kubelet's others are.
#[test]
fn each_settings_file_means_what_its_stored_form_does() {
    for release in Release::all() {
        let mut state = release.json("state.json");
        for (file, stored) in release.json("settings.json").as_object().unwrap() {
            let loaded = cpuherd_input::settings(file, release.text(file).as_bytes()).unwrap();
            assert_eq!(loaded.notices, [""; 0]);
            state["ledger"]["settings"] = stored.clone();
            let mut settings = loaded.settings;
            // Format 1 gained this later.
            settings.kubernetes.explicit.clear();
            assert_eq!(settings, ledger(&state).settings, "{file}");
        }
    }
}

fn ledger(state: &Value) -> Ledger {
    recorded_ledger(|_| Some(state.to_string().into_bytes())).unwrap().1
}

/// What a Burstable pod that requests two CPUs asks for with an annotation, `KEY=VALUE`.
fn hints(release: &Release, annotation: &str) -> Result<PlacementHints, String> {
    let (key, value) = annotation.split_once('=').unwrap();
    let annotation_namespaces = ["shop".to_owned()].into();
    let settings = KubernetesSettings { annotation_namespaces, ..KubernetesSettings::default() };
    let machine = from_value(release.json("inputs/machine.json")).unwrap();
    let all = [(key.to_owned(), value.to_owned())].into();
    let mut read = Annotations::parse(&all, "shop", None, &settings, &machine);
    let mut app = Container { name: "app".into(), ..Container::default() };
    app.resources.requests = "cpu=2".parse().unwrap();
    read.hints.counts.extend(read.count(&app)?.map(|count| (app.name, count)));
    read.ignored.pop().map_or(Ok(read.hints), Err)
}

#[test]
fn each_annotation_means_the_same() {
    for release in Release::all() {
        let mut state = release.json("state.json");
        for (annotation, stored) in release.json("annotations.json").as_object().unwrap() {
            state["ledger"]["units"][0]["pod"]["wishes"] = stored.clone();
            let then = ledger(&state).allocations.units.remove(0).request.hints;
            assert_eq!(hints(&release, annotation), Ok(then), "{annotation}");
        }
    }
}

#[test]
fn the_manual_lists_the_annotations_that_there_are() {
    let complaint = hints(&Release::all()[0], "cpuherd.io/nonsense=1").unwrap_err();
    let known = complaint.split_once("; use ").unwrap().1.replace(" or ", ", ");
    let page = Page::named("docs/reference/kubernetes.md");
    let documented = first_column(&page.section("Annotations"));
    assert_eq!(documented, known.split(", ").map(String::from).collect());
}

#[test]
fn each_finding_code_is_still_there() {
    let now: BTreeSet<_> = Code::ALL.iter().map(ToString::to_string).collect();
    for release in Release::all() {
        release.assert_names_kept("findings.txt", &now);
    }
}
