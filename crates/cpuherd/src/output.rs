//! The only way to the terminal. Whatever a pod, a log or a file says stays text.
//!
//! Control characters are escaped in all that is printed. A newline is escaped in table cells and
//! in what came from the command line. Elsewhere only the caller knows whose newline it is, so
//! other people's text goes through [`line`] or [`OneLine`] before it is joined with cpuherd's own.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Context;
use cpuherd_model::{OneLine, is_unprintable};
use serde::Serialize;
use serde_json::Value;

use crate::options::Format;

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

/// Prints why the command line cannot be parsed, or the help that it asks for, and exits.
pub fn exit_with_usage(error: &clap::Error) -> ! {
    // clap quotes an argument as it is.
    if error.use_stderr() && arguments().any(|argument| argument.contains(is_unprintable)) {
        let _ = io::stderr().write_all(printable(&error.render().to_string()).as_bytes());
        std::process::exit(error.exit_code());
    }
    error.exit()
}

/// Text that stays within one line, whatever is in it.
pub fn line(text: impl Display) -> String {
    OneLine(text).to_string()
}

/// Escapes everything that could move the cursor or reorder a line, but for cpuherd's own newlines.
pub fn printable(text: &str) -> String {
    let mut text = text.to_owned();
    for argument in arguments() {
        // Messages quote a whole argument, or the value of `--flag=value`.
        let value = argument.strip_prefix("--").and_then(|flag| Some(flag.split_once('=')?.1));
        let quoted = value.unwrap_or(&argument);
        if quoted.contains('\n') && !quoted.trim().is_empty() {
            text = text.replace(quoted, &line(quoted));
        }
    }
    text.split('\n').map(line).collect::<Vec<_>>().join("\n")
}

fn arguments() -> impl Iterator<Item = String> {
    std::env::args_os().skip(1).map(|argument| argument.to_string_lossy().into_owned())
}

/// JSON escapes only the control characters below the space. The others can be only in its strings.
fn printable_json(json: String) -> String {
    if json.is_ascii() && !json.contains('\x7f') {
        return json;
    }
    let escape = |c| match c {
        c if c != '\n' && is_unprintable(c) => format!("\\u{:04x}", u32::from(c)),
        c => String::from(c),
    };
    json.chars().map(escape).collect()
}

/// A setting's value for a table: text without its quotes, and anything else as JSON.
pub fn setting(value: &Value) -> String {
    match value {
        Value::Null => "(not set)".into(),
        Value::String(text) if !text.is_empty() => line(text),
        other => line(other),
    }
}

/// Columns with no borders, two spaces apart.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header);
    for row in rows {
        table.add_row(row.map(line));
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
