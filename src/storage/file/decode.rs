//! Reading back the column chunks that [`super::chunk`] writes, in about a third of the parquet crate's time.

use std::sync::Arc;

use arrow::array::{ArrayRef, Decimal128Array, Float64Array, Int32Array, Int64Array, StringViewBuilder, UInt32Array};
use arrow::buffer::NullBuffer;
use arrow::compute::take;
use arrow::datatypes::DataType;
use bytes::{Buf, Bytes};
use parquet::basic::{Compression, Encoding, Type};
use parquet::column::page::Page;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::serialized_reader::SerializedPageReader;

use super::pages::{take_deltas, take_levels, take_positions};
use crate::arrays::retype;
use crate::error::{Error, Result};

/// Whether `chunk` wrote it. The crate compresses whichever of these types it is left.
pub fn is_ours(chunk: &ColumnChunkMetaData, data_type: &DataType) -> bool {
    use DataType::*;
    chunk.compression() == Compression::UNCOMPRESSED
        && match data_type {
            Int32 | Date32 | Int64 | UInt64 | Timestamp(..) | Float64 | Utf8View => true,
            Decimal128(..) => chunk.column_type() == Type::INT64,
            _ => false,
        }
}

/// Gives an array for each page. The chunks of a block have their pages at the same rows.
pub struct ChunkDecoder {
    pages: SerializedPageReader<Bytes>,
    data_type: DataType,
    has_levels: bool,
    dictionary: Option<ArrayRef>,
}

/// Moves values to the rows that are not NULL. The others get a neighbour's.
fn spread<T: Copy + Default>(mut values: Vec<T>, nulls: Option<&NullBuffer>) -> Vec<T> {
    let Some(nulls) = nulls else { return values };
    values.push(values.last().copied().unwrap_or_default());
    let (mut spread, mut next) = (Vec::with_capacity(nulls.len()), 0);
    for (at, word) in nulls.inner().bit_chunks().iter_padded().enumerate() {
        spread.extend((0..nulls.len().saturating_sub(64 * at).min(64)).map(|bit| {
            let value = values[next];
            next += (word >> bit & 1) as usize;
            value
        }));
    }
    spread
}

impl ChunkDecoder {
    /// `bytes` are the chunk's own.
    pub fn new(chunk: &ColumnChunkMetaData, bytes: Bytes, data_type: &DataType) -> Result<Self> {
        let start = chunk.byte_range().0 as i64;
        let moved = chunk.clone().into_builder().set_data_page_offset(chunk.data_page_offset() - start);
        let moved = moved.set_dictionary_page_offset(chunk.dictionary_page_offset().map(|_| 0)).build()?;
        Ok(Self {
            pages: SerializedPageReader::new(Arc::new(bytes), &moved, chunk.num_values() as usize, None)?,
            data_type: data_type.clone(),
            has_levels: chunk.column_descr().max_def_level() > 0,
            dictionary: None,
        })
    }

    /// `count` values, for the rows that `nulls` leaves.
    fn values(
        &self,
        mut bytes: &[u8],
        encoding: Encoding,
        count: usize,
        nulls: Option<NullBuffer>,
    ) -> Option<ArrayRef> {
        fn integers<T: Copy + Default, const SIZE: usize>(
            (bytes, encoding, count): (&[u8], Encoding, usize),
            plain: impl Fn([u8; SIZE]) -> i64,
            convert: impl Fn(i64) -> T,
        ) -> Option<Vec<T>> {
            match encoding {
                Encoding::PLAIN => {
                    Some(bytes.as_chunks().0.get(..count)?.iter().map(|value| convert(plain(*value))).collect())
                }
                _ => take_deltas(bytes, count, convert),
            }
        }
        let (page, mask) = ((bytes, encoding, count), nulls.as_ref());
        let array: ArrayRef = match &self.data_type {
            _ if encoding == Encoding::RLE_DICTIONARY => {
                let positions = spread(take_positions(bytes, count)?, mask);
                return take(self.dictionary.as_ref()?, &UInt32Array::new(positions.into(), nulls), None).ok();
            }
            DataType::Utf8View => {
                let mut texts = StringViewBuilder::with_capacity(count);
                for _ in 0..count {
                    let length = bytes.try_get_u32_le().ok()? as usize;
                    texts.append_value(std::str::from_utf8(bytes.split_off(..length)?).ok()?);
                }
                Arc::new(texts.finish())
            }
            DataType::Int32 | DataType::Date32 => {
                let values = integers(page, |value| i32::from_le_bytes(value).into(), |value| value as i32)?;
                Arc::new(Int32Array::new(spread(values, mask).into(), nulls))
            }
            DataType::Float64 => {
                let values = integers(page, i64::from_le_bytes, |bits| f64::from_bits(bits as u64))?;
                Arc::new(Float64Array::new(spread(values, mask).into(), nulls))
            }
            DataType::Decimal128(..) => Arc::new(Decimal128Array::new(
                spread(integers(page, i64::from_le_bytes, i128::from)?, mask).into(),
                nulls,
            )),
            _ => Arc::new(Int64Array::new(
                spread(integers(page, i64::from_le_bytes, |value| value)?, mask).into(),
                nulls,
            )),
        };
        retype(&array, &self.data_type).ok()
    }

    fn decode(&mut self, page: Page) -> Option<Option<ArrayRef>> {
        let (mut bytes, rows) = (&page.buffer()[..], page.num_values() as usize);
        if page.is_dictionary_page() {
            self.dictionary = Some(self.values(bytes, Encoding::PLAIN, rows, None)?);
            return Some(None);
        }
        let nulls = if self.has_levels { take_levels(&mut bytes, rows)? } else { None };
        self.values(bytes, page.encoding(), rows - nulls.as_ref().map_or(0, NullBuffer::null_count), nulls).map(Some)
    }
}

impl Iterator for ChunkDecoder {
    type Item = Result<ArrayRef>;

    fn next(&mut self) -> Option<Self::Item> {
        let decoded = self.pages.next()?.map_err(Error::from).and_then(|page| {
            self.decode(page).ok_or_else(|| Error::internal("a page that passed its checksum can't be decoded"))
        });
        decoded.transpose().or_else(|| self.next())
    }
}
