//! One mounted cgroup hierarchy: its folders and their members. A path is relative to the cgroup
//! root, which is `""`.

use std::collections::BTreeMap;
use std::iter::successors;

use cpuherd_engine::cgroup::{Controllers, Values};
use cpuherd_model::Pid;

/// Why the kernel refuses a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Errno {
    Access,
    Busy,
    Invalid,
    NoEntry,
    NoSpace,
}

pub fn refuse_if(condition: bool, errno: Errno) -> Result<(), Errno> {
    if condition { Err(errno) } else { Ok(()) }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cgroup {
    /// Those that differ from a new cgroup's.
    pub values: Values,
    pub subtree_control: Controllers,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hierarchy {
    pub controllers: Controllers,
    pub cgroups: BTreeMap<String, Cgroup>,
    /// A process with no entry is somewhere outside the cgroup root.
    pub members: BTreeMap<Pid, String>,
}

pub fn parent(path: &str) -> Option<&str> {
    (!path.is_empty()).then(|| path.rsplit_once('/').map_or("", |(parent, _)| parent))
}

/// `path`, then each cgroup above it.
pub fn lineage(path: &str) -> impl Iterator<Item = &str> {
    successors(Some(path), |path| parent(path))
}

pub fn is_within(path: &str, ancestor: &str) -> bool {
    let rest = path.strip_prefix(ancestor);
    ancestor.is_empty() || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

impl Hierarchy {
    pub fn new(controllers: Controllers) -> Self {
        let cgroups = BTreeMap::from([(String::new(), Cgroup::default())]);
        Self { controllers, cgroups, members: BTreeMap::new() }
    }

    pub fn has(&self, path: &str) -> bool {
        self.cgroups.contains_key(path)
    }

    /// `path` and all below it, parents first.
    pub fn subtree(&self, path: &str) -> impl DoubleEndedIterator<Item = &String> {
        self.cgroups.keys().filter(move |other| is_within(other, path))
    }

    pub fn children(&self, path: &str) -> impl Iterator<Item = &String> {
        self.subtree(path).filter(move |other| parent(other) == Some(path))
    }

    pub fn processes_at(&self, path: &str) -> impl Iterator<Item = Pid> {
        self.members.iter().filter(move |(_, home)| *home == path).map(|(&pid, _)| pid)
    }

    pub fn processes_within(&self, path: &str) -> impl Iterator<Item = Pid> {
        self.members.iter().filter(move |(_, home)| is_within(home, path)).map(|(&pid, _)| pid)
    }

    pub fn is_populated(&self, path: &str) -> bool {
        self.processes_within(path).next().is_some()
    }

    /// A folder that exists is no error.
    pub fn mkdir(&mut self, path: &str) -> Result<(), Errno> {
        refuse_if(parent(path).is_some_and(|parent| !self.has(parent)), Errno::NoEntry)?;
        self.cgroups.entry(path.to_owned()).or_default();
        Ok(())
    }

    pub fn rmdir(&mut self, path: &str) -> Result<(), Errno> {
        refuse_if(self.is_populated(path) || self.children(path).next().is_some(), Errno::Busy)?;
        self.cgroups.remove(path).map(drop).ok_or(Errno::NoEntry)
    }
}
