//! One flat column of a block as a Parquet column chunk, with a page for each batch.

use std::hash::Hash;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::ScalarBuffer;
use arrow::compute::{filter, is_not_null};
use arrow::datatypes::{ArrowNativeType, DataType, Decimal128Type, ToByteSlice};
use bytes::{BufMut, Bytes};
use hashbrown::HashMap;
use itertools::Itertools;
use parquet::basic::{Compression, Encoding, Type};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::statistics::Statistics;
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::types::ColumnDescPtr;

use super::pages::{put_deltas, put_levels, put_positions};
use crate::arrays::float_bounds;
use crate::error::Result;

/// A dictionary larger than this no longer stays in the processor's cache.
const MAX_DICTIONARY: usize = 1 << 14;
/// Longer bounds of text are left to the parquet crate, which cuts them.
const MAX_BOUND_BYTES: usize = 64;

/// Encodes a column if it is of a kind that is handled here. The dictionary is dropped if it overflows.
pub fn encode(
    column: &ColumnDescPtr,
    arrays: &[&ArrayRef],
    with_dictionary: bool,
) -> Result<Option<(Bytes, ColumnCloseResult)>> {
    use DataType::*;
    let chunk = Chunk {
        column,
        arrays,
        with_dictionary,
        nulls: Some(arrays.iter().map(|array| array.null_count() as u64).sum()),
    };
    let encoded = match (arrays[0].data_type(), column.physical_type()) {
        (Int32 | Date32, _) => chunk.integers(
            &chunk.values::<i32>()?,
            |least, greatest, nulls| Statistics::int32(least, greatest, None, nulls, false),
            i32::wrapping_sub,
            0,
        ),
        (Int64 | Timestamp(..), _) => chunk.longs(&chunk.values()?, 0),
        (UInt64, _) => chunk.longs(&chunk.values()?, i64::MIN),
        (Decimal128(..), Type::INT64) => {
            let narrowed = |array: ArrayRef| {
                array.as_primitive::<Decimal128Type>().values().iter().map(|value| *value as i64).collect()
            };
            chunk.longs(&chunk.present()?.into_iter().map(narrowed).collect_vec(), 0)
        }
        (Float64, _) => chunk.doubles(&chunk.values()?),
        (Utf8View, _) if with_dictionary => match chunk.text(&chunk.present()?) {
            Some(encoded) => encoded,
            None => return Ok(None),
        },
        _ => return Ok(None),
    };
    chunk.assemble(encoded).map(Some)
}

struct Chunk<'a> {
    column: &'a ColumnDescPtr,
    arrays: &'a [&'a ArrayRef],
    with_dictionary: bool,
    nulls: Option<u64>,
}

struct Encoded {
    /// Its bytes, and how many values they hold.
    dictionary: Option<(Vec<u8>, usize)>,
    encoding: Encoding,
    pages: Vec<Vec<u8>>,
    statistics: Statistics,
}

/// Numbers each distinct key as it first comes.
struct Dictionary<K> {
    positions: HashMap<K, u32>,
}

impl<K: Hash + Eq + Copy> Dictionary<K> {
    #[inline]
    fn position(&mut self, key: K, add: impl FnOnce() -> usize) -> u32 {
        match self.positions.get(&key) {
            Some(position) => *position,
            None => self.insert(key, add() as u32),
        }
    }

    #[cold]
    fn insert(&mut self, key: K, position: u32) -> u32 {
        self.positions.insert(key, position);
        position
    }
}

fn pushed<T>(values: &mut Vec<T>, value: T) -> usize {
    values.push(value);
    values.len() - 1
}

