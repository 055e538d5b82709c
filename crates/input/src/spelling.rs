//! Guesses which known word a user meant.

/// The word of `known` that `word` is a slip of. Case, dashes and underscores do not count.
pub fn closest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = bare(word);
    let slips = if word.len() < 8 { 1 } else { 2 };
    known
        .into_iter()
        .map(|candidate| (bare(candidate), candidate))
        .filter(|(bare, _)| bare.len().abs_diff(word.len()) <= slips)
        .map(|(bare, candidate)| (strsim::osa_distance(&word, &bare), candidate))
        .filter(|&(distance, _)| distance <= slips)
        .min_by_key(|&(distance, _)| distance)
        .map(|(_, candidate)| candidate)
}

/// What to do about a `word` that is not one of `known`.
pub fn advice<'a>(word: &str, known: impl IntoIterator<Item = &'a str> + Clone) -> String {
    if let Some(meant) = closest(word, known.clone()) {
        return format!("did you mean {meant}?");
    }
    match known.into_iter().collect::<Vec<_>>().split_last() {
        Some((last, others)) if !others.is_empty() => {
            format!("use {} or {last}", others.join(", "))
        }
        Some((only, _)) => format!("use {only}"),
        None => "remove it".into(),
    }
}

fn bare(word: &str) -> String {
    word.chars().filter(|c| !matches!(c, '-' | '_')).map(|c| c.to_ascii_lowercase()).collect()
}
