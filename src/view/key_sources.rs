//! What a view's keys say of its table's columns: where a group's rows can be, and how old a group is.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use chrono::{DateTime, Utc};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, IsNullExpr, Literal};

use super::CompiledView;
use super::feed::evaluate;
use crate::arrays::{from_ordinals, ordinals, retype};
use crate::catalog::{Retention, Stride, TableDef};
use crate::error::{Result, refuse};
use crate::rollup::Bucket;
use crate::storage::ValueRanges;

/// The values of a column, at `position` in its table, that can fall in buckets with these starts.
fn bucket_ranges(
    bucket: &Bucket,
    starts: &ArrayRef,
    position: usize,
    column_type: &DataType,
) -> Result<Option<ValueRanges>> {
    let starts = cast(starts, column_type)?;
    // A function may give NULL for a time that it can't handle.
    let Some(ValueRanges { ends, or_null: false, .. }) = ValueRanges::of(position, &starts)? else { return Ok(None) };
    // A clock never differs from UTC, or jumps, by more than a day.
    let slack = bucket.clock.as_ref().and(Stride::ticks_per_day(column_type)).map_or(0, |day| 2 * day);
    let (firsts, lasts) = (ordinals(&ends[0])?, ordinals(&ends[1])?);
    let widened = firsts
        .iter()
        .zip(&lasts)
        .map(|(first, last)| first.saturating_sub(slack)..last.saturating_add(bucket.longest()).saturating_add(slack));
    ValueRanges::between(position, column_type, &widened.collect::<Vec<_>>(), false).map(Some)
}

impl CompiledView {
    /// Ranges of the table's columns, as it is now, that hold all rows of the groups with these keys.
    pub fn row_ranges(&self, table: &TableDef, keys: &[ArrayRef]) -> Result<Vec<ValueRanges>> {
        let mut all = Vec::new();
        for ((key, bucket), values) in self.stored.keys.iter().zip(&self.stored.buckets).zip(keys) {
            let name = key.try_as_col().map(|column| &column.name).or(bucket.as_ref().map(|bucket| &bucket.column));
            let Some(position) = name.and_then(|name| table.position(self.table.column_named(name)?)) else { continue };
            let stored = table.schema.field(position).data_type();
            all.extend(match bucket {
                Some(bucket) if key.try_as_col().is_none() => bucket_ranges(bucket, values, position, stored)?,
                _ => ValueRanges::of(position, &retype(values, stored)?)?,
            });
        }
        Ok(all)
    }

    /// A key's bucket, with the position and type of its column among the view's input.
    pub(super) fn bucket_column(&self, key: usize) -> Option<(&Bucket, usize, &DataType)> {
        let bucket = self.stored.buckets[key].as_ref()?;
        let (column, field) = self.input.schema.fields().find(&bucket.column)?;
        Some((bucket, column, field.data_type()))
    }

    /// The ordinal of the key for a value of its column; `None` if its function can't represent that.
    pub(super) fn bucket_start(&self, key: usize, value: i64) -> Result<Option<i64>> {
        let Some((_, column, data_type)) = self.bucket_column(key) else { return Ok(None) };
        let mut row: Vec<_> = self
            .input
            .schema
            .fields()
            .iter()
            .map(|field| (field.name(), new_null_array(field.data_type(), 1), true))
            .collect();
        row[column].1 = from_ordinals(vec![value], None, data_type)?;
        let start = evaluate(&self.feed.keys[key], &RecordBatch::try_from_iter_with_nullable(row)?);
        start.ok().filter(|start| start.null_count() == 0).map(|start| Ok(ordinals(&start)?[0])).transpose()
    }

    /// The key that says how old a group is, and its column's ticks per day.
    /// Buckets of the table's partition column come before others.
    fn time_key(&self) -> Option<(usize, i64)> {
        let partitioned_by = self.table.partitioning.map(|partitioning| partitioning.column);
        let times = (0..self.stored.keys.len()).filter_map(|key| {
            let (bucket, _, data_type) = self.bucket_column(key)?;
            Some((self.table.column_named(&bucket.column) != partitioned_by, (key, Stride::ticks_per_day(data_type)?)))
        });
        times.min().map(|(_, time)| time)
    }

    /// The start of the oldest time bucket that `retention` keeps at `now`; `None` if it keeps all.
    pub fn horizon(&self, retention: &Retention, now: DateTime<Utc>) -> Result<Option<i64>> {
        let Some((key, ticks_per_day)) = self.time_key() else {
            refuse!(
                "view {} can't have a retention, since none of its keys is a time column, or time_bucket, date_trunc or date_bin of one",
                self.name
            )
        };
        retention.cutoff(now, ticks_per_day).map_or(Ok(None), |cutoff| self.bucket_start(key, cutoff))
    }

    /// A range of the table's time column that holds the rows of all groups before a horizon.
    pub fn rows_before(&self, table: &TableDef, horizon: Option<i64>) -> Result<Option<ValueRanges>> {
        let Some((key, horizon)) = self.horizon_value(horizon)? else { return Ok(None) };
        let mut keys: Vec<ArrayRef> = self.layout.keys().iter().map(|key| new_null_array(key.data_type(), 1)).collect();
        keys[key] = horizon.to_array()?;
        let Some(ValueRanges { column, ends, .. }) =
            self.row_ranges(table, &keys)?.into_iter().find(|ranges| !ranges.or_null)
        else {
            return Ok(None);
        };
        ValueRanges::between(
            column,
            ends[1].data_type(),
            std::slice::from_ref(&(i64::MIN..ordinals(&ends[1])?[0])),
            false,
        )
        .map(Some)
    }

    /// A horizon as a value of its key, with the key's position.
    pub fn horizon_value(&self, horizon: Option<i64>) -> Result<Option<(usize, ScalarValue)>> {
        let Some((horizon, (key, ..))) = horizon.zip(self.time_key()) else { return Ok(None) };
        let value = from_ordinals(vec![horizon], None, self.layout.schema.field(key).data_type())?;
        Ok(Some((key, ScalarValue::try_from_array(&value, 0)?)))
    }

    /// Passes the groups that a horizon leaves. One with no time never expires.
    pub fn within_horizon(&self, horizon: Option<i64>) -> Result<Option<Arc<dyn PhysicalExpr>>> {
        Ok(self.horizon_value(horizon)?.map(|(key, value)| {
            let time: Arc<dyn PhysicalExpr> = Arc::new(Column::new(self.layout.schema.field(key).name(), key));
            let is_recent = BinaryExpr::new(Arc::clone(&time), Operator::GtEq, Arc::new(Literal::new(value)));
            Arc::new(BinaryExpr::new(Arc::new(is_recent), Operator::Or, Arc::new(IsNullExpr::new(time)))) as _
        }))
    }
}
