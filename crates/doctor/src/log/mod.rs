//! Reads a log of any size in constant memory, and keeps the last line for each known cause.
//!
//! No format is parsed. Glog, klog, JSON, events and lines nested in another program's all carry
//! the same phrases, so one vectorised search for those finds the few lines worth a closer look.

mod signatures;

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input, MatchKind};
use cpuherd_kubelet::Version;
use memchr::{memchr, memmem, memrchr};

use signatures::{COMMAND_FAILED, HARMLESS, HEARSAY, LAST_WORDS, MESSAGE, SIGNATURES};
pub(crate) use signatures::{Impact, Signature};

/// Small enough to stay in the cache. A longer line is read as several.
const BUFFER: usize = 256 << 10;
/// What a finding quotes of one line.
const LONGEST_QUOTE: usize = 700;
/// How far above an indented line its heading is looked for. A probe's output is cut off at 10 KiB.
const LONGEST_VALUE: usize = 16 << 10;

/// Logged only once the container manager is up. "Started kubelet" comes before that.
const STARTED: &str = "Kubelet Plugin Manager";
const VERSION: [&str; 2] = ["Kubelet version", "Kubelet Version:"];
const DRIVER_FROM_RUNTIME: &str = "received from the CRI runtime";

/// What the logs have said so far.
#[derive(Clone, Debug, Default)]
pub struct Log {
    /// By position in [`SIGNATURES`].
    sightings: BTreeMap<usize, Sighting>,
    /// Counts the kubelet's exits and successful starts, which divide a log into periods.
    period: u64,
    /// The period that began with the last successful start.
    running_since: u64,
    last_exit: Option<Sighting>,
    version: Option<Version>,
    driver_from_runtime: bool,
    has_lines: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Sighting {
    line: Vec<u8>,
    pub count: u64,
    period: u64,
}

#[expect(clippy::expect_used, reason = "the phrases are constants, far below any limit")]
static SEARCH: LazyLock<AhoCorasick> = LazyLock::new(|| {
    let mut builder = AhoCorasick::builder();
    builder.match_kind(MatchKind::LeftmostFirst).kind(Some(AhoCorasickKind::DFA));
    builder.build(cues()).expect("the phrases can be searched for")
});

fn cues() -> Vec<&'static str> {
    let of_signatures = SIGNATURES.iter().flat_map(|signature| signature.cues).copied();
    let markers = [STARTED, DRIVER_FROM_RUNTIME].into_iter().chain(VERSION).chain(LAST_WORDS);
    let mut cues: Vec<_> = of_signatures.chain(markers).collect();
    cues.sort_unstable();
    cues.dedup();
    cues
}

impl Log {
    /// Adds a log that is newer than those read before.
    pub fn read(&mut self, mut source: impl Read) -> io::Result<()> {
        let (mut buffer, mut previous) = (Vec::with_capacity(BUFFER), Vec::with_capacity(BUFFER));
        loop {
            let room = BUFFER - buffer.len();
            if source.by_ref().take(room as u64).read_to_end(&mut buffer)? < room {
                break;
            }
            let whole = memrchr(b'\n', &buffer).map_or(BUFFER, |end| end + 1);
            self.search(&buffer[..whole]);
            previous.clear();
            previous.extend(buffer.drain(whole..));
            std::mem::swap(&mut buffer, &mut previous);
        }
        self.search(&buffer);
        previous.append(&mut buffer);
        self.read_ending(&String::from_utf8_lossy(&previous));
        Ok(())
    }

    /// The version that the kubelet last announced.
    pub fn version(&self) -> Option<Version> {
        self.version
    }

    fn search(&mut self, text: &[u8]) {
        let mut end = 0;
        while let Some(found) = SEARCH.find(Input::new(text).range(end..)) {
            let start = memrchr(b'\n', &text[..found.start()]).map_or(0, |end| end + 1);
            end = memchr(b'\n', &text[found.end()..]).map_or(text.len(), |n| found.end() + n);
            self.note(&text[start..end], &text[start.saturating_sub(LONGEST_VALUE)..start]);
        }
    }

