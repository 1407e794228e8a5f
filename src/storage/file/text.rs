//! Text for a column chunk: its bounds, and its `PLAIN` form.

use arrow::array::StringViewArray;
use bytes::BufMut;

use crate::arrays::leading_bytes;

/// The least and greatest value.
pub fn bounds<'a>(values: impl Iterator<Item = &'a [u8]>) -> Option<(&'a [u8], &'a [u8])> {
    let mut values = values.map(|value| (leading_bytes(value), value));
    let first = values.next()?;
    let (mut least, mut greatest) = (first, first);
    for value in values {
        if value.0 <= least.0 || value.0 >= greatest.0 {
            (least, greatest) = (least.min(value), greatest.max(value));
        }
    }
    Some((least.1, greatest.1))
}

/// The bytes that [`put_plain`] takes for an array with no NULLs.
pub fn plain_bytes(array: &StringViewArray) -> usize {
    array.lengths().map(|length| 4 + length as usize).sum()
}

pub fn put_plain<'a>(out: &mut Vec<u8>, values: impl Iterator<Item = &'a [u8]>) {
    for value in values {
        out.put_u32_le(value.len() as u32);
        out.extend_from_slice(value);
    }
}
