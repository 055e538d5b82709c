//! YAML, within limits that no honest file reaches.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{DuplicateKeyPolicy, Error, Location, NonFiniteFloatPolicy, Options, Spanned};

use super::{RENDER_FIRST, SyntaxNode, SyntaxValue};
use crate::Problem;

const LARGEST: usize = 64 << 20;
const DEEPEST: usize = 64;
/// What aliases may add to the values that are written out.
const MOST_REPEATED_VALUES: usize = 1_000_000;

pub fn parse(text: &str) -> Result<Vec<SyntaxNode<'_>>, Problem> {
    if text.len() > LARGEST {
        let cause = format!("it is larger than the limit for YAML, {} MiB", LARGEST >> 20);
        return Err(Problem::of_file(cause, "give it as JSON, as `kubectl get -o json` writes it"));
    }
    let documents: Vec<Spanned<Parsed>> =
        serde_saphyr::from_multiple_with_options(text, options()).map_err(|e| problem(&e, text))?;
    Ok(documents.into_iter().map(|document| node(document, text)).collect())
}

fn options() -> Options {
    let mut options = serde_saphyr::options! {
        // Charts often repeat a label. Readers speak up where a repeated key matters to them.
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        with_snippet: false,
        // The size of the file already bounds whatever is written out in it.
        budget: serde_saphyr::budget! {
            max_depth: DEEPEST,
            max_documents: usize::MAX,
            max_events: usize::MAX,
            max_nodes: usize::MAX,
            max_total_scalar_bytes: 2 * LARGEST,
            enforce_alias_anchor_ratio: false,
        },
    };
    options.alias_limits.max_total_replayed_events = MOST_REPEATED_VALUES;
    options
}

fn problem(error: &Error, text: &str) -> Problem {
    let line = error.location().map_or(0, line_of);
    let problem = match (error.original_error(), error.budget_breach()) {
        (_, Some(BudgetBreach::Depth { .. })) => {
            Problem::of_file(format!("it nests deeper than the limit of {DEEPEST} levels"), "")
        }
        (Error::AliasReplayLimitExceeded { .. }, _) | (_, Some(_)) => {
            Problem::of_file("its aliases go past the limit", "write the repeated values out")
        }
        (error, None) => {
            let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
            let (cause, _place) = message.rsplit_once(" at line ").unwrap_or((&message, ""));
            Problem::of_file(format!("not valid YAML: {cause}"), likely_remedy(text, line))
        }
    };
    problem.at(line)
}

/// The parser may notice only on the next line, so the one before is searched too.
fn likely_remedy(text: &str, line: u32) -> &'static str {
    let habits = [
        ("```", "remove the Markdown fence"),
        ("{{", RENDER_FIRST),
        ("\u{a0}", "replace the non-breaking spaces, as web pages have them, with plain ones"),
        ("\t", "indent with plain spaces only"),
    ];
    let near: Vec<_> =
        text.lines().take(line as usize).skip(line.saturating_sub(2) as usize).collect();
    if text.trim_start().starts_with("//") {
        return "comments start with #";
    }
    let habit = habits.iter().find(|(mark, _)| near.iter().any(|line| line.contains(mark)));
    habit.map_or("", |&(_, remedy)| remedy)
}

fn line_of(location: Location) -> u32 {
    u32::try_from(location.line()).unwrap_or(0)
}

/// A value as the parser gives it.
enum Parsed {
    Scalar(SyntaxValue<'static>),
    Number(String),
    List(Vec<Spanned<Parsed>>),
    Map(Vec<(Spanned<Parsed>, Spanned<Parsed>)>),
}

fn node(parsed: Spanned<Parsed>, text: &str) -> SyntaxNode<'_> {
    let entry = |(key, value)| {
        let key = node(key, text);
        let name = key.text().unwrap_or_default().to_owned();
        (Cow::Owned(name), SyntaxNode { line: key.line, ..node(value, text) })
    };
    let value = match parsed.value {
        Parsed::Scalar(SyntaxValue::Bool(flag, read)) => {
            let word = as_written(parsed.defined, text)
                .filter(|word| word.chars().all(char::is_alphabetic));
            SyntaxValue::Bool(flag, word.map_or(read, Cow::Borrowed))
        }
        Parsed::Scalar(value) => value,
        Parsed::Number(read) => {
            let digits =
                as_written(parsed.defined, text).filter(|digits| digits.parse::<f64>().is_ok());
            SyntaxValue::Number(digits.map_or(read.into(), Cow::Borrowed))
        }
        Parsed::List(items) => {
            SyntaxValue::List(items.into_iter().map(|item| node(item, text)).collect())
        }
        Parsed::Map(entries) => SyntaxValue::Map(entries.into_iter().map(entry).collect()),
    };
    SyntaxNode { line: line_of(parsed.referenced), value }
}

/// A scalar's own spelling: as an argument, `1.10` is not `1.1`.
fn as_written(location: Location, text: &str) -> Option<&str> {
    let start = usize::try_from(location.span().byte_offset()?).ok()?;
    let length = usize::try_from(location.span().byte_len()?).ok()?;
    text.get(start..start + length)
}

impl<'de> Deserialize<'de> for Parsed {
    fn deserialize<D: Deserializer<'de>>(parser: D) -> Result<Self, D::Error> {
        parser.deserialize_any(AnyValue)
    }
}

struct AnyValue;

impl<'de> Visitor<'de> for AnyValue {
    type Value = Parsed;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<Parsed, E> {
        Ok(Parsed::Scalar(SyntaxValue::Null))
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Parsed, E> {
        Ok(Parsed::Scalar(flag.into()))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Parsed, E> {
        Ok(Parsed::Number(number.to_string()))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Parsed, E> {
        Ok(Parsed::Number(number.to_string()))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Parsed, E> {
        Ok(Parsed::Number(number.to_string()))
    }

    fn visit_str<E>(self, text: &str) -> Result<Parsed, E> {
        Ok(Parsed::Scalar(SyntaxValue::Text(text.to_owned().into())))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Parsed, A::Error> {
        let items = std::iter::from_fn(|| list.next_element().transpose());
        items.collect::<Result<_, _>>().map(Parsed::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Parsed, A::Error> {
        let entries = std::iter::from_fn(|| map.next_entry().transpose());
        entries.collect::<Result<_, _>>().map(Parsed::Map)
    }
}
