//! Parts of a CPU's time, and events per second.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, Mul, Sub};
use std::time::Duration;

use serde::{Serialize, Serializer};

/// A part of one CPU's time: 1 is all of it. It is never negative, and never NaN.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct Share(pub f64);

/// Events per second.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct Rate(pub f64);

impl Share {
    pub const NONE: Self = Self(0.0);
    pub(crate) const ALL: Self = Self(1.0);

    pub(crate) fn of(part: Duration, whole: Duration) -> Self {
        Self(quotient(part.as_secs_f64(), whole.as_secs_f64()))
    }

    pub(crate) fn at_most(self, other: Self) -> Self {
        Self(self.0.min(other.0))
    }

    pub fn at_least(self, other: Self) -> Self {
        Self(self.0.max(other.0))
    }

    /// What each gets when it is spread over `count`.
    pub fn each_of(self, count: usize) -> Self {
        Self(quotient(self.0, real(count as u64)))
    }
}

impl Rate {
    pub(crate) fn of(count: u64, time: Duration) -> Self {
        Self(quotient(real(count), time.as_secs_f64()))
    }

    /// The time that the events take, at `each`.
    pub(crate) fn costing(self, each: Duration) -> Share {
        Share(self.0 * each.as_secs_f64())
    }
}

/// Zero where there is nothing to divide by, as in a window of no length.
pub(crate) fn quotient(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}

#[expect(clippy::cast_precision_loss, reason = "a figure needs only its first digits")]
pub(crate) fn real(count: u64) -> f64 {
    count as f64
}

macro_rules! figure {
    ($name:ident) => {
        impl Add for $name {
            type Output = Self;

            fn add(self, other: Self) -> Self {
                Self(self.0 + other.0)
            }
        }

        impl Sum for $name {
            fn sum<I: Iterator<Item = Self>>(figures: I) -> Self {
                figures.fold(Self(0.0), Add::add)
            }
        }

        /// To six places: the rest is noise of the arithmetic.
        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_f64((self.0 * 1e6).round() / 1e6)
            }
        }
    };
}

figure!(Share);
figure!(Rate);

/// It never goes below zero.
impl Sub for Share {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self((self.0 - other.0).max(0.0))
    }
}

impl Mul<f64> for Share {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self(self.0 * factor)
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 * 100.0 {
            ..=0.0 => f.write_str("0%"),
            ..0.1 => f.write_str("<0.1%"),
            percent @ ..9.95 => write!(f, "{percent:.1}%"),
            percent => write!(f, "{percent:.0}%"),
        }
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            ..=0.0 => f.write_str("0/s"),
            ..1.0 => f.write_str("<1/s"),
            rate @ ..10_000.0 => write!(f, "{rate:.0}/s"),
            rate => write!(f, "{:.0}k/s", rate / 1000.0),
        }
    }
}
