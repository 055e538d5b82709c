//! A host that is in use: by a user with sudo, by services and containers that chose their own
//! CPUs, and by whatever unit starts cpuherd.

mod caller;
mod clients;
mod isolcpus;
mod main_job;
mod pin_anything;
mod pins;
mod programs;
pub mod record;
pub mod services;
mod traces;

use crate::harness::{Driver, Test};

pub fn tests() -> Vec<Test> {
    let families = [
        main_job::tests(),
        pins::tests(),
        pin_anything::tests(),
        programs::tests(),
        clients::tests(),
        traces::tests(),
    ];
    let by_default = families.into_iter().flatten().map(|test| test.with(&[Driver::Systemd]));
    by_default.chain(caller::tests()).chain(isolcpus::tests()).collect()
}
