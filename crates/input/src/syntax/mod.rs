//! From bytes to trees whose every value knows its line.

mod json;
mod yaml;

use std::borrow::Cow;

use crate::Problem;

pub const RENDER_FIRST: &str = "render a chart with `helm template` first";

/// A value. One that has a key is on that key's line.
#[derive(Debug)]
pub struct SyntaxNode<'a> {
    pub line: u32,
    pub value: SyntaxValue<'a>,
}

#[derive(Debug)]
pub enum SyntaxValue<'a> {
    Null,
    /// With its spelling: YAML 1.1 has `no`, which may also be a container's name.
    Bool(bool, Cow<'a, str>),
    /// As it was written, so that no digit is lost.
    Number(Cow<'a, str>),
    Text(Cow<'a, str>),
    List(Vec<SyntaxNode<'a>>),
    /// In the file's order, with any repeated keys.
    Map(Vec<(Cow<'a, str>, SyntaxNode<'a>)>),
}

/// Says of a key that nothing will read its value, so that no tree need be built for it.
pub type Unread = fn(&str) -> bool;

/// UTF-8, or whatever a byte order mark announces.
pub fn decode(bytes: &[u8], largest: usize) -> Result<Cow<'_, str>, Problem> {
    if bytes.len() > largest {
        let cause = format!("it is larger than the limit of {} MiB", largest >> 20);
        return Err(Problem::of_file(cause, "check that it is the right file, or split it"));
    }
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    if text.contains('\0') {
        return Err(Problem::of_file("it is not text: it has NUL bytes", "save it as UTF-8"));
    }
    Ok(text)
}

/// Hands each document of `text` to `add`. A stream of JSON is never held as a whole.
pub fn fold<'a, T>(
    text: &'a str,
    unread: Unread,
    start: impl Fn() -> T,
    add: impl Fn(&mut T, SyntaxNode<'a>),
) -> Result<T, Problem> {
    let mut json_problem = None;
    if text.trim_start().starts_with(['{', '[']) {
        let mut result = start();
        match json::parse(text, unread, |document| add(&mut result, document)) {
            Ok(()) => return Ok(result),
            Err(error) if error.is_eof() => return Err(json::problem(&error)),
            // YAML's flow style begins in the same way.
            Err(error) => json_problem = Some(json::problem(&error)),
        }
    }
    let mut result = start();
    for document in yaml::parse(text).map_err(|problem| json_problem.unwrap_or(problem))? {
        add(&mut result, document);
    }
    Ok(result)
}

pub fn documents(text: &str) -> Result<Vec<SyntaxNode<'_>>, Problem> {
    fold(text, |_| false, Vec::new, Vec::push)
}

impl From<bool> for SyntaxValue<'_> {
    fn from(flag: bool) -> Self {
        Self::Bool(flag, if flag { "true" } else { "false" }.into())
    }
}

impl<'a> SyntaxNode<'a> {
    /// The value of `key`, unless it is null. Of a repeated key the last counts, as in Kubernetes.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let SyntaxValue::Map(entries) = &self.value else { return None };
        let (_, node) = entries.iter().rfind(|(name, _)| name == key)?;
        (!matches!(node.value, SyntaxValue::Null)).then_some(node)
    }

    /// Any scalar but null, as text.
    pub fn text(&self) -> Option<&str> {
        match &self.value {
            SyntaxValue::Text(text) | SyntaxValue::Number(text) | SyntaxValue::Bool(_, text) => {
                Some(text)
            }
            SyntaxValue::Null | SyntaxValue::List(_) | SyntaxValue::Map(_) => None,
        }
    }

    pub fn from_json(json: &'a serde_json::Value) -> Self {
        use serde_json::Value as Json;
        let entry = |(key, value): (&'a String, _)| (Cow::from(key), Self::from_json(value));
        let value = match json {
            Json::Null => SyntaxValue::Null,
            Json::Bool(flag) => SyntaxValue::from(*flag),
            Json::Number(number) => SyntaxValue::Number(number.to_string().into()),
            Json::String(text) => SyntaxValue::Text(text.into()),
            Json::Array(items) => SyntaxValue::List(items.iter().map(Self::from_json).collect()),
            Json::Object(entries) => SyntaxValue::Map(entries.iter().map(entry).collect()),
        };
        Self { line: 0, value }
    }

    pub fn to_json(&self) -> serde_json::Value {
        match &self.value {
            SyntaxValue::Null => serde_json::Value::Null,
            SyntaxValue::Bool(flag, _) => (*flag).into(),
            SyntaxValue::Number(text) => text.parse().unwrap_or_else(|_| text.as_ref().into()),
            SyntaxValue::Text(text) => text.as_ref().into(),
            SyntaxValue::List(items) => items.iter().map(Self::to_json).collect(),
            SyntaxValue::Map(entries) => {
                entries.iter().map(|(key, node)| (key.as_ref(), node.to_json())).collect()
            }
        }
    }
}
