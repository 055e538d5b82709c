//! Named resources and lists of amounts, as in a pod's `requests` or in `kubeReserved`.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{AddAssign, SubAssign};
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Bytes, MilliCpu, Quantity, QuantityError, serde_as_text};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Resource {
    Cpu,
    Memory,
    /// Huge pages of this size, counted in bytes.
    HugePages(Bytes),
    EphemeralStorage,
    Pods,
    Pid,
    /// Any other name, such as a device plugin's `example.com/gpu`.
    Other(String),
}

impl Resource {
    /// Whether this lives on a NUMA node: ordinary memory or huge pages.
    pub fn is_memory(&self) -> bool {
        matches!(self, Self::Memory | Self::HugePages(_))
    }
}

impl FromStr for Resource {
    type Err = QuantityError;

    fn from_str(name: &str) -> Result<Self, QuantityError> {
        Ok(match name {
            "cpu" => Self::Cpu,
            "memory" => Self::Memory,
            "ephemeral-storage" => Self::EphemeralStorage,
            "pods" => Self::Pods,
            "pid" => Self::Pid,
            _ => match name.strip_prefix("hugepages-") {
                Some(size) => Self::HugePages(size.parse::<Quantity>()?.to_bytes()),
                None => Self::Other(name.to_owned()),
            },
        })
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cpu => "cpu",
            Self::Memory => "memory",
            Self::HugePages(size) => return write!(f, "hugepages-{}", Quantity::from(*size)),
            Self::EphemeralStorage => "ephemeral-storage",
            Self::Pods => "pods",
            Self::Pid => "pid",
            Self::Other(name) => name,
        })
    }
}

serde_as_text!(Resource);

/// An amount for each of some resources. Subtraction stops at zero.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ResourceList(
    /// In order of resource. Most lists have two entries, for which a map would take 450 bytes.
    Vec<(Resource, Quantity)>,
);

impl<'de> Deserialize<'de> for ResourceList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(BTreeMap::<Resource, Quantity>::deserialize(deserializer)?.into_iter().collect())
    }
}

/// What is counted is written without a binary suffix: 4096 pods, and not `4Ki`.
impl Serialize for ResourceList {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter().map(|(resource, amount)| {
            let is_counted = matches!(resource, Resource::Cpu | Resource::Pods | Resource::Pid);
            let is_whole = Quantity::whole(amount.to_count()) == amount;
            let text = if is_counted && is_whole {
                amount.to_count().to_string()
            } else {
                amount.to_string()
            };
            (resource, text)
        }))
    }
}

impl ResourceList {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The amount, if one is listed. A listed zero is not the same as none.
    pub fn get(&self, resource: &Resource) -> Option<Quantity> {
        self.position(resource).ok().map(|at| self.0[at].1)
    }

    /// The amount, or zero.
    pub fn amount(&self, resource: &Resource) -> Quantity {
        self.get(resource).unwrap_or_default()
    }

    pub fn cpu(&self) -> MilliCpu {
        self.amount(&Resource::Cpu).to_millis()
    }

    pub fn memory(&self) -> Bytes {
        self.amount(&Resource::Memory).to_bytes()
    }

    pub fn set(&mut self, resource: Resource, amount: impl Into<Quantity>) {
        match self.position(&resource) {
            Ok(at) => self.0[at].1 = amount.into(),
            Err(at) => self.0.insert(at, (resource, amount.into())),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Resource, Quantity)> {
        self.0.iter().map(|(resource, amount)| (resource, *amount))
    }

    /// Raises each amount to at least the one in `other`.
    pub fn raise_to(&mut self, other: &Self) {
        for (resource, amount) in other.iter() {
            self.set(resource.clone(), self.amount(resource).max(amount));
        }
    }

    fn position(&self, resource: &Resource) -> Result<usize, usize> {
        self.0.binary_search_by(|(listed, _)| listed.cmp(resource))
    }
}

impl AddAssign<&Self> for ResourceList {
    fn add_assign(&mut self, other: &Self) {
        for (resource, amount) in other.iter() {
            self.set(resource.clone(), self.amount(resource) + amount);
        }
    }
}

impl SubAssign<&Self> for ResourceList {
    fn sub_assign(&mut self, other: &Self) {
        for (resource, amount) in &mut self.0 {
            *amount = amount.saturating_sub(other.amount(resource));
        }
    }
}

impl FromIterator<(Resource, Quantity)> for ResourceList {
    fn from_iter<I: IntoIterator<Item = (Resource, Quantity)>>(amounts: I) -> Self {
        let mut list = Self::default();
        for (resource, amount) in amounts {
            list.set(resource, amount);
        }
        list
    }
}

/// The kubelet's flag syntax: `cpu=500m,memory=1Gi`.
impl FromStr for ResourceList {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, QuantityError> {
        let pair = |pair: &str| {
            let (name, amount) = pair.split_once('=').unwrap_or((pair, ""));
            Ok((name.trim().parse()?, amount.parse()?))
        };
        text.split(',').filter(|part| !part.trim().is_empty()).map(pair).collect()
    }
}

/// Requests and limits, after the API server's defaulting: a limit implies a request.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Requirements {
    #[serde(skip_serializing_if = "ResourceList::is_empty")]
    pub requests: ResourceList,
    #[serde(skip_serializing_if = "ResourceList::is_empty")]
    pub limits: ResourceList,
}

impl Requirements {
    /// Requests equal to `limits`.
    pub fn exactly(limits: ResourceList) -> Self {
        Self { requests: limits.clone(), limits }
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty() && self.limits.is_empty()
    }

    /// The limit, unless it is absent or zero, which Kubernetes reads as no limit.
    pub fn limit(&self, resource: &Resource) -> Option<Quantity> {
        self.limits.get(resource).filter(|limit| !limit.is_zero())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_the_same_in_any_order_and_the_last_amount_counts() {
        let list: ResourceList = "pods=1,cpu=3,memory=1,cpu=2".parse().unwrap();
        assert_eq!(list, "cpu=2,memory=1,pods=1".parse().unwrap());
        assert_eq!(list, serde_json::from_str(r#"{"memory":"1","pods":"1","cpu":"2"}"#).unwrap());
    }

    #[test]
    fn only_sizes_are_written_with_binary_suffixes() {
        let list: ResourceList =
            "cpu=1024,pods=65536,memory=65536,hugepages-2048Ki=1Gi".parse().unwrap();
        assert_eq!(
            serde_json::to_string(&list).unwrap(),
            r#"{"cpu":"1024","memory":"64Ki","hugepages-2Mi":"1Gi","pods":"65536"}"#
        );
    }
}
