//! The kubelet's command line, and the values of its flags.

use serde_json::{Map, Value, json};

use super::flag_keys::{Form, key_of};
use super::reader::Reader;
use super::words::Word;
use super::{FaultKind, Flag, Origin};

pub fn parse(reader: &mut Reader, arguments: Vec<Word>) -> Vec<Flag> {
    let (mut words, mut flags) = (arguments.into_iter().peekable(), Vec::new());
    while let Some(Word { text, origin }) = words.next() {
        let Some(flag) = text.strip_prefix("--").or_else(|| text.strip_prefix('-')) else {
            let cause = format!("the kubelet takes only flags, but is given {text:?}");
            let remedy = "remove it, or join it to its flag with `=`";
            reader.fault(FaultKind::Flag, origin, cause, remedy);
            continue;
        };
        let (name, value) = flag.split_once('=').map_or((flag, None), |(n, v)| (n, Some(v.into())));
        let name = name.replace('_', "-");
        let value = value.or_else(|| {
            let takes = |next: &Word| match key_of(&name) {
                Some((_, form)) => form != Form::Switch,
                None => !next.text.starts_with('-'),
            };
            words.next_if(takes).map(|next| next.text)
        });
        flags.push(Flag {
            origin: Origin { flag: Some(format!("--{name}")), ..origin },
            name,
            value,
        });
    }
    flags
}

impl Form {
    /// The value as a file would give it.
    pub fn read(self, text: Option<&str>) -> Option<Value> {
        let Some(text) = text else { return (self == Self::Switch).then_some(true.into()) };
        let amount = |text: &str| Some(text.into());
        match self {
            Self::Text => amount(text),
            Self::Switch => switch(text),
            Self::Number => text.parse::<i64>().ok().map(Value::from),
            // Go reads a list as a line of CSV, so `""` is empty too.
            Self::List => {
                Some(items(text, ',').map(|item| item.trim_matches('"')).filter(|item| !item.is_empty()).collect())
            }
            Self::Pairs => pairs(text, '=', amount),
            Self::Thresholds => pairs(text, '<', amount),
            Self::Gates => pairs(text, '=', switch),
            Self::NodeMemory => items(text, ';')
                .map(|reservation| {
                    let (node, limits) = reservation.split_once(':')?;
                    Some(json!({"numaNode": node.parse::<u32>().ok()?, "limits": pairs(limits, '=', amount)?}))
                })
                .collect(),
        }
    }

    pub fn example(self) -> &'static str {
        match self {
            Self::Text | Self::List => "a value after `=`",
            Self::Switch => "true or false",
            Self::Number => "a whole number",
            Self::Pairs => "name=value pairs with commas between them",
            Self::Thresholds => "thresholds such as memory.available<100Mi",
            Self::Gates => "Name=true or Name=false, with commas between them",
            Self::NodeMemory => "reservations such as 0:memory=1Gi;1:memory=1Gi",
        }
    }
}

fn items(text: &str, separator: char) -> impl Iterator<Item = &str> {
    text.split(separator).filter(|item| !item.is_empty())
}

fn pairs(text: &str, sign: char, read: fn(&str) -> Option<Value>) -> Option<Value> {
    let pair = |pair: &str| {
        let (name, value) = pair.split_once(sign)?;
        Some((name.trim().to_owned(), read(value.trim())?))
    };
    items(text, ',').map(pair).collect::<Option<Map<_, _>>>().map(Value::Object)
}

fn switch(text: &str) -> Option<Value> {
    cpuherd_input::parse_switch(text).map(Value::Bool)
}
