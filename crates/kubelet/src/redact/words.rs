//! Which words are recognised.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use super::HIDDEN;
use super::vocabulary::VOCABULARY;

/// Longer than any name in the kubelet's source.
const LONGEST_WORD: usize = 64;
/// These set off the login and the query of a URL.
const URL_SIGNS: [char; 3] = ['@', '?', '&'];

static KNOWN: LazyLock<BTreeSet<&str>> = LazyLock::new(|| VOCABULARY.split_whitespace().collect());

/// Each run of letters and digits, with its offset.
pub fn words(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let words = text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.map(|word| (word.as_ptr().addr() - text.as_ptr().addr(), word))
}

/// Whether `text` has only amounts and words of the kubelet's vocabulary.
pub fn is_known(text: &str) -> bool {
    !text.contains(URL_SIGNS) && words(text).all(|(_, word)| is_amount(word) || is_known_word(word))
}

/// Whether `text` could be a setting's name or value, even a misspelt one or a later release's.
pub fn is_plain(text: &str) -> bool {
    !text.contains(URL_SIGNS) && words(text).all(|(_, word)| is_plain_word(word))
}

/// A word of the vocabulary, or several joined, perhaps with an index: `node0`, `cpuManagerPolicy`.
pub fn is_known_word(word: &str) -> bool {
    if word.len() > LONGEST_WORD || !word.is_ascii() {
        return false;
    }
    let word = word.to_ascii_lowercase();
    let stem = word.trim_end_matches(|c: char| c.is_ascii_digit());
    KNOWN.contains(word.as_str())
        || (word.len() - stem.len() <= 2 && (KNOWN.contains(stem) || is_compound(stem)))
}

/// Parts of one or two letters do not count, since random text is full of them.
fn is_compound(word: &str) -> bool {
    let mut ends = vec![0];
    for end in 3..=word.len() {
        if ends.iter().any(|&start| end - start >= 3 && KNOWN.contains(&word[start..end])) {
            ends.push(end);
        }
    }
    !word.is_empty() && ends.last() == Some(&word.len())
}

/// A number, a quantity, a duration or part of a time stamp: `8`, `512Mi`, `1h30m0s`, `25T11`.
pub fn is_amount(word: &str) -> bool {
    const UNITS: &str = "n u m k K M G T P E e Ki Mi Gi Ti Pi Ei kB KB MB GB KiB MiB GiB \
                         ns us µs μs ms s h Z";
    let is_unit = |unit: &str| unit.is_empty() || UNITS.split(' ').any(|known| known == unit);
    word.len() <= 20
        && word.starts_with(|c: char| c.is_ascii_digit())
        && word.split(|c: char| c.is_ascii_digit()).all(is_unit)
}

/// A known word, an amount, or what reads as words: `statc`, `100Mib`, `IPv6DualStack`.
pub fn is_plain_word(word: &str) -> bool {
    let after_number = word.trim_start_matches(|c: char| c.is_ascii_digit());
    let has_odd_unit = word.len() <= 12
        && after_number.len() <= 3
        && after_number.chars().all(|c| c.is_ascii_alphabetic());
    has_odd_unit || is_amount(word) || reads_as_words(word) || is_known_word(word)
}

/// Generated text has digits among its letters, is long, or changes case every few letters.
fn reads_as_words(word: &str) -> bool {
    let letters = ["v1", "V1", "v2", "V2", "v4", "v6"]
        .iter()
        .fold(word.to_owned(), |word, version| word.replace(version, "v"));
    let stretches: Vec<_> = letters
        .as_bytes()
        .chunk_by(|a, b| a.is_ascii_uppercase() == b.is_ascii_uppercase())
        .collect();
    let fits =
        |stretch: &&[u8]| stretch.len() <= if stretch[0].is_ascii_uppercase() { 7 } else { 14 };
    word.len() <= LONGEST_WORD
        && letters.bytes().all(|byte| byte.is_ascii_alphabetic())
        && stretches.iter().all(fits)
        && 5 * stretches.len() <= 2 * letters.len() + 8
}

/// A parser's message about `file`, less the unknown words that it may have quoted from it.
pub fn without_words_of(file: &[u8], message: &str) -> String {
    let (file, mut kept) = (String::from_utf8_lossy(file), message.to_owned());
    for (at, word) in words(message).collect::<Vec<_>>().into_iter().rev() {
        if word.len() > 4 && !is_known_word(word) && file.contains(word) {
            kept.replace_range(at..at + word.len(), HIDDEN);
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_known_or_plain_or_neither() {
        let cases = [
            ("a usual path", "/etc/kubernetes/pki/ca.crt", true, true),
            ("a socket", "unix:///run/containerd/containerd.sock", true, true),
            ("amounts", "0-3,8 1.5Gi 1h30m0s 7.5% 10.96.0.10", true, true),
            ("a joined name", "reservedSystemCPUs", true, true),
            ("what hides a value", HIDDEN, true, true),
            ("a slip", "statc", false, true),
            ("a wrong unit", "100Mib", false, true),
            ("a template", "${KUBE_MEMORY_SIZE_WANTED}", false, true),
            (
                "gates",
                "IPv6DualStack CustomCPUCFSQuotaPeriod WinDSR InTreePluginAWSUnregister",
                false,
                true,
            ),
            ("a login of known words", "unix://root:default@host", false, false),
            ("letters and digits", "hunter2", false, false),
            ("hexadecimal", "9f86d081884c7d65", false, false),
            ("mixed case", "wJalrXUtnFEMIbPxRfiCY", false, false),
            ("one long word", "correcthorsebatterystaple", false, false),
            ("another script", "пароль", false, false),
        ];
        for (why, text, known, plain) in cases {
            assert_eq!((is_known(text), is_plain(text)), (known, plain), "{why}");
        }
    }
}
