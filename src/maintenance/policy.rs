//! When to merge, as pure functions of sizes.
//!
//! Merging is size-tiered: a piece is merged only with others that together are not much smaller,
//! so each byte is rewritten, and each segment holds pieces, in numbers that grow with the logarithm.

use std::ops::Range;

/// Below this, pieces count as one size. Rewriting so little is nearly free.
const SMALLEST_TIER_BYTES: u64 = 1 << 14;
/// A merge holds a block of each input in memory.
pub const MAX_INPUTS: usize = 64;

/// How eager background work is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// Commits are arriving, so work only where it pays off.
    Busy,
    /// Nothing has been committed for a while, so spend the time on making reads fast.
    Idle,
    /// The process is about to end, and the next may be as short.
    Closing,
}

/// Which neighbours among pieces of these sizes to merge into one; none if no merge is due.
pub fn choose(sizes: &[u64], pace: Pace) -> Range<usize> {
    let (min_inputs, max_imbalance) = if pace == Pace::Idle { (2, 4) } else { (4, 1) };
    let mut longest = 0..0;
    for start in 0..sizes.len() {
        let (mut total, mut largest) = (0, 0);
        for (count, size) in (1..=MAX_INPUTS).zip(sizes[start..].iter().map(|size| *size.max(&SMALLEST_TIER_BYTES))) {
            (total, largest) = (total + size, largest.max(size));
            if count >= min_inputs && count > longest.len() && largest <= max_imbalance * (total - largest) {
                longest = start..start + count;
            }
        }
    }
    longest
}

/// Whether a log of this many commits and bytes is worth a checkpoint before one is strictly due.
pub fn wants_checkpoint(commits: usize, bytes: usize, pace: Pace) -> bool {
    match pace {
        Pace::Busy => false,
        Pace::Idle => commits >= 256 || bytes >= 1 << 20,
        Pace::Closing => commits >= 16 || bytes >= 1 << 20,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: u64 = 1 << 20;

    #[test]
    fn small_runs_merge_without_the_large_one() {
        assert!(choose(&[500 * MB, MB, MB, MB], Pace::Busy).is_empty());
        assert_eq!(choose(&[MB, 500 * MB, MB, MB, MB, MB], Pace::Busy), 2..6);
        assert_eq!(choose(&[500 * MB, MB, MB], Pace::Idle), 1..3);
    }

    #[test]
    fn runs_and_rewriting_grow_with_the_logarithm() {
        let (mut sizes, mut rewritten, mut most) = (Vec::new(), 0, 0);
        for _ in 0..10_000 {
            sizes.push(MB);
            let chosen = choose(&sizes, Pace::Busy);
            let merged: u64 = sizes[chosen.clone()].iter().sum();
            sizes.splice(chosen, (merged > 0).then_some(merged));
            (rewritten, most) = (rewritten + merged, most.max(sizes.len()));
        }
        assert!(most <= 16, "{most} runs");
        assert!(rewritten <= 10 * 10_000 * MB, "each byte was rewritten {} times", rewritten / (10_000 * MB));
    }
}
