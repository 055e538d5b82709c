//! Errors as data: what failed, on which file, with which errno, and what the operator can do.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use cpuherd_model::OneLine;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    pub cause: Cause,
    pub remedy: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Syscall(Box<Syscall>),
    /// The kernel had no part in it.
    Other(String),
}

/// A system call that failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Syscall {
    /// It follows "cannot" in the message, as `read` or `write` do.
    pub action: String,
    pub path: PathBuf,
    /// What was to be written.
    pub value: Option<String>,
    errno: i32,
}

impl Fault {
    pub fn new(cause: impl fmt::Display) -> Self {
        Self { cause: Cause::Other(cause.to_string()), remedy: None }
    }

    pub fn io(action: &str, path: impl AsRef<Path>, error: &io::Error) -> Self {
        Self::of_syscall(action, path.as_ref(), None, error)
    }

    pub fn write(path: impl AsRef<Path>, value: impl fmt::Display, error: &io::Error) -> Self {
        Self::of_syscall("write", path.as_ref(), Some(value.to_string()), error)
    }

    fn of_syscall(action: &str, path: &Path, value: Option<String>, error: &io::Error) -> Self {
        let Some(errno) = error.raw_os_error() else {
            return Self::new(format_args!("cannot {action} {}: {error}", OneLine(path.display())));
        };
        // JSON, which the daemon answers in, cannot hold a path that is not UTF-8.
        let path = path.to_string_lossy().into_owned().into();
        let syscall = Syscall { action: action.to_owned(), path, value, errno };
        Self { cause: Cause::Syscall(Box::new(syscall)), remedy: None }
    }

    pub fn with_remedy(self, remedy: impl fmt::Display) -> Self {
        Self { remedy: Some(remedy.to_string()), ..self }
    }

    pub fn errno(&self) -> Option<Errno> {
        match &self.cause {
            Cause::Syscall(syscall) => Some(Errno::from_raw_os_error(syscall.errno)),
            Cause::Other(_) => None,
        }
    }

    /// Whether the same call may succeed later. An IRQ gives `ENOSPC` while its new CPUs have no
    /// free vector, and `EBUSY` while an earlier move is pending.
    pub fn is_transient(&self) -> bool {
        matches!(
            self.errno(),
            Some(Errno::AGAIN | Errno::BUSY | Errno::INTR | Errno::NOMEM | Errno::NOSPC)
        )
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Syscall { action, path, value, errno } = match self {
            Self::Syscall(syscall) => &**syscall,
            Self::Other(cause) => return f.write_str(cause),
        };
        let (path, error) = (OneLine(path.display()), io::Error::from_raw_os_error(*errno));
        match value {
            Some(value) => write!(f, "cannot {action} {value:?} to {path}: {error}"),
            None => write!(f, "cannot {action} {path}: {error}"),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.cause.fmt(f)?;
        self.remedy.iter().try_for_each(|remedy| write!(f, "\n{remedy}"))
    }
}

impl std::error::Error for Fault {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errno_and_message_survive_the_daemons_socket() {
        let fault = Fault::write("/proc/irq/9/smp_affinity", "f", &Errno::NOSPC.into());
        let fault: Fault = serde_json::from_value(serde_json::json!(fault)).unwrap();
        assert!(fault.is_transient());
        let start = "cannot write \"f\" to /proc/irq/9/smp_affinity: No space left";
        assert!(fault.to_string().starts_with(start), "{fault}");
        assert!(!Fault::write("/proc/irq/0/smp_affinity", "f", &Errno::IO.into()).is_transient());
    }
}