    fn note(&mut self, bytes: &[u8], above: &[u8]) {
        let cues: Vec<&[u8]> = SEARCH.find_iter(bytes).map(|found| &bytes[found.range()]).collect();
        let has = |cue: &str| cues.contains(&cue.as_bytes());
        let holds = |word: &str| memmem::find(bytes, word.as_bytes()).is_some();
        if has(STARTED) {
            // The same words announce a shutdown.
            if holds("Starting") {
                self.period += 1;
                (self.running_since, self.last_exit) = (self.period, None);
            }
            return;
        }
        if VERSION.into_iter().any(has) {
            self.version = version_in(&String::from_utf8_lossy(bytes)).or(self.version);
        }
        self.driver_from_runtime |= has(DRIVER_FROM_RUNTIME);
        let matches = |signature: &Signature| {
            signature.cues.iter().copied().any(has)
                && (signature.with.is_empty() || signature.with.iter().copied().any(holds))
                && (signature.impact != Impact::Exits || !is_hearsay(bytes, above))
        };
        if let Some(position) = SIGNATURES.iter().position(matches).filter(|_| !holds(HARMLESS)) {
            self.sightings.entry(position).or_default().record(bytes, self.period);
        }
        if LAST_WORDS.into_iter().any(has) && is_exit(bytes) && !is_hearsay(bytes, above) {
            self.exit(bytes);
        }
    }

    fn exit(&mut self, line: &[u8]) {
        self.last_exit.get_or_insert_default().record(line, self.period);
        self.period += 1;
    }

    /// Looks for an exit in words that no cue covers. Only one near the end can be the last.
    fn read_ending(&mut self, ending: &str) {
        // To a user who may not read the journal, `journalctl` says only "-- No entries --".
        self.has_lines |=
            ending.lines().any(|line| !line.trim().is_empty() && !line.starts_with("-- "));
        let is_known = |line: &str| line.contains(STARTED) || is_exit(line.as_bytes());
        let unknown = ending.lines().rev().take_while(|line| !is_known(line));
        let mut crashed = false;
        for line in unknown {
            // The last error before systemd saw the kubelet fail is as good as a fatal line.
            crashed |= line.contains("Main process exited") && line.contains("/FAILURE");
            let excused = line.contains("invalid capacity 0") || line.contains("Skipping pod sync");
            if is_fatal(line) || (crashed && has_level(line, b'E') && !excused) {
                // A wrapper's echo of an exit that is already noted says less than that did.
                if self.last_exit.is_none() || !line.contains("exit status") {
                    self.exit(line.as_bytes());
                }
                return;
            }
        }
    }

    /// Each known cause seen, and whether it belongs to the present: the last exit, if the kubelet
    /// has not started since, or else the time since that start.
    pub(crate) fn causes(&self) -> impl Iterator<Item = (&'static Signature, &Sighting, bool)> {
        let last_attempt = self.last_exit.as_ref().map_or(self.running_since, |exit| exit.period);
        self.sightings.iter().map(move |(&position, sighting)| {
            let signature = &SIGNATURES[position];
            let since =
                if signature.impact == Impact::Exits { last_attempt } else { self.running_since };
            (signature, sighting, sighting.period >= since)
        })
    }

    pub(crate) fn is_empty(&self) -> bool {
        !self.has_lines
    }

    /// The line with which the kubelet last exited, unless it has started since.
    pub(crate) fn last_exit(&self) -> Option<&Sighting> {
        self.last_exit.as_ref()
    }

    /// Whether the kubelet took its cgroup driver from the runtime, and not from its settings.
    pub(crate) fn driver_is_from_runtime(&self) -> bool {
        self.driver_from_runtime
    }
}

impl Sighting {
    fn record(&mut self, line: &[u8], period: u64) {
        self.line.clear();
        self.line.extend_from_slice(line);
        self.count += 1;
        self.period = period;
    }

