//! The hash behind segments and sketches. It is part of the storage format and never changes.
//!
//! A value with an ordinal hashes to SplitMix64 of it. Text or binary of up to 12 bytes is its length
//! as a `u32` and its zero-padded bytes, read as two little-endian words `a` and `b`, and hashes to
//! `fold(fold(a ^ MIX[0], b ^ MIX[1]), MIX[2])`. Longer ones, wide decimals and intervals hash to
//! XXH3-64 of their bytes, and a list or struct to XXH3-64 of its members' hashes. NULL hashes to 0.

use arrow::array::{Array, ArrayRef, AsArray, BinaryViewArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field};
use arrow::error::ArrowError;
use xxhash_rust::xxh3::xxh3_64;

use super::{canonical_floats, has_ordinals, ordinals, retype};

/// One hash per row of the columns, which must be of one length.
pub fn stable_hashes(columns: &[ArrayRef]) -> Result<Vec<u64>, ArrowError> {
    if let [column] = columns {
        return column_hashes(column);
    }
    let members = columns.iter().map(column_hashes).collect::<Result<Vec<_>, _>>()?;
    let rows = members.first().map_or(0, Vec::len);
    let mut scratch = Vec::new();
    Ok((0..rows).map(|row| combine(members.iter().map(|hashes| hashes[row]), &mut scratch)).collect())
}

/// SplitMix64's constants.
const MIX: [u64; 3] = [0x9e37_79b9_7f4a_7c15, 0xbf58_476d_1ce4_e5b9, 0x94d0_49bb_1331_11eb];

/// The two halves of the full product, exclusive-ored.
#[inline]
fn fold(left: u64, right: u64) -> u64 {
    let product = u128::from(left) * u128::from(right);
    product as u64 ^ (product >> 64) as u64
}

#[inline]
fn split_mix(value: u64) -> u64 {
    let mixed = value.wrapping_add(MIX[0]);
    let mixed = (mixed ^ mixed >> 30).wrapping_mul(MIX[1]);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(MIX[2]);
    mixed ^ mixed >> 31
}

fn byte_hashes(array: &BinaryViewArray) -> Vec<u64> {
    // A short value's view is exactly its length and padded bytes.
    let hash = |(row, &view): (usize, &u128)| {
        if view as u32 <= 12 {
            fold(fold(view as u64 ^ MIX[0], (view >> 64) as u64 ^ MIX[1]), MIX[2])
        } else {
            xxh3_64(array.value(row))
        }
    };
    array.views().iter().enumerate().map(hash).collect()
}

fn combine(hashes: impl Iterator<Item = u64>, scratch: &mut Vec<u8>) -> u64 {
    scratch.clear();
    scratch.extend(hashes.flat_map(u64::to_le_bytes));
    xxh3_64(scratch)
}

fn column_hashes(array: &ArrayRef) -> Result<Vec<u64>, ArrowError> {
    let mut hashes: Vec<u64> = match array.data_type() {
        DataType::Null => vec![0; array.len()],
        narrow if has_ordinals(narrow) => {
            ordinals(&canonical_floats(array)?)?.iter().map(|value| split_mix(*value as u64)).collect()
        }
        DataType::Utf8View => byte_hashes(&array.as_string_view().clone().to_binary_view()),
        DataType::BinaryView => byte_hashes(array.as_binary_view()),
        DataType::Utf8 | DataType::LargeUtf8 => return column_hashes(&cast(array, &DataType::Utf8View)?),
        DataType::Binary | DataType::LargeBinary => return column_hashes(&cast(array, &DataType::BinaryView)?),
        DataType::FixedSizeBinary(_) => {
            array.as_fixed_size_binary().iter().map(|value| xxh3_64(value.unwrap_or_default())).collect()
        }
        DataType::Dictionary(_, values) => return column_hashes(&cast(array, values)?),
        DataType::Struct(fields) if !fields.is_empty() => stable_hashes(array.as_struct().columns())?,
        DataType::LargeList(_) => {
            let (list, mut scratch) = (array.as_list::<i64>(), Vec::new());
            let items = column_hashes(list.values())?;
            let members = |bounds: &[i64]| items[bounds[0] as usize..bounds[1] as usize].iter().copied();
            list.value_offsets().windows(2).map(|bounds| combine(members(bounds), &mut scratch)).collect()
        }
        DataType::List(item) | DataType::FixedSizeList(item, _) => {
            let item = Field::new_list_field(item.data_type().clone(), true);
            return column_hashes(&cast(array, &DataType::LargeList(item.into()))?);
        }
        other => match other.primitive_width() {
            Some(bytes) => return column_hashes(&retype(array, &DataType::FixedSizeBinary(bytes as i32))?),
            None => return Err(ArrowError::InvalidArgumentError(format!("values of type {other} can't be hashed"))),
        },
    };
    if let Some(nulls) = array.nulls() {
        (!nulls.inner()).set_indices().for_each(|row| hashes[row] = 0);
    }
    Ok(hashes)
}
