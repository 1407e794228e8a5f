//! How columns are laid out in Parquet: chosen per column, for speed first and size second.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, new_null_array};
use arrow::datatypes::{DataType, Decimal128Type, Field, Int64Type, IntervalUnit, Schema, SchemaRef};
use hashbrown::HashSet;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::schema::types::ColumnPath;

use crate::arrays::{has_leaf_type, has_ordinals, map_leaf_types, ordinals, retype_batch, stable_hashes};
use crate::error::{Error, Result, refuse};

const SAMPLE_ROWS: usize = 8192;

/// The schema as written. Parquet has no nanosecond interval, so those are stored as their 16 bytes.
pub fn file_schema(schema: &SchemaRef) -> SchemaRef {
    let is_interval = |leaf: &DataType| *leaf == DataType::Interval(IntervalUnit::MonthDayNano);
    if !schema.fields().iter().any(|field| has_leaf_type(field.data_type(), is_interval)) {
        return Arc::clone(schema);
    }
    let as_written = |leaf: &DataType| if is_interval(leaf) { DataType::FixedSizeBinary(16) } else { leaf.clone() };
    let field =
        |field: &Arc<Field>| field.as_ref().clone().with_data_type(map_leaf_types(field.data_type(), &as_written));
    Arc::new(Schema::new(schema.fields().iter().map(field).collect::<Vec<_>>()))
}

/// Refuses a type that can't make the trip to a file and back, before any row depends on it.
pub fn check_storable(name: &str, data_type: &DataType) -> Result<()> {
    if data_type.is_integer()
        || data_type.is_floating()
        || data_type.is_string()
        || matches!(data_type, DataType::Boolean | DataType::Timestamp(..))
    {
        return Ok(());
    }
    let round_trip = || {
        // The Parquet writer panics on these.
        let unwritable = |leaf: &DataType| {
            matches!(
                leaf,
                DataType::Union(..) | DataType::RunEndEncoded(..) | DataType::ListView(_) | DataType::LargeListView(_)
            )
        };
        if has_leaf_type(data_type, unwritable) {
            refuse!("Parquet has no such type");
        }
        let schema = Arc::new(Schema::new(vec![Field::new("value", data_type.clone(), true)]));
        let mut writer = ArrowWriter::try_new(Vec::new(), file_schema(&schema), None)?;
        writer.write(&retype_batch(
            &RecordBatch::try_new(Arc::clone(&schema), vec![new_null_array(data_type, 1)])?,
            &file_schema(&schema),
        )?)?;
        for batch in ParquetRecordBatchReader::try_new(bytes::Bytes::from(writer.into_inner()?), 1)? {
            retype_batch(&batch?, &schema)?;
        }
        Ok::<_, Error>(())
    };
    round_trip().map_err(|error| error.within(format!("{name} has type {data_type}, which can't be stored")))
}

/// Settings for a file that starts with `sample`. With `smallest`, size comes first.
pub fn properties(sample: &RecordBatch, smallest: bool) -> Result<WriterProperties> {
    let (for_numbers, for_others) = match smallest {
        true => (Compression::ZSTD(ZstdLevel::try_new(3)?), Compression::ZSTD(ZstdLevel::try_new(3)?)),
        false => (Compression::UNCOMPRESSED, Compression::LZ4_RAW),
    };
    let mut settings = WriterProperties::builder()
        .set_max_row_group_row_count(None)
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_offset_index_disabled(true)
        .set_write_batch_size(8192)
        .set_data_page_row_count_limit(1 << 16)
        .set_compression(for_others);
    for (field, column) in sample.schema_ref().fields().iter().zip(sample.columns()) {
        let path = || ColumnPath::from(field.name().as_str());
        let sample = || column.slice(0, column.len().min(SAMPLE_ROWS));
        match field.data_type() {
            DataType::LargeBinary => {
                settings = settings
                    .set_column_dictionary_enabled(path(), false)
                    .set_column_statistics_enabled(path(), EnabledStatistics::None)
            }
            DataType::Boolean | DataType::Float16 | DataType::Interval(_) => {}
            narrow if has_ordinals(narrow) => {
                let plain = if narrow.is_floating() { Encoding::PLAIN } else { Encoding::DELTA_BINARY_PACKED };
                settings = settings
                    .set_column_compression(path(), for_numbers)
                    .set_column_dictionary_enabled(path(), dictionary_pays(&sample())?)
                    .set_column_encoding(path(), plain);
            }
            DataType::Utf8View => {
                settings = settings.set_column_dictionary_enabled(path(), repeats(&stable_hashes(&[sample()])?))
            }
            DataType::Decimal128(..=18, _) => {
                let values = sample().as_primitive::<Decimal128Type>().unary::<_, Int64Type>(|value| value as i64);
                settings = settings
                    .set_column_dictionary_enabled(path(), dictionary_pays(&(Arc::new(values) as ArrayRef))?)
                    .set_column_encoding(path(), Encoding::DELTA_BINARY_PACKED);
            }
            _ => {}
        }
    }
    Ok(settings.build())
}

/// Whether values repeat enough, and are too widely spread for deltas to do as well.
fn dictionary_pays(sample: &ArrayRef) -> Result<bool> {
    let values = ordinals(sample)?;
    let has_wide_step = || values.windows(2).any(|pair| pair[0].abs_diff(pair[1]) >= 1 << 16);
    Ok((sample.data_type().is_floating() || has_wide_step()) && repeats(&values))
}

/// Whether at most half of the values are distinct.
fn repeats<T: Eq + std::hash::Hash>(values: &[T]) -> bool {
    let mut distinct = HashSet::with_capacity(values.len() / 2 + 1);
    values.iter().all(|value| !distinct.insert(value) || 2 * distinct.len() <= values.len())
}
