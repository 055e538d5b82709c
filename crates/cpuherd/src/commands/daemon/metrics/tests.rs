//! The metrics, against earlier releases and the manual.

use std::collections::BTreeSet;

use cpuherd_engine::{Grant, PinnedUnit, Room, Size};
use cpuherd_fixtures::manual::{Page, first_column};
use cpuherd_fixtures::releases::Release;
use cpuherd_model::PlacementHints;

use super::*;

/// Holds a scrape against each release's `TOPIC-metrics.txt`, and a section of
/// `docs/reference/TOPIC.md`.
pub fn assert_kept_and_documented(scrape: &str, topic: &str, heading: &str) {
    // `name{a="1",b="2"} 3` becomes `name{a,b}`.
    let series = |line: &str| {
        let name: String = line.rsplit_once(' ').unwrap().0.split('"').step_by(2).collect();
        name.replace('=', "")
    };
    let samples = scrape.lines().filter(|line| !line.starts_with('#')).map(series);
    let types = scrape.lines().filter(|line| line.starts_with("# TYPE ")).map(String::from);
    let now = samples.chain(types).collect();
    for release in Release::all() {
        release.assert_names_kept(&format!("{topic}-metrics.txt"), &now);
    }

    let family = |name: &str| {
        let name = name.split(['{', ' ']).next().unwrap().trim_end_matches("_total");
        name.trim_start_matches("cpuherd_").trim_start_matches("audit_").to_owned()
    };
    let served = now.iter().filter_map(|line| line.strip_prefix("# TYPE ")).map(family);
    let rows = first_column(&Page::named(&format!("docs/reference/{topic}.md")).section(heading));
    let documented = rows.iter().filter(|row| !row.contains(['/', '…'])).map(|row| family(row));
    assert_eq!(documented.collect::<BTreeSet<_>>(), served.collect());
}

#[test]
fn a_pinned_service_counts_as_a_container_also_while_it_is_degraded() {
    let unit = |name: &str, cpus: &str| {
        let cgroup = format!("system.slice/{name}.service").try_into().unwrap();
        let grant = Grant { cpus: cpus.parse().unwrap(), ..Grant::default() };
        let grants = [(Size::CONTAINER.to_owned(), grant)].into();
        PinnedUnit { grants, ..PinnedUnit::new(cgroup, 1, PlacementHints::default()) }
    };
    let ledger = Ledger { units: vec![unit("a", "2"), unit("b", "")], ..Ledger::default() };
    let metrics = Metrics::new();
    metrics.show_node(&ledger, &Outcome::default());
    let count = |state: &str| metrics.containers.get_or_create(&[("state", state.into())]).get();
    assert_eq!([count("pinned"), count("degraded")], [1, 1]);
}

#[test]
fn each_releases_metrics_are_still_served_and_the_manual_lists_all() {
    let (metrics, mut scrape) = (Metrics::new(), String::new());
    let room = vec![Room { id: None, free: 2, largest_aligned: 2 }];
    metrics.show_node(&Ledger::default(), &Outcome { room, ..Outcome::default() });
    metrics.show_plugin(true, Mode::Enforce);
    metrics.answered("Synchronize", Duration::ZERO);
    prometheus_client::encoding::text::encode(&mut scrape, &metrics.registry(true)).unwrap();
    assert_kept_and_documented(&scrape, "daemon", "Metrics and health");
}
