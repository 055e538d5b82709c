//! The whole terminal, borrowed for a live view and given back however that ends.
//!
//! Signals arrive as events, so that the terminal is given back before one takes effect. Text is
//! made printable like any other; the only escape sequences are those written here.

use std::fmt::Write as _;
use std::io::{self, Write};
use std::time::Instant;

use nix::libc::{SIGCHLD, SIGCONT, SIGURG, SIGWINCH};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex, Termios};

use crate::output::printable;
use cpuherd_host::signals::{self, Signals};

/// The alternate screen, with no cursor, and with long lines cut and not wrapped.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[m\x1b[?7h\x1b[?25h\x1b[?1049l";

pub struct Screen {
    signals: Signals,
    /// `None` if standard input is not a terminal, and so gives no keys.
    saved: Option<Termios>,
    has_colour: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScreenSize {
    pub columns: usize,
    pub rows: usize,
}

/// Nothing is told by style alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    Plain,
    Bold,
    Faint,
    Warning,
    Alarm,
    /// One of a few colours that only tell neighbours apart.
    Hue(u32),
}

#[derive(Clone, Debug)]
pub struct ScreenLine {
    pub text: String,
    pub style: fn(char) -> Style,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ScreenEvent {
    TimeUp,
    Redraw,
    /// What was typed. It is empty when the terminal has gone.
    Keys(Vec<u8>),
    /// To be suffered, once the screen has been dropped.
    Signal(i32),
}

impl ScreenSize {
    /// What a terminal is taken to be if it does not say.
    pub const USUAL: Self = Self { columns: 80, rows: 24 };

    pub fn of_terminal() -> Self {
        let told = termios::tcgetwinsize(io::stdout()).ok();
        told.filter(|size| size.ws_col > 0 && size.ws_row > 0).map_or(Self::USUAL, |size| Self {
            columns: size.ws_col.into(),
            rows: size.ws_row.into(),
        })
    }
}

impl Style {
    fn code(self) -> &'static str {
        match self {
            Self::Plain => "",
            Self::Bold => "1",
            Self::Faint => "2",
            Self::Warning => "1;33",
            Self::Alarm => "1;31",
            Self::Hue(number) => ["32", "36", "35", "94"][number as usize % 4],
        }
    }
}

impl Screen {
    pub fn is_possible() -> bool {
        termios::isatty(io::stdout()) && std::env::var_os("TERM").is_some_and(|name| name != "dumb")
    }

    pub fn enter() -> io::Result<Self> {
        // The kernel stops a background job here, where it can still be killed, until `fg`.
        termios::tcdrain(io::stdout())?;
        let screen = Self {
            signals: Signals::open()?,
            saved: termios::tcgetattr(io::stdin()).ok(),
            has_colour: std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()),
        };
        if let Some(mut modes) = screen.saved.clone() {
            modes.local_modes -= LocalModes::ICANON | LocalModes::ECHO;
            modes.special_codes[SpecialCodeIndex::VMIN] = 1;
            modes.special_codes[SpecialCodeIndex::VTIME] = 0;
            termios::tcsetattr(io::stdin(), OptionalActions::Now, &modes)?;
        }
        send(ENTER)?;
        Ok(screen)
    }

    pub fn draw(&self, lines: &[ScreenLine], size: ScreenSize) -> io::Result<()> {
        let mut out = String::new();
        for row in 0..size.rows {
            // Each row is cleared and written in one go, so nothing flickers.
            let _ = write!(out, "\x1b[{}H\x1b[m\x1b[K", row + 1);
            let Some(line) = lines.get(row) else { continue };
            let mut current = Style::Plain;
            for c in printable(&line.text).chars().filter(|&c| c != '\n').take(size.columns) {
                let style = (line.style)(c);
                if self.has_colour && style != current {
                    let _ = write!(out, "\x1b[0;{}m", style.code());
                    current = style;
                }
                out.push(c);
            }
        }
        send(&out)
    }

    pub fn wait(&self, until: Instant) -> io::Result<ScreenEvent> {
        let stdin = io::stdin();
        let mut sources = vec![PollFd::new(&self.signals, PollFlags::IN)];
        sources.extend(self.saved.is_some().then(|| PollFd::new(&stdin, PollFlags::IN)));
        let left = Timespec::try_from(until.saturating_duration_since(Instant::now())).ok();
        match poll(&mut sources, left.as_ref()) {
            Ok(0) => return Ok(ScreenEvent::TimeUp),
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        while let Some(arrival) = self.signals.take() {
            let is_harmless = [SIGWINCH, SIGCONT, SIGCHLD, SIGURG].contains(&arrival.number);
            if !is_harmless && !signals::is_ignored(arrival.number) {
                return Ok(ScreenEvent::Signal(arrival.number));
            }
        }
        if sources.get(1).is_none_or(|keys| keys.revents().is_empty()) {
            return Ok(ScreenEvent::Redraw);
        }
        let mut keys = [0; 64];
        let count = rustix::io::read(&stdin, &mut keys).unwrap_or(0);
        Ok(ScreenEvent::Keys(keys[..count].to_vec()))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // These fail only when the terminal has gone.
        let _ = send(LEAVE);
        if let Some(modes) = &self.saved {
            let _ = termios::tcsetattr(io::stdin(), OptionalActions::Flush, modes);
        }
        signals::release();
    }
}

fn send(text: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes()).and_then(|()| out.flush())
}
