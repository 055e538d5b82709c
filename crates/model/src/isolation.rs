//! Who is kept off a workload's exclusive CPUs.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Each level includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Isolation {
    /// Other workloads, which is all that the kubelet means by exclusive.
    #[default]
    Workloads,
    /// Every other process, and the kernel threads that can be moved.
    Host,
    /// Interrupts and unbound kernel work. The other threads of its cores stay idle.
    Full,
}

impl Isolation {
    pub const NAMES: [(&str, Self); 3] =
        [("workloads", Self::Workloads), ("host", Self::Host), ("full", Self::Full)];
}

impl fmt::Display for Isolation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize].0)
    }
}

impl FromStr for Isolation {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let found = Self::NAMES.into_iter().find(|&(name, _)| name == text);
        found.map(|(_, level)| level).ok_or("the levels are workloads, host and full")
    }
}
