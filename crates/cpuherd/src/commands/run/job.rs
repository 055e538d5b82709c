//! From `run`'s arguments to a pod and the processes of its containers.

use std::ffi::OsString;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{bail, ensure};
use cpuherd_engine::{CallerLimits, Refusal, Size, StartedFrom, Ticket, check_name};
use cpuherd_input::Runnable;
use cpuherd_model::{Entrypoint, Launch, MilliCpu, Pid, Pod};
use cpuherd_node::{Admit, Request, SettingsOffer};

use super::arguments::Arguments;
use crate::options::Common;
use crate::{load, output};

/// Long enough to tell commands apart, and short enough for a table.
const LONGEST_MADE_UP_NAME: usize = 40;

#[derive(Debug)]
pub struct Job {
    pub pod: Pod,
    pub launch: Launch,
    pub origin: StartedFrom,
    pub name_is_a_hint: bool,
    force: bool,
}

/// There is no room for a job.
#[derive(Debug, thiserror::Error)]
#[error("{name} was refused: {refusal}")]
pub struct Refused {
    name: String,
    refusal: Box<Refusal>,
}

impl Refused {
    pub fn of(job: &Job, refusal: Box<Refusal>) -> Self {
        Self { name: job.pod.name.clone(), refusal }
    }

    pub fn to_json(&self) -> serde_json::Value {
        serde_json::json!({
            "admitted": false,
            "name": self.name,
            "reason": self.refusal.reason.to_string(),
            "message": self.refusal.message,
            "explanation": self.refusal.explanation,
        })
    }
}

pub fn ticket(pause: Pid) -> Ticket {
    // A pid alone could come round again while an older workload still runs.
    let micros = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().subsec_micros();
    Ticket(u64::from(pause.0) << 20 | u64::from(micros))
}

/// The program's file name, as far as it can be a workload's.
fn name_for(command: &[OsString]) -> String {
    let program =
        command.first().and_then(|program| Path::new(program).file_name()).unwrap_or_default();
    let program = program.to_string_lossy();
    let words = program.split(|c: char| !c.is_ascii_alphanumeric() && !"_.".contains(c));
    let name = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
    let name: String =
        name.trim_start_matches(['-', '_', '.']).chars().take(LONGEST_MADE_UP_NAME).collect();
    if name.is_empty() { "command".to_owned() } else { name }
}

impl Job {
    pub fn new(arguments: &Arguments, common: &Common) -> anyhow::Result<Self> {
        let mut job = match &arguments.file {
            Some(file) => Self::of_manifest(file, arguments)?,
            None => Self::of_command(arguments)?,
        };
        if let Some(name) = &arguments.name {
            job.pod.name.clone_from(name);
        }
        check_name(&job.pod.name)?;
        job.pod.hints.cpus = arguments.cpuset.clone().unwrap_or_default();
        job.pod.hints.core_type = arguments.core_type;
        job.pod.hints.isolation = arguments.isolation.isolate;
        job.pod.hints.near = load::nodes_near(common, &arguments.near)?;
        job.pod.hints.interleaves = arguments.interleave;
        if let Some(nodes) = &arguments.node {
            ensure!(job.asks_for_whole_cpus(), "--node needs a whole number of CPUs; add --cpus");
            job.pod.hints.nodes = load::named_nodes(common, nodes)?;
        }
        Ok(job)
    }

    fn of_command(arguments: &Arguments) -> anyhow::Result<Self> {
        let mut size = Size::from(arguments.size);
        if let Some(cpuset) = &arguments.cpuset {
            ensure!(!cpuset.is_empty(), "--cpuset names no CPU; write a list such as 2-3,8");
            let cpus = *size.cpus.get_or_insert(MilliCpu::from_cpus(cpuset.len()));
            ensure!(
                cpus.whole().is_some_and(|count| count <= cpuset.len()),
                "--cpus {cpus} cannot be taken from --cpuset {cpuset}; give a whole number up to {}",
                cpuset.len()
            );
        }
        let mut pod = size.command(&name_for(&arguments.command));
        for container in &mut pod.containers {
            for (resource, amount) in &arguments.hugepages {
                container.resources.requests.set(resource.clone(), *amount);
                container.resources.limits.set(resource.clone(), *amount);
            }
        }
        let process = Entrypoint { command: arguments.command.clone(), ..Entrypoint::default() };
        let launch = Launch {
            processes: [(Size::CONTAINER.to_owned(), process)].into(),
            grace: Launch::DEFAULT_GRACE,
        };
        Ok(Self {
            pod,
            launch,
            origin: StartedFrom::Command,
            name_is_a_hint: arguments.name.is_none(),
            force: arguments.force,
        })
    }

    fn of_manifest(file: &Path, arguments: &Arguments) -> anyhow::Result<Self> {
        let Runnable { pod, mut launch, notices } = load::runnable(file)?;
        notices.iter().for_each(output::notice);
        for (name, process) in
            launch.processes.iter_mut().filter(|(_, process)| process.command.is_empty())
        {
            if arguments.command.is_empty() && !arguments.dry_run {
                bail!(
                    "{}: container {name} has no command, and its image is not run\n\
                     Give it a `command`, or put one after `--` to stand in.",
                    load::name(file)
                );
            }
            process.command.clone_from(&arguments.command);
        }
        Ok(Self {
            pod,
            launch,
            origin: StartedFrom::Manifest,
            name_is_a_hint: false,
            force: arguments.force,
        })
    }

    /// Whether it has any CPUs or limits that its work could miss.
    pub fn asks_for_resources(&self) -> bool {
        let of_containers = self.pod.containers.iter().map(|container| &container.resources);
        of_containers.chain([&self.pod.resources]).any(|resources| !resources.is_empty())
    }

    fn asks_for_whole_cpus(&self) -> bool {
        self.pod.containers.iter().any(|one| one.resources.requests.cpu().whole().is_some())
    }

    /// The request for a dry run.
    pub fn rehearsal(&self, offer: Option<SettingsOffer>) -> Request {
        self.admission(Pid(std::process::id()), offer, CallerLimits::default())
    }

    pub fn admission(
        &self,
        pause: Pid,
        offer: Option<SettingsOffer>,
        caller: CallerLimits,
    ) -> Request {
        Request::Admit(Box::new(Admit {
            pod: self.pod.clone(),
            origin: self.origin,
            name_is_a_hint: self.name_is_a_hint,
            grace_seconds: self.launch.grace.as_secs(),
            pause,
            ticket: ticket(pause),
            offer,
            caller,
            force: self.force,
            adopted: None,
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_program_gives_a_name_that_passes() {
        let cases = [
            ("./server", "server"),
            ("/opt/my app (1).sh", "my-app-1-.sh"),
            (".hidden", "hidden"),
            ("[", "command"),
            ("..", "command"),
        ];
        for (program, expected) in cases {
            assert_eq!(name_for(&[program.into()]), expected);
            assert_eq!(check_name(expected), Ok(()));
        }
    }
}
