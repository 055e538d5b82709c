//! The gaps of `audit --jitter`, drawn as bars.

use cpuherd_audit::jitter::{Bucket, Jitter};

const BAR_WIDTH: u32 = 48;

/// A gap to three figures, in the unit that suits it.
fn shown(nanos: u128) -> String {
    let (unit, size) = if nanos < 1_000_000 { ("us", 1000) } else { ("ms", 1_000_000) };
    match (nanos / size, nanos * 10 / size % 10) {
        (whole @ ..100, tenth @ 1..) => format!("{whole}.{tenth} {unit}"),
        (whole, _) => format!("{whole} {unit}"),
    }
}

/// The bars are logarithmic, so that the one long gap shows beside a thousand short ones.
pub fn histogram(jitter: &Jitter) -> String {
    let Jitter { cpu, seconds, gaps, lost, buckets, .. } = jitter;
    let (least, longest) = (shown(jitter.threshold_nanos), shown(jitter.longest_nanos));
    let is_used = |bucket: &Bucket| bucket.count > 0;
    let Some((top, bottom)) =
        buckets.iter().position(is_used).zip(buckets.iter().rposition(is_used))
    else {
        return format!("CPU {cpu}: no gap of {least} or more in {seconds:.1} s");
    };
    let bits = |count: u64| u64::BITS - count.leading_zeros();
    let most = buckets.iter().map(|bucket| bits(bucket.count)).max().unwrap_or(1);
    let row = |&Bucket { from_micros, count }: &Bucket| {
        let from = shown((u128::from(from_micros) * 1000).max(jitter.threshold_nanos));
        let bar = "#".repeat((bits(count) * BAR_WIDTH).div_ceil(most) as usize);
        format!("  >= {from:>7} {count:>9}  {bar}").trim_end().to_owned()
    };
    let heading = format!(
        "CPU {cpu}: gaps took {lost} of {seconds:.1} s; there were {gaps}, and the longest was {longest}"
    );
    [heading]
        .into_iter()
        .chain(buckets[top..=bottom].iter().map(row))
        .collect::<Vec<_>>()
        .join("\n")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use cpuherd_audit::jitter::Histogram;
    use cpuherd_model::CpuId;

    use super::*;

    #[test]
    fn one_long_gap_shows_beside_many_short_ones() {
        let mut gaps = Histogram::new(Duration::ZERO);
        (0..2000).for_each(|_| gaps.record(Duration::from_micros(3)));
        gaps.record(Duration::from_nanos(12_500));
        assert_eq!(
            histogram(&gaps.finish(CpuId(6), Duration::from_secs(2))),
            "CPU 6: gaps took 0.3% of 2.0 s; there were 2001, and the longest was 12.5 us
  >=    2 us      2000  ################################################
  >=    5 us         0
  >=   10 us         1  #####"
        );
    }
}
