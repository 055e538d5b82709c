//! Watches a folder with dnotify, which raises SIGIO.
//!
//! An inotify instance takes milliseconds to close, and root has only 128 of them for the whole
//! machine.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;

use nix::libc::{F_NOTIFY, c_ulong, fcntl};

pub const MODIFY: c_ulong = 0x2;
/// A file that is renamed into the folder counts.
pub const CREATE: c_ulong = 0x4;
pub const DELETE: c_ulong = 0x8;
pub const ATTRIB: c_ulong = 0x20;
const MULTISHOT: c_ulong = 0x8000_0000;

/// The signals come for as long as the file is open, and the caller must be holding them back.
#[expect(unsafe_code)]
pub fn watch(folder: &Path, events: c_ulong) -> Option<File> {
    let folder = File::open(folder).ok()?;
    // SAFETY: the descriptor is open, and `F_NOTIFY` takes no pointer.
    let result = unsafe { fcntl(folder.as_raw_fd(), F_NOTIFY, events | MULTISHOT) };
    (result == 0).then_some(folder)
}
