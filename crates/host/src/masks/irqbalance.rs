//! Asks irqbalance to keep off some CPUs, on the socket that its own `irqbalance-ui` uses.
//!
//! That needs no restart, of which systemd allows only five in ten seconds, and no edit of a file
//! that tuned and CRI-O also write.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use cpuherd_model::{CpuSet, Pid};
use cpuherd_node::Fault;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::{parse_mask, possible_cpus};
use crate::Root;

const FOLDER: &str = "/run/irqbalance";
/// It answers nothing while it rebalances.
const TIMEOUT: Duration = Duration::from_secs(2);
const LONGEST_ANSWER: u64 = 1 << 20;

/// One that was killed leaves its socket, so these may be gone.
pub(super) fn running(root: &Root) -> Vec<Pid> {
    let pid = |name: &String| name.strip_prefix("irqbalance")?.strip_suffix(".sock")?.parse().ok();
    root.list(FOLDER).unwrap_or_default().iter().filter_map(pid).map(Pid).collect()
}

/// One that has no socket: it was built without its UI, or could not bind one.
pub(crate) fn without_socket(root: &Root) -> Option<Pid> {
    let listening = running(root);
    let names = root.list("/proc").ok()?;
    let mut processes = names.iter().filter_map(|name| name.parse().ok()).map(Pid);
    processes.find(|pid| {
        !listening.contains(pid)
            && root.read_text(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "irqbalance")
    })
}

/// Its backlog is 1, so once it is stuck a blocking `connect` would wait for ever.
fn connect(socket: &Path) -> io::Result<UnixStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let end = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    net::connect(&end, &SocketAddrUnix::new(socket)?)?;
    let stream = UnixStream::from(end);
    stream.set_nonblocking(false)?;
    Ok(stream)
}

/// It takes one message for each connection. `None` if it no longer listens.
fn ask(root: &Root, pid: Pid, message: &str) -> Result<Option<String>, Fault> {
    let socket = root.shown(format!("{FOLDER}/irqbalance{pid}.sock"));
    let exchange = || -> io::Result<String> {
        let mut stream = connect(&socket)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.write_all(message.as_bytes())?;
        let mut answer = String::new();
        stream.take(LONGEST_ANSWER).read_to_string(&mut answer)?;
        Ok(answer)
    };
    match exchange() {
        Ok(answer) => Ok(Some(answer)),
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
        {
            Ok(None)
        }
        Err(error) => Err(Fault::new(format_args!(
            "irqbalance does not answer on {}: {error}",
            socket.display()
        ))
        .with_remedy("Restart it, or it may move interrupts back to isolated CPUs.")),
    }
}

pub(super) fn allowed(root: &Root, pid: Pid) -> Result<Option<CpuSet>, Fault> {
    let Some(answer) = ask(root, pid, "setup")? else { return Ok(None) };
    let banned = answer.rsplit_once("BANNED ").and_then(|(_, mask)| parse_mask(mask.trim()));
    Ok(Some(&possible_cpus(root)? - &banned.unwrap_or_default()))
}

/// With no CPUs, it goes back to the ban in its own settings.
pub(super) fn allow(root: &Root, pid: Pid, cpus: &CpuSet) -> Result<(), Fault> {
    let banned = &possible_cpus(root)? - cpus;
    let is_lifted = cpus.is_empty() || banned.is_empty();
    let list = if is_lifted { "NULL".to_owned() } else { banned.to_string() };
    // Before 1.9.0 it does not terminate the list, and parses on until it meets a space.
    ask(root, pid, &format!("settings cpus {list} ")).map(drop)
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn a_full_backlog_is_an_error_and_not_a_wait() {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("stuck.sock");
        assert_eq!(connect(&socket).unwrap_err().kind(), ErrorKind::NotFound);
        let listener = UnixListener::bind(&socket).unwrap();
        net::listen(&listener, 1).unwrap();
        let tries: Vec<_> =
            (0..4).map(|_| connect(&socket).map_err(|error| error.kind())).collect();
        assert!(tries[0].is_ok());
        assert_eq!(tries[3].as_ref().err(), Some(&ErrorKind::WouldBlock));
    }
}
