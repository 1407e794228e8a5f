//! Reading back the column chunks that [`super::chunk`] writes, in about a third of the parquet crate's time.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, Decimal128Array, FixedSizeBinaryArray, Float64Array, Int32Array, Int64Array, StringViewBuilder,
    UInt32Array,
};
use arrow::buffer::NullBuffer;
use arrow::compute::FilterPredicate;
use arrow::datatypes::DataType;
use bytes::Buf;
use parquet::basic::{Compression, Encoding, Type};
use parquet::column::page::Page;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::serialized_reader::SerializedPageReader;

use super::lazy::Coded;
use super::pages::{take_deltas, take_levels, take_positions};
use super::window::Window;
use crate::arrays::retype;
use crate::error::{Error, Result};

/// Whether it is read here. The crate compresses whichever of these types it is left, and reads all that is compressed.
pub fn is_ours(chunk: &ColumnChunkMetaData, data_type: &DataType) -> bool {
    use DataType::*;
    chunk.compression() == Compression::UNCOMPRESSED
        && match data_type {
            Int32 | Date32 | Int64 | UInt64 | Timestamp(..) | Float64 | Utf8View => true,
            Decimal128(..) => chunk.column_type() == Type::INT64,
            _ => false,
        }
}

/// The chunks of a block have their pages at the same rows.
pub struct ChunkPages {
    pages: SerializedPageReader<Window>,
    chunk: Arc<Chunk>,
}

struct Chunk {
    data_type: DataType,
    has_levels: bool,
    dictionary: Option<ArrayRef>,
}

pub struct EncodedPage {
    page: Page,
    chunk: Arc<Chunk>,
}

fn undecodable() -> Error {
    Error::internal("a page that passed its checksum can't be decoded")
}

/// For each byte, how many of its bits are set below each one, and then in all.
static SET_BELOW: [[u8; 9]; 256] = {
    let (mut table, mut at) = ([[0; 9]; 256], 0);
    while at < 256 * 9 {
        table[at / 9][at % 9] = ((at / 9) & ((1 << (at % 9)) - 1)).count_ones() as u8;
        at += 1;
    }
    table
};

/// Moves values to the rows that are not NULL, whose bits start with a byte. The others get a neighbour's.
fn spread<T: Copy + Default>(mut values: Vec<T>, nulls: Option<&NullBuffer>) -> Vec<T> {
    let Some(nulls) = nulls else { return values };
    values.extend([values.last().copied().unwrap_or_default(); 8]);
    let mut next = 0;
    let eight = |valid: &u8| {
        let (before, values) = (&SET_BELOW[usize::from(*valid)], &values[next..next + 8]);
        next += usize::from(before[8]);
        std::array::from_fn::<T, 8, _>(|row| values[usize::from(before[row] % 8)])
    };
    let mut spread = Vec::from_iter(nulls.validity().iter().map(eight)).into_flattened();
    spread.truncate(nulls.len());
    spread
}

impl ChunkPages {
    pub fn new(metadata: &ColumnChunkMetaData, bytes: Window, data_type: &DataType) -> Result<Self> {
        let mut pages = SerializedPageReader::new(Arc::new(bytes), metadata, metadata.num_values() as usize, None)?;
        let has_levels = metadata.column_descr().max_def_level() > 0;
        let mut chunk = Chunk { data_type: data_type.clone(), has_levels, dictionary: None };
        if metadata.dictionary_page_offset().is_some() {
            let page = pages.next().ok_or_else(undecodable)??;
            let values = chunk.values(page.buffer(), Encoding::PLAIN, page.num_values() as usize, None);
            chunk.dictionary = Some(values.ok_or_else(undecodable)?);
        }
        Ok(Self { pages, chunk: Arc::new(chunk) })
    }
}

impl Iterator for ChunkPages {
    type Item = Result<EncodedPage>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.pages.next()?.map(|page| EncodedPage { page, chunk: Arc::clone(&self.chunk) }).map_err(Error::from))
    }
}

impl EncodedPage {
    pub fn rows(&self) -> usize {
        self.page.num_values() as usize
    }

    pub fn dictionary(&self) -> Option<&ArrayRef> {
        self.chunk.dictionary.as_ref()
    }

    /// Copies long stretches of plain doubles straight from the page. `None` if that would save nothing.
    pub fn decode_kept(&self, kept: &FilterPredicate) -> Option<ArrayRef> {
        let (rows, page) = (self.rows(), self.page.buffer());
        let is_plain = self.chunk.data_type == DataType::Float64 && self.dictionary().is_none();
        // Below this share, Arrow copies value by value. With all of them, it would keep the whole block's bytes.
        (is_plain && (rows * 5 / 6 + 1..rows).contains(&kept.count())).then_some(())?;
        let mut bytes = &page[..];
        (!self.chunk.has_levels || take_levels(&mut bytes, rows)?.is_none()).then_some(())?;
        let unaligned = FixedSizeBinaryArray::try_new(8, page.slice_ref(bytes).into(), None).ok()?;
        retype(&kept.filter(&unaligned).ok()?, &DataType::Float64).ok()
    }

    pub fn decode(&self) -> Result<Coded> {
        let decode = || {
            let mut bytes = &self.page.buffer()[..];
            let nulls = if self.chunk.has_levels { take_levels(&mut bytes, self.rows())? } else { None };
            let count = self.rows() - nulls.as_ref().map_or(0, NullBuffer::null_count);
            let Some(dictionary) = self.dictionary() else {
                return Some(Coded {
                    values: self.chunk.values(bytes, self.page.encoding(), count, nulls)?,
                    positions: None,
                });
            };
            let positions = spread(take_positions(bytes, count)?, nulls.as_ref());
            Some(Coded { values: Arc::clone(dictionary), positions: Some(UInt32Array::new(positions.into(), nulls)) })
        };
        decode().ok_or_else(undecodable)
    }
}

impl Chunk {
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
                let values = bytes.as_chunks().0.get(..count)?.iter().map(|value| f64::from_le_bytes(*value)).collect();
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
}
