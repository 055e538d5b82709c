//! Kubernetes quantities (`500m`, `1.5Gi`, `1e9`), held exactly, with no floating point.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign};
use std::str::FromStr;

use crate::{Bytes, MilliCpu, serde_as_text};

const ONE: u128 = 1_000_000_000;
const LARGEST: u128 = i64::MAX as u128 * ONE;
const BINARY_SUFFIXES: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
/// From a billionth upwards, by thousands.
const DECIMAL_SUFFIXES: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];

/// An amount that is not negative, in billionths. Kubernetes rounds anything finer up.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Quantity(u128);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QuantityError {
    #[error(
        "{0:?} is not a quantity; write a number with an optional suffix, as in 2, 500m or 1.5Gi"
    )]
    Malformed(String),
    #[error("{text:?} has a suffix that Kubernetes does not know; did you mean {meant}?")]
    Suffix { text: String, meant: String },
    #[error("{0} is negative; write an amount of zero or more")]
    Negative(String),
    #[error("{0} is too large or has too many digits; the largest quantity is just under 8Ei")]
    TooLarge(String),
}

impl Quantity {
    pub const ZERO: Self = Self(0);

    pub const fn whole(count: u64) -> Self {
        Self(count as u128 * ONE)
    }

    pub fn is_zero(self) -> bool {
        self.0 == 0
    }

    /// Whole units, rounded up as Kubernetes rounds them.
    pub fn to_count(self) -> u64 {
        u64::try_from(self.0.div_ceil(ONE)).unwrap_or(u64::MAX)
    }

    pub fn to_bytes(self) -> Bytes {
        Bytes(self.to_count())
    }

    /// Thousandths, rounded up as Kubernetes rounds them.
    pub fn to_millis(self) -> MilliCpu {
        MilliCpu(u64::try_from(self.0.div_ceil(ONE / 1000)).unwrap_or(u64::MAX))
    }

    pub fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl From<Bytes> for Quantity {
    fn from(bytes: Bytes) -> Self {
        Self::whole(bytes.0)
    }
}

impl From<MilliCpu> for Quantity {
    fn from(cpu: MilliCpu) -> Self {
        Self(u128::from(cpu.0) * (ONE / 1000))
    }
}

impl Add for Quantity {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl AddAssign for Quantity {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sum for Quantity {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, Add::add)
    }
}

/// What a suffix multiplies by: a power of two, and a power of ten.
fn scale(suffix: &str) -> Option<(u32, i64)> {
    let binary = (1..).zip(BINARY_SUFFIXES).find(|&(_, known)| known == suffix);
    let decimal = (-3..).zip(DECIMAL_SUFFIXES).find(|&(_, known)| known == suffix);
    let exponent = || suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok();
    binary
        .map(|(power, _)| (10 * power, 0))
        .or(decimal.map(|(power, _)| (0, 3 * power)))
        .or_else(|| Some((0, exponent()?.into())))
}

/// The binary suffix behind a habit from other tools: `512MB`, `2g`, `1 GiB`.
fn meant_suffix(suffix: &str) -> Option<&'static str> {
    let suffix = suffix.trim().to_ascii_uppercase();
    let letter = suffix.trim_end_matches('B').trim_end_matches('I');
    BINARY_SUFFIXES.into_iter().find(|known| &known[..1] == letter)
}

impl FromStr for Quantity {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, QuantityError> {
        let trimmed = text.trim();
        let unsigned = trimmed.strip_prefix(['+', '-']).unwrap_or(trimmed);
        let suffix = unsigned.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
        let number = &unsigned[..unsigned.len() - suffix.len()];
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if fraction.contains('.') || whole.len() + fraction.len() == 0 {
            return Err(QuantityError::Malformed(text.to_owned()));
        }
        let (twos, tens) = scale(suffix).ok_or_else(|| match meant_suffix(suffix) {
            Some(meant) => {
                QuantityError::Suffix { text: text.into(), meant: [number, meant].concat() }
            }
            None => QuantityError::Malformed(text.to_owned()),
        })?;
        let billionths = billionths(whole, fraction.trim_end_matches('0'), twos, tens)
            .filter(|&billionths| billionths <= LARGEST)
            .ok_or_else(|| QuantityError::TooLarge(trimmed.to_owned()))?;
        if billionths > 0 && trimmed.starts_with('-') {
            return Err(QuantityError::Negative(trimmed.to_owned()));
        }
        Ok(Self(billionths))
    }
}

