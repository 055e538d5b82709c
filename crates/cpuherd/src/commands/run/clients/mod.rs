//! Commands that hand their work to a daemon, or move it to a cgroup of their own.
//!
//! Only the client would get the grant, so `run` refuses them and prints a line that works.

mod client;
mod podman;
mod remedy;

use std::ffi::OsString;

use anyhow::bail;
use cpuherd_model::{Quantity, Resource};
use cpuherd_node::SettingsOffer;

pub use self::client::Client;
use self::remedy::{Asked, remedy};
use super::arguments::Arguments;
use super::job::Job;
use crate::live::Live;

/// Fails if a container of `job` would only be a client.
pub fn refuse(
    job: &Job,
    live: &Live,
    offer: Option<&SettingsOffer>,
    arguments: &Arguments,
) -> anyhow::Result<()> {
    let text = |word: OsString| word.to_string_lossy().into_owned();
    let found = job.pod.containers.iter().find_map(|container| {
        let process = job.launch.processes.get(&container.name)?;
        let words = process.command.iter().chain(&process.args).cloned().map(text);
        Some((container, Client::find(&words.collect::<Vec<_>>())?))
    });
    let Some((container, client)) = found.filter(|_| job.asks_for_resources()) else {
        return Ok(());
    };
    let cause = format!(
        "{} has its work done in another cgroup, so only the client would get what you ask for",
        client.name
    );
    if arguments.file.is_some() {
        bail!("{cause}\nGive container {} the command that does the work.", container.name);
    }
    let mut run: Vec<_> = std::env::args_os().map(text).collect();
    run.truncate(run.len().saturating_sub(arguments.command.len()));
    run.pop_if(|last| last == "--");
    let planned =
        live.rehearse_silently(job.rehearsal(offer.cloned())).ok().and_then(|it| it.workload);
    let limit = |resource| job.pod.limit_of(container, &resource);
    let cpus = planned.map_or(job.pod.hints.cpus.clone(), |workload| workload.exclusive_cpus());
    let quota = limit(Resource::Cpu).filter(|_| cpus.is_empty()).map(Quantity::to_millis);
    let asked = Asked { run, cpus, quota, memory: limit(Resource::Memory).map(Quantity::to_bytes) };
    bail!("{cause}\n{}", remedy(&client, &asked))
}
