//! Values of the wrong type. cpuherd reads `cpu: 1` as it is meant, but the kubelet converts nothing.

use cpuherd_input::Problem;
use serde_json::{Number, Value};

use crate::configuration::{Form, form_of, leaves};

/// Keys that no flag sets.
const FILE_ONLY: [(&str, Form); 8] = [
    ("imageMaximumGCAge", Form::Text),
    ("maxParallelImagePulls", Form::Number),
    ("mergeDefaultEvictionSettings", Form::Switch),
    ("nodeLeaseDurationSeconds", Form::Number),
    ("nodeStatusReportFrequency", Form::Text),
    ("shutdownGracePeriod", Form::Text),
    ("shutdownGracePeriodCriticalPods", Form::Text),
    ("singleProcessOOMKill", Form::Switch),
];
/// It takes a duration, or a number of nanoseconds.
const EITHER_TYPE: &str = "logging.flushFrequency";

pub fn problems(configuration: &Value) -> Vec<Problem> {
    leaves(configuration).into_iter().filter_map(|(key, value)| problem(&key, value)).collect()
}

/// `key` is the path of a single value, such as `kubeReserved.cpu`.
pub fn problem(key: &str, value: &Value) -> Option<Problem> {
    let (wanted, remedy) = match (form(key)?, value) {
        (Form::Text, Value::Number(_) | Value::Bool(_)) => {
            ("text", format!("quote it: \"{value}\""))
        }
        (Form::Switch, Value::String(_) | Value::Number(_)) => {
            ("true or false", "write one of those, without quotes".to_owned())
        }
        // What JSON cannot spell, such as 0x10, is text here even if it had no quotes.
        (Form::Number, Value::String(text)) if text.parse::<Number>().is_ok() => {
            ("a number", format!("write it without quotes: {text}"))
        }
        (Form::List, Value::String(_)) => ("a list", format!("write [{value}]")),
        _ => return None,
    };
    let found = match value {
        Value::Number(_) => "a number",
        Value::Bool(_) => "a Boolean",
        _ => "text",
    };
    let cause = format!("it is {found}, where the kubelet wants {wanted}");
    Some(Problem { key: key.to_owned(), cause, remedy, ..Problem::default() })
}

fn form(key: &str) -> Option<Form> {
    let of_entry = || match form_of(key.split_once('.')?.0)? {
        Form::Pairs | Form::Thresholds => Some(Form::Text),
        Form::Gates => Some(Form::Switch),
        _ => None,
    };
    let file_only = || FILE_ONLY.iter().find(|(known, _)| *known == key).map(|&(_, form)| form);
    form_of(key).or_else(file_only).or_else(of_entry).filter(|_| key != EITHER_TYPE)
}
