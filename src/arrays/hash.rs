//! The hash behind segments and sketches. It is part of the storage format and never changes.
//!
//! It is XXH3-64 of a value's bytes: the little-endian ordinal of a narrow value, the contents of
//! text or binary, the little-endian integer of a wide decimal or interval. A list or struct hashes
//! the hashes of its members. NULL hashes to 0.

use arrow::array::{Array, ArrayRef, AsArray};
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

fn combine(hashes: impl Iterator<Item = u64>, scratch: &mut Vec<u8>) -> u64 {
    scratch.clear();
    scratch.extend(hashes.flat_map(u64::to_le_bytes));
    xxh3_64(scratch)
}

fn column_hashes(array: &ArrayRef) -> Result<Vec<u64>, ArrowError> {
    let mut hashes: Vec<u64> = match array.data_type() {
        DataType::Null => vec![0; array.len()],
        narrow if has_ordinals(narrow) => {
            ordinals(&canonical_floats(array)?)?.iter().map(|value| xxh3_64(&value.to_le_bytes())).collect()
        }
        DataType::Utf8View => array.as_string_view().bytes_iter().map(xxh3_64).collect(),
        DataType::BinaryView => array.as_binary_view().bytes_iter().map(xxh3_64).collect(),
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
