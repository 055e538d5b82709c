//! Where a cgroup is, in terms that hold for every hierarchy.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A path below the cgroup root, such as `cpuherd/burstable`, or with a leading slash one from the
/// top of the node, such as `/system.slice`. It never has `..`. Parents sort before their children.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct CgroupPath(String);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a cgroup path; write it like /system.slice, with no \".\" or \"..\"")]
pub struct BadPath(String);

impl CgroupPath {
    /// The cgroup root, below which cpuherd makes its own.
    pub const ROOT: Self = Self(String::new());

    /// `name` is a folder entry or a checked name, so it holds no slash.
    pub fn join(&self, name: &str) -> Self {
        if self.0.is_empty() { Self(name.to_owned()) } else { Self([&self.0, "/", name].concat()) }
    }

    pub fn parent(&self) -> Option<Self> {
        match self.0.rsplit_once('/') {
            Some(("", _)) => None,
            Some((parent, _)) => Some(Self(parent.to_owned())),
            None => (!self.0.is_empty()).then_some(Self::ROOT),
        }
    }

    /// Its parent, and so on up.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> + use<> {
        std::iter::successors(self.parent(), Self::parent)
    }

    pub fn name(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }

    /// The systemd unit that it is named after. A leading `_` keeps it from meeting a control file.
    pub fn unit(&self) -> &str {
        self.name().strip_prefix('_').unwrap_or(self.name())
    }

    /// Whether it is named and placed as systemd's own services, scopes and slices are, and is not
    /// something below a delegated one.
    pub fn is_of_a_unit(&self) -> bool {
        let mut kinds = self
            .0
            .rsplit('/')
            .filter(|name| !name.is_empty())
            .map(|name| name.rsplit_once('.').unzip().1);
        matches!(kinds.next(), Some(Some("slice" | "service" | "scope")))
            && kinds.all(|kind| kind == Some("slice"))
    }

    /// Whether this is `ancestor` or below it.
    pub fn is_within(&self, ancestor: &Self) -> bool {
        match self.0.strip_prefix(&ancestor.0) {
            Some(_) if ancestor.0.is_empty() => !self.is_outside(),
            Some(rest) => rest.is_empty() || rest.starts_with('/'),
            None => false,
        }
    }

    /// Whether it starts from the top of the node, and so is not cpuherd's own.
    pub fn is_outside(&self) -> bool {
        self.0.starts_with('/')
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for CgroupPath {
    type Error = BadPath;

    fn try_from(text: String) -> Result<Self, BadPath> {
        let mut names = text.strip_prefix('/').unwrap_or(&text).split('/');
        if text.is_empty() || names.all(|name| !matches!(name, "" | "." | "..")) {
            Ok(Self(text))
        } else {
            Err(BadPath(text))
        }
    }
}

impl fmt::Display for CgroupPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_empty() { "the cgroup root" } else { &self.0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(text: &str) -> CgroupPath {
        text.to_owned().try_into().unwrap()
    }

    #[test]
    fn no_path_climbs_or_names_the_real_root() {
        for text in ["/", "..", "a/../b", "/a/.", "a//b", "a/"] {
            assert!(CgroupPath::try_from(text.to_owned()).is_err(), "{text}");
        }
    }

    #[test]
    fn a_longer_name_is_not_a_child() {
        assert!(path("top/pod-a/x").is_within(&path("top/pod-a")));
        assert!(!path("top/pod-a-2").is_within(&path("top/pod-a")));
        assert!(path("top").is_within(&CgroupPath::ROOT));
        assert!(!path("/system.slice").is_within(&CgroupPath::ROOT));
    }
}
