//! JSON, one document after another. Strings are borrowed, and their place gives the line.

use std::borrow::Cow;
use std::cell::Cell;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::{SyntaxNode, SyntaxValue, Unread};
use crate::Problem;

pub fn parse<'a>(
    text: &'a str,
    unread: Unread,
    mut add: impl FnMut(SyntaxNode<'a>),
) -> serde_json::Result<()> {
    let (counted, line, is_inside) = (Cell::new(0), Cell::new(1), Cell::new(false));
    let builder = JsonBuilder { text, unread, counted, line, is_inside };
    let mut parser = serde_json::Deserializer::from_str(text);
    // `parser.end()` would tell if more follows, but by an error that counts lines from the start.
    loop {
        builder.is_inside.set(false);
        match builder.deserialize(&mut parser) {
            Ok(document) => add(document),
            Err(error) => {
                let is_between = !builder.is_inside.get() && text.trim_end().ends_with(['}', ']']);
                return if error.is_eof() && is_between { Ok(()) } else { Err(error) };
            }
        }
    }
}

pub fn problem(error: &serde_json::Error) -> Problem {
    let message = error.to_string();
    let (cause, _place) = message.rsplit_once(" at line ").unwrap_or((&message, ""));
    let problem = if error.is_eof() {
        Problem::of_file("the JSON ends in the middle of a value", "was the file cut short?")
    } else if cause.starts_with("recursion limit") {
        Problem::of_file("it nests deeper than the limit of 127 levels", "")
    } else {
        Problem::of_file(format!("not valid JSON at column {}: {cause}", error.column()), "")
    };
    problem.at(u32::try_from(error.line()).unwrap_or(0))
}

struct JsonBuilder<'a> {
    text: &'a str,
    unread: Unread,
    /// How far into `text` lines have been counted.
    counted: Cell<usize>,
    line: Cell<u32>,
    /// Whether a document has been opened.
    is_inside: Cell<bool>,
}

impl<'a> JsonBuilder<'a> {
    fn node(&self, value: SyntaxValue<'a>) -> SyntaxNode<'a> {
        SyntaxNode { line: self.line.get(), value }
    }

    fn advance_to(&self, part: &str) {
        let offset = part.as_ptr().addr().wrapping_sub(self.text.as_ptr().addr());
        if let Some(passed) = self.text.as_bytes().get(self.counted.get()..offset) {
            let lines = passed.iter().map(|&byte| u32::from(byte == b'\n')).sum::<u32>();
            self.line.set(self.line.get() + lines);
            self.counted.set(offset);
        }
    }
}

impl<'a> DeserializeSeed<'a> for &JsonBuilder<'a> {
    type Value = SyntaxNode<'a>;

    fn deserialize<D: Deserializer<'a>>(self, parser: D) -> Result<SyntaxNode<'a>, D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'a> Visitor<'a> for &JsonBuilder<'a> {
    type Value = SyntaxNode<'a>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<SyntaxNode<'a>, E> {
        Ok(self.node(SyntaxValue::Null))
    }

    fn visit_bool<E>(self, flag: bool) -> Result<SyntaxNode<'a>, E> {
        Ok(self.node(flag.into()))
    }

    fn visit_i64<E>(self, number: i64) -> Result<SyntaxNode<'a>, E> {
        Ok(self.node(SyntaxValue::Number(number.to_string().into())))
    }

    fn visit_u64<E>(self, number: u64) -> Result<SyntaxNode<'a>, E> {
        Ok(self.node(SyntaxValue::Number(number.to_string().into())))
    }

    fn visit_f64<E>(self, number: f64) -> Result<SyntaxNode<'a>, E> {
        Ok(self.node(SyntaxValue::Number(number.to_string().into())))
    }

    fn visit_borrowed_str<E>(self, text: &'a str) -> Result<SyntaxNode<'a>, E> {
        self.advance_to(text);
        Ok(self.node(SyntaxValue::Text(Cow::Borrowed(text))))
    }

    fn visit_str<E>(self, text: &str) -> Result<SyntaxNode<'a>, E> {
        Ok(self.node(SyntaxValue::Text(Cow::Owned(text.to_owned()))))
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut list: A) -> Result<SyntaxNode<'a>, A::Error> {
        self.is_inside.set(true);
        let (line, mut items) = (self.line.get(), Vec::new());
        while let Some(item) = list.next_element_seed(self)? {
            items.push(item);
        }
        Ok(SyntaxNode { line, value: SyntaxValue::List(items) })
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<SyntaxNode<'a>, A::Error> {
        self.is_inside.set(true);
        let mut entries = Vec::new();
        while let Some(SyntaxNode { line, value: SyntaxValue::Text(key) }) =
            map.next_key_seed(self)?
        {
            if (self.unread)(&key) {
                map.next_value::<IgnoredAny>()?;
            } else {
                entries.push((key, SyntaxNode { line, ..map.next_value_seed(self)? }));
            }
        }
        let line = entries.first().map_or(self.line.get(), |(_, first)| first.line);
        Ok(SyntaxNode { line, value: SyntaxValue::Map(entries) })
    }
}
