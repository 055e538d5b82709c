//! The kernel's files, written again with only numbers and the words that cpuherd reads.

use cpuherd_kubelet::redact::{is_amount, is_plain};

use crate::evidence::CONTROLLERS;
use crate::{CgroupMount, CgroupMounts};

/// Stands for a word that is not recognised. No reader can parse it either.
const UNKNOWN: &str = "?";

const STATES: &str = "domain invalid isolated max member root threaded";
/// Of the files that have a name and a number on each line.
const COUNTERS: &str = "MemTotal: SwapTotal: active_file hierarchical_memory_limit inactive_file \
    nr_periods nr_throttled populated slab_reclaimable throttled_time throttled_usec \
    total_active_file total_inactive_file usage_usec";

fn is_among(words: &str, word: &str) -> bool {
    words.split_whitespace().any(|known| known == word)
}

/// A number, or a list such as `0-3,8`.
fn is_numeric(word: &str) -> bool {
    word.split(['-', ',']).all(|part| part.len() <= 20 && part.bytes().all(|b| b.is_ascii_digit()))
}

fn each_line(text: &str, rewrite: impl Fn(&str) -> Option<String>) -> String {
    text.lines().filter_map(rewrite).map(|line| line + "\n").collect()
}

fn each_word(line: &str, is_kept: impl Fn(&str) -> bool) -> String {
    let words = line.split_whitespace().map(|word| if is_kept(word) { word } else { UNKNOWN });
    words.collect::<Vec<_>>().join(" ")
}

/// Numbers, lists, controllers and states.
pub fn values(text: &str) -> String {
    let is_kept =
        |word: &str| is_numeric(word) || is_among(CONTROLLERS, word) || is_among(STATES, word);
    each_line(text, |line| Some(each_word(line, is_kept)))
}

/// `00000001,000000ff`
pub fn mask(text: &str) -> String {
    let is_part = |part: &str| part.len() <= 8 && part.bytes().all(|byte| byte.is_ascii_hexdigit());
    each_line(text, |line| Some(each_word(line, |word| word.split(',').all(is_part))))
}

pub fn counters(text: &str) -> String {
    each_line(text, |line| {
        // A NUMA node's lines begin with `Node 0`.
        let mut words = line.split_whitespace().skip_while(|word| !is_among(COUNTERS, word));
        let (name, number) = (words.next()?, words.next()?.parse::<u64>().ok()?);
        let unit = if name.ends_with(':') { " kB" } else { "" };
        Some(format!("{name} {number}{unit}"))
    })
}

/// `6.12.48` from `6.12.48+deb13-amd64`.
pub fn release(text: &str) -> String {
    let numbers = text.split(|c: char| !c.is_ascii_digit() && c != '.').next();
    format!("{}\n", numbers.unwrap_or_default())
}

pub fn boot_id(text: &str) -> String {
    let is_uuid = |id: &str| {
        id.split('-').map(str::len).eq([8, 4, 4, 4, 12])
            && id.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
    };
    each_line(text, |line| Some(each_word(line, |id| is_uuid(id) || is_plain(id))))
}

/// Only whether PID 1 is systemd matters.
pub fn init_name(text: &str) -> String {
    each_line(text, |line| Some(each_word(line, |name| name == "systemd")))
}

/// The names of the swap areas, which a finding gives.
pub fn swaps(text: &str) -> String {
    let areas = text.lines().skip(1).filter_map(|line| line.split_whitespace().next());
    let areas = areas.filter(|area| area.starts_with('/'));
    ["Filename"].into_iter().chain(areas).flat_map(|name| [name, "\n"]).collect()
}

/// `/proc/PID/cgroup`, for the hierarchies that cpuherd knows.
pub fn memberships(text: &str) -> String {
    each_line(text, |line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
        [id, controllers, path] if is_amount(id) && path.starts_with('/') => {
            let is_known =
                controllers.split_terminator(',').all(|name| is_among(CONTROLLERS, name));
            is_known.then(|| line.to_owned())
        }
        _ => Some(UNKNOWN.to_owned()),
    })
}

/// The mounts of cgroup hierarchies, without their sources and other options.
pub fn mountinfo(text: &str) -> String {
    let escaped = |path: &str| {
        let escapes = [("\\", "\\134"), (" ", "\\040"), ("\t", "\\011"), ("\n", "\\012")];
        escapes.iter().fold(path.to_owned(), |path, (plain, escape)| path.replace(plain, escape))
    };
    let line = |(mount, id): (&CgroupMount, usize)| {
        let known = mount.options.iter().flatten().filter(|name| is_among(CONTROLLERS, name));
        let options: String = known.flat_map(|name| [",", name]).collect();
        let kind = if mount.options.is_some() { "cgroup" } else { "cgroup2" };
        let access = if mount.is_read_only { "ro" } else { "rw" };
        let (top, point) = (escaped(&mount.top), escaped(&mount.point.to_string_lossy()));
        (mount.options.is_none() || !options.is_empty())
            .then(|| format!("{id} 0 0:0 {top} {point} {access} - {kind} {kind} rw{options}\n"))
    };
    CgroupMounts::parse(text).0.iter().zip(1..).filter_map(line).collect()
}
