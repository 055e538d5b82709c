//! A blocking D-Bus client for systemd.
//!
//! It uses systemd's private socket, as `systemctl` does for root, so it works before the system
//! bus has started and while that restarts.

mod service;
mod units;

use std::future::poll_fn;
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::time::Duration;

use cpuherd_node::Fault;
use futures_core::Stream;
use serde::Serialize;
use zbus::message::Type;
use zbus::{Connection, DynamicType, MatchRule, Message, MessageStream, OwnedObjectPath};

pub use self::service::{Service, ServiceState};
use crate::Root;

const SOCKET: &str = "/run/systemd/private";
const PATH: &str = "/org/freedesktop/systemd1";
const MANAGER: &str = "org.freedesktop.systemd1.Manager";
/// systemd answers nothing while it reloads, which on a crowded node takes many seconds.
const PATIENCE: Duration = Duration::from_secs(25);
/// Every job of the machine is announced, and waits in this queue until a call has returned.
const QUEUED_SIGNALS: usize = 16_384;

#[derive(Debug)]
pub(crate) struct Systemd(Connection);

#[derive(Debug, thiserror::Error)]
pub(crate) enum SystemdError {
    #[error("{message}")]
    Refused { name: String, message: String },
    #[error("its job ended as {0:?}")]
    Job(String),
    #[error("no answer on {SOCKET}: {0}")]
    Connection(String),
}

impl SystemdError {
    /// `name` is the last part of a D-Bus error name, such as `NoSuchUnit`.
    pub fn is(&self, name: &str) -> bool {
        matches!(self, Self::Refused { name: full, .. } if full.rsplit('.').next() == Some(name))
    }

    pub fn to_fault(&self, verb: &str, unit: &str) -> Fault {
        Fault::new(format_args!("systemd did not {verb} {unit}: {self}")).with_remedy(match self {
            Self::Connection(_) => "Check that `systemctl is-system-running` answers.".to_owned(),
            _ => format!("`journalctl -u {unit}` may say why."),
        })
    }
}

impl From<zbus::Error> for SystemdError {
    fn from(error: zbus::Error) -> Self {
        match error {
            zbus::Error::MethodError(name, message, _) => Self::Refused {
                name: name.to_string(),
                message: message.unwrap_or_else(|| name.to_string()),
            },
            zbus::Error::FDO(error) => {
                Self::Refused { name: String::new(), message: error.to_string() }
            }
            error => Self::Connection(error.to_string()),
        }
    }
}

impl Systemd {
    pub fn connect(root: &Root) -> Result<Self, SystemdError> {
        let stream = UnixStream::connect(root.shown(SOCKET))
            .map_err(|error| SystemdError::Connection(error.to_string()))?;
        within_time(async {
            Ok(Self(zbus::connection::Builder::unix_stream(stream).p2p().build().await?))
        })
    }

    /// Calls a method of the manager.
    pub fn call(
        &self,
        method: &str,
        body: &(impl Serialize + DynamicType),
    ) -> Result<Message, SystemdError> {
        within_time(async { Ok(self.send(method, body).await?) })
    }

    /// Calls a method of the manager that queues a job, and waits until the job is done.
    pub fn run_job(
        &self,
        method: &str,
        body: &(impl Serialize + DynamicType),
    ) -> Result<(), SystemdError> {
        within_time(async {
            let rule = MatchRule::builder()
                .msg_type(Type::Signal)
                .interface(MANAGER)
                .member("JobRemoved")
                .build()?;
            let mut signals =
                MessageStream::for_match_rule(rule, &self.0, QUEUED_SIGNALS.try_into().ok())
                    .await?;
            let job: OwnedObjectPath = self.send(method, body).await?.body().deserialize()?;
            while let Some(signal) =
                poll_fn(|context| Pin::new(&mut signals).poll_next(context)).await
            {
                let (_, removed, _, result): (u32, OwnedObjectPath, String, String) =
                    signal?.body().deserialize()?;
                if removed == job {
                    return if result == "done" { Ok(()) } else { Err(SystemdError::Job(result)) };
                }
            }
            Err(SystemdError::Connection("it hung up".to_owned()))
        })
    }

    async fn send(
        &self,
        method: &str,
        body: &(impl Serialize + DynamicType),
    ) -> zbus::Result<Message> {
        self.0.call_method(None::<&str>, PATH, Some(MANAGER), method, body).await
    }
}

fn within_time<T>(work: impl Future<Output = Result<T, SystemdError>>) -> Result<T, SystemdError> {
    let silent = |cause: &dyn std::fmt::Display| SystemdError::Connection(cause.to_string());
    zbus::block_on(async {
        let runtime = zruntime::SharedRuntime::current().map_err(|error| silent(&error))?;
        runtime.timeout(PATIENCE, work).await.map_err(|error| silent(&error))?
    })
}
