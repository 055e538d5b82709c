//! Sets of CPUs and of NUMA nodes, written as the kernel writes them: `0-3,8`.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::ops::{BitAnd, BitAndAssign, BitOr, BitOrAssign, Sub, SubAssign};
use std::str::FromStr;

use fixedbitset::FixedBitSet;

use crate::words::plural;
use crate::{CpuId, NodeId, serde_as_text};

/// Eight times the kernel's largest `NR_CPUS`. It bounds what a typing error can allocate.
const LARGEST_ID: u32 = 65_535;

pub type CpuSet = IdSet<CpuId>;
pub type NodeSet = IdSet<NodeId>;

/// An id that can be a member of an [`IdSet`].
pub trait Id: Copy + Ord {
    /// What a sentence calls one.
    const NOUN: &str;

    fn from_number(number: u32) -> Self;
    fn number(self) -> u32;
}

impl Id for CpuId {
    const NOUN: &str = "CPU";

    fn from_number(number: u32) -> Self {
        Self(number)
    }

    fn number(self) -> u32 {
        self.0
    }
}

impl Id for NodeId {
    const NOUN: &str = "node";

    fn from_number(number: u32) -> Self {
        Self(number)
    }

    fn number(self) -> u32 {
        self.0
    }
}

/// A set of ids. `|`, `&` and `-` work on references.
#[derive(Clone)]
pub struct IdSet<T> {
    bits: FixedBitSet,
    member: PhantomData<T>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum IdSetError {
    #[error("{0:?} is not a number or a range; write a list such as 0-3,8")]
    Malformed(String),
    #[error("the range {0} runs backwards; put the lower number first")]
    Backwards(String),
    #[error("{0} goes above {LARGEST_ID}, the largest id there can be")]
    TooLarge(String),
}

impl<T: Id> IdSet<T> {
    pub const fn new() -> Self {
        Self { bits: FixedBitSet::new(), member: PhantomData }
    }

    pub fn len(&self) -> usize {
        self.bits.count_ones(..)
    }

    pub fn is_empty(&self) -> bool {
        self.bits.is_clear()
    }

    pub fn contains(&self, id: T) -> bool {
        self.bits.contains(id.number() as usize)
    }

    pub fn insert(&mut self, id: T) {
        self.bits.grow_and_insert(id.number() as usize);
    }

    pub fn remove(&mut self, id: T) {
        if self.contains(id) {
            self.bits.remove(id.number() as usize);
        }
    }

    /// The members, lowest first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = T> + '_ {
        #[expect(clippy::cast_possible_truncation, reason = "every bit was set from a u32")]
        self.bits.ones().map(|bit| T::from_number(bit as u32))
    }

    pub fn first(&self) -> Option<T> {
        self.iter().next()
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        self.bits.is_subset(&other.bits)
    }

    pub fn is_disjoint(&self, other: &Self) -> bool {
        self.bits.is_disjoint(&other.bits)
    }

    /// The size of the intersection, without building it.
    pub fn common(&self, other: &Self) -> usize {
        self.bits.intersection_count(&other.bits)
    }
}

impl<T: Id> Default for IdSet<T> {
    fn default() -> Self {
        Self::new()
    }
}

// `FixedBitSet` also compares capacities, which say nothing about the members.
impl<T: Id> PartialEq for IdSet<T> {
    fn eq(&self, other: &Self) -> bool {
        self.is_subset(other) && other.is_subset(self)
    }
}

impl<T: Id> Eq for IdSet<T> {}

impl<T: Id> Ord for IdSet<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.iter().cmp(other.iter())
    }
}

impl<T: Id> PartialOrd for IdSet<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T: Id> Hash for IdSet<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.len().hash(state);
        self.bits.ones().for_each(|bit| bit.hash(state));
    }
}

macro_rules! operator {
    ($Op:ident::$op:ident, $Assign:ident::$assign:ident, $in_place:ident) => {
        impl<T: Id> $Assign<&IdSet<T>> for IdSet<T> {
            fn $assign(&mut self, other: &Self) {
                self.bits.$in_place(&other.bits);
            }
        }

        impl<T: Id> $Op for &IdSet<T> {
            type Output = IdSet<T>;

            fn $op(self, other: Self) -> IdSet<T> {
                let mut result = self.clone();
                result.$assign(other);
                result
            }
        }
    };
}

operator!(BitOr::bitor, BitOrAssign::bitor_assign, union_with);
operator!(BitAnd::bitand, BitAndAssign::bitand_assign, intersect_with);
operator!(Sub::sub, SubAssign::sub_assign, difference_with);

impl<T: Id> Extend<T> for IdSet<T> {
    fn extend<I: IntoIterator<Item = T>>(&mut self, ids: I) {
        ids.into_iter().for_each(|id| self.insert(id));
    }
}