/// `whole.fraction × 2^twos × 10^tens` in billionths, rounded up; `None` on overflow.
fn billionths(whole: &str, fraction: &str, twos: u32, tens: i64) -> Option<u128> {
    let digits = whole.bytes().chain(fraction.bytes()).try_fold(0_u128, |value, digit| {
        value.checked_mul(10)?.checked_add((digit - b'0').into())
    })?;
    let value = digits.checked_mul(1 << twos)?;
    let shift = tens + 9 - i64::try_from(fraction.len()).ok()?;
    let factor =
        u32::try_from(shift.unsigned_abs()).ok().and_then(|power| 10_u128.checked_pow(power));
    match factor {
        _ if value == 0 => Some(0),
        _ if shift >= 0 => value.checked_mul(factor?),
        Some(factor) => Some(value.div_ceil(factor)),
        None => Some(1),
    }
}

/// Exact, in the shorter of the binary and the decimal form.
impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // So few are CPUs or pods, which nobody counts in Ki.
        if self.0.is_multiple_of(ONE) && self.0 < 10_000 * ONE {
            return write!(f, "{}", self.0 / ONE);
        }
        let binary = BINARY_SUFFIXES.into_iter().zip((1..).map(|power| ONE << (10 * power)));
        let decimal = DECIMAL_SUFFIXES.into_iter().zip((0..).map(|power| 1000_u128.pow(power)));
        let (suffix, unit) = binary
            .chain(decimal)
            .filter(|&(_, unit)| self.0 > 0 && self.0.is_multiple_of(unit))
            .max_by_key(|&(_, unit)| unit)
            .unwrap_or(("", ONE));
        write!(f, "{}{suffix}", self.0 / unit)
    }
}

impl fmt::Debug for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

serde_as_text!(Quantity);

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn every_spelling_of_an_amount_reads_the_same() {
        let cases: [(&str, &[&str]); 7] = [
            ("1024", &["1Ki"]),
            ("2", &["2.0", "2000m", "+2", "2.", " 2 ", "0.002k", "20e-1", "2.000000000000000000"]),
            ("1536Mi", &["1.5Gi", "1610612736"]),
            ("1G", &["1e9", "1E9", "1000M", "1e+9"]),
            ("500u", &["0.0005", ".5m"]),
            ("1n", &["0.1n", "1e-999"]),
            ("0", &["-0", "0Gi", "0e999"]),
        ];
        for (canonical, spellings) in cases {
            for spelling in spellings {
                assert_eq!(spelling.parse::<Quantity>().unwrap().to_string(), canonical);
            }
        }
    }

    #[test]
    fn a_bad_quantity_says_what_to_write() {
        let cases = [
            ("512MB", "did you mean 512Mi?"),
            ("2g", "did you mean 2Gi?"),
            ("1 GiB", "did you mean 1Gi?"),
            ("1,5", "is not a quantity"),
            ("1.2.3", "is not a quantity"),
            ("Gi", "is not a quantity"),
            ("-1", "is negative"),
            ("8Ei", "too large"),
            ("1e999", "too large"),
        ];
        for (text, expected) in cases {
            let message = text.parse::<Quantity>().unwrap_err().to_string();
            assert!(message.contains(expected), "{text}: {message}");
        }
    }

    #[test]
    fn conversions_round_up() {
        let quantity = |text: &str| text.parse::<Quantity>().unwrap();
        assert_eq!(quantity("0.0005").to_millis(), MilliCpu(1));
        assert_eq!(quantity("1100m").to_bytes(), Bytes(2));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn what_is_written_reads_back(count in 0..1_u128 << 40, twos in 0..22_u32, tens in 0..10_u32) {
            let quantity = Quantity((count << twos) * 10_u128.pow(tens));
            prop_assert_eq!(quantity.to_string().parse(), Ok(quantity));
        }

        #[test]
        fn any_text_is_read_or_refused_by_name(text in "[-+0-9.eEKMiBé]{1,50}") {
            match text.parse::<Quantity>() {
                Ok(quantity) => prop_assert!(quantity.0 <= LARGEST),
                Err(error) => prop_assert!(error.to_string().contains(&text)),
            }
        }
    }
}
