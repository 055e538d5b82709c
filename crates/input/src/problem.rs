//! What is wrong with an input, as data.

use std::fmt;

use cpuherd_model::OneLine;
use serde::Serialize;

/// One fault, and the way out of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Problem {
    /// The path to the value, such as `kubeReserved.cpu`. Empty for the file as a whole.
    pub key: String,
    pub line: Option<u32>,
    pub cause: String,
    /// What to write instead. Empty where the cause already says it.
    pub remedy: String,
    /// The settings are sound, but not on this machine. That must never stop a live node.
    pub depends_on_machine: bool,
}

/// Every problem of one file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct InputError {
    pub file: String,
    pub problems: Vec<Problem>,
}

impl Problem {
    pub(crate) fn new(key: &str, cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { key: key.into(), cause: cause.into(), remedy: remedy.into(), ..Self::default() }
    }

    /// A problem with the file as a whole.
    pub(crate) fn of_file(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::new("", cause, remedy)
    }

    /// Line 0 is an unknown one.
    pub(crate) fn at(self, line: u32) -> Self {
        Self { line: (line > 0).then_some(line), ..self }
    }

    /// As compilers write it: `FILE:LINE: key: cause; remedy`.
    pub fn in_file(&self, file: &str) -> String {
        let file = OneLine(file);
        match self.line {
            Some(line) => format!("{file}:{line}: {self}"),
            None => format!("{file}: {self}"),
        }
    }
}

impl InputError {
    pub(crate) fn new(file: &str, problems: impl IntoIterator<Item = Problem>) -> Self {
        let mut problems: Vec<_> = problems.into_iter().collect();
        problems.sort_by_key(|problem| problem.line.unwrap_or(u32::MAX));
        Self { file: file.to_owned(), problems }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.key.is_empty() {
            write!(f, "{}: ", OneLine(&self.key))?;
        }
        OneLine(&self.cause).fmt(f)?;
        if !self.remedy.is_empty() {
            write!(f, "; {}", OneLine(&self.remedy))?;
        }
        Ok(())
    }
}

impl fmt::Display for InputError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let [problem] = &self.problems[..] {
            return f.write_str(&problem.in_file(&self.file));
        }
        write!(f, "{} problems in {}", self.problems.len(), OneLine(&self.file))?;
        self.problems.iter().try_for_each(|problem| write!(f, "\n{}", problem.in_file(&self.file)))
    }
}
