//! Tells when work has left its workload in a way that the command line did not show.
//!
//! A script may call a client, and `su` or a snap moves itself to another cgroup. The kernel reports
//! neither, so `run` looks: soon after the start, and then ever more rarely.

use std::time::{Duration, Instant};

use cpuherd_model::{Container, Pid};

use super::clients::Client;
use super::sandbox::WorkloadSandbox;
use crate::output;

const FIRST_LOOK: Duration = Duration::from_millis(100);
/// A workload with more processes than this is no script.
const MOST_PROCESSES: usize = 256;

#[derive(Debug)]
pub struct Escapes {
    started: Instant,
    /// `None` once there is nothing more to tell.
    next_look: Option<Instant>,
}

impl Escapes {
    pub fn new(is_watched: bool) -> Self {
        let started = Instant::now();
        Self { started, next_look: is_watched.then(|| started + FIRST_LOOK) }
    }

    pub fn next_look(&self) -> Option<Instant> {
        self.next_look
    }

    pub fn look_if_due(&mut self, sandbox: &WorkloadSandbox, running: &[(&Container, Pid)]) {
        let now = Instant::now();
        if self.next_look.is_none_or(|due| now < due) {
            return;
        }
        self.next_look = now.checked_add((now - self.started) / 2);
        if let Some(escape) = running.iter().find_map(|&(one, pid)| find(sandbox, one, pid)) {
            output::notice(escape);
            self.next_look = None;
        }
    }
}

fn find(sandbox: &WorkloadSandbox, container: &Container, first: Pid) -> Option<String> {
    let (title, processes) = (sandbox.title(container), sandbox.processes(container)?);
    // One that has ended is listed nowhere, and has no command line.
    if !processes.contains(&first) && command_line(first).is_some() {
        return Some(format!(
            "{title} has moved itself to another cgroup, so it runs without what it was granted\n\
             Run the program that does the work, with --user in place of su or runuser."
        ));
    }
    let mut commands = processes.into_iter().take(MOST_PROCESSES).filter_map(command_line);
    let client = commands.find_map(|command| Client::of(&command))?.name;
    Some(format!(
        "{title} has called {client}, whose work runs elsewhere, without what was granted\n\
         Put `cpuherd run` right before {client} to see the line that works."
    ))
}

fn command_line(process: Pid) -> Option<Vec<String>> {
    let words =
        std::fs::read(format!("/proc/{process}/cmdline")).ok().filter(|it| !it.is_empty())?;
    Some(String::from_utf8_lossy(&words).split_terminator('\0').map(String::from).collect())
}
