//! One flat column of a block as a Parquet column chunk, with a page for each batch.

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
use super::text;
use crate::arrays::{Numbering, float_bounds, vectorised};
use crate::error::Result;

/// A dictionary larger than this no longer stays in the processor's cache.
const MAX_DICTIONARY: usize = 1 << 14;
/// Longer bounds of text are left to the parquet crate, which cuts them.
const MAX_BOUND_BYTES: usize = 64;

/// Encodes a column if it is of a kind that is handled here, and its bounds are short. The dictionary is dropped if it overflows.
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
        (Utf8View, _) => match chunk.text(&chunk.present()?) {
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

/// Adds a value to a dictionary, and returns its position.
fn pushed<T>(values: &mut Vec<T>, value: T) -> u32 {
    values.push(value);
    values.len() as u32 - 1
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
        let (mut numbering, mut distinct, mut positions) = (Numbering::default(), Vec::new(), Vec::new());
        let put = |at: usize, page: &mut Vec<u8>| {
            positions.resize(values[at].as_ref().len(), 0);
            for (position, value) in positions.iter_mut().zip(values[at].as_ref()) {
                *position = numbering.number(bits(*value), || pushed(&mut distinct, *value));
            }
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
                Some(vectorised!({
                    let (mut least, mut greatest) = (first, first);
                    for value in list {
                        (least, greatest) =
                            (least.min(difference(*value, sign)), greatest.max(difference(*value, sign)));
                    }
                    (least, greatest)
                }))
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
            let ends = float_bounds(lists)
                .ends
                .map(|(least, greatest)| (if least == 0.0 { -0.0 } else { least }, greatest + 0.0));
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
        let statistics = |ends: Option<(&[u8], &[u8])>| {
            let (least, greatest) = ends.map(|ends| (ends.0.to_vec().into(), ends.1.to_vec().into())).unzip();
            ends.is_none_or(|(least, greatest)| least.len().max(greatest.len()) <= MAX_BOUND_BYTES)
                .then(|| Statistics::byte_array(least, greatest, None, self.nulls, false))
        };
        // A short value is all in its view, so that is its key.
        let (mut short, mut long) = (Numbering::default(), HashMap::new());
        let (mut distinct, mut positions): (Vec<&[u8]>, _) = (Vec::new(), Vec::new());
        let put = |at: usize, page: &mut Vec<u8>| {
            let array = arrays[at].as_string_view();
            positions.resize(array.len(), 0);
            for (row, (position, view)) in positions.iter_mut().zip(array.views()).enumerate() {
                let add = || pushed(&mut distinct, array.value(row).as_bytes());
                *position = match *view as u32 {
                    0..=12 => short.number(*view, add),
                    _ => *long.entry(array.value(row)).or_insert_with(add),
                };
            }
            put_positions(page, &positions, distinct.len());
            distinct.len() <= MAX_DICTIONARY
        };
        if let Some(pages) = self.with_dictionary.then(|| self.pages(1, put)).flatten() {
            let (mut bytes, statistics) = (Vec::new(), statistics(text::bounds(distinct.iter().copied()))?);
            text::put_plain(&mut bytes, distinct.iter().copied());
            return Some(Encoded::of_dictionary(bytes, distinct.len(), pages, statistics));
        }
        let statistics = statistics(text::bounds(arrays.iter().flat_map(|array| array.as_string_view().bytes_iter())))?;
        let pages = self.pages(0, |at, page| {
            page.reserve(text::plain_bytes(arrays[at].as_string_view()));
            text::put_plain(page, arrays[at].as_string_view().bytes_iter());
            true
        })?;
        Some(Encoded { dictionary: None, encoding: Encoding::PLAIN, pages, statistics })
    }

    fn assemble(
        &self,
        Encoded { dictionary, encoding, pages, statistics }: Encoded,
    ) -> Result<(Bytes, ColumnCloseResult)> {
        let capacity = pages.iter().chain(dictionary.iter().map(|(bytes, _)| bytes)).map(|page| page.len() + 32).sum();
        let (mut sink, has_dictionary) = (TrackedWrite::new(Vec::with_capacity(capacity)), dictionary.is_some());
        let mut writer = SerializedPageWriter::new(&mut sink);
        let is_compressed = self.column.physical_type() == Type::BYTE_ARRAY && !has_dictionary;
        let mut uncompressed = 0;
        let mut write = |page: Page, size: usize| {
            writer
                .write_page(CompressedPage::new(page, size))
                .inspect(|written| uncompressed += written.uncompressed_size)
        };
        let first_page = match dictionary {
            Some((bytes, count)) => {
                let (size, num_values) = (bytes.len(), count as u32);
                write(
                    Page::DictionaryPage { buf: bytes.into(), num_values, encoding: Encoding::PLAIN, is_sorted: false },
                    size,
                )?
                .bytes_written
            }
            None => 0,
        };
        for (page, array) in pages.into_iter().zip(self.arrays) {
            let (def_level_encoding, rep_level_encoding) = (Encoding::RLE, Encoding::RLE);
            let (size, num_values) = (page.len(), array.len() as u32);
            let buf = if is_compressed { lz4_flex::block::compress(&page) } else { page }.into();
            write(
                Page::DataPage { buf, num_values, encoding, def_level_encoding, rep_level_encoding, statistics: None },
                size,
            )?;
        }
        let (bytes, rows) = (Bytes::from(sink.into_inner()?), self.arrays.iter().map(|array| array.len() as u64).sum());
        let metadata = ColumnChunkMetaData::builder(Arc::clone(self.column))
            .set_compression(if is_compressed { Compression::LZ4_RAW } else { Compression::UNCOMPRESSED })
            .set_encodings(
                [Encoding::RLE, encoding].into_iter().chain(has_dictionary.then_some(Encoding::PLAIN)).collect(),
            )
            .set_num_values(rows as i64)
            .set_total_compressed_size(bytes.len() as i64)
            .set_total_uncompressed_size(uncompressed as i64)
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
