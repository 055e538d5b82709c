//! The thread on which all asynchronous work runs.

use std::error::Error;
use std::{io, thread};

use tokio::runtime::{Builder, Handle};

/// It lasts as long as the process.
#[derive(Clone, Debug)]
pub struct Network(pub(crate) Handle);

impl Network {
    pub fn start() -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let run = move || runtime.block_on(std::future::pending::<()>());
        thread::Builder::new().name("network".into()).spawn(run)?;
        Ok(Self(handle))
    }
}

/// The layers of a network library each wrap an error, and only the innermost tells what happened.
pub(crate) fn root_cause(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    causes.last().unwrap_or(error).to_string()
}
