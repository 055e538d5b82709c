//! The command that a systemd service would run, after its drop-ins and environment files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::Origin;
use super::reader::ConfigurationReader;
use super::words::{self, UnitVariables, Word};
use crate::checkpoint::{CPU_FILE, MEMORY_FILE};

/// Of files with one name, the first counts.
const FOLDERS: [&str; 9] = [
    "/etc/systemd/system.control",
    "/run/systemd/system.control",
    "/run/systemd/transient",
    "/etc/systemd/system",
    "/run/systemd/system",
    "/run/systemd/generator",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
];

#[derive(Default)]
struct ServiceSection {
    exec_start: Vec<Word>,
    deletions: BTreeMap<String, Origin>,
    environment: UnitVariables,
    environment_files: Vec<Word>,
}

/// The services with a file or drop-ins, whose names contain `part`.
pub fn named_like(reader: &ConfigurationReader, part: &str) -> BTreeSet<String> {
    let names = FOLDERS.iter().flat_map(|folder| reader.list(folder));
    let names = names.map(|name| name.trim_end_matches(".d").to_owned());
    names.filter(|name| name.ends_with(".service") && name.contains(part)).collect()
}

pub fn is_enabled(reader: &ConfigurationReader, unit: &str) -> bool {
    reader.exists(Path::new("/etc/systemd/system/multi-user.target.wants").join(unit))
}

/// The program and its arguments. Empty if there is no such service.
pub fn command(reader: &mut ConfigurationReader, unit: &str) -> Vec<Word> {
    let mut service = ServiceSection::default();
    for path in fragments(reader, unit) {
        if reader.files.read_link(&path).is_ok_and(|target| target == Path::new("/dev/null")) {
            reader.notes.push(format!("{} is masked", path.display()));
        } else if let Some(text) = reader.text(&path, None) {
            for (key, words) in directives(&path, &text) {
                service.set(&key, words);
            }
        }
    }
    // Files win over `Environment=`, wherever each is written.
    for file in &service.environment_files {
        let needed_by = Some(&file.origin).filter(|_| !file.text.starts_with('-'));
        for path in matching(reader, Path::new(file.text.trim_start_matches('-'))) {
            service.environment.extend(environment_file(reader, &path, needed_by));
        }
    }
    reader.deletions = std::mem::take(&mut service.deletions);
    service.expanded()
}

pub fn environment_file(
    reader: &mut ConfigurationReader,
    path: &Path,
    needed_by: Option<&Origin>,
) -> UnitVariables {
    let mut assignments =
        words::assignments(path, &reader.text(path, needed_by).unwrap_or_default());
    assignments.retain(|(name, value)| {
        if name.starts_with("export ") {
            reader.notes.push(format!("{}: systemd ignores a line with `export`", value.origin));
        }
        words::is_name(name)
    });
    assignments.into_iter().collect()
}

/// The unit's file, then its drop-ins in order of name.
fn fragments(reader: &ConfigurationReader, unit: &str) -> Vec<PathBuf> {
    let mut drop_ins = BTreeMap::new();
    for name in [unit, "service"] {
        for folder in FOLDERS.map(|folder| Path::new(folder).join(format!("{name}.d"))) {
            for name in reader.list(&folder) {
                let path = folder.join(&name);
                if path.extension().is_some_and(|extension| extension == "conf") {
                    drop_ins.entry(name).or_insert(path);
                }
            }
        }
    }
    let main = FOLDERS.iter().map(|folder| Path::new(folder).join(unit)).find(|p| reader.exists(p));
    main.into_iter().chain(drop_ins.into_values()).collect()
}

/// The files that a name with one `*` stands for.
fn matching(reader: &ConfigurationReader, pattern: &Path) -> Vec<PathBuf> {
    let wildcard = pattern.file_name().and_then(|name| name.to_str()?.split_once('*'));
    let (Some((start, end)), Some(folder)) = (wildcard, pattern.parent()) else {
        return vec![pattern.to_owned()];
    };
    let names = reader.list(folder).into_iter();
    let fits = |name: &String| name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end));
    names.filter(fits).map(|name| folder.join(name)).collect()
}

