//! A query's batches as the protocol's rows.

use std::sync::Arc;

use arrow_pg::datatypes::into_pg_type;
use arrow_pg::encoder::encode_value;
use futures::TryStreamExt;
use parking_lot::Mutex;
use pgwire::api::Type;
use pgwire::api::results::{DataRowEncoder, FieldFormat, FieldInfo};
use pgwire::messages::PgWireBackendMessage as Backend;
use pgwire::messages::data::{DataRow, FieldDescription, RowDescription};
use pgwire::messages::extendedquery::PortalSuspended;
use runfold::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use runfold::arrow::compute::{CastOptions, cast_with_options};
use runfold::arrow::datatypes::{DataType, Field, Float64Type, Schema, SchemaRef, TimeUnit};
use runfold::arrow::util::display::{ArrayFormatter, FormatOptions};
use runfold::datafusion::physical_plan::SendableRecordBatchStream;
use runfold::unless_cancelled;

use super::connection::Connection;
use super::wire::{Failure, NOT_SUPPORTED, Result, TIME_OUT_OF_RANGE};
use crate::calendar::check_times;

/// One code stands for every column or parameter.
pub fn is_binary(formats: &[i16], at: usize) -> bool {
    matches!(formats, [1]) || formats.get(at) == Some(&1)
}

/// The nearest type that PostgreSQL has. Whatever it lacks is sent as text.
fn sent_as(data_type: &DataType) -> DataType {
    use DataType::*;
    match data_type {
        Int8 => Int16,
        UInt64 => Int64,
        Float16 => Float32,
        Decimal32(_, scale) | Decimal64(_, scale) | Decimal128(_, scale) | Decimal256(_, scale) => {
            Decimal128(38, *scale.max(&0))
        }
        Timestamp(_, zone) => Timestamp(TimeUnit::Microsecond, zone.clone()),
        FixedSizeBinary(_) => Binary,
        Dictionary(_, values) => sent_as(values),
        List(item) | LargeList(item) | FixedSizeList(item, _) if !item.data_type().is_nested() => {
            DataType::new_list(sent_as(item.data_type()), true)
        }
        other if other.is_nested() || other.is_null() || other.is_string() || into_pg_type(other).is_err() => Utf8,
        other => other.clone(),
    }
}

pub fn wire_type(data_type: &DataType) -> Type {
    into_pg_type(&sent_as(data_type)).unwrap_or(Type::TEXT)
}

pub fn description(columns: &Schema, formats: &[i16]) -> RowDescription {
    let field = |(at, field): (usize, &Arc<Field>)| {
        let (name, oid) = (field.name().replace('\0', "\\0"), wire_type(field.data_type()).oid());
        FieldDescription::new(name, 0, 0, oid, -1, -1, is_binary(formats, at).into())
    };
    RowDescription::new(columns.fields().iter().enumerate().map(field).collect())
}

fn float_text(float: f64) -> String {
    match float.abs() {
        f64::INFINITY => if float > 0.0 { "Infinity" } else { "-Infinity" }.into(),
        size if size != 0.0 && !(1e-4..1e15).contains(&size) => format!("{float:e}"),
        _ => float.to_string(),
    }
}

fn as_text(column: &ArrayRef) -> Result<ArrayRef> {
    if let Some(floats) = column.as_primitive_opt::<Float64Type>() {
        return Ok(Arc::new(floats.iter().map(|float| float.map(float_text)).collect::<StringArray>()));
    }
    let options = FormatOptions::new()
        .with_timestamp_format(Some("%Y-%m-%d %H:%M:%S%.f"))
        .with_timestamp_tz_format(Some("%Y-%m-%d %H:%M:%S%.f%::z"))
        .with_time_format(Some("%H:%M:%S%.f"));
    let (formatter, nulls) = (ArrayFormatter::try_new(column, &options)?, column.logical_nulls());
    // Only the local mean times of long ago have seconds in their offsets.
    let has_offset = matches!(column.data_type(), DataType::Timestamp(_, Some(_)));
    let shorten = |mut text: String| {
        text.truncate(text.len() - if has_offset && text.ends_with(":00") { 3 } else { 0 });
        text
    };
    let text = |row| {
        let is_valid = nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
        is_valid.then(|| formatter.value(row).try_to_string().map(shorten)).transpose()
    };
    Ok(Arc::new((0..column.len()).map(text).collect::<std::result::Result<StringArray, _>>()?))
}

/// The column as arrow-pg is to encode it.
fn prepare(column: &ArrayRef, to: &DataType, format: FieldFormat) -> Result<ArrayRef> {
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    check_times(column).map_err(|problem| Failure::new(TIME_OUT_OF_RANGE, problem))?;
    let is_text = format == FieldFormat::Text;
    // arrow-pg holds only 28 digits of a decimal, and pads times with zeros.
    if column.data_type().is_nested() && to.is_string() || (is_text && column.data_type().is_decimal()) {
        return as_text(column);
    }
    let column = cast_with_options(column, to, &strict)?;
    let is_spelled_here =
        matches!(to, DataType::Timestamp(..) | DataType::Time32(_) | DataType::Time64(_) | DataType::Float64);
    if is_text && is_spelled_here { as_text(&column) } else { Ok(column) }
}

