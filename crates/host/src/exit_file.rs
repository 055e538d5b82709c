//! How a detached workload ended, kept beside its log.
//!
//! The first line is the workload's ticket, and the second its exit status. Its `run` holds a lock
//! on the file until the CPUs are back, so whoever waits for that needs no polling.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;

use cpuherd_engine::Ticket;
use cpuherd_node::Fault;

use crate::StateDir;
use crate::cgroup::make_folder;

#[derive(Debug)]
pub struct ExitFile(File);

impl StateDir {
    /// Everyone may look in the folder, whatever the umask.
    pub fn create_logs(&self) -> Result<(), Fault> {
        let logs = self.logs();
        logs.parent().into_iter().chain([&*logs]).try_for_each(|folder| make_folder(folder, 0o755))
    }

    pub fn log_file(&self, workload: &str) -> PathBuf {
        self.logs().join(format!("{workload}.log"))
    }

    fn exit_file(&self, workload: &str) -> PathBuf {
        self.logs().join(format!("{workload}.exit"))
    }
}

impl ExitFile {
    /// Replaces that of an earlier workload with the same name.
    pub fn create(state: &StateDir, workload: &str, ticket: Ticket) -> Result<Self, Fault> {
        state.create_logs()?;
        let path = state.exit_file(workload);
        let create = || {
            let _ = fs::remove_file(&path);
            // Nobody else may open it until it is locked.
            let mut file = File::options().create_new(true).append(true).mode(0o600).open(&path)?;
            file.lock()?;
            writeln!(file, "{}", ticket.0)?;
            file.set_permissions(Permissions::from_mode(0o644))?;
            Ok(Self(file))
        };
        create().map_err(|error: io::Error| Fault::io("create", &path, &error))
    }

    /// An earlier workload's status must not pass for that of one that is not detached.
    pub fn remove(state: &StateDir, workload: &str) {
        let _ = fs::remove_file(state.exit_file(workload));
    }

    pub fn record(&self, status: u8) -> io::Result<()> {
        (&self.0).write_all(format!("{status}\n").as_bytes())
    }

    pub fn open(state: &StateDir, workload: &str) -> Result<Option<Self>, Fault> {
        let path = state.exit_file(workload);
        match File::open(&path) {
            Ok(file) => Ok(Some(Self(file))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(Fault::io("read", &path, &error)),
        }
    }

    fn line<T: std::str::FromStr>(&self, index: usize) -> Option<T> {
        let (mut file, mut text) = (&self.0, String::new());
        file.rewind().and_then(|()| file.read_to_string(&mut text)).ok()?;
        text.lines().nth(index)?.parse().ok()
    }

    pub fn ticket(&self) -> Option<Ticket> {
        self.line(0).map(Ticket)
    }

    /// Waits until its `run` has ended. There is no status if that was killed.
    pub fn wait(&self) -> io::Result<Option<u8>> {
        self.0.lock_shared()?;
        Ok(self.line(1))
    }
}
