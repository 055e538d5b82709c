//! systemd's quoting, in command lines and in environment files. It is not the shell's.

use std::collections::BTreeMap;
use std::path::Path;

use super::Origin;

/// How much variables may add to one word. The kernel passes no longer argument.
const LONGEST_WORD: usize = 128 << 10;

/// A word of a command line, or a variable's value, and where it is written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Word {
    pub text: String,
    pub origin: Origin,
}

pub type UnitVariables = BTreeMap<String, Word>;

/// Splits at white space outside quotes, and drops the quotes. Each word comes with its offset.
pub fn split(text: &str) -> Vec<(usize, String)> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<(usize, String)>, None);
    let mut characters = text.char_indices();
    while let Some((at, c)) = characters.next() {
        if quote.is_none() && c.is_ascii_whitespace() {
            words.extend(word.take());
            continue;
        }
        let (_, word) = word.get_or_insert((at, String::new()));
        match c {
            '\\' => word.extend(characters.next().map(|(_, escaped)| escaped)),
            '"' | '\'' if quote.is_none() => quote = Some(c),
            _ if quote == Some(c) => quote = None,
            _ => word.push(c),
        }
    }
    words.extend(word);
    words
}

/// `$NAME` alone is any number of words. `${NAME}` is replaced where it stands, and never split.
pub fn expand(word: &Word, environment: &UnitVariables) -> Vec<Word> {
    if let Some(name) = word.text.strip_prefix('$').filter(|name| is_name(name)) {
        let Some(value) = environment.get(name) else { return Vec::new() };
        let words = split(&value.text).into_iter();
        return words.map(|(_, text)| Word { text, origin: value.origin.clone() }).collect();
    }
    let (mut rest, mut expanded) =
        (word.text.as_str(), Word { text: String::new(), ..word.clone() });
    while let Some((before, after)) = rest.split_once('$') {
        expanded.text.push_str(before);
        let Some(inside) = after.strip_prefix('{') else {
            expanded.text.push('$');
            rest = after.strip_prefix('$').unwrap_or(after);
            continue;
        };
        let name;
        (name, rest) = inside.split_once('}').unwrap_or((inside, ""));
        if let Some(value) = environment.get(name).filter(|_| expanded.text.len() < LONGEST_WORD) {
            expanded.text.push_str(&value.text);
        }
    }
    expanded.text.push_str(rest);
    vec![expanded]
}

pub fn is_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// The assignments of an environment file, in order. Their names are not checked.
pub fn assignments(path: &Path, text: &str) -> Vec<(String, Word)> {
    let (mut rest, mut line, mut found) = (text, 1, Vec::new());
    while !rest.is_empty() {
        let (first, mut after) = rest.split_once('\n').unwrap_or((rest, ""));
        if let Some((name, _)) = first.split_once('=')
            && !name.trim_start().starts_with(['#', ';'])
        {
            let text;
            (text, after) = value(&rest[name.len() + 1..]);
            found.push((
                name.trim().to_owned(),
                Word { text, origin: Origin::at(path, Some(line)) },
            ));
        }
        line +=
            rest[..rest.len() - after.len()].bytes().map(|b| u32::from(b == b'\n')).sum::<u32>();
        rest = after;
    }
    found
}

/// A value, and what follows its last line. Quotes count only before the first bare character.
fn value(text: &str) -> (String, &str) {
    let (mut value, mut quote, mut is_bare) = (String::new(), None, false);
    let mut characters = text.chars();
    while let Some(c) = characters.next() {
        match (quote, c) {
            (None, '\n' | '\r') => break,
            (None, ' ' | '\t') if !is_bare => {}
            (None, '"' | '\'') if !is_bare => quote = Some(c),
            (Some(open), _) if open == c => quote = None,
            (None | Some('"'), '\\') => match characters.next() {
                None | Some('\n') => {}
                Some('\r') if quote.is_none() => {}
                Some(next) if quote.is_none() || "\"\\`$".contains(next) => value.push(next),
                Some(next) => value.extend(['\\', next]),
            },
            _ => {
                is_bare = quote.is_none();
                value.push(c);
            }
        }
    }
    if is_bare {
        value.truncate(value.trim_end().len());
    }
    (value, characters.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn environment_files_are_read_by_systemds_rules() {
        let cases = [
            ("spaces need no quotes", "A= x<1% y ", "x<1% y"),
            ("quotes inside a bare value stay", "A=x='a b'", "x='a b'"),
            ("one kind of quote holds the other", "A=\"x='a b'\"", "x='a b'"),
            ("a backslash joins lines", "A=x \\\n y\r\nB=z", "x  y"),
            ("but not before CRLF", "A=x \\\r\n y", "x"),
            ("quotes hold lines together", "A='x\nB=y'", "x\nB=y"),
            ("a comment starts only a line", "#A=w\nA=x # y", "x # y"),
            ("nothing is run or expanded", "A=$(reboot) `id` $B", "$(reboot) `id` $B"),
        ];
        for (why, text, expected) in cases {
            assert_eq!(assignments(Path::new("f"), text)[0].1.text, expected, "{why}");
        }
    }

    #[test]
    fn only_a_bare_variable_is_split() {
        let word = |text: &str| Word { text: text.into(), ..Word::default() };
        let environment = UnitVariables::from([("A".to_owned(), word("x 'y z'"))]);
        let cases: [(&str, &[&str]); 6] = [
            ("$A", &["x", "y z"]),
            ("${A}", &["x 'y z'"]),
            ("a=$A", &["a=$A"]),
            ("$$A", &["$A"]),
            ("$UNSET", &[]),
            ("${UNSET}", &[""]),
        ];
        for (text, expected) in cases {
            let words = expand(&word(text), &environment);
            assert_eq!(words.iter().map(|word| &word.text).collect::<Vec<_>>(), expected, "{text}");
        }
    }
}
