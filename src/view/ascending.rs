//! A few rows that arrive in the order of their keys need neither hashing nor sorting.

use std::cmp::Ordering;

use arrow::array::{ArrayRef, UInt32Array};
use arrow::compute::take_arrays;
use itertools::Itertools;

use crate::arrays::{has_ordinals, ordinals};
use crate::error::Result;

/// If the keys never descend, gives the distinct ones and puts each row's group in `of_rows`.
pub fn group_ascending(keys: &[ArrayRef], of_rows: &mut Vec<usize>) -> Result<Option<Vec<ArrayRef>>> {
    if !keys.iter().all(|key| has_ordinals(key.data_type()) && key.null_count() == 0) {
        return Ok(None);
    }
    let (columns, rows): (Vec<_>, _) = (keys.iter().map(ordinals).try_collect()?, keys[0].len());
    let mut firsts = Vec::with_capacity(rows);
    of_rows.clear();
    for row in 0..rows {
        let step = |before: usize| columns.iter().map(|key| key[before].cmp(&key[row])).find(|order| order.is_ne());
        match row.checked_sub(1).map_or(Some(Ordering::Less), step) {
            Some(Ordering::Less) => firsts.push(row as u32),
            Some(_) => return Ok(None),
            None => {}
        }
        of_rows.push(firsts.len() - 1);
    }
    Ok(Some(if firsts.len() == rows { keys.to_vec() } else { take_arrays(keys, &UInt32Array::from(firsts), None)? }))
}
