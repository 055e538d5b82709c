//! Lengths of time on the command line.

use std::time::Duration;

use anyhow::Context;

/// The kernel counts a CPU's time in hundredths of a second, so less would measure nothing.
const SHORTEST: Duration = Duration::from_millis(100);
const LONGEST: Duration = Duration::from_hours(24);

/// `50us`, `500ms`, `2s`, `1.5m` or `1h`. A bare number is of seconds.
pub fn parse_any(text: &str) -> anyhow::Result<Duration> {
    let units = [("us", 1e-6), ("ms", 0.001), ("s", 1.0), ("m", 60.0), ("h", 3600.0), ("", 1.0)];
    units
        .into_iter()
        .find_map(|(unit, seconds)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * seconds))
        // The clock has to be able to add it.
        .filter(|&seconds| seconds <= u32::MAX.into())
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .context("give a time such as 500ms, 2s or 1m")
}

/// A time to measure over.
pub fn parse(text: &str) -> anyhow::Result<Duration> {
    let length = parse_any(text).ok().filter(|length| (SHORTEST..=LONGEST).contains(length));
    length.context("give a time from 100ms to 24h, such as 500ms, 2s or 1m")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_has_a_unit_or_is_of_seconds() {
        let millis = |text| parse(text).ok().map(|length| length.as_millis());
        assert_eq!(["100ms", "2", "0.5s", "1.5m"].map(millis), [100, 2000, 500, 90_000].map(Some));
        assert_eq!(["", "0", "-1", "99ms", "25h", "nan", "inf", "2d"].map(millis), [None; 8]);
        assert_eq!(
            ["0", "-1", "1e19"].map(|text| parse_any(text).ok()),
            [Some(Duration::ZERO), None, None]
        );
    }
}
