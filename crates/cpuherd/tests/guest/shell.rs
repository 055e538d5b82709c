//! Running commands, reading files and waiting, with failures that show what happened.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// Generous, since the guest is emulated and its host may be busy.
const TIMEOUT: Duration = Duration::from_mins(2);

#[derive(Debug)]
pub struct Done {
    /// `None` if a signal ended it.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn finish(command: &mut Command) -> Done {
    let output = command.stdin(Stdio::null()).output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end().to_owned();
    Done {
        status: output.status.code(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

/// Runs a Bash script, which stops at its first failure.
pub fn try_sh(script: &str) -> Done {
    finish(Command::new("bash").args(["-ec", script]))
}

/// Runs a Bash script that must succeed, and returns its output.
#[track_caller]
pub fn sh(script: &str) -> String {
    let done = try_sh(script);
    assert_eq!(done.status, Some(0), "{script}\n{}\n{}", done.stdout, done.stderr);
    done.stdout
}

#[track_caller]
pub fn read(path: impl AsRef<Path>) -> String {
    let path = path.as_ref();
    match std::fs::read_to_string(path) {
        Ok(text) => text.trim_end().to_owned(),
        Err(error) => panic!("cannot read {}: {error}", path.display()),
    }
}

#[track_caller]
pub fn write(path: impl AsRef<Path>, text: &str) {
    let path = path.as_ref();
    if let Err(error) = std::fs::write(path, text) {
        panic!("cannot write {text:?} to {}: {error}", path.display());
    }
}

/// Waits until `holds`, and returns how long that took.
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) -> Duration {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < TIMEOUT, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
    start.elapsed()
}
