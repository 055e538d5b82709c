//! NRI's multiplexer, and the ttrpc messages inside it. No I/O.
//!
//! A frame is a channel, a length and a piece of that channel's byte stream. A message in the
//! stream is a length, a call's id, a type, flags and a body. Either may end anywhere in the other.

use std::mem;

use prost::bytes::{Buf, Bytes};

use super::Disconnect;

const FRAME_HEADER: usize = 8;
const MESSAGE_HEADER: usize = 10;
const LARGEST_BODY: usize = 4 << 20;
/// The runtime hangs up on a frame that outgrows its read buffer.
const LARGEST_SENT: usize = 4096;
const REQUEST: u8 = 1;
const RESPONSE: u8 = 2;

/// Named for the side that answers on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    Plugin = 1,
    Runtime = 2,
}

pub struct TtrpcMessage {
    pub channel: Channel,
    pub call: u32,
    pub body: Bytes,
}

/// Puts messages together from bytes, however they are cut.
#[derive(Default)]
pub struct FrameDecoder {
    frame_header: Vec<u8>,
    /// The frame being read, and how many of its bytes are to come.
    frame: Option<(Channel, usize)>,
    request: Vec<u8>,
    response: Vec<u8>,
}

impl FrameDecoder {
    pub fn is_between_messages(&self) -> bool {
        self.frame.is_none()
            && [&self.frame_header, &self.request, &self.response].into_iter().all(Vec::is_empty)
    }

    /// Takes bytes from `input` until it is empty or a message is whole.
    pub fn feed(&mut self, input: &mut &[u8]) -> Result<Option<TtrpcMessage>, Disconnect> {
        while !input.is_empty() {
            let Some((channel, left)) = self.frame else {
                let wanted = FRAME_HEADER - self.frame_header.len();
                shift(input, &mut self.frame_header, wanted);
                if self.frame_header.len() == FRAME_HEADER {
                    self.frame = frame(&self.frame_header)?;
                    self.frame_header.clear();
                }
                continue;
            };
            let (partial, kind) = match channel {
                Channel::Plugin => (&mut self.request, REQUEST),
                Channel::Runtime => (&mut self.response, RESPONSE),
            };
            let wanted = missing(partial, kind)?;
            partial.reserve_exact(wanted);
            let left = left - shift(input, partial, wanted.min(left));
            self.frame = (left > 0).then_some((channel, left));
            if missing(partial, kind)? == 0 {
                let mut header = Bytes::from(mem::take(partial));
                let body = header.split_off(MESSAGE_HEADER);
                return Ok(Some(TtrpcMessage { channel, call: (&header[4..]).get_u32(), body }));
            }
        }
        Ok(None)
    }
}

/// Moves at most `wanted` bytes, and says how many.
fn shift(input: &mut &[u8], to: &mut Vec<u8>, wanted: usize) -> usize {
    let count = wanted.min(input.len());
    to.extend_from_slice(&input[..count]);
    input.advance(count);
    count
}

/// The channel and length in a frame's header, unless the frame is empty.
fn frame(mut header: &[u8]) -> Result<Option<(Channel, usize)>, Disconnect> {
    let channel = match header.get_u32() {
        1 => Channel::Plugin,
        2 => Channel::Runtime,
        other => return Err(Disconnect::malformed(format_args!("there is no channel {other}"))),
    };
    match header.get_u32() as usize {
        length if length > MESSAGE_HEADER + LARGEST_BODY => Err(Disconnect::Oversized(length)),
        length => Ok((length > 0).then_some((channel, length))),
    }
}

/// How many bytes are known to be missing from the start of a message.
fn missing(partial: &[u8], kind: u8) -> Result<usize, Disconnect> {
    let Some(mut header) = partial.get(..MESSAGE_HEADER) else {
        return Ok(MESSAGE_HEADER - partial.len());
    };
    let (length, _call, found) = (header.get_u32() as usize, header.get_u32(), header.get_u8());
    if length > LARGEST_BODY {
        return Err(Disconnect::Oversized(length));
    }
    if found != kind {
        return Err(Disconnect::malformed(format_args!("its type is {found}, not {kind}")));
    }
    Ok(MESSAGE_HEADER + length - partial.len())
}

/// The frames that carry one of our messages.
pub fn encode(channel: Channel, call: u32, body: &[u8]) -> Result<Vec<Vec<u8>>, Disconnect> {
    if body.len() > LARGEST_BODY {
        return Err(Disconnect::Oversized(body.len()));
    }
    #[expect(clippy::cast_possible_truncation, reason = "nothing is over 4 MiB")]
    let length = |bytes: &[u8]| (bytes.len() as u32).to_be_bytes();
    let kind = if channel == Channel::Plugin { RESPONSE } else { REQUEST };
    let message = [&length(body)[..], &call.to_be_bytes(), &[kind, 0], body].concat();
    let framed = |piece| [&(channel as u32).to_be_bytes()[..], &length(piece), piece].concat();
    Ok(message.chunks(LARGEST_SENT).map(framed).collect())
}
