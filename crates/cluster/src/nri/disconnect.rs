//! Why a connection ended, and what the operator can do about it.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

const TURN_ON: &str = "turn NRI on and restart the runtime: for containerd, set `disable = false` \
    under `[plugins.\"io.containerd.nri.v1.nri\"]` in its config.toml (1.7 needs this, and it is \
    the default in 2.x); for CRI-O, set `enable_nri = true` under `[crio.nri]`";
const ALLOW_TIME: &str = "give cpuherd more CPU time, or raise `plugin_request_timeout` in \
    containerd's NRI settings (`nri_plugin_request_timeout` in CRI-O's)";

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Disconnect {
    #[error("the container runtime has no NRI socket at {}", socket.display())]
    NoSocket { socket: PathBuf },
    #[error("nothing listens on the NRI socket {}", socket.display())]
    NotListening { socket: PathBuf },
    #[error("cannot connect to the NRI socket {}: {cause}", socket.display())]
    CannotConnect { socket: PathBuf, cause: String },
    #[error("the container runtime refused the plugin: {0}")]
    Refused(String),
    #[error("the container runtime closed the NRI connection")]
    Closed,
    #[error("the container runtime hung up before the reply to {method}")]
    Abandoned { method: String },
    #[error("the container runtime did not synchronize the plugin")]
    Silent,
    #[error("the reply to {method} missed the container runtime's time-out of {limit:.1?}")]
    Late { method: String, limit: Duration },
    #[error("an NRI message was cut off")]
    CutOff,
    #[error("an NRI message of {0} bytes is over the limit of 4 MiB")]
    Oversized(usize),
    #[error("an NRI message is malformed: {0}")]
    Malformed(String),
    #[error("the NRI connection failed: {0}")]
    Broken(io::ErrorKind),
}

impl Disconnect {
    pub(super) fn connecting(socket: &Path, error: &io::Error) -> Self {
        let socket = socket.to_owned();
        match error.kind() {
            io::ErrorKind::NotFound => Self::NoSocket { socket },
            io::ErrorKind::ConnectionRefused => Self::NotListening { socket },
            _ => Self::CannotConnect { socket, cause: error.to_string() },
        }
    }

    pub(super) fn malformed(what: impl std::fmt::Display) -> Self {
        Self::Malformed(what.to_string())
    }

    pub fn remedy(&self) -> String {
        match self {
            Self::NoSocket { .. } => TURN_ON.into(),
            Self::NotListening { .. } => format!("start the runtime; if it is running, {TURN_ON}"),
            Self::CannotConnect { .. } => {
                "run cpuherd as root, with the socket's folder mounted from the host".into()
            }
            Self::Late { .. } => ALLOW_TIME.into(),
            Self::Abandoned { .. } => format!("unless the runtime was restarting, {ALLOW_TIME}"),
            Self::Closed | Self::CutOff | Self::Broken(_) => {
                "unless the runtime was restarting, see its log".into()
            }
            Self::Refused(_) | Self::Silent => "see the runtime's log".into(),
            Self::Oversized(_) | Self::Malformed(_) => {
                "check that the socket is the NRI socket of containerd or CRI-O".into()
            }
        }
    }
}

impl From<io::Error> for Disconnect {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => Self::Closed,
            kind => Self::Broken(kind),
        }
    }
}
