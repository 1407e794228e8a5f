//! Parquet's intervals. The parquet crate drops their months, so they are read as bytes and decoded here.

use std::sync::Arc;

use arrow::array::{AsArray, IntervalMonthDayNanoArray, RecordBatch};
use arrow::datatypes::{Field, IntervalMonthDayNano, Schema};
use bytes::Buf;
use parquet::basic::{ConvertedType, Type as PhysicalType};
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataOptions, ParquetMetaDataReader};
use parquet::schema::types::{SchemaDescriptor, Type};

use crate::error::{Result, refuse};

/// Months, days and milliseconds, four bytes each.
const WIDTH: i32 = 12;

/// A file's metadata with its intervals as plain bytes, and which columns those are.
pub fn decode_footer(footer: &[u8]) -> Result<(Arc<ParquetMetaData>, Vec<usize>)> {
    let metadata = ParquetMetaDataReader::decode_metadata(footer)?;
    let schema = metadata.file_metadata().schema_descr();
    let (mut fields, mut intervals) = (schema.root_schema().get_fields().to_vec(), Vec::new());
    for leaf in (0..schema.num_columns()).filter(|at| schema.column(*at).converted_type() == ConvertedType::INTERVAL) {
        let at = schema.get_column_root_idx(leaf);
        if fields[at].is_group() || schema.column(leaf).max_rep_level() > 0 {
            refuse!("column {}: an interval inside a list or struct can't be read from Parquet", fields[at].name());
        }
        let bytes = Type::primitive_type_builder(fields[at].name(), PhysicalType::FIXED_LEN_BYTE_ARRAY);
        fields[at] = bytes.with_length(WIDTH).with_repetition(fields[at].get_basic_info().repetition()).build()?.into();
        intervals.push(at);
    }
    if intervals.is_empty() {
        return Ok((metadata.into(), intervals));
    }
    let root = Type::group_type_builder(schema.name()).with_fields(fields).build()?;
    let options = ParquetMetaDataOptions::new().with_schema(SchemaDescriptor::new(root.into()).into());
    Ok((ParquetMetaDataReader::decode_metadata_with_options(footer, Some(&options))?.into(), intervals))
}

/// Turns those columns back into intervals.
pub fn restore(batch: RecordBatch, intervals: &[usize]) -> Result<RecordBatch> {
    if intervals.is_empty() {
        return Ok(batch);
    }
    let (mut fields, mut columns) = (batch.schema().fields().to_vec(), batch.columns().to_vec());
    let decode = |mut bytes: &[u8]| {
        IntervalMonthDayNano::new(bytes.get_i32_le(), bytes.get_i32_le(), i64::from(bytes.get_u32_le()) * 1_000_000)
    };
    for &at in intervals {
        let decoded = columns[at].as_fixed_size_binary().iter().map(|bytes| bytes.map(decode));
        columns[at] = Arc::new(decoded.collect::<IntervalMonthDayNanoArray>());
        fields[at] = Field::new(fields[at].name(), columns[at].data_type().clone(), true).into();
    }
    Ok(RecordBatch::try_new(Schema::new(fields).into(), columns)?)
}
