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
pub fn sorted(keys: &[&[u8]]) -> impl Iterator<Item = (usize, bool)> + use<> {
    const WINDOW: usize = 16;
    struct Entry {
        bytes: (u64, u64),
        at: u32,
        differs: bool,
    }
    let mut order: Vec<_> = (0..keys.len() as u32).map(|at| Entry { bytes: (0, 0), at, differs: true }).collect();
    // Keys are sorted as integers, a window of their bytes at a time. No encoded key is the start of another.
    let (mut ties, longest) = (vec![(0..keys.len(), 0)], keys.iter().map(|key| key.len()).max().unwrap_or(0));
    while let Some((tie, depth)) = ties.pop() {
        let entries = &mut order[tie.clone()];
        for entry in entries.iter_mut() {
            let (mut window, rest) = ([0; WINDOW], keys[entry.at as usize].get(depth..).unwrap_or_default());
            match rest.first_chunk() {
                Some(whole) => window = *whole,
                None => window[..rest.len()].copy_from_slice(rest),
            }
            let bytes = u128::from_be_bytes(window);
            entry.bytes = ((bytes >> 64) as u64, bytes as u64);
        }
        // The stable sort finds stretches that are already sorted, so it merges runs in n log k.
        entries.sort_by_key(|entry| u128::from(entry.bytes.0) << 64 | u128::from(entry.bytes.1));
        let mut start = tie.start;
        for alike in entries.chunk_by_mut(|left, right| left.bytes == right.bytes) {
            if alike.len() > 1 && longest > depth + WINDOW && keys[alike[0].at as usize].len() > depth + WINDOW {
                ties.push((start..start + alike.len(), depth + WINDOW));
            } else {
                alike[1..].iter_mut().for_each(|entry| entry.differs = false);
            }
            start += alike.len();
        }
    }
    order.into_iter().map(|entry| (entry.at as usize, entry.differs))
}
