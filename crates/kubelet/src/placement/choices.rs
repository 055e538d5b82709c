//! Combinations, and what becomes of one that the kubelet puts by while it goes on to others.

/// Every choice of `width` numbers below `limit`, in lexical order.
pub struct Choices {
    chosen: Vec<usize>,
    limit: usize,
    started: bool,
}

impl Choices {
    pub fn new(limit: usize, width: usize) -> Self {
        Self { chosen: (0..width).collect(), limit, started: false }
    }

    pub fn next(&mut self) -> Option<&[usize]> {
        if std::mem::replace(&mut self.started, true) {
            let slack = self.limit - self.chosen.len();
            let at = (0..self.chosen.len()).rfind(|&at| self.chosen[at] < at + slack)?;
            let first = self.chosen[at] + 1;
            self.chosen[at..].iter_mut().zip(first..).for_each(|(slot, number)| *slot = number);
        }
        Some(&self.chosen)
    }
}

/// What the kubelet finds where it left `best`, once it has gone through the remaining choices,
/// or up to `stopped_at`.
///
/// It keeps a Go slice, not a copy. A slice moves to a new array when it outgrows a power of two,
/// and every later choice that is the same up to that point writes its own tail into that array.
pub fn as_overwritten(
    mut best: Vec<usize>,
    limit: usize,
    stopped_at: Option<&[usize]>,
) -> Vec<usize> {
    let width = best.len();
    let Some(power) = width.saturating_sub(1).checked_ilog2() else { return best };
    let own = (1 << power) + 1;
    match stopped_at {
        Some(last) if last[..own] == best[..own] => best.copy_from_slice(last),
        _ => (own..width).for_each(|at| best[at] = limit - width + at),
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn choices_come_in_lexical_order() {
        let (mut choices, mut all) = (Choices::new(4, 2), Vec::new());
        while let Some(choice) = choices.next() {
            all.push(choice.to_vec());
        }
        assert_eq!(all, [[0, 1], [0, 2], [0, 3], [1, 2], [1, 3], [2, 3]]);
    }

    #[test]
    fn only_the_tail_after_the_last_move_is_overwritten() {
        let first = |width| (0..width).collect();
        let cases: [(usize, &[usize]); 6] = [
            (1, &[0]),
            (3, &[0, 1, 2]),
            (4, &[0, 1, 2, 9]),
            (5, &[0, 1, 2, 3, 4]),
            (7, &[0, 1, 2, 3, 4, 8, 9]),
            (9, &[0, 1, 2, 3, 4, 5, 6, 7, 8]),
        ];
        for (width, expected) in cases {
            assert_eq!(as_overwritten(first(width), 10, None), expected);
        }
        assert_eq!(as_overwritten(first(4), 10, Some(&[0, 1, 2, 4])), [0, 1, 2, 4]);
        assert_eq!(as_overwritten(vec![0, 1, 2, 9], 10, Some(&[0, 1, 3, 4])), [0, 1, 2, 9]);
    }
}