impl<T: Id> FromIterator<T> for IdSet<T> {
    fn from_iter<I: IntoIterator<Item = T>>(ids: I) -> Self {
        let mut set = Self::new();
        set.extend(ids);
        set
    }
}

/// Collecting sets gives their union.
impl<'a, T: Id> FromIterator<&'a IdSet<T>> for IdSet<T> {
    fn from_iter<I: IntoIterator<Item = &'a Self>>(sets: I) -> Self {
        let mut union = Self::new();
        sets.into_iter().for_each(|set| union |= set);
        union
    }
}

impl<T: Id> FromStr for IdSet<T> {
    type Err = IdSetError;

    fn from_str(list: &str) -> Result<Self, IdSetError> {
        let mut set = Self::new();
        if list.trim().is_empty() {
            return Ok(set);
        }
        for part in list.split(',').map(str::trim) {
            let number = |digits: &str| {
                if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
                    return Err(IdSetError::Malformed(part.to_owned()));
                }
                let number = digits.parse::<u32>().ok().filter(|&number| number <= LARGEST_ID);
                number.map(|n| n as usize).ok_or_else(|| IdSetError::TooLarge(part.to_owned()))
            };
            let (low, high) = part.split_once('-').unwrap_or((part, part));
            let (low, high) = (number(low)?, number(high)?);
            if low > high {
                return Err(IdSetError::Backwards(part.to_owned()));
            }
            set.bits.grow(high + 1);
            set.bits.insert_range(low..high + 1);
        }
        Ok(set)
    }
}

/// `{:#}` is for a sentence: `CPU 2`, or `CPUs 2-3`.
impl<T: Id> fmt::Display for IdSet<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if f.alternate() {
            write!(f, "{}{} ", T::NOUN, plural(self.len()))?;
        }
        f.write_str(&kernel_list(&self.bits))
    }
}

/// A plan prints a long list for every step, so this does without `write!`.
fn kernel_list(bits: &FixedBitSet) -> String {
    let (mut list, mut digits) = (String::with_capacity(128), itoa::Buffer::new());
    let mut bits = bits.ones().peekable();
    while let Some(low) = bits.next() {
        let mut high = low;
        while let Some(next) = bits.next_if_eq(&(high + 1)) {
            high = next;
        }
        list.push_str(digits.format(low));
        if high > low {
            list.push('-');
            list.push_str(digits.format(high));
        }
        list.push(',');
    }
    list.pop();
    list
}

impl<T: Id> fmt::Debug for IdSet<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{self}]")
    }
}

serde_as_text!(IdSet<T>, T: Id);

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn lists_are_written_in_the_kernels_form() {
        let cases = [
            ("nothing", " \n", ""),
            ("a pair is a range", "0,1", "0-1"),
            ("any order, with overlaps", "8,0-3,2", "0-3,8"),
            ("spaces and a newline", "0-3, 8\n", "0-3,8"),
        ];
        for (why, text, expected) in cases {
            assert_eq!(text.parse::<CpuSet>().unwrap().to_string(), expected, "{why}");
        }
    }

    #[test]
    fn a_bad_list_names_its_bad_part() {
        let cases = [
            ("0,1-", IdSetError::Malformed("1-".into())),
            ("0,,1", IdSetError::Malformed(String::new())),
            ("+1", IdSetError::Malformed("+1".into())),
            ("3-1", IdSetError::Backwards("3-1".into())),
            ("0-99999999999", IdSetError::TooLarge("0-99999999999".into())),
        ];
        for (text, expected) in cases {
            assert_eq!(text.parse::<CpuSet>(), Err(expected));
        }
    }

    #[test]
    fn operators_agree_with_ordinary_sets_across_word_boundaries() {
        let ids = [0, 63, 64, 65, 300].map(CpuId);
        let subsets: Vec<BTreeSet<CpuId>> = (0..32)
            .map(|mask| (0..5).filter(|bit| mask >> bit & 1 == 1).map(|bit| ids[bit]).collect())
            .collect();
        let ours = |set: &BTreeSet<CpuId>| set.iter().copied().collect::<CpuSet>();
        for a in &subsets {
            assert_eq!(ours(a).to_string().parse(), Ok(ours(a)));
            for b in &subsets {
                assert_eq!(&ours(a) | &ours(b), ours(&(a | b)));
                assert_eq!(&ours(a) & &ours(b), ours(&(a & b)));
                assert_eq!(&ours(a) - &ours(b), ours(&(a - b)));
                assert_eq!(ours(a).common(&ours(b)), (a & b).len());
                assert_eq!(ours(a) == ours(b), a == b);
            }
        }
    }
}