impl Chunk<'_> {
    /// The arrays without their NULLs.
    fn present(&self) -> Result<Vec<ArrayRef>> {
        let present = |array: &&ArrayRef| {
            Ok(if array.null_count() == 0 { Arc::clone(array) } else { filter(array, &is_not_null(array)?)? })
        };
        self.arrays.iter().map(present).collect()
    }

    fn values<T: ArrowNativeType>(&self) -> Result<Vec<ScalarBuffer<T>>> {
        let values = |array: ArrayRef| {
            let data = array.to_data();
            ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len())
        };
        Ok(self.present()?.into_iter().map(values).collect())
    }

    /// A page for each array, whose values `put` adds. It returns whether to go on.
    fn pages(&self, value_bytes: usize, mut put: impl FnMut(usize, &mut Vec<u8>) -> bool) -> Option<Vec<Vec<u8>>> {
        let page = |(at, array): (usize, &&ArrayRef)| {
            let mut page = Vec::with_capacity(array.len() * value_bytes + array.len() / 8 + 32);
            if self.column.max_def_level() > 0 {
                put_levels(&mut page, array.nulls(), array.len());
            }
            put(at, &mut page).then_some(page)
        };
        self.arrays.iter().enumerate().map(page).collect()
    }

    /// The distinct values and the pages, if a dictionary is wanted and holds them all.
    fn with_dictionary<T: Copy>(
        &self,
        values: &[impl AsRef<[T]>],
        bits: impl Fn(T) -> u64,
    ) -> Option<(Vec<T>, Vec<Vec<u8>>)> {
        let (mut dictionary, mut distinct, mut positions) =
            (Dictionary { positions: HashMap::new() }, Vec::new(), Vec::new());
        let put = |at: usize, page: &mut Vec<u8>| {
            positions.clear();
            positions.extend(
                values[at]
                    .as_ref()
                    .iter()
                    .map(|value| dictionary.position(bits(*value), || pushed(&mut distinct, *value))),
            );
            put_positions(page, &positions, distinct.len());
            distinct.len() <= MAX_DICTIONARY
        };
        let pages = self.with_dictionary.then(|| self.pages(2, put))??;
        Some((distinct, pages))
    }

    fn longs(&self, values: &[ScalarBuffer<i64>], sign: i64) -> Encoded {
        self.integers(
            values,
            |least, greatest, nulls| Statistics::int64(least, greatest, None, nulls, false),
            i64::wrapping_sub,
            sign,
        )
    }

    /// Values are ordered as they are after `sign` is added to them, which makes unsigned ones signed.
    fn integers<T: ArrowNativeType + Ord + Into<i64>>(
        &self,
        values: &[ScalarBuffer<T>],
        statistics: impl Fn(Option<T>, Option<T>, Option<u64>) -> Statistics,
        difference: impl Fn(T, T) -> T + Copy,
        sign: T,
    ) -> Encoded {
        let bounds = |lists: &mut dyn Iterator<Item = &[T]>| {
            let of_list = |list: &[T]| {
                let first = difference(*list.first()?, sign);
                Some(
                    list.iter()
                        .map(|value| difference(*value, sign))
                        .fold((first, first), |(least, greatest), value| (least.min(value), greatest.max(value))),
                )
            };
            let ends = lists.filter_map(of_list).reduce(|left, right| (left.0.min(right.0), left.1.max(right.1)));
            statistics(ends.map(|ends| difference(ends.0, sign)), ends.map(|ends| difference(ends.1, sign)), self.nulls)
        };
        match self.with_dictionary(values, |value: T| value.into() as u64) {
            Some((distinct, pages)) => Encoded::of_dictionary(
                distinct.to_byte_slice().to_vec(),
                distinct.len(),
                pages,
                bounds(&mut [&distinct[..]].into_iter()),
            ),
            None => {
                let put = |at: usize, page: &mut Vec<u8>| {
                    put_deltas(page, &values[at], difference);
                    true
                };
                let (pages, statistics) =
                    (self.pages(4, put).unwrap_or_default(), bounds(&mut values.iter().map(|values| &values[..])));
                Encoded { dictionary: None, encoding: Encoding::DELTA_BINARY_PACKED, pages, statistics }
            }
        }
    }

    fn doubles(&self, values: &[ScalarBuffer<f64>]) -> Encoded {
        let bounds = |lists: &mut dyn Iterator<Item = &[f64]>| {
            // The format asks for the outer of the two zeros.
            let ends =
                float_bounds(lists).map(|(least, greatest)| (if least == 0.0 { -0.0 } else { least }, greatest + 0.0));
            Statistics::double(ends.map(|ends| ends.0), ends.map(|ends| ends.1), None, self.nulls, false)
        };
        match self.with_dictionary(values, f64::to_bits) {
            Some((distinct, pages)) => Encoded::of_dictionary(
                distinct.to_byte_slice().to_vec(),
                distinct.len(),
                pages,
                bounds(&mut [&distinct[..]].into_iter()),
            ),
            None => {
                let put = |at: usize, page: &mut Vec<u8>| {
                    page.put_slice(values[at].to_byte_slice());
                    true
                };
                let (pages, statistics) =
                    (self.pages(8, put).unwrap_or_default(), bounds(&mut values.iter().map(|values| &values[..])));
                Encoded { dictionary: None, encoding: Encoding::PLAIN, pages, statistics }
            }
        }
    }

    fn text(&self, arrays: &[ArrayRef]) -> Option<Encoded> {
        // A short value is all in its view, so that is its key.
        let (mut short, mut long) =
            (Dictionary { positions: HashMap::new() }, Dictionary { positions: HashMap::new() });
        let (mut distinct, mut positions): (Vec<&str>, _) = (Vec::new(), Vec::new());
        let pages = self.pages(1, |at, page| {
            let array = arrays[at].as_string_view();
            positions.clear();
            positions.extend(array.views().iter().enumerate().map(|(row, view)| match *view as u32 {
                0..=12 => short.position(*view, || pushed(&mut distinct, array.value(row))),
                _ => long.position(array.value(row), || pushed(&mut distinct, array.value(row))),
            }));
            put_positions(page, &positions, distinct.len());
            distinct.len() <= MAX_DICTIONARY
        })?;
        let mut bytes = Vec::new();
        for value in &distinct {
            bytes.put_u32_le(value.len() as u32);
            bytes.put_slice(value.as_bytes());
        }
        let ends = distinct.iter().minmax().into_option();
        if ends.is_some_and(|(least, greatest)| least.len().max(greatest.len()) > MAX_BOUND_BYTES) {
            return None;
        }
        let statistics = Statistics::byte_array(
            ends.map(|ends| (*ends.0).into()),
            ends.map(|ends| (*ends.1).into()),
            None,
            self.nulls,
            false,
        );
        Some(Encoded::of_dictionary(bytes, distinct.len(), pages, statistics))
    }

    fn assemble(
        &self,
        Encoded { dictionary, encoding, pages, statistics }: Encoded,
    ) -> Result<(Bytes, ColumnCloseResult)> {
        let capacity = pages.iter().chain(dictionary.iter().map(|(bytes, _)| bytes)).map(|page| page.len() + 32).sum();
        let (mut sink, has_dictionary) = (TrackedWrite::new(Vec::with_capacity(capacity)), dictionary.is_some());
        let mut writer = SerializedPageWriter::new(&mut sink);
        let mut write = |page: Page| {
            let size = page.buffer().len();
            writer.write_page(CompressedPage::new(page, size))
        };
        let first_page = match dictionary {
            Some((bytes, count)) => {
                write(Page::DictionaryPage {
                    buf: bytes.into(),
                    num_values: count as u32,
                    encoding: Encoding::PLAIN,
                    is_sorted: false,
                })?
                .bytes_written
            }
            None => 0,
        };
        for (page, array) in pages.into_iter().zip(self.arrays) {
            let (def_level_encoding, rep_level_encoding) = (Encoding::RLE, Encoding::RLE);
            write(Page::DataPage {
                buf: page.into(),
                num_values: array.len() as u32,
                encoding,
                def_level_encoding,
                rep_level_encoding,
                statistics: None,
            })?;
        }
        let (bytes, rows) = (Bytes::from(sink.into_inner()?), self.arrays.iter().map(|array| array.len() as u64).sum());
        let metadata = ColumnChunkMetaData::builder(Arc::clone(self.column))
            .set_compression(Compression::UNCOMPRESSED)
            .set_encodings(
                [Encoding::RLE, encoding].into_iter().chain(has_dictionary.then_some(Encoding::PLAIN)).collect(),
            )
            .set_num_values(rows as i64)
            .set_total_compressed_size(bytes.len() as i64)
            .set_total_uncompressed_size(bytes.len() as i64)
            .set_dictionary_page_offset(has_dictionary.then_some(0))
            .set_data_page_offset(first_page as i64)
            .set_statistics(statistics)
            .build()?;
        let close = ColumnCloseResult {
            bytes_written: bytes.len() as u64,
            rows_written: rows,
            metadata,
            bloom_filter: None,
            column_index: None,
            offset_index: None,
        };
        Ok((bytes, close))
    }
}

impl Encoded {
    fn of_dictionary(bytes: Vec<u8>, count: usize, pages: Vec<Vec<u8>>, statistics: Statistics) -> Self {
        Self { dictionary: Some((bytes, count)), encoding: Encoding::RLE_DICTIONARY, pages, statistics }
    }
}
