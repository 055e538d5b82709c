//! Tests against a real kernel, systemd and kubelet. `lab/test` runs them in a QEMU guest.
//!
//! They rewrite cgroups and take CPUs offline, so anywhere else they are listed as ignored.
#![expect(clippy::unwrap_used, clippy::panic, reason = "a test fails by panicking")]

mod harness;
mod shell;

fn main() -> std::process::ExitCode {
    let families: Vec<Vec<harness::Test>> = vec![];
    harness::run(families.into_iter().flatten())
}
