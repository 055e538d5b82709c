//! How often `run --report` is right, and whether taking it disturbs the workload.

use std::collections::BTreeMap;

use super::{Row, SETUP};
use crate::lab::Lab;
use crate::report::{DISTURBANCES, blamed, disturbed_runs, quiet_run};
use crate::shell::{sh, write};

const RUNS: u32 = 100;
const PAIRS: usize = 9;
/// Prints the involuntary switches of a shell that spins for two seconds.
const SPINNER: &str = "switches() {
        while read -r key count; do [[ $key = nonvoluntary* ]] && break; done </proc/self/status
        [ -n \"$count\" ] || exit 1
    }
    switches; before=$count; end=$((${EPOCHREALTIME/./} + 2000000))
    while ((${EPOCHREALTIME/./} < end)); do :; done; switches; echo $((count - before))";

fn of_runs(work: &'static str, count: usize) -> Row {
    let ours = u32::try_from(count).unwrap().into();
    Row { work, peer: "all", unit: "runs", ours, theirs: RUNS.into(), limit: Some(0.05) }
}

pub fn run() -> Vec<Row> {
    let lab = Lab::new(SETUP);
    let missed = DISTURBANCES.map(|code| {
        let reports = disturbed_runs(&lab, code, RUNS as usize / DISTURBANCES.len());
        let missed = reports.iter().filter(|report| !blamed(report).contains(&code)).count();
        println!("{code}: {missed} missed");
        missed
    });
    let (mut causes, mut noisy) = (BTreeMap::<String, u32>::new(), 0);
    for report in (0..RUNS).map(|_| quiet_run("host")) {
        noisy += usize::from(report["verdict"] != "quiet");
        for code in blamed(&report) {
            *causes.entry(code.to_owned()).or_default() += 1;
        }
    }
    println!("quiet runs were blamed on {causes:?}");

    write("/tmp/spinner", SPINNER);
    let switches = |flag| {
        sh(&format!("cpuherd run -q --cpuset 6-7 {flag} -- bash /tmp/spinner"))
            .parse::<f64>()
            .unwrap()
    };
    let (with, without): (Vec<f64>, Vec<f64>) =
        (0..PAIRS).map(|_| (switches("--report /tmp/report.json"), switches(""))).unzip();
    println!("switches with a report: {with:?}; without: {without:?}");
    // The kernel's own threads cause a few either way. One for each sample would be seven a run.
    let (ours, theirs) = (with.iter().sum(), without.iter().sum());
    vec![
        of_runs("disturbed runs that it misses", missed.into_iter().sum()),
        of_runs("quiet runs that it blames", noisy),
        Row {
            work: "involuntary switches",
            peer: "with no report",
            unit: "",
            ours,
            theirs,
            limit: Some(2.0),
        },
    ]
}
