//! Whole messages over the runtime's socket, and the limits on waiting for them.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use super::Disconnect;
use super::framing::{self, Channel, FrameDecoder, TtrpcMessage};

/// What runtimes allow for a call unless they are told otherwise.
const USUAL_TIMEOUT: Duration = Duration::from_secs(2);
/// The runtime hangs up when 256 frames wait unread, and gives no sign as it nears that.
const BURST: usize = 128;
const PAUSE_BETWEEN_BURSTS: Duration = Duration::from_millis(20);

pub struct Link {
    socket: BufReader<UnixStream>,
    decoder: FrameDecoder,
    /// The runtime's limit on a call. A message that stalls for this long has been given up.
    pub timeout: Duration,
}

impl Link {
    pub fn connect(path: &Path) -> Result<Self, Disconnect> {
        let socket =
            UnixStream::connect(path).map_err(|error| Disconnect::connecting(path, &error))?;
        Ok(Self {
            socket: BufReader::with_capacity(64 << 10, socket),
            decoder: FrameDecoder::default(),
            timeout: USUAL_TIMEOUT,
        })
    }

    /// The next message, which must begin by `deadline`, and the time when it began.
    pub fn receive(
        &mut self,
        deadline: Option<Instant>,
    ) -> Result<(TtrpcMessage, Instant), Disconnect> {
        let mut began = None;
        loop {
            let is_between = self.decoder.is_between_messages();
            let or_cut_off = |why| if is_between { why } else { Disconnect::CutOff };
            let wait = if is_between {
                deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
            } else {
                Some(self.timeout)
            };
            if wait == Some(Duration::ZERO) {
                return Err(Disconnect::Silent);
            }
            self.socket.get_ref().set_read_timeout(wait)?;
            let mut input = match self.socket.fill_buf() {
                Ok([]) => return Err(or_cut_off(Disconnect::Closed)),
                Ok(input) => input,
                Err(error) => match error.kind() {
                    ErrorKind::Interrupted => continue,
                    ErrorKind::WouldBlock => return Err(or_cut_off(Disconnect::Silent)),
                    _ => return Err(or_cut_off(error.into())),
                },
            };
            let began = *began.get_or_insert_with(Instant::now);
            let offered = input.len();
            let message = self.decoder.feed(&mut input)?;
            let taken = offered - input.len();
            self.socket.consume(taken);
            if let Some(message) = message {
                return Ok((message, began));
            }
        }
    }

    pub fn send(&mut self, channel: Channel, call: u32, body: &[u8]) -> Result<(), Disconnect> {
        let socket = self.socket.get_mut();
        socket.set_write_timeout(Some(self.timeout))?;
        for (index, burst) in framing::encode(channel, call, body)?.chunks(BURST).enumerate() {
            if index > 0 {
                thread::sleep(PAUSE_BETWEEN_BURSTS);
            }
            socket.write_all(&burst.concat())?;
        }
        Ok(())
    }
}
