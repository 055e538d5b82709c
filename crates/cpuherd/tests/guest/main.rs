//! Tests against a real kernel, systemd and kubelet. `lab/test` runs them in a QEMU guest.
//!
//! They rewrite cgroups and take CPUs offline, so anywhere else they are listed as ignored.
#![expect(clippy::unwrap_used, clippy::panic, reason = "a test fails by panicking")]

mod allocatable;
mod audit;
mod benchmarks;
mod change;
mod config;
mod daemon;
mod detached;
mod faults;
mod first_run;
mod harness;
mod hazards;
mod isolation;
mod kubernetes;
mod lab;
mod like_env;
mod lived_in;
mod memory;
mod nested;
mod observed;
mod other_systems;
mod package;
mod pin;
mod previous_release;
mod queue;
mod refusals;
mod repair;
mod report;
mod run;
mod shell;

fn main() -> std::process::ExitCode {
    if std::env::args().any(|argument| argument == "--benchmark") {
        return benchmarks::run(&std::env::var("FILTERS").unwrap_or_default());
    }
    let families: Vec<Vec<harness::Test>> = vec![
        // The default level of isolation depends on there being no trace of a kubelet.
        isolation::tests(),
        pin::tests(),
        previous_release::tests(),
        other_systems::tests(),
        config::tests(),
        observed::tests(),
        run::tests(),
        like_env::tests(),
        detached::tests(),
        queue::tests(),
        memory::tests(),
        report::tests(),
        first_run::tests(),
        allocatable::tests(),
        hazards::tests(),
        daemon::tests(),
        change::tests(),
        faults::tests(),
        nested::tests(),
        refusals::tests(),
        package::tests(),
        lived_in::tests(),
        audit::tests(),
        repair::tests(),
    ];
    // These come last, since they leave their node running.
    harness::run(families.into_iter().flatten().chain(kubernetes::tests()))
}
