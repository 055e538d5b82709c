//! Durations and switches as Go writes them.

use std::time::Duration;

use cpuherd_model::Quantity;

/// Reads `100ms`, `1.5s` or `1m0s`.
pub fn parse_duration(text: &str) -> Option<Duration> {
    if text == "0" {
        return Some(Duration::ZERO);
    }
    let is_number = |c: char| c.is_ascii_digit() || c == '.';
    let (mut rest, mut total) = (text, Duration::ZERO);
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !is_number(c))?);
        let (unit, tail) = tail.split_at(tail.find(is_number).unwrap_or(tail.len()));
        let (to_nanoseconds, times) = match unit {
            "ns" => ("", 1),
            "us" | "µs" | "μs" => ("k", 1),
            "ms" => ("M", 1),
            "s" => ("G", 1),
            "m" => ("G", 60),
            "h" => ("G", 3600),
            _ => return None,
        };
        let nanoseconds = [number, to_nanoseconds].concat().parse::<Quantity>().ok()?.to_count();
        total = total.checked_add(Duration::from_nanos(nanoseconds).checked_mul(times)?)?;
        if tail.is_empty() {
            return Some(total);
        }
        rest = tail;
    }
}

/// Reads the value of a flag or of a policy option, for which YAML's `yes` will not do.
pub fn parse_switch(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}
