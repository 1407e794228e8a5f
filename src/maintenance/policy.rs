//! When to merge, as pure functions of sizes.
//!
//! Merging is size-tiered: a piece is merged only with others that together are not much smaller,
//! so each byte is rewritten, and each segment holds pieces, in numbers that grow with the logarithm.

/// Below this, pieces count as one size. Rewriting so little is nearly free.
const SMALLEST_TIER_BYTES: u64 = 1 << 14;
/// A merge holds a block of each input in memory.
const MAX_INPUTS: usize = 64;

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

/// Which of the pieces with these sizes to merge into one; none if no merge is due.
pub fn choose(sizes: &[u64], pace: Pace) -> Vec<usize> {
    let (min_inputs, max_imbalance) = if pace == Pace::Idle { (2, 4) } else { (4, 1) };
    let mut ascending: Vec<usize> = (0..sizes.len()).collect();
    ascending.sort_by_key(|&piece| sizes[piece]);
    let (mut smaller, mut count) = (0, 0);
    for (at, &piece) in ascending.iter().enumerate().take(MAX_INPUTS) {
        let size = sizes[piece].max(SMALLEST_TIER_BYTES);
        if size <= max_imbalance * smaller {
            count = at + 1;
        }
        smaller += size;
    }
    ascending.truncate(if count >= min_inputs { count } else { 0 });
    ascending.sort_unstable();
    ascending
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
        assert_eq!(choose(&[500 * MB, MB, MB, MB], Pace::Busy), [] as [usize; 0]);
        assert_eq!(choose(&[MB, 500 * MB, MB, MB, MB], Pace::Busy), [0, 2, 3, 4]);
        assert_eq!(choose(&[500 * MB, MB, MB], Pace::Idle), [1, 2]);
    }

    #[test]
    fn runs_and_rewriting_grow_with_the_logarithm() {
        let (mut sizes, mut rewritten, mut most) = (Vec::new(), 0, 0);
        for _ in 0..10_000 {
            sizes.push(MB);
            let merged: u64 = choose(&sizes, Pace::Busy).into_iter().rev().map(|piece| sizes.remove(piece)).sum();
            sizes.extend((merged > 0).then_some(merged));
            (rewritten, most) = (rewritten + merged, most.max(sizes.len()));
        }
        assert!(most <= 16, "{most} runs");
        assert!(rewritten <= 10 * 10_000 * MB, "each byte was rewritten {} times", rewritten / (10_000 * MB));
    }
}
