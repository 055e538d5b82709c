//! The statuses with which `run` exits when its command did not run.

use crate::options::Status;

/// cpuherd failed or refused. The next two are `env`'s.
pub const FAILED: Status = Status(125);
pub const CANNOT_EXECUTE: Status = Status(126);
pub const NOT_FOUND: Status = Status(127);