pub struct Rows {
    /// The lock is never taken. It lets a connection be shared while it waits.
    batches: Mutex<SendableRecordBatchStream>,
    schema: SchemaRef,
    formats: Vec<i16>,
    fields: Arc<Vec<FieldInfo>>,
    encoder: DataRowEncoder,
    /// The current batch, and the rows of it that are still to send.
    columns: Vec<(ArrayRef, Field)>,
    waiting: std::ops::Range<usize>,
}

impl Rows {
    /// `promised` are the columns that the client expects, if it has asked before.
    pub fn new(batches: SendableRecordBatchStream, promised: Option<SchemaRef>, formats: &[i16]) -> Result<Self> {
        let (actual, schema) = (batches.schema(), promised.unwrap_or_else(|| batches.schema()));
        // A bound literal may have a wider type than its parameter. Any other difference is a changed table.
        let suits = |(actual, promised): (&Arc<Field>, &Arc<Field>)| match (actual.data_type(), promised.data_type()) {
            (actual, promised) if actual.is_null() || wire_type(actual) == wire_type(promised) => true,
            (DataType::Int64, promised) => promised.is_integer(),
            (DataType::Float64, promised) => promised.is_floating(),
            (DataType::List(_), promised) => matches!(promised, DataType::List(_)),
            _ => false,
        };
        if actual.fields().len() != schema.fields().len() || !actual.fields().iter().zip(schema.fields()).all(suits) {
            return Err(Failure::new(NOT_SUPPORTED, "cached plan must not change result type"));
        }
        let field = |(at, field): (usize, &Arc<Field>)| {
            let format = if is_binary(formats, at) { FieldFormat::Binary } else { FieldFormat::Text };
            FieldInfo::new(String::new(), None, None, wire_type(field.data_type()), format)
        };
        let fields = Arc::new(schema.fields().iter().enumerate().map(field).collect());
        let encoder = DataRowEncoder::new(Arc::clone(&fields));
        Ok(Self {
            batches: batches.into(),
            schema,
            formats: formats.to_vec(),
            fields,
            encoder,
            columns: Vec::new(),
            waiting: 0..0,
        })
    }

    pub fn description(&self) -> RowDescription {
        description(&self.schema, &self.formats)
    }

    fn load(&mut self, batch: &RecordBatch) -> Result {
        let column = |((column, promised), field): ((&ArrayRef, &Arc<Field>), &FieldInfo)| {
            // Its own scale is the exact one.
            let to = sent_as(if column.data_type().is_decimal() { column.data_type() } else { promised.data_type() });
            let column = prepare(column, &to, field.format())?;
            Ok((Arc::clone(&column), Field::new("", column.data_type().clone(), true)))
        };
        self.columns = batch
            .columns()
            .iter()
            .zip(self.schema.fields())
            .zip(self.fields.iter())
            .map(column)
            .collect::<Result<_>>()?;
        self.waiting = 0..batch.num_rows();
        Ok(())
    }

    fn encode(&mut self, row: usize) -> Result<DataRow> {
        for ((column, as_arrow), field) in self.columns.iter().zip(self.fields.iter()) {
            match column.is_null(row) {
                true => self.encoder.encode_field(&None::<i8>)?,
                false => encode_value(&mut self.encoder, column, row, as_arrow, field)?,
            }
        }
        Ok(self.encoder.take_row())
    }
}

impl Connection {
    /// Waits for the query only while its client is there and has not cancelled.
    pub async fn next_row(&mut self, rows: &mut Rows) -> Result<Option<DataRow>> {
        loop {
            if let Some(row) = rows.waiting.next() {
                return rows.encode(row).map(Some);
            }
            let cancelled = self.cancelled();
            let batch = tokio::select! {
                biased;
                batch = unless_cancelled(async { Ok::<_, Failure>(rows.batches.get_mut().try_next().await?) }, cancelled) => batch?,
                failure = self.wire.lost() => return Err(failure),
            };
            let Some(batch) = batch else {
                *rows.batches.get_mut() = crate::output::stream_of(RecordBatch::new_empty(Arc::clone(&rows.schema)));
                return Ok(None);
            };
            rows.load(&batch)?;
        }
    }

    /// Sends up to `limit` rows, or all if that is 0, and then says whether there may be more.
    pub async fn send_rows(&mut self, rows: &mut Rows, limit: usize) -> Result {
        let mut sent = 0;
        while limit == 0 || sent < limit {
            let Some(row) = self.next_row(rows).await? else { return self.complete(format!("SELECT {sent}")).await };
            self.wire.send(Backend::DataRow(row)).await?;
            sent += 1;
        }
        self.wire.send(Backend::PortalSuspended(PortalSuspended::new())).await
    }
}
