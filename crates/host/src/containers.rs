//! Asks Docker and podman about a container, through their own commands.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use cpuherd_model::{OneLine, Pid};
use cpuherd_node::Fault;
use serde::Deserialize;

use crate::signals;

const TIMEOUT: Duration = Duration::from_secs(20);
/// Each with what shows that it has been used in this boot. Asking podman would set up its storage.
const ENGINES: [(&str, &str); 2] = [("docker", "/run/docker"), ("podman", "/run/libpod")];

#[derive(Clone, Debug)]
pub struct EngineContainer {
    /// With its engine's, as in `docker:web`.
    pub name: String,
    pub id: String,
    /// `None` unless it is running.
    pub process: Option<Pid>,
    /// The engine removes this along with it.
    pub folder: PathBuf,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Inspection {
    id: String,
    name: String,
    state: InspectedState,
    hostname_path: PathBuf,
    /// Only podman has it.
    static_dir: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct InspectedState {
    pid: u32,
}

/// `name` is a name or an id, which `docker:` or `podman:` may precede. `None` if there is none.
pub fn find_container(name: &str) -> Result<Option<EngineContainer>, Fault> {
    let (only, name) =
        name.split_once(':').map_or((None, name), |(engine, name)| (Some(engine), name));
    let mut found = Vec::new();
    for (engine, sign) in ENGINES {
        if only.is_none_or(|only| only == engine) && Path::new(sign).exists() {
            found.extend(inspect(engine, name)?);
        }
    }
    // `docker` may be podman under that name.
    found.dedup_by(|one, other| one.id == other.id);
    match &found[..] {
        [one, other] => {
            Err(Fault::new(format_args!("both Docker and podman have a container {name}"))
                .with_remedy(format_args!("Write {} or {}.", one.name, other.name)))
        }
        _ => Ok(found.pop()),
    }
}

fn inspect(engine: &str, name: &str) -> Result<Option<EngineContainer>, Fault> {
    let mut command = Command::new(engine);
    command.args(["container", "inspect", "--", name]);
    let command = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let Ok(child) = command.spawn() else { return Ok(None) };
    let (pid, (sender, answered)) = (Pid(child.id()), mpsc::channel());
    // `pin` goes on to fork, so the thread must have ended.
    let answer = std::thread::scope(|scope| {
        scope.spawn(move || sender.send(child.wait_with_output()));
        answered.recv_timeout(TIMEOUT).inspect_err(|_| signals::send(pid, nix::libc::SIGKILL))
    });
    let unusable = |why: &dyn std::fmt::Display| {
        Fault::new(format_args!("`{engine} container inspect` {why}"))
            .with_remedy(format_args!("Check that `{engine} ps` works."))
    };
    let answer =
        answer.map_err(|_| unusable(&format_args!("did not answer within {TIMEOUT:?}")))?;
    let Some(answer) = answer.ok().filter(|answer| answer.status.success()) else {
        return Ok(None);
    };
    let [found]: [Inspection; 1] = serde_json::from_slice(&answer.stdout)
        .map_err(|error| unusable(&format_args!("gave an answer that cannot be read: {error}")))?;
    Ok(Some(EngineContainer {
        name: format!("{engine}:{}", OneLine(found.name.trim_start_matches('/'))),
        process: Some(Pid(found.state.pid)).filter(|pid| pid.0 != 0),
        // The host name is in the folder of the container whose network it shares.
        folder: (found.static_dir)
            .unwrap_or_else(|| found.hostname_path.with_file_name("").with_file_name(&found.id)),
        id: found.id,
    }))
}
