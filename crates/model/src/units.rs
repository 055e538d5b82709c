//! Amounts with a unit, and the conversions between them.

use std::fmt;
use std::iter::Sum;

use serde::{Deserialize, Serialize};

macro_rules! unit {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(
            Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
        )]
        #[serde(transparent)]
        pub struct $name(pub u64);

        impl Sum for $name {
            fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
                Self(amounts.fold(0, |total, amount| total.saturating_add(amount.0)))
            }
        }
    };
}

unit!(
    /// An amount of memory, or the size of a page.
    Bytes
);
unit!(
    /// Thousandths of a CPU.
    MilliCpu
);
unit!(
    /// A CPU quota or period, in microseconds.
    Micros
);
unit!(
    /// A claim on contended CPU time in the unit of cgroup v1 and the CRI: 1024 to a CPU.
    Shares
);

impl MilliCpu {
    /// That many whole CPUs.
    pub fn from_cpus(count: usize) -> Self {
        Self((count as u64).saturating_mul(1000))
    }

    /// The CPU count, if this is a positive whole number of CPUs.
    pub fn whole(self) -> Option<usize> {
        usize::try_from(self.0 / 1000).ok().filter(|&cpus| cpus > 0 && self.0.is_multiple_of(1000))
    }

    pub fn to_shares(self) -> Shares {
        Shares((self.0.saturating_mul(1024) / 1000).clamp(Shares::MIN.0, Shares::MAX.0))
    }

    /// The quota for each `period`. The kernel takes nothing under a millisecond.
    pub fn to_quota(self, period: Micros) -> Micros {
        Micros((self.0.saturating_mul(period.0) / 1000).max(1000))
    }
}

impl Shares {
    pub const MIN: Self = Self(2);
    pub const MAX: Self = Self(262_144);

    /// The cgroup v2 weight, by the linear rule that the kubelet uses.
    pub fn to_weight(self) -> u64 {
        1 + (self.clamp(Self::MIN, Self::MAX).0 - Self::MIN.0) * 9999 / (Self::MAX.0 - Self::MIN.0)
    }

    /// The fewest shares that give `weight`.
    pub fn from_weight(weight: u64) -> Self {
        Self(
            Self::MIN.0
                + ((weight.clamp(1, 10_000) - 1) * (Self::MAX.0 - Self::MIN.0)).div_ceil(9999),
        )
    }

    /// The request that gives these shares: exact from 3m to 256 CPUs.
    pub fn to_request(self) -> MilliCpu {
        MilliCpu(self.0.saturating_mul(1000).div_ceil(1024))
    }
}

/// As a Kubernetes quantity: `2` or `1500m`.
impl fmt::Display for MilliCpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_multiple_of(1000) {
            write!(f, "{}", self.0 / 1000)
        } else {
            write!(f, "{}m", self.0)
        }
    }
}

/// For people: `256Mi`, or `3.4Gi`. It rounds down, so an amount shown as free does fit.
impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.0.checked_ilog2().unwrap_or(0) / 10;
        let suffix = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"][power as usize];
        let tenths = (u128::from(self.0) * 10) >> (10 * power);
        match tenths % 10 {
            0 => write!(f, "{}{suffix}", tenths / 10),
            tenth => write!(f, "{}.{tenth}{suffix}", tenths / 10),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_requests_can_be_exclusive() {
        let cases = [("no request", 0, None), ("a fraction", 1500, None), ("two", 2000, Some(2))];
        for (why, millis, expected) in cases {
            assert_eq!(MilliCpu(millis).whole(), expected, "{why}");
        }
    }

    #[test]
    fn shares_give_back_the_request_between_the_clamps() {
        for request in (3..=256_000).map(MilliCpu) {
            assert_eq!(request.to_shares().to_request(), request);
        }
    }

    #[test]
    fn every_weight_survives_a_trip_through_shares() {
        assert_eq!([2, 1024, 7168].map(|shares| Shares(shares).to_weight()), [1, 39, 274]);
        for weight in 1..=10_000 {
            assert_eq!(Shares::from_weight(weight).to_weight(), weight);
        }
    }

    #[test]
    fn sizes_round_down() {
        let cases = [(0, "0"), (1023, "1023"), (256 << 20, "256Mi"), ((2 << 30) - 1, "1.9Gi")];
        for (bytes, expected) in cases {
            assert_eq!(Bytes(bytes).to_string(), expected);
        }
    }
}
