//! The daemon's socket: one line of JSON each way, for root only.
//!
//! The messages are internal types. When they change, so does the name in `StateDir::socket`.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use anyhow::Context;
use cpuherd_host::{Blocker, StateDir};
use cpuherd_model::Pid;
use cpuherd_node::{Failure, Fault, Reply, Request};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::Mode;
use rustix::net::sockopt::socket_peercred;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The daemon serves one request at a time, and systemd may keep it waiting.
const CLIENT_TIMEOUT: Duration = Duration::from_mins(5);
/// A client that has connected has its request ready, and the node waits while it is read.
const DAEMON_TIMEOUT: Duration = Duration::from_secs(5);
const LARGEST_MESSAGE: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
struct Envelope<R> {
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

/// `waiting` is called from time to time while the daemon has not answered.
pub fn call(
    stream: &UnixStream,
    request: &Request,
    mut waiting: impl FnMut(Blocker),
) -> io::Result<Reply> {
    stream.set_read_timeout(Some(CLIENT_TIMEOUT))?;
    send(stream, &Envelope { pid: std::process::id(), request })?;
    let start = Instant::now();
    let interval = Timespec::try_from(Blocker::INTERVAL).map_err(io::Error::other)?;
    while poll(&mut [PollFd::new(stream, PollFlags::IN)], Some(&interval)) != Ok(1) {
        if start.elapsed() > CLIENT_TIMEOUT {
            return Err(ErrorKind::TimedOut.into());
        }
        let daemon = socket_peercred(stream).map(|peer| Pid(peer.pid.as_raw_pid().cast_unsigned()));
        waiting(daemon.map(Blocker::new).unwrap_or_default());
    }
    receive(stream)
}

/// The caller holds the node's lock, and has found no daemon.
pub(crate) fn listen(state: &StateDir) -> anyhow::Result<UnixListener> {
    state.create()?;
    // Nobody answers on them, so they were left by daemons that were killed.
    state.sockets().for_each(|stale| drop(std::fs::remove_file(stale)));
    let (path, umask) = (state.socket(), rustix::process::umask(Mode::from_raw_mode(0o177)));
    let listener = UnixListener::bind(&path);
    rustix::process::umask(umask);
    let listener = listener.with_context(|| format!("cannot listen on {}", path.display()))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Reads one request and sends what `serve` makes of it.
pub(crate) fn answer(stream: &UnixStream, serve: impl FnOnce(Request) -> Reply) -> io::Result<()> {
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
    let reply = match receive::<Envelope<Request>>(stream) {
        Ok(Envelope { pid, request: Request::Admit(_) })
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
