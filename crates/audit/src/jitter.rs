//! The gaps that a spinning thread sees between two readings of the clock.

use std::time::Duration;

use cpuherd_model::CpuId;
use serde::Serialize;

use crate::Share;

/// Where each bucket starts, in microseconds. The last has no end.
const STARTS: [u64; 16] =
    [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000, 20_000, 50_000, 100_000];

/// It never allocates, so that recording makes no gap of its own.
#[derive(Clone, Debug)]
pub struct Histogram {
    threshold: Duration,
    counts: [u64; STARTS.len()],
    lost: Duration,
    longest: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Jitter {
    pub cpu: CpuId,
    pub seconds: f64,
    /// Anything shorter is the loop itself, and is not counted.
    pub threshold_nanos: u128,
    pub gaps: u64,
    pub longest_nanos: u128,
    pub lost: Share,
    pub buckets: Vec<Bucket>,
}

/// The gaps of at least this length, and less than the next bucket's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Bucket {
    pub from_micros: u64,
    pub count: u64,
}

impl Histogram {
    /// For a clock that takes `reading` to read, which is microseconds on some virtual machines.
    pub fn new(reading: Duration) -> Self {
        Self {
            threshold: reading.saturating_mul(4).max(Duration::from_micros(STARTS[0])),
            counts: [0; _],
            lost: Duration::ZERO,
            longest: Duration::ZERO,
        }
    }

    #[inline]
    pub fn record(&mut self, gap: Duration) {
        if gap >= self.threshold {
            let reached = STARTS.partition_point(|&start| u128::from(start) <= gap.as_micros());
            self.counts[reached - 1] += 1;
            self.lost += gap;
            self.longest = self.longest.max(gap);
        }
    }

    pub fn finish(self, cpu: CpuId, spun: Duration) -> Jitter {
        let buckets = STARTS.into_iter().zip(self.counts);
        Jitter {
            cpu,
            seconds: spun.as_secs_f64(),
            threshold_nanos: self.threshold.as_nanos(),
            gaps: self.counts.iter().sum(),
            longest_nanos: self.longest.as_nanos(),
            lost: Share::of(self.lost, spun),
            buckets: buckets.map(|(from_micros, count)| Bucket { from_micros, count }).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(reading_nanos: u64, gaps_nanos: &[u64]) -> (Jitter, Vec<(u64, u64)>) {
        let mut histogram = Histogram::new(Duration::from_nanos(reading_nanos));
        for &gap in gaps_nanos {
            histogram.record(Duration::from_nanos(gap));
        }
        let jitter = histogram.finish(CpuId(0), Duration::from_secs(4));
        let used = jitter.buckets.iter().filter(|bucket| bucket.count > 0);
        let used = used.map(|bucket| (bucket.from_micros, bucket.count)).collect();
        (jitter, used)
    }

    #[test]
    fn a_gap_falls_in_the_last_bucket_that_it_reaches() {
        let (jitter, used) = filled(20, &[999, 1000, 1999, 2000, 999_995_001]);
        assert_eq!(used, [(1, 2), (2, 1), (100_000, 1)]);
        assert_eq!((jitter.gaps, jitter.longest_nanos, jitter.lost), (4, 999_995_001, Share(0.25)));
    }

    #[test]
    fn a_slow_clock_is_not_taken_for_jitter() {
        assert_eq!(filled(1500, &[1500, 5999, 6000]).1, [(5, 1)]);
    }
}