    /// The line without its layers of escaped quotes. A long one loses its middle.
    pub fn quote(&self) -> String {
        let mut line = String::from_utf8_lossy(&self.line).trim().replace('\t', " ");
        for escaped in ["\\\\\\\"", "\\\""] {
            line = line.replace(escaped, "\"");
        }
        if line.len() > LONGEST_QUOTE {
            let head = line.floor_char_boundary(LONGEST_QUOTE / 2);
            let tail = line.floor_char_boundary(line.len() - LONGEST_QUOTE / 2);
            line.replace_range(head..tail, " [...] ");
        }
        line
    }
}

fn is_exit(line: &[u8]) -> bool {
    LAST_WORDS.into_iter().any(|words| {
        let Some(at) = memmem::find(line, words.as_bytes()) else { return false };
        let before = line[..at].strip_suffix(b"\\").unwrap_or(&line[..at]);
        words != COMMAND_FAILED
            || before.is_empty()
            || MESSAGE.iter().any(|sign| before.ends_with(sign.as_bytes()))
    })
}

/// klog puts a value of several lines below its own line, indented by a tab.
fn is_hearsay(line: &[u8], above: &[u8]) -> bool {
    let is_indented =
        |line: &[u8]| line.starts_with(b"\t") || memmem::find(line, b": \t").is_some();
    let lines = std::iter::once(line).chain(above.rsplit(|&byte| byte == b'\n').skip(1));
    let heading = lines.into_iter().find(|line| !is_indented(line)).unwrap_or(line);
    HEARSAY.iter().any(|words| memmem::find(heading, words.as_bytes()).is_some())
}

fn version_in(line: &str) -> Option<Version> {
    let words = line.split(|c: char| !c.is_ascii_alphanumeric() && c != '.');
    words.filter(|word| word.starts_with("v1.")).find_map(|word| word.parse().ok())
}

fn is_fatal(line: &str) -> bool {
    let marks = ["level=fatal", "\"level\":\"fatal\"", "fatal error: "];
    // The kubelet quotes the output of probes and runtimes, inside its lines or indented below them.
    let is_quoted = line.contains('\t') || b"IWE".iter().any(|&level| has_level(line, level));
    let is_marked = has_level(line, b'F') || marks.iter().any(|mark| line.contains(mark));
    !is_quoted && (is_marked || line.starts_with("panic: ") || line.contains("]: panic: "))
}

/// Whether the line has a klog header, such as `E1225 11:15:29`, of this level.
fn has_level(line: &str, level: u8) -> bool {
    line.as_bytes().windows(9).any(|header| {
        let digits = [1, 2, 3, 4, 6, 7].iter().all(|&at| header[at].is_ascii_digit());
        header[0] == level && digits && header[5] == b' ' && header[8] == b':'
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cues_are_few_and_long_enough_for_the_vectorised_search() {
        assert!(cues().len() <= 64, "{} cues", cues().len());
        assert!(cues().iter().all(|cue| cue.len() >= 4));
    }

    #[test]
    fn a_line_is_found_wherever_the_buffer_ends() {
        let line = "E1225 x] default cpuset cannot be empty\n";
        for before in [line.len() + 1, line.len(), line.len() - 1, 20, 1, 0].map(|n| BUFFER - n) {
            let text = format!("{}\n{line}after\n", "x".repeat(before - 1));
            let mut log = Log::default();
            log.read(text.as_bytes()).unwrap();
            let quotes: Vec<_> = log.causes().map(|(_, seen, _)| seen.quote()).collect();
            assert_eq!(quotes, [line.trim()], "{before}");
        }
    }

    #[test]
    fn memory_does_not_grow_with_a_line_that_never_ends() {
        let text = "checkpoint is corrupted ".repeat(30_000);
        let mut log = Log::default();
        log.read(text.as_bytes()).unwrap();
        let (_, seen, _) = log.causes().next().unwrap();
        assert!(seen.line.capacity() <= 2 * BUFFER && seen.quote().len() < 2 * LONGEST_QUOTE);
    }
}
