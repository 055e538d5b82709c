//! The only way to the terminal. Whatever a pod, a log or a file says stays text.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Context;
use serde::Serialize;

use crate::cli::Format;

/// Prints a command's answer: `document` as JSON, or what `text` renders.
pub fn answer(
    format: Format,
    document: &impl Serialize,
    text: impl FnOnce() -> String,
) -> anyhow::Result<()> {
    let mut text = match format {
        Format::Json => printable_json(serde_json::to_string_pretty(document)?),
        Format::Text => printable(text().trim_end()),
    };
    text.push('\n');
    own_text(text.as_bytes())
}

/// Prints text that has nothing of anyone else's in it, as it is.
pub fn own_text(text: &[u8]) -> anyhow::Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(text).and_then(|()| out.flush()) {
        // The reader, such as `head`, has all that it wants.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

/// Prints one of a series of answers, and says whether anybody is still reading them.
pub fn instalment(text: &str) -> anyhow::Result<bool> {
    match writeln!(io::stdout(), "{}", printable(text)) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        result => result.map(|()| true).context("cannot write to standard output"),
    }
}

/// Prints a notice or an error on standard error, in one write so that concurrent ones do not mix.
pub fn notice(message: impl Display) {
    let text = printable(&message.to_string());
    let line = format!("cpuherd: {}\n", text.trim_end().replace('\n', "\n  "));
    // There is nowhere left to report a failure to.
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Escapes everything but the newline that could move the cursor or reorder a line.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if steers(c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// JSON escapes only the control characters below the space. The others can be only in its strings.
fn printable_json(json: String) -> String {
    if json.is_ascii() && !json.contains('\x7f') {
        return json;
    }
    let escape = |c| if steers(c) { format!("\\u{:04x}", u32::from(c)) } else { String::from(c) };
    json.chars().map(escape).collect()
}

fn steers(c: char) -> bool {
    (c.is_control() && c != '\n') || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Columns with no borders, two spaces apart.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header);
    for row in rows {
        table.add_row(row.map(|cell| printable(&cell)));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_shown_and_not_obeyed() {
        assert_eq!(printable("a\x1b[2J\r\u{9b}\u{202e}é\n"), "a\\u{1b}[2J\\r\\u{9b}\\u{202e}é\n");
    }
}
