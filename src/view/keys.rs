//! The order of keys in a run: ascending, NULLs last.

use arrow::compute::SortOptions;
use arrow::datatypes::FieldRef;
use arrow::row::{RowConverter, SortField};

use crate::error::Result;

pub const KEY_ORDER: SortOptions = SortOptions { descending: false, nulls_first: false };

/// Turns key columns into bytes that compare in the runs' order.
pub fn converter(keys: &[FieldRef]) -> Result<RowConverter> {
    Ok(RowConverter::new(
        keys.iter().map(|key| SortField::new_with_options(key.data_type().clone(), KEY_ORDER)).collect(),
    )?)
}

/// Positions of `keys` in key order, each with whether it differs from the one before.
pub fn sorted<'a>(keys: &'a [&[u8]]) -> impl Iterator<Item = (usize, bool)> + 'a {
    const PREFIX_BYTES: usize = 16;
    // Most keys fit in the prefix, and then sort as integers. No encoded key is the start of another.
    let prefix = |key: &[u8]| {
        let (mut bytes, length) = ([0; PREFIX_BYTES], key.len().min(PREFIX_BYTES));
        bytes[..length].copy_from_slice(&key[..length]);
        let prefix = u128::from_be_bytes(bytes);
        ((prefix >> 64) as u64, prefix as u64)
    };
    let mut order: Vec<((u64, u64), usize)> = keys.iter().map(|key| prefix(key)).zip(0..).collect();
    let all_short = keys.iter().all(|key| key.len() <= PREFIX_BYTES);
    // The stable sort finds stretches that are already sorted, so it merges runs in n log k.
    if all_short {
        order.sort_by_key(|((high, low), _)| u128::from(*high) << 64 | u128::from(*low));
    } else {
        order.sort_by(|left, right| left.0.cmp(&right.0).then_with(|| keys[left.1].cmp(keys[right.1])));
    }
    let mut previous: Option<((u64, u64), usize)> = None;
    order.into_iter().map(move |(prefix, at)| {
        let repeats = previous
            .replace((prefix, at))
            .is_some_and(|(before, before_at)| before == prefix && (all_short || keys[before_at] == keys[at]));
        (at, !repeats)
    })
}
