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
