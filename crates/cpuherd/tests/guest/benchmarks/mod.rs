//! The benchmarks that need a kernel. Each has a boot to itself, and prints rows for `lab/bench`.
//!
//! The guest is thrown away afterwards, so they end nothing that they need not.

mod crowd;
mod footprint;
mod isolation;
mod regrowth;
mod report;
mod start;

use std::process::ExitCode;

use crate::harness::{Driver, Hierarchy, Setup, booted_hierarchy};

const SETUP: Setup = Setup { hierarchy: Hierarchy::V2, driver: Driver::Systemd };

/// One figure beside its peer's. Less is better.
struct Row {
    work: &'static str,
    peer: &'static str,
    unit: &'static str,
    ours: f64,
    theirs: f64,
    /// The most that the ratio may be. A row without one is only there to compare.
    limit: Option<f64>,
}

impl Row {
    fn is_met(&self) -> bool {
        self.limit.is_none_or(|limit| self.ours / self.theirs <= limit)
    }

    fn print(&self) {
        let Self { work, peer, unit, ours, theirs, limit } = self;
        let verdict = if self.is_met() { "met" } else { "MISSED" };
        let target = limit.map_or("-\t-".to_owned(), |limit| format!("{limit}\t{verdict}"));
        let ratio = ours / theirs;
        println!("row\t{work}\t{ours:.1} {unit}\t{peer}\t{theirs:.1} {unit}\t{ratio:.3}\t{target}");
    }
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

pub fn run(name: &str) -> ExitCode {
    let benchmark = match name {
        _ if booted_hierarchy() != Some(SETUP.hierarchy) => None,
        "crowd" => Some(crowd::run as fn() -> Vec<Row>),
        "footprint" => Some(footprint::run as _),
        "isolation" => Some(isolation::run as _),
        "regrowth" => Some(regrowth::run as _),
        "report" => Some(report::run as _),
        "start" => Some(start::run as _),
        _ => None,
    };
    let Some(benchmark) = benchmark else {
        eprintln!("there is no benchmark {name:?} here: run lab/bench");
        return ExitCode::from(2);
    };
    let rows = benchmark();
    rows.iter().for_each(Row::print);
    if rows.iter().all(Row::is_met) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
