//! D-Bus messages over systemd's private socket, one call at a time.
//!
//! zbus encodes and decodes, but its `Connection` cannot be used here: on this socket systemd signs
//! each message with its well-known name, which zbus rejects as a sender.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Instant;

use serde::Serialize;
use serde::de::DeserializeOwned;
use zbus::wire::NATIVE_ENDIAN;
use zbus::wire::serialized::{Context, Data};
use zbus::{DynamicType, Type, Variant};

/// Byte order, kind, flags, version, the body's length, the serial, and the fields.
type BusHeader<'a> = (u8, u8, u8, u8, u32, u32, Vec<(u8, Variant<'a>)>);
/// The same up to the fields, and then their length.
type Lengths = (u8, u8, u8, u8, u32, u32, u32);

/// The codes of the header fields that matter here.
mod field {
    pub const MEMBER: u8 = 3;
    pub const ERROR_NAME: u8 = 4;
    pub const REPLY_SERIAL: u8 = 5;
}

/// A connection whose authentication has been sent, and whose answer has not been read.
#[derive(Debug)]
pub(crate) struct Handshake(UnixStream);

#[derive(Debug)]
pub(super) struct BusConnection {
    stream: BufReader<UnixStream>,
}

#[derive(Debug, Default)]
pub(crate) struct BusMessage {
    /// A signal's name.
    pub(super) member: Option<String>,
    pub(super) error_name: Option<String>,
    /// The serial of the call that this answers.
    pub(super) answers: Option<u32>,
    body: Vec<u8>,
}

/// Both ends are on one machine, and a header and a body each start on an aligned byte.
fn context() -> Context {
    Context::new(NATIVE_ENDIAN, 0)
}

impl BusMessage {
    pub fn body<T: DeserializeOwned + Type>(&self) -> io::Result<T> {
        Ok(Data::new(&self.body[..], context()).deserialize().map_err(io::Error::other)?.0)
    }
}

impl Handshake {
    pub(super) fn start(socket: &Path) -> io::Result<Self> {
        let mut stream = UnixStream::connect(socket)?;
        // With no identity named, systemd takes the socket's own.
        stream.write_all(b"\0AUTH EXTERNAL\r\nDATA\r\nBEGIN\r\n")?;
        Ok(Self(stream))
    }

    pub(super) fn finish(self, deadline: Instant) -> io::Result<BusConnection> {
        let mut connection = BusConnection { stream: BufReader::new(self.0) };
        connection.wait_until(deadline)?;
        for line in connection.stream.by_ref().lines() {
            match line? {
                line if line.starts_with("OK ") => return Ok(connection),
                line if line.starts_with("DATA") => {}
                line => return Err(io::Error::other(format!("it answered {line:?}"))),
            }
        }
        Err(io::ErrorKind::UnexpectedEof.into())
    }
}

impl BusConnection {
    fn wait_until(&self, deadline: Instant) -> io::Result<()> {
        let left = deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
        self.stream.get_ref().set_read_timeout(Some(left.ok_or(io::ErrorKind::TimedOut)?))
    }

    /// Calls a method with a tuple of arguments, and returns the call's serial.
    pub fn send(
        &self,
        path: &str,
        interface: &str,
        method: &str,
        arguments: &(impl Serialize + DynamicType),
    ) -> io::Result<u32> {
        let call = zbus::Message::method_call(path, method).interface(interface).build(arguments);
        let call = call.map_err(io::Error::other)?;
        self.stream.get_ref().write_all(call.data())?;
        Ok(call.primary_header().serial_num().get())
    }

    pub fn receive(&mut self, deadline: Instant) -> io::Result<BusMessage> {
        self.wait_until(deadline)?;
        decode(&mut self.stream).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
            _ => error,
        })
    }
}

fn decode(stream: &mut impl Read) -> io::Result<BusMessage> {
    let mut header = vec![0; 16];
    stream.read_exact(&mut header)?;
    let ((.., body_length, _, fields_length), _): (Lengths, _) =
        Data::new(&header[..], context()).deserialize().map_err(io::Error::other)?;
    header.resize((16 + fields_length as usize).next_multiple_of(8), 0);
    stream.read_exact(&mut header[16..])?;
    let mut message = BusMessage { body: vec![0; body_length as usize], ..BusMessage::default() };
    stream.read_exact(&mut message.body)?;

    let header = Data::new(header, context());
    let ((.., fields), _): (BusHeader<'_>, _) = header.deserialize().map_err(io::Error::other)?;
    for field in fields {
        match field {
            (field::MEMBER, Variant::Str(name)) => message.member = Some(name.to_string()),
            (field::ERROR_NAME, Variant::Str(name)) => message.error_name = Some(name.to_string()),
            (field::REPLY_SERIAL, Variant::U32(serial)) => message.answers = Some(serial),
            _ => {}
        }
    }
    Ok(message)
}
