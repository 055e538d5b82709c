//! The flags that say how a process runs, which `run` and `exec` share.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use cpuherd_host::Scheduling;

use crate::duration;

/// The kernel's own bounds, the last two by its default settings.
const LEAST_RUNTIME: Duration = Duration::from_nanos(1024);
const PERIODS: [Duration; 2] = [Duration::from_micros(100), Duration::from_micros(1 << 22)];

#[derive(Debug, Args)]
pub struct ProcessFlags {
    /// Run as this user [default: the caller of sudo, or the caller]
    #[arg(long, value_name = "USER[:GROUP]")]
    pub user: Option<String>,

    /// Set a variable for the command; with no value, pass on cpuherd's own
    #[arg(
        short = 'E',
        long,
        value_name = "NAME[=VALUE]",
        value_parser = OsStringValueParser::new().try_map(|text| variable(&text))
    )]
    pub setenv: Vec<(OsString, OsString)>,

    /// The scheduling policy: fifo:PRIORITY, rr:PRIORITY, deadline:RUNTIME[/DEADLINE]/PERIOD, batch
    /// or idle
    #[arg(long, value_name = "POLICY", value_parser = scheduling)]
    pub sched: Option<Scheduling>,

    /// Let it lock all of its memory, as with mlockall
    #[arg(long)]
    pub memlock: bool,
}

fn variable(text: &OsString) -> anyhow::Result<(OsString, OsString)> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=');
    let mut next = || parts.next().map(std::ffi::OsStr::from_bytes);
    let name = next().filter(|name| !name.is_empty()).context("write NAME or NAME=VALUE")?;
    let value = next().map(OsString::from).or_else(|| std::env::var_os(name)).ok_or_else(|| {
        let name = name.display();
        anyhow!("{name} is not set; sudo removes most variables, so write -E {name}=\"${name}\"")
    })?;
    Ok((name.into(), value))
}

fn scheduling(text: &str) -> anyhow::Result<Scheduling> {
    let (policy, parameters) = text.split_once(':').unzip();
    let policy = policy.unwrap_or(text);
    let priority = || {
        let priority = parameters.and_then(|priority| priority.parse().ok());
        let priority = priority.filter(|it| (1..=Scheduling::HIGHEST_PRIORITY).contains(it));
        priority.with_context(|| format!("give a priority from 1 to 99, as in {policy}:50"))
    };
    Ok(match (policy, parameters) {
        ("fifo", _) => Scheduling::Fifo(priority()?),
        ("rr", _) => Scheduling::RoundRobin(priority()?),
        ("deadline", times) => deadline(times.unwrap_or_default())?,
        ("batch", None) => Scheduling::Batch,
        ("idle", None) => Scheduling::Idle,
        ("batch" | "idle", Some(_)) => bail!("{policy} takes no priority"),
        _ => bail!("write fifo:50, rr:50, deadline:2ms/10ms, batch or idle"),
    })
}

fn deadline(text: &str) -> anyhow::Result<Scheduling> {
    // `chrt` takes a bare number for nanoseconds, and cpuherd elsewhere for seconds.
    let time = |text: &str| duration::parse_any(text).ok().filter(|_| text.ends_with('s'));
    let (runtime, deadline, period) = match text.split('/').map(time).collect::<Vec<_>>()[..] {
        [Some(runtime), Some(period)] => (runtime, period, period),
        [Some(runtime), Some(deadline), Some(period)] => (runtime, deadline, period),
        _ => bail!("give a runtime and a period with their units, as in deadline:2ms/10ms"),
    };
    ensure!(
        runtime <= deadline && deadline <= period,
        "the runtime cannot be longer than the deadline, nor that than the period"
    );
    ensure!(
        runtime >= LEAST_RUNTIME && (PERIODS[0]..=PERIODS[1]).contains(&period),
        "the kernel takes a runtime from 2us, and a period from 100us to 4s"
    );
    Ok(Scheduling::Deadline { runtime, deadline, period })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policy_is_refused_unless_the_kernel_would_take_it() {
        let deadline = |times: [u64; 3]| {
            let [runtime, deadline, period] = times.map(Duration::from_micros);
            Some(Scheduling::Deadline { runtime, deadline, period })
        };
        let cases = [
            ("fifo:50", Some(Scheduling::Fifo(50))),
            ("rr:99", Some(Scheduling::RoundRobin(99))),
            ("deadline:2ms/10ms", deadline([2000, 10_000, 10_000])),
            ("deadline:500us/1ms/1s", deadline([500, 1000, 1_000_000])),
            ("idle", Some(Scheduling::Idle)),
            ("fifo", None),
            ("fifo:0", None),
            ("rr:100", None),
            ("batch:1", None),
            ("deadline", None),
            ("deadline:1/2", None),
            ("deadline:10ms/2ms", None),
            ("deadline:1us/1ms", None),
            ("deadline:1s/5s", None),
            ("other", None),
        ];
        for (text, expected) in cases {
            assert_eq!(scheduling(text).ok(), expected, "{text}");
        }
    }

    #[test]
    fn a_variables_value_stays_as_it_is_written() {
        let read = |text: &str| variable(&text.into()).ok();
        assert_eq!(read("A=b=$c"), Some(("A".into(), "b=$c".into())));
        assert_eq!(read("A="), Some(("A".into(), "".into())));
        assert_eq!(read("PATH").map(|(_, value)| value), std::env::var_os("PATH"));
        assert_eq!([read("=b"), read(""), read("NO_SUCH_VARIABLE")], [None, None, None]);
    }
}
