//! The daemon's socket: one line of JSON each way, for root only.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use cpuherd_host::Blocker;
use cpuherd_model::Pid;
use cpuherd_node::{Failure, Fault, Reply, Request};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt::socket_peercred;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::wait::Wait;

/// The daemon serves one request at a time, and systemd may keep it waiting.
const CLIENT_TIMEOUT: Duration = Duration::from_mins(5);
/// A client that has connected has its request ready, and the node waits while it is read.
const DAEMON_TIMEOUT: Duration = Duration::from_secs(5);
const LARGEST_MESSAGE: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
struct Call<R> {
    /// As the client sees it. If the daemon sees another, they are in different PID namespaces.
    pid: u32,
    request: R,
}

fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)
}

fn receive<T: DeserializeOwned>(stream: &UnixStream) -> io::Result<T> {
    let mut line = Vec::new();
    BufReader::new(stream.take(LARGEST_MESSAGE)).read_until(b'\n', &mut line)?;
    Ok(serde_json::from_slice(&line)?)
}

pub fn is_hang_up(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe
    )
}

fn has_hung_up(stream: &UnixStream) -> bool {
    poll(&mut [PollFd::new(stream, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1)
}

pub fn call(stream: &UnixStream, request: &Request) -> io::Result<Reply> {
    stream.set_read_timeout(Some(CLIENT_TIMEOUT))?;
    send(stream, &Call { pid: std::process::id(), request })?;
    let (mut wait, start) = (Wait::new(), Instant::now());
    let interval = Timespec::try_from(Blocker::INTERVAL).map_err(io::Error::other)?;
    while poll(&mut [PollFd::new(stream, PollFlags::IN)], Some(&interval)) != Ok(1) {
        if start.elapsed() > CLIENT_TIMEOUT {
            return Err(ErrorKind::TimedOut.into());
        }
        let daemon = socket_peercred(stream).map(|peer| Pid(peer.pid.as_raw_pid().cast_unsigned()));
        wait.on(daemon.map(Blocker::new).unwrap_or_default(), "the node's daemon");
    }
    drop(wait);
    receive(stream)
}

/// Reads one request and sends what `serve` makes of it.
pub fn answer(stream: &UnixStream, serve: impl FnOnce(Request) -> Reply) -> io::Result<()> {
    let refusal = |cause: &str, remedy: &str| Reply {
        result: Err(Failure::Invalid(Fault::new(cause).with_remedy(remedy))),
        events: Vec::new(),
    };
    stream.set_read_timeout(Some(DAEMON_TIMEOUT))?;
    stream.set_write_timeout(Some(DAEMON_TIMEOUT))?;
    let peer = socket_peercred(stream)?;
    if !peer.uid.is_root() {
        return send(stream, &refusal("only root may command the daemon", "Run it with sudo."));
    }
    let reply = match receive::<Call<Request>>(stream) {
        Ok(Call { pid, request: Request::Admit(_) })
            if pid.cast_signed() != peer.pid.as_raw_pid() =>
        {
            refusal("the daemon is in another PID namespace", "Start workloads from the daemon's.")
        }
        // Its client was killed or gave up, and the processes that it names may be gone.
        Ok(_) if has_hung_up(stream) => return Ok(()),
        Ok(call) => serve(call.request),
        Err(error) if error.kind() == ErrorKind::InvalidData => refusal(
            "the daemon is of another release, and does not understand this request",
            "Restart it: running workloads stay where they are.",
        ),
        Err(error) => return Err(error),
    };
    send(stream, &reply)
}

#[cfg(test)]
mod tests {
    use cpuherd_fixtures::releases::Release;
    use serde_json::{Value, json};

    use super::*;

    /// An upgrade restarts the daemon, but not the `run` of a workload.
    #[test]
    fn each_releases_calls_and_replies_are_understood_and_written_alike() {
        let again = |exchange: &Value| {
            let call = Call::<Request>::deserialize(&exchange["call"]).unwrap();
            json!({"call": call, "reply": Reply::deserialize(&exchange["reply"]).unwrap()})
        };
        for release in Release::all() {
            let now = release.json("socket.json").as_array().unwrap().iter().map(again).collect();
            release.assert_values_kept("socket.json", &now);
        }
    }
}
