//! Other people's text, made safe to print.

use std::fmt::{self, Display, Write};

/// Displays its content as part of one line. Newlines, control characters and the marks that
/// reorder text are escaped, so a name can neither forge a line nor drive a terminal.
///
/// Escaping twice changes nothing more.
#[derive(Clone, Copy, Debug)]
pub struct OneLine<T>(pub T);

impl<T: Display> Display for OneLine<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_string().chars().try_for_each(|c| {
            if is_unprintable(c) { c.escape_default().fmt(f) } else { f.write_char(c) }
        })
    }
}

/// Whether a terminal or a viewer of logs may act on `c`, instead of showing it.
pub fn is_unprintable(c: char) -> bool {
    let is_separator = matches!(c, '\u{2028}' | '\u{2029}');
    let is_bidi_control = matches!(
        c,
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
    );
    c.is_control() || is_separator || is_bidi_control
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_terminal_would_act_on_is_escaped_once() {
        let escaped = OneLine("a\n\x1b[2J\r\u{9b}\u{202e}\u{2028}é").to_string();
        assert_eq!(escaped, r"a\n\u{1b}[2J\r\u{9b}\u{202e}\u{2028}é");
        assert_eq!(OneLine(&escaped).to_string(), escaped);
    }
}
