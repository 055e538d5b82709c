//! Cuts a log at the ends of lines, into pieces that stay in the cache.

use std::io::{self, Read};

use memchr::memrchr;

/// The most bytes in a piece. A longer line is read as several.
pub const BUFFER: usize = 256 << 10;

pub struct Pieces<R> {
    source: R,
    /// The start of a line that the last piece had no room for.
    rest: Vec<u8>,
    has_ended: bool,
}

impl<R: Read> Pieces<R> {
    pub fn new(source: R) -> Self {
        Self { source, rest: Vec::new(), has_ended: false }
    }

    pub fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        if self.has_ended {
            return Ok(None);
        }
        let mut piece = Vec::with_capacity(BUFFER);
        piece.append(&mut self.rest);
        let room = BUFFER - piece.len();
        self.has_ended = self.source.by_ref().take(room as u64).read_to_end(&mut piece)? < room;
        if let Some(end) = memrchr(b'\n', &piece).filter(|_| !self.has_ended) {
            self.rest.extend(piece.drain(end + 1..));
        }
        Ok(Some(piece))
    }
}