/// The directives of `[Service]`, each as words that know their line.
fn directives(path: &Path, text: &str) -> Vec<(String, Vec<Word>)> {
    let (mut found, mut in_service) = (Vec::new(), false);
    // The logical line so far, and the offset at which each of its lines starts.
    let (mut joined, mut starts) = (String::new(), Vec::<(usize, u32)>::new());
    for (line, number) in text.lines().chain([""]).map(str::trim).zip(1..) {
        if line.starts_with(['#', ';']) {
            continue;
        }
        starts.push((joined.len(), number));
        if let Some(start) = line.strip_suffix('\\') {
            joined.extend([start, " "]);
            continue;
        }
        joined.push_str(line);
        if joined.starts_with('[') {
            in_service = joined == "[Service]";
        } else if let Some((key, value)) = joined.split_once('=').filter(|_| in_service) {
            let word = |(offset, text): (usize, String)| {
                let lines = starts.partition_point(|&(start, _)| start <= key.len() + 1 + offset);
                Word {
                    text: text.replace("%%", "%"),
                    origin: Origin::at(path, Some(starts[lines - 1].1)),
                }
            };
            found
                .push((key.trim().to_owned(), words::split(value).into_iter().map(word).collect()));
        }
        joined.clear();
        starts.clear();
    }
    found
}

impl ServiceSection {
    /// An empty value resets what earlier lines gave.
    fn set(&mut self, key: &str, words: Vec<Word>) {
        match key {
            "ExecStart" => self.exec_start = words,
            "ExecStartPre" => self.before_start(&words),
            "EnvironmentFile" if words.is_empty() => self.environment_files.clear(),
            // systemd ignores a path that is not absolute.
            "EnvironmentFile" => self.environment_files.extend(
                words.into_iter().filter(|word| word.text.trim_start_matches('-').starts_with('/')),
            ),
            "Environment" if words.is_empty() => self.environment.clear(),
            "Environment" => self.environment.extend(words.into_iter().filter_map(|word| {
                let (name, value) = word.text.split_once('=')?;
                Some((name.to_owned(), Word { text: value.to_owned(), origin: word.origin }))
            })),
            _ => {}
        }
    }

    fn before_start(&mut self, words: &[Word]) {
        let parts = || words.iter().flat_map(|word| word.text.split([' ', '/', ';', '-']));
        let has = |wanted: &str| parts().any(|part| part == wanted);
        // A repair puts back what an earlier command deleted.
        if words.is_empty() || (has("cpuherd") && has("repair")) {
            self.deletions.clear();
        }
        for file in [CPU_FILE, MEMORY_FILE].into_iter().filter(|file| has("rm") && has(file)) {
            self.deletions.insert(file.to_owned(), words[0].origin.clone());
        }
    }

    fn expanded(mut self) -> Vec<Word> {
        if let Some(program) = self.exec_start.first_mut() {
            let path = program.text.trim_start_matches(['@', '-', ':', '+', '!']).to_owned();
            let prefixes = std::mem::replace(&mut program.text, path);
            // After `@`, the second word is only what the program is told its name is.
            if prefixes.split('/').next().is_some_and(|p| p.contains('@'))
                && self.exec_start.len() > 1
            {
                self.exec_start.remove(1);
            }
        }
        // `sh -c '… kubelet $FLAGS'`: for a plain command, the shell splits much as systemd does.
        if let [shell, option, script, ..] = &self.exec_start[..]
            && shell.text.ends_with("sh")
            && option.text.starts_with('-')
            && option.text.ends_with('c')
        {
            let word = |(_, text): (_, String)| {
                let text = text.replace("$$", "$");
                let name = text.strip_prefix("${").and_then(|rest| rest.strip_suffix('}'));
                let bare = name.filter(|name| words::is_name(name)).map(|name| format!("${name}"));
                Word { text: bare.unwrap_or(text), origin: script.origin.clone() }
            };
            let words = words::split(&script.text).into_iter().map(word);
            let is_argument =
                |word: &Word| !word.text.trim_start_matches('2').starts_with(['>', '|']);
            self.exec_start = words.take_while(is_argument).collect();
        }
        self.exec_start.iter().flat_map(|word| words::expand(word, &self.environment)).collect()
    }
}
