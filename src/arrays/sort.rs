//! Ordering byte strings as integers, which is several times quicker than comparing them.

use std::ops::Range;

const WINDOW: usize = 16;
/// So few keys are simply compared.
const FEW: usize = 12;
const MIN_FOR_RADIX: usize = 512;

/// The first 16 bytes, padded with zeros, as a number that is ordered as they are.
#[inline(always)]
pub fn leading_bytes(bytes: &[u8]) -> u128 {
    // Two reads that overlap need no loop, and no call to copy.
    let join =
        |head: u128, tail: u128, width: usize| head << (8 * (WINDOW - width)) | tail << (8 * (WINDOW - bytes.len()));
    if let Some(whole) = bytes.first_chunk() {
        u128::from_be_bytes(*whole)
    } else if let Some((head, tail)) = bytes.first_chunk().zip(bytes.last_chunk()) {
        join(u64::from_be_bytes(*head).into(), u64::from_be_bytes(*tail).into(), 8)
    } else if let Some((head, tail)) = bytes.first_chunk().zip(bytes.last_chunk()) {
        join(u32::from_be_bytes(*head).into(), u32::from_be_bytes(*tail).into(), 4)
    } else {
        (1..).zip(bytes).fold(0, |number, (at, byte)| number | u128::from(*byte) << (8 * (WINDOW - at)))
    }
}

/// Positions of `keys` in order, each with whether it differs from the one before. Equal keys keep
/// their order. No key may be the start of another, as in Arrow's row format.
pub fn sorted(keys: &[&[u8]]) -> impl Iterator<Item = (usize, bool)> + use<> {
    // An entry has a key's position in its low bytes, and above it some of the bytes in which keys differ.
    let position_bytes = (usize::BITS - keys.len().leading_zeros()).div_ceil(8) as usize;
    let position = move |entry: &u64| (entry & ((1 << (8 * position_bytes)) - 1)) as usize;
    let (mut entries, mut differs) = (Vec::from_iter(0..keys.len() as u64), vec![true; keys.len()]);
    let (mut ties, mut spare): (Vec<(Range<usize>, usize)>, _) = (vec![(0..keys.len(), 0)], Vec::new());
    while let Some((tie, depth)) = ties.pop() {
        let (entries, rest) = (&mut entries[tie.clone()], |entry: &u64| &keys[position(entry)][depth..]);
        if entries.len() <= FEW {
            entries.sort_by_key(rest);
            (tie.start + 1..)
                .zip(entries.windows(2))
                .for_each(|(at, pair)| differs[at] = rest(&pair[0]) != rest(&pair[1]));
            continue;
        }
        let window = |entry: &u64| leading_bytes(rest(entry));
        let first = window(&entries[0]);
        let varying = entries.iter().fold(0, |varying, entry| varying | (window(entry) ^ first)).to_be_bytes();
        let mut chosen: Vec<usize> = (0..WINDOW).filter(|at| varying[*at] != 0).collect();
        let next_depth = depth + chosen.get(8 - position_bytes).copied().unwrap_or(WINDOW);
        chosen.truncate(8 - position_bytes);
        for entry in entries.iter_mut() {
            let bytes = window(entry).to_be_bytes();
            let digits = chosen.iter().fold(0, |digits, at| digits << 8 | u64::from(bytes[at % WINDOW]));
            *entry = digits << (8 * position_bytes) | position(entry) as u64;
        }
        sort_by_bytes(entries, position_bytes..position_bytes + chosen.len(), &mut spare);
        let mut start = tie.start;
        for alike in entries.chunk_by(|left, right| (left ^ right) >> (8 * position_bytes) == 0) {
            match alike {
                [_] => {}
                _ if keys[position(&alike[0])].len() > next_depth => {
                    ties.push((start..start + alike.len(), next_depth))
                }
                _ => differs[start + 1..start + alike.len()].fill(false),
            }
            start += alike.len();
        }
    }
    entries.into_iter().zip(differs).map(move |(entry, differs)| (position(&entry), differs))
}

/// Sorts numbers that already ascend in the bytes below `bytes`, and are zero above them.
fn sort_by_bytes(numbers: &mut [u64], bytes: Range<usize>, spare: &mut Vec<u64>) {
    if numbers.len() < MIN_FOR_RADIX || numbers.is_sorted() {
        return numbers.sort_unstable();
    }
    spare.resize(numbers.len(), 0);
    let (mut from, mut to) = (numbers, &mut spare[..]);
    for byte in bytes.clone() {
        let (digit, mut starts, mut total) = (|number: &u64| (number >> (8 * byte)) as u8 as usize, [0; 256], 0);
        from.iter().for_each(|number| starts[digit(number)] += 1);
        starts.iter_mut().for_each(|count| (*count, total) = (total, total + *count));
        for number in from.iter() {
            to[starts[digit(number)]] = *number;
            starts[digit(number)] += 1;
        }
        std::mem::swap(&mut from, &mut to);
    }
    if bytes.len() % 2 == 1 {
        to.copy_from_slice(from);
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn the_order_is_that_of_a_stable_comparison_sort() {
        let mut random = StdRng::seed_from_u64(7);
        for count in [0, 1, 2, 13, 255, 256, 600, 5000, 70_000].into_iter().flat_map(|count| [count; 4]) {
            let (prefix, longest, letters) =
                (random.random_range(0..40), random.random_range(1..40), random.random_range(1..=255));
            let mut key = || {
                let own: Vec<u8> =
                    (0..random.random_range(0..=longest)).map(|_| random.random_range(0..letters)).collect();
                [vec![9; prefix], own, vec![255]].concat()
            };
            let keys: Vec<Vec<u8>> = (0..count).map(|_| key()).collect();
            let mut order = Vec::from_iter(0..count);
            order.sort_by_key(|at| &keys[*at]);
            let expected = (0..count).map(|at| (order[at], at == 0 || keys[order[at]] != keys[order[at - 1]]));
            assert!(sorted(&keys.iter().map(Vec::as_slice).collect::<Vec<_>>()).eq(expected), "{count} keys");
        }
    }
}
